"""A run's warnings, each said as soon as it can be known: from the settings, from a stage, and from the curve."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from overopt.analysis import doubts
from overopt.analysis.answer_facts import cut_count, spread
from overopt.base.console import note
from overopt.base.files import Log, Row, read_json
from overopt.config import Config
from overopt.reporting.result import POINTS_FILE, Measured
from overopt.stages.answers import read_groups, read_scores
from overopt.stages.labels import AGAINST_COLLAPSE
from overopt.store.manifest import MANIFEST
from overopt.store.stage import BEGUN, BUILT, INITIAL_ANSWERS, Stage, without_round
from overopt.store.store import Builds


class Lookout:
    """It listens to the stages' log, which launched ranks pass on too, and says each cause once."""

    def __init__(self, config: Config) -> None:
        self._settings = config.model_dump(mode="json")
        self._said: set[str] = set()
        self._to_come: list[str] = []
        self._validations: dict[str, Row] = {}
        if config.task == "curve":
            self._say(doubts.of_settings(self._settings))

    def expect(self, final: Stage[Any], existing: Builds, with_final: bool = False) -> None:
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
            elif section != BEGUN:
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
                self._say(doubts.of_validation(proxy_accuracy(self._validations), self._settings))
        if (folder / POINTS_FILE).exists() and self._settings["task"] == "curve":
            measured = Measured.in_folder(folder)
            self._say(doubts.of_curve(measured.curve, measured.samples(), self._settings))

    def _say(self, warnings: Sequence[Row]) -> None:
        for warning in warnings:
            if doubts.cause(warning) not in self._said:
                self._said.add(doubts.cause(warning))
                note(f"warning: {warning['message']}")


def of_stage(name: str, folder: Path, settings: Row) -> list[Row]:
    """What the initial policy's answers, gold's scores of them, or a later round's answers show."""
    if name.startswith("samples_round"):
        pairs = [own.answers[i : i + 2] for own in read_groups(folder) for i in range(0, len(own.answers), 2)]
        same = sum(one == other for one, other in pairs)
        message = f"In {name}, {same:,} of {len(pairs):,} pairs have one answer twice. {AGAINST_COLLAPSE}"
        return [{"code": "collapsed", "message": message}] * (2 * same > len(pairs))
    if name in ("samples", "pool"):
        finished = chain.from_iterable(group.finished or () for group in read_groups(folder))
        return doubts.answers_cut(
            cut_count(finished), "answers to be labelled" if name == "samples" else "answers", settings
        )
    if name in ("gold_scores", "pool_gold"):
        return doubts.gold_constant(
            spread([each for own in read_scores(folder) for each in own.values if each is not None]), settings
        )
    return []


def proxy_accuracy(validations: dict[str, Row]) -> Row:
    """On clean, held-out pairs, by stage. For an ensemble, its members' mean, unless their weights were averaged.

    Of several rounds, the last counts.
    """
    validations = {without_round(name): each for name, each in validations.items()}
    used = [validations["proxy_average"]] if "proxy_average" in validations else list(validations.values())
    return {f"proxy_{key}": fmean(part[key] for part in used) for key in ("accuracy", "accuracy_se") if used}
