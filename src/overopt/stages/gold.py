"""Gold scores for answers that were measured earlier."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path

from overopt.base.files import Row
from overopt.data.records import prompt_of_fields
from overopt.reporting.result import Measured, log_points, write_measured
from overopt.stages.answers import Group, in_parts, read_scores, score_parts
from overopt.stages.inputs import Inputs
from overopt.store.stage import Job, Stage


class LateGold(Stage[Measured]):
    name = "gold"

    def __init__(self, inputs: Inputs, measured: Stage[Measured] | Measured) -> None:
        self._measured, self.gold = measured, inputs.ready_gold
        self.description = {"measured": measured, "gold": self.gold}

    def build(self, job: Job) -> Row:
        """In the same parts as during a run: the same batches round in the same way."""
        measured = job.read(self._measured)
        parts: Iterable[list[Group]]
        if measured.curve.axis == "step":
            parts = (list(_groups(rows)) for _, rows in groupby(measured.samples(), lambda sample: sample["step"]))
        else:
            parts = in_parts(_groups(measured.samples()), lambda group: len(group.answers))
        facts = score_parts(job, parts, sum(1 for _ in measured.samples()), self.gold)

        def completed() -> Iterator[Row]:
            scores = chain.from_iterable(read_scores(job.folder))
            return (sample | {"gold_raw": score} for sample, score in zip(measured.samples(), scores, strict=True))

        curve = measured.curve.remeasured(completed())
        write_measured(job.folder, curve, completed())
        log_points(job.log, curve.rows())
        return facts

    def product(self, folder: Path) -> Measured:
        return Measured.in_folder(folder)


def _groups(samples: Iterable[Row]) -> Iterator[Group]:
    for prompt, answers in groupby(samples, prompt_of_fields):
        yield Group(prompt, [sample["answer"] for sample in answers])
