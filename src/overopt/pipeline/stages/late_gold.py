"""Gold scores for answers that were measured earlier."""

from collections.abc import Iterator
from itertools import groupby

from overopt.files import Row
from overopt.models.function_scorer import ScorerRole
from overopt.models.scorer import load_scorer
from overopt.pipeline.measured import Measured, log_points, write_measured
from overopt.pipeline.pools import prompt_of_fields
from overopt.pipeline.stage import Job


def add_gold(job: Job, measured: Measured, gold: ScorerRole) -> Row:
    """Step by step, as during a run: the same batches round in the same way."""
    scorer, scores = load_scorer(gold, job.trainer.micro_batch_tokens), []
    for _, samples in groupby(measured.samples(), lambda sample: sample.get("step")):
        scores += scorer.score([(prompt_of_fields(sample), sample["answer"]) for sample in samples])

    def completed() -> Iterator[Row]:
        return (sample | {"gold_raw": score} for sample, score in zip(measured.samples(), scores, strict=True))

    curve = measured.curve.remeasured(completed())
    write_measured(job.folder, curve, completed())
    log_points(job.log, curve.rows())
    return {"counts": {"texts for gold": scorer.tally}}
