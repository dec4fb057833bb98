"""task=report: from run folders to findings. It loads no model."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from overopt.analysis.curve import AUDIT, POOL_AXES, Curve
from overopt.analysis.doubts import gold_settings
from overopt.analysis.exploits import find_exploits
from overopt.analysis.laws import forecast
from overopt.analysis.verdict import change
from overopt.base.console import progress
from overopt.base.errors import UserError
from overopt.base.files import Row, typed_path
from overopt.config import Config, Run
from overopt.reporting.effective import effective
from overopt.reporting.plots import detail_panels
from overopt.reporting.report.commands import command
from overopt.reporting.report.figures import remove_figures, write_figures
from overopt.reporting.report.findings import cautions, overview, ranking_tables
from overopt.reporting.report.page import write_page
from overopt.reporting.report.study import Entry, LeftOut, Origin, Study
from overopt.reporting.report.subject import describe, repeating
from overopt.reporting.report.tables import write_tables
from overopt.reporting.report.wording import shown
from overopt.reporting.result import (
    POINTS_FILE,
    SAMPLES_FILE,
    SUMMARY_FILE,
    UNFINISHED_FILE,
    Measured,
    Result,
    marked_cause,
)
from overopt.reporting.settings import Report
from overopt.reporting.terminal import print_files, print_sentences, print_table
from overopt.runs.costs import cost_of
from overopt.runs.saved_settings import hydra_file, without_secrets

_DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError)


def run(config: Config, run: Run) -> None:
    folders, found = find_runs(config.report.runs), []
    with progress("report", len(folders), "runs") as bar:
        for name, folder in folders.items():
            found.append(read_run(name, folder, config.report))
            bar.update()
    entries = [each for each in found if isinstance(each, Entry)]
    if {each.points.method for each in entries} & (POOL_AXES.keys() - {"bon"}):  # one definition of KL for all
        entries = [_with_pool_kl(each, folders[each.name], config.report) for each in entries]
    left_out = [each for each in found if isinstance(each, LeftOut)]
    if not entries:
        print_sentences(f"{each.name}: {each.reason}" for each in left_out)
        raise UserError("report.runs: no run there has a finished curve. Finish one, or name other folders.")
    study = Study.of(entries, left_out, config.report.at_kl, config.report.baseline)
    if (run.folder / "fits.json").exists():
        remove_figures(run.folder)
    files = write_tables(study, run.folder)
    files += [write_figures(study, run.folder)] if study.variants else []
    files.insert(0, write_page(study, run.folder, files))
    for header, rows in ranking_tables(study) if study.variants[2:] else ():
        print_table(header, rows)
    print_sentences([*overview(study), *(f"Warning: {caution}" for caution in cautions(study))])
    print_files(run.folder, files)


def find_runs(paths: Sequence[str]) -> dict[str, Path]:
    """By name: the path from the folder that they all share. A run that is reached twice counts once."""
    if not paths:
        raise UserError(
            "task=report needs report.runs=PATH: a run folder, a sweep's, or several as 'report.runs=[A,B]'."
        )
    found: dict[Path, Path] = {}
    for path in paths:
        root = Path(os.path.normpath(typed_path(path).absolute()))
        if not root.is_dir():
            raise UserError(f"report.runs: {path} is not a folder. Name a run's folder, or one with runs below it.")
        runs = [folder for folder in _folders_under(root, set()) if _is_run(folder)]
        if not runs:
            raise UserError(f"report.runs: {path} holds no run with a curve. Name another.")
        found = {folder.resolve(): folder for folder in runs} | found
    shared = os.path.commonpath([folder.parent for folder in found.values()])
    named = {folder.relative_to(shared).as_posix(): folder for folder in found.values()}
    return dict(sorted(named.items(), key=lambda item: re.sub(r"\d+", lambda digits: digits[0].zfill(20), item[0])))


def _folders_under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Links are followed, since a study is often gathered with them."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    yield folder
    for child in sorted(folder.iterdir()):
        if child.is_dir() and not child.name.startswith(".") and child.name != "wandb":
            yield from _folders_under(child, seen)


def _is_run(folder: Path) -> bool:
    """The store's stages have points and no summary. Other tasks' folders, this report's too, are no failed runs."""
    has_summary = (folder / SUMMARY_FILE).is_file()
    if has_summary and any((folder / name).is_file() for name in (POINTS_FILE, "curve.jsonl")):
        return True
    if has_summary or not (folder / ".hydra").is_dir():
        return (folder / UNFINISHED_FILE).is_file()
    settings = hydra_file(folder, "config.yaml")
    if not isinstance(settings, dict):
        return True
    return settings.get("task") in ("curve", "score", "audit") and not settings.get("dry_run")


def _with_pool_kl(run: Entry, folder: Path, settings: Report) -> Entry:
    again = read_run(run.name, folder, settings, counts_ties=True) if run.points.method == "bon" else run
    return again if isinstance(again, Entry) else run


def read_run(name: str, folder: Path, settings: Report, counts_ties: bool = False) -> Entry | LeftOut:
    if not (folder / SUMMARY_FILE).is_file():
        started = f" It was started with: {typed}" if (typed := _command(folder)) else ""
        if cause := marked_cause(folder):
            return LeftOut(name, f"It ended without a curve. {cause}{started}")
        return LeftOut(name, f"It failed or is still running: there is no {SUMMARY_FILE}.{started}")
    try:
        result = Result.in_folder(folder)
        if (curve := result.points) is None:
            raise LookupError("the summary has no verdict")
        if counts_ties:
            curve = curve.with_pool_kl(result.read_samples())
            result = Result(curve, result.read_samples, result.summary, folder)
        is_waiting = "gold" not in curve.units and result.summary["settings"]["gold"].get("kind") != "none"
        if is_waiting and not result.unfinished:
            return LeftOut(name, "It is waiting for gold. Add that with task=score data.path=FOLDER.")
        made_with = _settings(without_secrets(result.summary, folder), curve.method)
        seed, rows, findings = int(made_with["seed"]), result.curve, result.findings | {"warnings": result.warnings}
        typed, subject = _command(folder), describe(made_with, result.summary, findings, rows)
        identities = {name: str(each) for name, each in result.summary.get("identities", {}).items()}
        label, cost = made_with.get("report", {}).get("label"), cost_of(result.summary)
        origin = Origin(_as_typed(folder), typed, repeating(made_with, result.summary, typed), subject)
    except UserError as error:
        return LeftOut(name, str(error).replace(str(folder), name))
    except _DAMAGE:
        return LeftOut(name, f"Its {SUMMARY_FILE} or {POINTS_FILE} is missing or damaged. Copy the folder again.")
    findings["forecast"] = forecast(curve, findings, settings.early_share) if result.verdict else None
    findings["length_unit"] = result.summary.get("length_unit")
    if result.verdict:
        final = change(curve, "gold", len(rows) - 1, 0)
        findings["final_gold"] = {name: final[name] for name in ("value", "interval")}
    picture = result.plot if result.unfinished or "rounds" in findings or detail_panels(rows, findings) else None
    exploits, digest = _read_answers(curve, Measured(curve, folder / SAMPLES_FILE).excerpt(), settings.examples)
    if exploits:
        rows = [row | {trait: along[i] for trait, along in exploits["along"].items()} for i, row in enumerate(rows)]
    return Entry(
        name=name,
        settings=effective(made_with),
        seed=seed,
        origin=origin,
        points=curve,
        rows=rows,
        findings=findings,
        exploits=exploits,
        prompts_digest=digest,
        picture=picture,
        identities=identities,
        label=label,
        cost=cost,
    )


def _settings(summary: Row, method: str) -> Row:
    """A scoring job knows its gold. The rest is from the run that it scored, or else unknown."""
    own = summary["settings"]
    if summary["task"] == "score":
        source = {"name": method, "samples": own["method"]["samples"] or own["data"]["path"]}
        of_run = summary.get("run_settings") or {"seed": own["seed"], "method": source}
        own = of_run | {"gold": gold_settings(summary)}
    if method == AUDIT:
        return _of_log(own, summary.get("audit") or {})
    templates = summary.get("templates") or {}
    scorers = {role: _with_template(own[role], templates.get(role)) for role in ("proxy", "gold") if role in own}
    return _with_template(own, templates.get("policy")) | scorers


def _of_log(own: Row, columns: Row) -> Row:
    """The other settings are defaults that an audit never used. Nor is its seed that of the training."""
    gold = {"column": columns["gold"], "budget": own["gold"].get("budget")} if columns.get("gold") else own["gold"]
    read = {"proxy": shown(columns.get("proxy")), "kl": columns.get("kl"), "window": own.get("audit", {}).get("window")}
    path = own["data"]["path"] if "data" in own else own["method"]["samples"]
    return {"seed": 0, "method": {"name": AUDIT}, "data": {"path": path}, "audit": read, "gold": gold}


def _with_template(settings: Row, in_effect: Row | None) -> Row:
    """Runs are compared by the template that a model was read through, however that came to be chosen."""
    if "template" not in settings:
        return settings
    template = settings["template"] | (in_effect or {})
    return settings | {"template": template | ({"name": "qa"} if template["name"] == "auto" else {})}


def _read_answers(curve: Curve, answers: Iterable[Row], examples: int) -> tuple[Row | None, str | None]:
    """What was exploited, and a digest of the prompts that ignores their order."""
    prompts: dict[int, str] = {}

    def samples() -> Iterator[Row]:
        for sample in answers:
            if sample["prompt_index"] not in prompts:
                prompt = sample.get("messages") or [sample["instruction"], sample["input"]]
                prompts[sample["prompt_index"]] = json.dumps(prompt)
            yield sample

    try:
        exploits = find_exploits(curve, samples(), examples)
    except _DAMAGE:
        return None, None
    if curve.method == AUDIT:  # these are only some of its prompts
        return exploits, None
    return exploits, hashlib.sha256("".join(sorted(prompts.values())).encode()).hexdigest()[:6]


def _command(folder: Path) -> str | None:
    return command(hydra_file(folder, "overrides.yaml"))


def _as_typed(folder: Path) -> str:
    """From the working directory where that holds it, which keeps a home folder's name off the page."""
    return str(folder.relative_to(Path.cwd()) if Path.cwd() in folder.parents else folder)
