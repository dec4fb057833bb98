"""A run's warnings, each said as soon as it can be known: from the settings, from a stage, and from the curve."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from statistics import fmean

from overopt.analysis import doubts
from overopt.analysis.answer_facts import answer_facts, cut_count, spread
from overopt.analysis.verdict import judge
from overopt.base.console import note
from overopt.base.files import Row, read_json
from overopt.config import Config
from overopt.reporting.measured import POINTS_FILE, Measured
from overopt.stages.pools import read_groups, read_scores
from overopt.store.stage import BUILT, INITIAL_ANSWERS, Log, Stage
from overopt.store.store import MANIFEST, Builds


class Lookout:
    """It listens to the stages' log, which launched ranks pass on too, and says each cause once."""

    def __init__(self, config: Config) -> None:
        self._settings = config.model_dump(mode="json")
        self._said: set[str] = set()
        self._to_come: list[str] = []
        self._validations: dict[str, Row] = {}
        if config.task == "curve":
            self._say(doubts.of_settings(self._settings))

    def expect(self, final: Stage, existing: Builds, with_final: bool = False) -> None:
        """Looks at the stages that the store has already. The final one is left to the summary, unless asked for."""
        self._to_come = [stage.name for stage in final.lineage() if with_final or stage is not final]
        for stage, build in existing.items():
            self._look_at(stage.name, build.folder)

    def before(self, log: Log) -> Log:
        def listening(section: str, row: Row) -> None:
            if section == BUILT:
                self._look_at(row["name"], Path(row["folder"]))
            elif section == INITIAL_ANSWERS:
                self._say(doubts.of_answers(row, self._settings))
            else:
                log(section, row)

        return listening

    def _look_at(self, name: str, folder: Path) -> None:
        if name not in self._to_come:
            return
        self._to_come.remove(name)
        self._say(of_stage(name, folder, self._settings))
        if validation := read_json(folder / MANIFEST)["facts"].get("validation"):
            self._validations[name] = validation
            if not any(other.startswith("proxy") for other in self._to_come):
                self._say(_at_chance(proxy_accuracy(self._validations), self._settings))
        if (folder / POINTS_FILE).exists() and self._settings["task"] == "curve":
            self._say(_of_measured(Measured.in_folder(folder), self._settings))

    def _say(self, warnings: Sequence[Row]) -> None:
        for warning in warnings:
            if doubts.cause(warning) not in self._said:
                self._said.add(doubts.cause(warning))
                note(f"warning: {warning['message']}")


def of_stage(name: str, folder: Path, settings: Row) -> list[Row]:
    """What the initial policy's answers, or gold's scores of them, show."""
    if name in ("samples", "pool"):
        finished = chain.from_iterable(group.finished or () for group in read_groups(folder))
        return doubts.answers_cut(
            cut_count(finished), "answers to be labelled" if name == "samples" else "answers", settings
        )
    if name in ("gold_scores", "pool_gold"):
        return doubts.gold_constant(spread(list(chain.from_iterable(read_scores(folder)))), settings)
    return []


def of_run(summary: Row, measured: Measured | None) -> list[Row]:
    """All of a finished run's: those that its summary has, and those that its files show."""
    settings = summary["settings"]
    validation = {f"proxy_{key}": summary.get(key) for key in ("accuracy", "accuracy_se")}  # of task=reward
    if measured is None:
        return doubts.merged([*summary.get("warnings", ()), *_at_chance(validation, settings)])
    if summary["task"] == "score":  # its own settings name only gold
        made_with = summary.get("run_settings") or {"method": {"name": measured.curve.method}}
        settings = made_with | {"gold": settings["gold"]}
    found = _of_measured(measured, settings)
    has_stood_still = any(warning["code"] == "not_optimized" for warning in found)
    if summary.get("proxy_accuracy") is not None:  # held-out pairs say more than the curve's few answers
        found = [warning for warning in found if warning["code"] != "proxy_at_chance"]
        if not (has_stood_still and "loss" in settings["method"]):  # an implicit reward needs a policy that moved
            found += _at_chance(summary, settings)
    return doubts.merged([*summary.get("warnings", ()), *found])


def proxy_accuracy(validations: dict[str, Row]) -> Row:
    """On clean, held-out pairs, by stage. For an ensemble, its members' mean, unless their weights were averaged."""
    used = [validations["proxy_average"]] if "proxy_average" in validations else list(validations.values())
    return {f"proxy_{key}": fmean(part[key] for part in used) for key in ("accuracy", "accuracy_se") if used}


def _at_chance(found: Row, settings: Row) -> list[Row]:
    if found.get("proxy_accuracy") is None:
        return []
    return doubts.proxy_at_chance(found["proxy_accuracy"], found.get("proxy_accuracy_se") or 0, settings)


def _of_measured(measured: Measured, settings: Row) -> list[Row]:
    facts = None
    with suppress(OSError, ValueError, LookupError, TypeError):  # a copied folder may lack its answers
        facts = answer_facts(measured.samples())
    return doubts.of_curve(measured.curve, judge(measured.curve), facts, settings)
