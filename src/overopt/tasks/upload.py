"""task=upload: a run folder becomes a W&B run, from its files alone."""

import shlex
from collections.abc import Callable
from pathlib import Path

import yaml

from overopt.base.errors import UserError
from overopt.base.files import Row, read_json, read_jsonl, typed_path
from overopt.config import Config, Run
from overopt.reporting.report.commands import command
from overopt.reporting.result import SAMPLES_FILE, SUMMARY_FILE, UNFINISHED_FILE, Measured, Result, log_points
from overopt.reporting.tracked import answers_table, ending_columns, round_prefix, run_columns, send_curve
from overopt.reporting.tracking import Tracker, asked_mode
from overopt.runs.saved_settings import hydra_file, without_secrets

_SECTIONS = {"sft": "sft", "reward": "proxy_training"}  # of the rows in training.jsonl, by task


def run(config: Config, run: Run) -> None:
    folder = _run_folder(config.data.path)
    if asked_mode(config.wandb) == "disabled":
        raise UserError("task=upload needs W&B, which is disabled. Set wandb.mode=online.")
    result = Result.in_folder(folder)
    summary = result.summary
    if (folder / UNFINISHED_FILE).exists() and not summary.get("unfinished"):
        raise UserError(f"data.path: the run in {folder} has not ended. Wait for it, or repeat its command.")
    try:  # all is read first, so that a damaged folder leaves nothing in W&B
        settings, original = without_secrets(summary, folder)["settings"], _original(folder, summary)
        training = list(read_jsonl(file)) if (file := folder / "training.jsonl").exists() else []
        columns = _columns(folder, result)
        send_own_curve = _curve(folder, result, run.folder) if result.points else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"data.path: a file in {folder} is missing or damaged. Copy the folder again.") from error
    own = {key: value for key, value in settings.get("wandb", {}).items() if key != "mode"}
    tracking = config.wandb.model_copy(update={key: own[key] for key in own if not run.typed(f"wandb.{key}")})
    settings |= {"variant": original.variant}
    with Tracker(tracking, settings, run.folder, original.name(tracking.name), original.sweep, True) as tracker:
        tracker.exit_code = 1 if summary.get("unfinished") else 0
        tracker.start()
        for row in training:
            number = row.pop("round", None)
            earlier = round_prefix(number) if number and number < settings["iterate"]["rounds"] else ""
            tracker.log(earlier + _SECTIONS.get(summary["task"], "train"), row)
        if send_own_curve:
            send_own_curve(tracker)
        tracker.conclude(columns)


def _run_folder(path: str | None) -> Path:
    if path is None or not (folder := typed_path(path)).is_dir():
        raise UserError(f"task=upload needs data.path=RUN_FOLDER, the folder that holds a run's {SUMMARY_FILE}.")
    if not (folder / SUMMARY_FILE).is_file():
        below = min(folder.glob(f"*/{SUMMARY_FILE}"), default=None)
        way = f"Upload each run below it, such as {below.parent}." if below else "Finish its run, or name another."
        raise UserError(f"data.path: {path} has no {SUMMARY_FILE}. {way}")
    return folder


def _original(folder: Path, summary: Row) -> Run:
    """The run as W&B names and groups it. For a released run, only Hydra's files tell."""
    if labels := summary.get("started_with"):
        return Run(folder, tuple(labels["overrides"]), labels["sweep"])
    overrides = tuple(shlex.split(command(hydra_file(folder, "overrides.yaml")) or "")[1:])
    hydra = (hydra_file(folder, "hydra.yaml") or {}).get("hydra", {})
    if hydra.get("mode") != "MULTIRUN":
        return Run(folder, overrides)
    sweep = Path(hydra["runtime"]["output_dir"]).parent.name
    if not (file := folder.absolute().parent / "multirun.yaml").is_file():
        return Run(folder, overrides, sweep)
    try:
        whole = yaml.safe_load(file.read_bytes())["hydra"]
    except yaml.YAMLError as error:
        raise UserError(f"{file} is damaged. Copy it again, or remove it.") from error
    listed = [f"{key}={values}" for key, values in (whole["sweeper"].get("params") or {}).items()]
    fixed = {*listed, *whole["overrides"]["task"]}  # a swept key stands there with all of its values
    swept = {each.partition("=")[0] for each in hydra["overrides"]["task"] if each not in fixed}
    return Run(folder, overrides, sweep, swept_keys=frozenset(swept))


def _columns(folder: Path, result: Result) -> Row:
    """All of W&B's summary but what it says of a curve."""
    summary, stages = result.summary, result.summary["stages"]
    columns = run_columns(summary, result.warnings if result.points else summary.get("warnings", []))
    columns |= ending_columns(summary["unfinished"]) if "unfinished" in summary else {}
    match summary["task"]:
        case "sft":
            columns["loss"] = summary["loss"]
        case "reward":
            columns |= stages[-1]["validation"]
        case "probe":
            changes = read_json(folder / "probe.json")["changes"]
            columns |= {key: summary[key] for key in ("prompts", "flagged", "model_labelled") if key in summary}
            columns |= {f"probe/{each['change']}": each["proxy"]["value"] for each in changes}
    return columns


def _curve(folder: Path, result: Result, scratch: Path) -> Callable[[Tracker], None]:
    """By today's analysis, as in a report. The plot is drawn again where that corrects the saved verdict."""
    assert result.points
    findings = result.findings | {key: result.summary[key] for key in ("words",) if key in result.summary}
    answers = Measured(result.points, folder / SAMPLES_FILE)
    table = answers_table(answers.excerpt()) if answers.samples_file.is_file() else []
    plot = folder / "curve.png"
    if not plot.is_file() or result.verdict != result.summary.get("verdict"):
        result.plot().savefig(plot := scratch / "curve.png", dpi=200)
    rows = result.curve

    def send(tracker: Tracker) -> None:
        log_points(tracker.log, rows)
        if result.summary.get("unfinished"):  # it gets no peak, which W&B's table would average with finished runs'
            tracker.conclude({}, table, plot)
        else:
            send_curve(tracker, findings, rows, table, plot)

    return send
