"""This process's place among the ranks. In one plain process every function here is trivial.

All ranks run the same code on the same global lists. Work is split and joined again inside `divided`, so
callers never see a rank's share.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Ranks may wait for another job to finish a shared stage. The launcher, not a timeout, notices a dead rank.
TIMEOUT = timedelta(days=7)
_DONE = -1

_index = 0
_count = 1
_idle_passes: list[Callable[[], object]] = []
_is_idling = False
_is_dividing = False
_meetings = 0
_listeners: list[Callable[[int], object]] = []


def take_place(index: int, count: int) -> None:
    global _index, _count
    _index, _count = index, count


def connect(store: Any) -> None:
    """Join the process group. `store` is one of torch's key-value stores."""
    import torch

    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    with _meeting():
        backend = "nccl" if on_gpu else "gloo"
        torch.distributed.init_process_group(backend, timeout=TIMEOUT, world_size=_count, rank=_index, store=store)


def count_meetings(tell: Callable[[int], object]) -> None:
    """`tell` gets a count that rises whenever this rank begins or ceases to wait for the others."""
    _listeners.append(tell)
    tell(_meetings)


@contextmanager
def _meeting() -> Iterator[None]:
    _count_up()
    try:
        yield
    finally:
        _count_up()


def _count_up() -> None:
    global _meetings
    _meetings += 1
    for tell in _listeners:
        tell(_meetings)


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

        with _meeting():
            torch.distributed.all_gather_object(values, value)
    return values


def add_up(tensors: Sequence[Any]) -> None:
    """Replace each tensor, in place, by its sum over the ranks."""
    if _count > 1:
        import torch

        with _meeting():
            for tensor in tensors:
                torch.distributed.all_reduce(tensor)


def from_main(value: Item) -> Item:
    return gather(value)[0]


def shares(items: Sequence[Item]) -> list[Sequence[Item]]:
    """One run of consecutive items per rank. Some may be empty."""
    return [items[len(items) * rank // _count : len(items) * (rank + 1) // _count] for rank in range(_count)]


def divided(work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]) -> list[Result]:
    """`work(items)`, with each rank doing its share and all receiving the whole result.

    Within such a share, the work is this rank's alone.
    """
    global _is_idling, _is_dividing
    if _is_dividing:
        return work(items) if items else []
    share, _is_dividing = shares(items)[_index], True
    try:
        results = work(share) if share else []
    finally:
        _is_dividing = False
    while _idle_passes and (wanted := max(gather(_DONE))) != _DONE:
        _is_idling = True
        _idle_passes[wanted]()
        _is_idling = False
    return [result for part in gather(results) for result in part]


def in_step(idle_pass: Callable[[], object]) -> Callable[[], None]:
    """For a partitioned model, whose every pass needs all ranks. Returns what to call before each one.

    A rank that is done with its share of a `divided` then answers with `idle_pass`, until the others are too.
    """
    number = len(_idle_passes)
    _idle_passes.append(idle_pass)

    def announce() -> None:
        if not _is_idling and set(gather(number)) - {number, _DONE}:
            raise RuntimeError("two partitioned models were run within one ranks.divided")

    return announce


def are_in_step() -> bool:
    return bool(_idle_passes)


def forget_models() -> None:
    _idle_passes.clear()
