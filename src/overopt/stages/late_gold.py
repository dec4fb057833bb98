"""Gold scores for answers that were measured earlier."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby

from overopt.base.files import Row
from overopt.data.records import prompt_of_fields
from overopt.reporting.measured import Measured, log_points, write_measured
from overopt.scorers.function import ScorerRole
from overopt.stages.answers import in_parts, score_parts
from overopt.stages.pools import Group, read_scores
from overopt.store.stage import Job


def add_gold(job: Job, measured: Measured, gold: ScorerRole) -> Row:
    """In the same parts as during a run: the same batches round in the same way."""
    parts: Iterable[list[Group]]
    if measured.curve.axis == "step":
        parts = (list(_groups(samples)) for _, samples in groupby(measured.samples(), lambda sample: sample["step"]))
    else:
        parts = in_parts(_groups(measured.samples()), lambda group: len(group.answers))
    facts = score_parts(job, parts, sum(1 for _ in measured.samples()), gold)

    def completed() -> Iterator[Row]:
        scores = chain.from_iterable(read_scores(job.folder))
        return (sample | {"gold_raw": score} for sample, score in zip(measured.samples(), scores, strict=True))

    curve = measured.curve.remeasured(completed())
    write_measured(job.folder, curve, completed())
    log_points(job.log, curve.rows())
    return facts


def _groups(samples: Iterable[Row]) -> Iterator[Group]:
    for prompt, answers in groupby(samples, prompt_of_fields):
        yield Group(prompt, [sample["answer"] for sample in answers])
