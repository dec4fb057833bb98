"""Lists of ids into padded tensors of bounded size."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from overopt.models.loading import device

Item = TypeVar("Item")
Result = TypeVar("Result")


def padded(rows: Sequence[Sequence[int]], fill: int = 0, left: bool = False) -> Tensor:
    table = np.full((len(rows), max(map(len, rows))), fill, dtype=np.int64)
    for target, row in zip(table, rows, strict=True):
        start = len(target) - len(row) if left else 0
        target[start : start + len(row)] = row
    return torch.from_numpy(table).to(device())


def indices(parts: Sequence[Sequence[int] | np.ndarray]) -> Tensor:
    """End to end, on the device."""
    return torch.from_numpy(np.concatenate(parts).astype(np.int64)).to(device())


def attention_mask(rows: Sequence[Sequence[int]], left: bool = False) -> Tensor:
    return padded([[1] * len(row) for row in rows], left=left)


def positions(ids: Tensor, mask: Tensor) -> Tensor:
    """Of `ids`, which are the last tokens that `mask` covers. Padding doesn't count."""
    return (mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]


def in_batches(
    work: Callable[[list[Item]], Sequence[Result]], items: Sequence[Item], batches: Sequence[Sequence[int]]
) -> list[Result]:
    """`work` on each batch of indices, with the results back in the items' order."""
    results: dict[int, Result] = {}
    for batch in batches:
        results.update(zip(batch, work([items[index] for index in batch]), strict=True))
    return [results[index] for index in range(len(items))]
