"""This process's place among the ranks. In one plain process every function here is trivial.

All ranks run the same code on the same global lists. Work is split and joined again inside `divided`, so
callers never see a rank's share.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Ranks may wait for another job to finish a shared stage. The launcher, not a timeout, notices a dead rank.
_TIMEOUT = timedelta(days=7)

_index = 0
_count = 1


def join(index: int, count: int, rendezvous: Path) -> None:
    import torch

    global _index, _count
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(index)
    torch.distributed.init_process_group(
        "nccl" if on_gpu else "gloo", rendezvous.as_uri(), _TIMEOUT, world_size=count, rank=index
    )
    _index, _count = index, count


def index() -> int:
    return _index


def count() -> int:
    return _count


def is_main() -> bool:
    return _index == 0


def gather(value: Item) -> list[Item]:
    """Every rank's value, in rank order, on every rank."""
    values = [value] * _count
    if _count > 1:
        import torch

        torch.distributed.all_gather_object(values, value)
    return values


def from_main(value: Item) -> Item:
    return gather(value)[0]


def shares(items: Sequence[Item]) -> list[Sequence[Item]]:
    """One run of consecutive items per rank. Some may be empty."""
    return [items[len(items) * rank // _count : len(items) * (rank + 1) // _count] for rank in range(_count)]


def divided(work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]) -> list[Result]:
    """`work(items)`, with each rank doing its share and all receiving the whole result."""
    share = shares(items)[_index]
    return [result for part in gather(work(share) if share else []) for result in part]
