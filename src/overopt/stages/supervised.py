"""What the stages that train on fixed examples share: encoding the records, and the loop over epochs."""

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from overopt.base.console import progress
from overopt.base.errors import UserError, at_step
from overopt.base.seeds import shuffled_batches
from overopt.data.records import Record
from overopt.models.roles import Role
from overopt.store.stage import Job
from overopt.text.encoder import Encoded
from overopt.text.examples import examples
from overopt.text.fitting import Tally, describe
from overopt.text.settings import Limits
from overopt.training.settings import Supervised, Trainer

if TYPE_CHECKING:
    from overopt.training.learner import Learner, Objective


def training_version(trainer: Trainer) -> int:
    """Version 2 sums micro-batches in fp32 under every trainer, which changes only the results in bf16."""
    return 2 if trainer.precision == "bf16" else 1


def encoded(
    records: Iterable[Record], role: Role, limits: Limits, subject: str, every_turn: bool = False
) -> tuple[list[list[Encoded]], Tally]:
    groups, tally = each_encoded(records, role, limits, subject, every_turn)
    return list(filter(None, groups)), tally


def each_encoded(
    records: Iterable[Record], role: Role, limits: Limits, subject: str, every_turn: bool = False
) -> tuple[list[list[Encoded]], Tally]:
    """A list of rows for each record, which is empty if the record was dropped."""
    tally = Tally()
    groups = list(examples(records, role.encoder, limits, tally, every_turn))
    if not any(groups):
        raise UserError(
            f"none of the {subject} is left: {describe(tally)}.\n"
            "Check data.min_length, data.max_length and data.overlong against task=lengths."
        )
    return groups, tally


def answer_lengths(pairs: Sequence[Sequence[Encoded]]) -> np.ndarray:
    return np.array([[side.answer_end - side.answer_start for side in pair] for pair in pairs])


def fit(
    job: Job,
    learner: "Learner[Any]",
    objective: "Objective[Any]",
    train: Sequence[Any],
    settings: Supervised,
    *,
    name: str,
    section: str,
    seed: int,
) -> None:
    """`name` is shown and seeds the order of the examples. The steps go into this `section` of the log."""
    job.resume.restore(learner.engine)
    steps, done = settings.epochs * math.ceil(len(train) / settings.batch_size), job.resume.facts.get("step", 0)
    batches = (
        (epoch, batch)
        for epoch in range(1, settings.epochs + 1)
        for batch in shuffled_batches(train, settings.batch_size, seed, name, epoch)
    )
    with progress(name, steps, "steps", done) as bar:
        for step, (epoch, batch) in islice(enumerate(batches, start=1), done, None):
            factor = 1 - (step - 1) / steps if settings.schedule == "linear" else 1
            with at_step(step, name):
                diagnostics = learner.update(objective, batch, factor)
            job.log(section, {"step": step, "epoch": epoch, "lr": settings.lr * factor} | diagnostics)
            bar.set_postfix(loss=f"{diagnostics['loss']:.3f}", refresh=False)
            bar.update()
            job.resume.reached({"step": step}.copy, learner.engine)
