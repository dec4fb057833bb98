"""Independent random streams, named by what they are for."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

Example = TypeVar("Example")


def derive(*name: int | str) -> int:
    """A seed that depends on the name alone, such as `(seed, "rollout", step)`, and on no earlier draw."""
    return int.from_bytes(hashlib.sha256(repr(name).encode()).digest()[:8]) >> 1


def generator(*name: int | str) -> np.random.Generator:
    return np.random.default_rng(derive(*name))


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Around library code that draws from the global generators, as each new torch layer does."""
    import torch

    of_python, of_numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
        try:
            yield
        finally:
            random.setstate(of_python)
            np.random.set_state(of_numpy)


def shuffled_batches(examples: Sequence[Example], size: int, *stream: int | str) -> Iterator[list[Example]]:
    order = generator(*stream).permutation(len(examples))
    for start in range(0, len(order), size):
        yield [examples[index] for index in order[start : start + size]]


def cycled(examples: Sequence[Example], draws: range, *stream: int | str) -> list[Example]:
    """The examples at the positions `draws` of an endless stream, which shuffles them anew for each pass."""
    size = len(examples)
    passes = range(draws[0] // size, draws[-1] // size + 1)
    orders = {number: generator(*stream, "order", number).permutation(size) for number in passes}
    return [examples[orders[draw // size][draw % size]] for draw in draws]
