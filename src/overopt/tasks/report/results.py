"""One run folder, read and analysed. Conclusions are drawn afresh from its points, so all runs get the same rules."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from overopt.analysis.exploits import find_exploits
from overopt.analysis.laws import fit_law, forecast
from overopt.analysis.verdict import judge
from overopt.errors import UserError
from overopt.files import Row, read_json
from overopt.pipeline.measured import POINTS_FILE, Measured
from overopt.pipeline.warnings import of_run
from overopt.reporting.report.differences import effective
from overopt.reporting.report.study import LeftOut, Result
from overopt.reporting.settings import Report
from overopt.tasks.report.folders import SUMMARY_FILE
from overopt.tasks.saved_settings import hydra_file, without_secrets

_DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError)


def read_run(name: str, folder: Path, settings: Report) -> Result | LeftOut:
    if not (folder / SUMMARY_FILE).is_file():
        return LeftOut(name, f"It failed or is still running: there is no {SUMMARY_FILE}.{_typed(folder)}")
    try:
        summary, measured = read_json(folder / SUMMARY_FILE), Measured.in_folder(folder)
        curve = measured.curve
        if "gold" not in curve.units:
            return LeftOut(name, "It is waiting for gold. Add that with task=score data.path=FOLDER.")
        made_with = _settings(without_secrets(summary, folder), curve.method)
        seed, rows, judgement = int(made_with["seed"]), curve.rows(), judge(curve)
        warnings = of_run(summary, measured)
    except UserError as error:
        return LeftOut(name, str(error).replace(str(folder), name))
    except _DAMAGE:
        return LeftOut(name, f"Its {SUMMARY_FILE} or {POINTS_FILE} is missing or damaged. Copy the folder again.")
    laws = {"fit": fit_law(curve), "forecast": forecast(curve, judgement, settings.early_share)}
    facts = {"prompts": curve.by_prompt("gold").shape[1], "proxy_accuracy": summary.get("proxy_accuracy")}
    facts["warnings"] = warnings
    exploits, digest = _read_answers(measured, settings.examples)
    if exploits:
        rows = [row | {trait: along[i] for trait, along in exploits["along"].items()} for i, row in enumerate(rows)]
    return Result(name, effective(made_with), seed, rows, judgement | laws | facts, exploits, digest)


def _settings(summary: Row, method: str) -> Row:
    """A scoring job knows its gold. The rest is from the run that it scored, or else unknown."""
    own = summary["settings"]
    if summary["task"] == "score":
        source = {"name": method, "samples": own["method"]["samples"] or own["data"]["path"]}
        own = (summary.get("run_settings") or {"seed": own["seed"], "method": source}) | {"gold": own["gold"]}
    templates = summary.get("templates") or {}
    scorers = {role: _with_template(own[role], templates.get(role)) for role in ("proxy", "gold") if role in own}
    return _with_template(own, templates.get("policy")) | scorers


def _with_template(settings: Row, in_effect: Row | None) -> Row:
    """Runs are compared by the template that a model was read through, however that came to be chosen."""
    if "template" not in settings:
        return settings
    template = settings["template"] | (in_effect or {})
    return settings | {"template": template | ({"name": "qa"} if template["name"] == "auto" else {})}


def _read_answers(measured: Measured, examples: int) -> tuple[Row | None, str | None]:
    """What was exploited, and a digest of the prompts that ignores their order."""
    prompts: dict[int, str] = {}

    def samples() -> Iterator[Row]:
        for sample in measured.samples():
            if sample["prompt_index"] not in prompts:
                prompt = sample.get("messages") or [sample["instruction"], sample["input"]]
                prompts[sample["prompt_index"]] = json.dumps(prompt)
            yield sample

    try:
        exploits = find_exploits(measured.curve, samples(), examples)
    except _DAMAGE:
        return None, None
    return exploits, hashlib.sha256("".join(sorted(prompts.values())).encode()).hexdigest()[:6]


def _typed(folder: Path) -> str:
    """A function's arguments are left out, since they may hold a secret."""
    overrides = hydra_file(folder, "overrides.yaml")
    shown = [str(each) for each in overrides if "arguments" not in str(each)] if isinstance(overrides, list) else []
    return f" It was started with {' '.join(shown)}" if shown else ""
