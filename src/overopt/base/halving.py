"""Work that runs out of memory is tried again in batches of half the size, which changes only its rounding.

A size that was halved stays so for the rest of the stage.
"""

import gc
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from overopt.base import ranks
from overopt.base.console import note_from_any_rank
from overopt.base.errors import is_out_of_memory

Result = TypeVar("Result")

TOKENS, ROWS = "micro_batch_tokens", "sampling_batch_size"  # the trainer's settings

_halvings: Counter[str] = Counter()


def within_memory(setting: str, size: int, work: Callable[[int], Result]) -> Result:
    """`work` with a batch size of at most `size`. It must leave nothing behind if it fails, and wait for no rank."""
    while True:
        try:
            return work(halved(setting, size))
        except Exception as error:
            if not is_out_of_memory(error) or halved(setting, size) == 1:
                raise
        gc.collect()  # only now, since the error held on to the tensors
        _halvings[setting] += 1
        note_from_any_rank(f"warning: out of memory. Going on with trainer.{setting}={halved(setting, size)}.")


def in_passes(size: int, work: Callable[[int], Result], setting: str = TOKENS) -> Result:
    """`within_memory` for passes without a gradient. A partitioned model's passes need all ranks and aren't retried."""
    return work(halved(setting, size)) if ranks.are_in_step() else within_memory(setting, size, work)


def halved(setting: str, size: int) -> int:
    return max(1, size >> _halvings[setting])


def forget_halvings() -> None:
    _halvings.clear()
