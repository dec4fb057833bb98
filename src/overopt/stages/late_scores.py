"""Gold or a metric for answers that were measured earlier."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from overopt.base.files import Row
from overopt.data.records import prompt_of_fields
from overopt.reporting.result import Measured, log_points, write_measured
from overopt.stages.answers import Group, Member, in_parts, measuring, read_scores, score_parts, scorer_of
from overopt.stages.inputs import Inputs
from overopt.store.stage import Job, Stage


def late_scorers(inputs: Inputs) -> list[Member]:
    """Those that will read the curve's answers from its file. A gold for `later` may not even be on this machine."""
    is_after = inputs.config.gold.when == "after"
    return [*([inputs.ready_gold] if is_after else []), *inputs.metrics.values()]


def with_late_scores(inputs: Inputs, measured: Stage[Measured] | Measured, with_gold: bool) -> Stage[Measured]:
    """Each metric is a stage of its own after the curve's, so that adding one trains nothing again."""
    for column, scorer in (({"gold": inputs.ready_gold} if with_gold else {}) | inputs.metrics).items():
        is_sampled = inputs.config.task == "curve" and not inputs.candidates
        measured = LateScores(column, measured, measuring(inputs, scorer, "held_out") if is_sampled else scorer)
    assert isinstance(measured, Stage)
    return measured


class LateScores(Stage[Measured]):
    def __init__(self, column: str, measured: Stage[Measured] | Measured, scorer: Member) -> None:
        self.name, self._measured, self._scorer = column, measured, scorer
        self.description = {"measured": measured, "gold": scorer}

    @property
    def size(self) -> int:
        return self._measured.size if isinstance(self._measured, Stage) else sum(1 for _ in self._measured.samples())

    def scorings(self) -> list[tuple[Any, int]]:
        return [(self._scorer, self.size)]

    def build(self, job: Job) -> Row:
        """In the same parts as during a run: the same batches round in the same way."""
        measured = job.read(self._measured)
        parts: Iterable[list[Group]]
        if measured.curve.axis == "step":
            parts = (list(_groups(rows)) for _, rows in groupby(measured.samples(), lambda sample: sample["step"]))
        else:
            parts = in_parts(_groups(measured.samples()), lambda group: len(group.answers))
        total = sum(1 for _ in measured.samples())
        facts = score_parts(job, parts, total, scorer_of(job, self._scorer, _groups(measured.samples())))

        def completed() -> Iterator[Row]:
            fields = chain.from_iterable(scores.as_fields(self.name) for scores in read_scores(job.folder))
            for sample, own in zip(measured.samples(), fields, strict=True):
                yield {name: value for name, value in sample.items() if not name.startswith(f"{self.name}/")} | own

        curve = measured.curve.remeasured(completed())
        write_measured(job.folder, curve, completed())
        if self.name == "gold":
            log_points(job.log, curve.rows())
        return facts

    def product(self, folder: Path) -> Measured:
        return Measured.in_folder(folder)


def _groups(samples: Iterable[Row]) -> Iterator[Group]:
    for prompt, group in groupby(samples, prompt_of_fields):
        rows = list(group)
        answers, finished, ids = ([row.get(name) for row in rows] for name in ("answer", "finished", "answer_ids"))
        yield Group(prompt, answers, None, finished, None if None in ids else ids)  # type: ignore[arg-type]
