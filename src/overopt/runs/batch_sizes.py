"""Batch sizes that fit the free memory, for those that the user left at `auto`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from overopt.base import ranks
from overopt.base.console import note
from overopt.base.errors import first_line
from overopt.base.halving import ROWS, TOKENS
from overopt.config import Config
from overopt.models.roles import Role
from overopt.runs.memory import Load, Shape, available
from overopt.store.stage import Stage
from overopt.training.settings import Sizes, Trainer, settle

_MOST_ON_GPU = {TOKENS: 16384, ROWS: 512}
_USED = 0.8  # of the free memory: the estimate is rough, and the allocator leaves gaps
_LEAST = 0.05  # of it, for the batches: below that, smaller ones cost much time and save little


def default_trainer(
    trainer: Trainer,
    model: Role | None,
    frozen: Sequence[Role] = (),
    *,
    length: int,
    samples: bool,
    trains: bool,
    lora_rank: int | None = None,
) -> Trainer:
    """The trainer that a run on one device would use, for work outside any stage. Call it before loading the models.

    The work trains `model` or samples from it, beside the `frozen` reference and scorers. `length` is the number of
    tokens in the longest prompt with its answer. The precision stays as it is.
    """
    trainer = settle(trainer, min(torch.cuda.device_count(), 1))
    load = Load(Shape.of(model) if model else None, tuple(map(Shape.of, frozen)), length, samples, trains, lora_rank)
    return trainer.with_sizes(fitting(load, trainer, available(trainer)))


def for_stage(config: Config, jobs: int, stage: Stage[Any], trainer: Trainer) -> Sizes:
    """All ranks call this, and get the sizes of the one with the least room. So many `jobs` share a device."""
    try:
        load = Load.of(stage, config)
    except Exception as error:  # a model's own code can raise anything. If it is broken, loading it will say so
        note(f"{stage.name}: no estimate of its memory, so the batch sizes are not fitted: {first_line(error)}")
        own = trainer.sizes
    else:
        own = fitting(load, trainer, available(trainer, jobs))
    of_ranks = ranks.gather(own)
    return {name: min(each[name] for each in of_ranks) for name in own if all(name in each for each in of_ranks)}


def fitting(load: Load, trainer: Trainer, room: float) -> Sizes:
    """The sizes that this work uses. As powers of two, they seldom change with what else is running."""
    if not (load.model or load.frozen):
        return {}
    spare = max(_USED * room - load.held(trainer), _LEAST * room)
    most = _MOST_ON_GPU if torch.cuda.is_available() else Trainer().sizes

    def largest(name: str, cost: Callable[[Trainer, int], float]) -> int:
        if not trainer.is_auto(name):
            return trainer.sizes[name]
        size = most[name]
        while cost(trainer, size) > max(spare, cost(trainer, 1)):
            size //= 2
        return size

    rows = {ROWS: largest(ROWS, load.in_sampling)} if load.samples else {}
    return {TOKENS: largest(TOKENS, load.in_a_pass)} | rows
