"""Passes without padding: rows lie end to end, and what they begin with in common is read once.

Rows in sorted order share the most with their neighbours, so a row adds only what follows its common beginning with
the one before. That covers a prompt with several answers, and a system prompt with several questions. It is one call
of the model whatever the rows are, as ZeRO and gradient checkpointing need.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from overopt.models.attention import Kernel, laid_out
from overopt.models.batches import attention_mask, indices, padded, positions
from overopt.models.caches import FastPath, may_pad_left, takes
from overopt.models.loading import device
from overopt.models.rope import steady_length

_SEEN_PER_READ = 4  # so many tokens that are only attended to take about the memory of one that is read
_CALL = {"cpu": 1 << 12, "cuda": 1 << 20}  # a call of the kernel takes as long as so many pairs of query and key
_GATHER = 16  # and gathering a key as long as so many queries


class Masked(Protocol):
    """Token ids, and which of them belong to an answer."""

    @property
    def ids(self) -> list[int]: ...
    @property
    def loss_mask(self) -> list[int]: ...


class Pass(NamedTuple):
    inputs: dict[str, Any]  # the model's
    places: list[np.ndarray]  # of each row's tokens among the model's flattened states


def packing_limit(model: Any) -> float:
    """The longest row that may be packed, or 0. Longer rows have their own rotary frequencies, and share nothing."""
    return steady_length(model) if takes(model, FastPath.PACKING, unchecked=False) else 0


def pass_over(model: Any, rows: Sequence[list[int]], pad_id: int, needs_last: bool = True) -> Pass:
    """Packed if the model and the rows allow it, and else padded.

    Unless the caller `needs_last`, a packed pass leaves out each row's last token.
    """
    if max(map(len, rows)) > packing_limit(model):
        return padded_pass(model, rows, pad_id)
    layout = Packed(rows if needs_last else [row[:-1] or row for row in rows])
    return Pass(laid_out(layout, layout.ids, layout.positions), layout.places)


def padded_pass(model: Any, rows: Sequence[list[int]], pad_id: int) -> Pass:
    """The rows side by side, padded on the right."""
    ids, mask = padded(rows, pad_id), attention_mask(rows)
    inputs = {"input_ids": ids, "attention_mask": mask}
    if len(rows) > 1 and steady_length(model) < math.inf and may_pad_left(model):
        inputs["position_ids"] = positions(ids, mask)
    return Pass(inputs, [number * ids.shape[1] + np.arange(len(row)) for number, row in enumerate(rows)])


class _Stretch(NamedTuple):
    """The tokens that one row adds."""

    start: int
    places: np.ndarray  # of the whole row


@dataclass
class _Block:
    """Stretches that attend in one call, as rows with queries at the positions from `start` to `end`."""

    start: int
    end: int
    stretches: list[_Stretch]
    tokens: int  # of their whole rows
    masks: dict[Kernel, Tensor] = field(default_factory=dict)

    @property
    def cost(self) -> int:
        return len(self.stretches) * self.end * (self.end - self.start + _GATHER) + _CALL[device().type]

    def joined(self, other: "_Block") -> "_Block | None":
        """Unless that is slower, or more than half padding."""
        start, end = min(self.start, other.start), max(self.end, other.end)
        both = _Block(start, end, self.stretches + other.stretches, self.tokens + other.tokens)
        return both if both.cost <= self.cost + other.cost and len(both.stretches) * end <= 2 * both.tokens else None

    def attend(self, kernel: Kernel, *gathered: Tensor) -> Tensor:
        query, key, value = (each.unflatten(0, (len(self.stretches), -1)).transpose(1, 2) for each in gathered)
        if not kernel.cap:  # a cap would notice the shift
            key = key - key[..., :1, :].detach()
        if kernel not in self.masks and (self.start or kernel.cap or self.end > (kernel.window or math.inf)):
            own = torch.arange(self.start, self.end, device=query.device)
            self.masks[kernel] = kernel.mask(own[:, None], self.end, query.dtype)
        return kernel(query, key, value, self.masks.get(kernel)).transpose(1, 2).flatten(0, 1)


class Packed:
    """A layout. Only attention sees rows, which it gathers in blocks of like shape."""

    def __init__(self, rows: Sequence[list[int]]) -> None:
        self.places = [np.zeros(0, np.int64)] * len(rows)
        ids: list[int] = []
        stretches, before = [], 0
        for rank, number in enumerate(sorted(range(len(rows)), key=rows.__getitem__)):
            row = rows[number]
            start = _in_common(rows[before], row) if rank else 0
            self.places[number] = np.append(self.places[before][:start], len(ids) + np.arange(len(row) - start))
            stretches += [_Stretch(start, self.places[number])] * (start < len(row))
            ids += row[start:]
            before = number
        self.ids = padded([ids])
        self.positions = indices([np.arange(start, len(places)) for start, places in stretches])[None]
        self._blocks = _blocks(stretches)
        queries, keys, outputs, done = [], [], np.zeros(len(ids), np.int64), 0
        for block in self._blocks:
            for start, places in block.stretches:
                keys.append(places.take(np.arange(block.end), mode="clip"))  # no real query sees past its row's end
                queries.append(keys[-1][block.start :])
                outputs[places[start:]] = done - block.start + np.arange(start, len(places))
                done += block.end - block.start
        self._queries, self._keys, self._outputs = indices(queries), indices(keys), indices([outputs])

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        asking = [len(block.stretches) * (block.end - block.start) for block in self._blocks]
        seen = [len(block.stretches) * block.end for block in self._blocks]
        parts = ((query, self._queries, asking), (key, self._keys, seen), (value, self._keys, seen))
        gathered = (_gathered(tensor[0].transpose(0, 1), index).split(sizes) for tensor, index, sizes in parts)
        outputs = [block.attend(kernel, *own) for block, *own in zip(self._blocks, *gathered, strict=True)]
        return torch.cat(outputs).index_select(0, self._outputs)[None]


def _gathered(tokens: Tensor, index: Tensor) -> Tensor:
    """A shared token's gradient is a sum over hundreds of rows, which a GPU would add up in the tokens' precision."""
    return (tokens.float() if tokens.requires_grad else tokens).index_select(0, index).to(tokens.dtype)


def _blocks(stretches: list[_Stretch]) -> list[_Block]:
    blocks: list[_Block] = []
    for each in sorted(stretches, key=lambda each: ((len(each.places) - each.start).bit_length(), len(each.places))):
        alone = _Block(each.start, len(each.places), [each], len(each.places))
        if blocks and (both := blocks[-1].joined(alone)):
            blocks[-1] = both
        else:
            blocks.append(alone)
    return blocks


def plan_batches(items: Sequence[Sequence[list[int]]], tokens: int, *models: Any) -> list[list[int]]:
    """Indices of items, each of one or more rows, in batches of which each model reads at most `tokens`.

    An item that is larger gets a batch of its own, and so does each for a model that can't be padded.
    """
    if not all(takes(model, FastPath.PADDING) for model in models):
        tokens = 1
    limit = min(map(packing_limit, models))
    longest = [max(map(len, rows)) for rows in items]
    short = [index for index, length in enumerate(longest) if length <= limit]
    batches: list[list[int]] = []
    rows = width = 0
    for index in sorted(set(range(len(items))) - set(short), key=lambda index: -longest[index]):
        rows += len(items[index])
        if not batches or rows * width > tokens:
            batches.append([])
            rows, width = len(items[index]), longest[index]
        batches[-1].append(index)
    return batches + _packed_batches(items, sorted(short, key=lambda index: min(items[index])), tokens)


def _packed_batches(items: Sequence[Sequence[list[int]]], order: list[int], tokens: int) -> list[list[int]]:
    batches: list[list[int]] = []
    read = seen = 0
    before: list[int] = []
    for index in order:
        rows = sorted(items[index])
        whole = sum(map(len, rows))
        alone = whole - sum(map(_in_common, rows, rows[1:]))
        read, seen = read + alone - _in_common(before, rows[0]), seen + whole
        if not batches or max(read, seen / _SEEN_PER_READ) > tokens:
            batches.append([])
            read, seen = alone, whole
        batches[-1].append(index)
        before = rows[0]
    return batches


def _in_common(one: list[int], other: list[int]) -> int:
    """How many tokens they begin with alike."""
    differing = (place for place, (own, its) in enumerate(zip(one, other, strict=False)) if own != its)
    return next(differing, min(len(one), len(other)))
