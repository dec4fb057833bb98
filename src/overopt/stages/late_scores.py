"""Gold or a metric for answers that were measured earlier: for all of them, or for those that a budget allows."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, groupby, repeat
from pathlib import Path
from typing import Any

import numpy as np

from overopt.algorithms.settings import Pooled
from overopt.analysis.answers import Answers, curve_of
from overopt.analysis.budget import check
from overopt.analysis.curve import AUDIT, CHANCE
from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.data.records import prompt_of_fields
from overopt.reporting.result import Measured, log_points, write_measured
from overopt.scorers.judge import JudgeRole
from overopt.stages.answers import Group, Member, in_parts, measuring, read_scores, score_parts, scorer_of
from overopt.stages.inputs import Inputs
from overopt.store import keys
from overopt.store.stage import Job, Stage

Measurement = Stage[Measured] | Measured  # to be made, or from a folder


def late_scorers(inputs: Inputs) -> list[Member]:
    """The scorers that will read the curve's answers later. A gold for `later` may not even be on this machine."""
    is_after = inputs.config.gold.when == "after"
    return [*([inputs.ready_gold] if is_after else []), *inputs.metrics.values()]


def with_late_scores(
    inputs: Inputs, measured: Measurement, with_gold: bool, has_logged_gold: bool = False
) -> Stage[Measured]:
    """Each metric is a stage of its own after the curve's, so that adding one trains nothing again.

    If the answers have gold's scores already, a budget keeps those that it would have paid for.
    """
    config, is_given = inputs.config, inputs.config.task == "curve" and bool(inputs.candidates)
    budget = (config.gold.budget, config.seed) if config.gold.budget else None
    if budget and isinstance(measured, Stage) and measured.points:  # now, and not after training
        check(budget[0], measured.size, measured.points, is_pool=isinstance(config.method, Pooled))
    if budget and (has_logged_gold or (is_given and inputs.candidates[0].gold_scores is not None)):
        measured, with_gold = LateScores("gold", measured, None, budget), False
    elif budget and config.gold.when == "after":  # also for best-of-n, whose pool is otherwise scored whole
        with_gold = True
    for column, scorer in (({"gold": inputs.ready_gold} if with_gold else {}) | inputs.metrics).items():
        member = measuring(inputs, scorer, "held_out") if config.task == "curve" and not is_given else scorer
        measured = LateScores(column, measured, member, budget if column == "gold" else None)
    assert isinstance(measured, Stage)
    return measured


class _Rescored(Stage[Measured]):
    _measured: Measurement
    _column = "gold"

    def product(self, folder: Path) -> Measured:
        return Measured.in_folder(folder)

    @property
    def size(self) -> int:
        return self._measured.size if isinstance(self._measured, Stage) else sum(1 for _ in self._measured.samples())

    def _write(self, job: Job, fields: Callable[[], Iterable[Row]], chances: np.ndarray | None) -> None:
        """`fields` has a row for each answer, or for each that has a chance."""
        measured, is_gold = job.read(self._measured), self._column == "gold"

        def completed() -> Iterator[Row]:
            own = iter(fields())
            for sample, chance in zip(
                measured.samples(), repeat(None) if chances is None else chances.tolist(), strict=False
            ):
                kept = {name: value for name, value in sample.items() if not name.startswith(f"{self._column}/")}
                if is_gold:
                    kept.pop(CHANCE, None)
                if chance is None:
                    yield kept | next(own)
                else:
                    yield kept | (
                        {"gold_raw": None, CHANCE: None} if np.isnan(chance) else next(own) | {CHANCE: chance}
                    )
            if next(own, None) is not None:
                raise ValueError(f"{self.name} has more scores than there are answers")

        curve = curve_of(completed(), measured.curve)
        write_measured(job.folder, curve, completed())
        if is_gold:
            log_points(job.log, curve.rows())


class LateScores(_Rescored):
    def __init__(
        self, column: str, measured: Measurement, scorer: Member | None, budget: tuple[int, int] | None
    ) -> None:
        """`budget` is a number of answers, and the seed that draws them."""
        self.name = self._column = column
        self._measured, self._scorer, self._budget = measured, scorer, budget
        self.description = {"measured": measured, "gold": scorer} | ({"budget": budget} if budget else {})
        self.needs_models = scorer is not None
        curve = measured.curve if isinstance(measured, Measured) else None
        is_unpaired = curve and curve.method == AUDIT and curve.prompts > curve.points[0].facts["prompts"]
        if is_unpaired and isinstance(scorer, JudgeRole) and scorer.is_pairwise:
            raise UserError(
                f"{scorer.name}.mode=pairwise needs the initial policy's answer to every prompt, and this log has "
                f"other prompts at other steps. Set {scorer.name}.mode=score."
            )

    def scorings(self) -> list[tuple[Any, int]]:
        return [(self._scorer, min(self.size, self._budget[0]) if self._budget else self.size)] if self._scorer else []

    def build(self, job: Job) -> Row:
        """It scores in the same batches as the meter, so that the scores round as they would have during the run."""
        measured, chances = job.read(self._measured), None
        if self._budget and len(answers := Answers.of(measured.samples(), measured.curve)) > self._budget[0]:
            chances = answers.chosen_for_gold(*self._budget)

        def chosen() -> Iterator[Row]:
            return measured.samples() if chances is None else compress(measured.samples(), ~np.isnan(chances))

        if self._scorer is None:
            self._write(job, lambda: ({"gold_raw": each["gold_raw"]} for each in chosen()), chances)
            return {}
        parts: Iterable[list[Group]]
        if measured.curve.axis == "step" and measured.curve.method != AUDIT:
            parts = (list(_groups(rows)) for _, rows in groupby(chosen(), lambda sample: sample["step"]))
        else:
            parts = in_parts(_groups(chosen()), lambda group: len(group.answers))
        scorer = scorer_of(job, self._scorer, _groups(measured.samples()))
        facts = score_parts(job, parts, sum(1 for _ in chosen()), scorer)
        scores = read_scores(job.folder)
        self._write(job, lambda: chain.from_iterable(each.as_fields(self._column) for each in scores), chances)
        return facts


class SheetScores(_Rescored):
    name, needs_models = "gold", False

    def __init__(self, measured: Measured, scores: dict[int, tuple[float, float | None]]) -> None:
        """`scores` has a chance and a score for some rows of the samples."""
        self._measured, self._scores = measured, dict(sorted(scores.items()))
        self.description = {"measured": measured, "sheet": keys.listed(list(self._scores.items()))}

    def build(self, job: Job) -> Row:
        chances = np.full(self.size, np.nan)
        chances[list(self._scores)] = [chance for chance, _ in self._scores.values()]
        blank = {"gold/missing": "it has no score on the sheet"}
        fields = [{"gold_raw": score} | (blank if score is None else {}) for _, score in self._scores.values()]
        self._write(job, fields.copy, chances)
        return {}


def _groups(samples: Iterable[Row]) -> Iterator[Group]:
    for prompt, group in groupby(samples, prompt_of_fields):
        rows = list(group)
        answers, finished, ids = ([row.get(name) for row in rows] for name in ("answer", "finished", "answer_ids"))
        yield Group(prompt, answers, None, finished, None if None in ids else ids)  # type: ignore[arg-type]
