"""Reading a prompt once for all of its answers: a pass over the prompts, then one that continues their cache."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache

from overopt.models.batches import attention_mask, padded, positions
from overopt.models.caches import FastPath, cache_name, context_of, has_plain_cache, may_pad_left, takes
from overopt.models.rope import steady_length

_WORTH_A_PASS = 0.85  # two calls must read no more than this share of the tokens that one would
_CACHED_PER_READ = 4  # so many tokens in the cache take about the memory of one that is being read


class Masked(Protocol):
    """Token ids, and which of them belong to an answer."""

    @property
    def ids(self) -> list[int]: ...
    @property
    def loss_mask(self) -> list[int]: ...


class ModelInputs(NamedTuple):
    """A model's inputs for what is left of each row, padded on the right."""

    inputs: dict[str, Any]
    starts: list[int]  # how many of each row's tokens are in the cache
    cached_sums: Tensor | float  # [rows, hidden], of those tokens' last hidden states


def can_share(model: Any) -> bool:
    """Whether prompts may be padded on the left, and their cache be continued."""
    is_decoder = not model.config.is_encoder_decoder
    return takes(model, FastPath.SHARED_PROMPTS, has_plain_cache(model) and may_pad_left(model) and is_decoder)


def whole_rows(model: Any, rows: Sequence[Masked], pad_id: int) -> dict[str, Any]:
    """A model's inputs, padded on the right."""
    ids, mask = padded([row.ids for row in rows], pad_id), attention_mask([row.ids for row in rows])
    counts_length = len(rows) > 1 and steady_length(model) < math.inf and may_pad_left(model)
    return {"input_ids": ids, "attention_mask": mask} | (
        {"position_ids": positions(ids, mask)} if counts_length else {}
    )


def read(model: Any, rows: Sequence[Masked], pad_id: int, share: bool) -> ModelInputs:
    """With `share`, and if it saves work, this reads the rows' distinct prompts."""
    heads = list(map(_head, rows))
    places = {head: place for place, head in enumerate(dict.fromkeys(heads))}
    tails = [row.ids[len(head) :] for row, head in zip(rows, heads, strict=True)]
    head, tail, longest = max(map(len, heads)), max(map(len, tails)), max(len(row.ids) for row in rows)
    pays = len(places) * head + len(rows) * tail <= _WORTH_A_PASS * len(rows) * longest
    if not (share and all(heads) and pays and head + tail <= context_of(model) and longest <= steady_length(model)):
        return ModelInputs(whole_rows(model, rows, pad_id) | {"use_cache": False}, [0] * len(rows), 0.0)
    cache = DynamicCache(config=model.config)
    cached = {cache_name(inspect.signature(model.forward).parameters): cache}
    mask = attention_mask(list(places), left=True)
    first = _inputs(padded(list(places), pad_id, left=True), mask) | cached
    sums = (model.base_model(**first).last_hidden_state * mask[..., None]).sum(1, dtype=torch.float32)
    index = torch.tensor([places[head] for head in heads], device=mask.device)
    cache.reorder_cache(index)
    inputs = _inputs(padded(tails, pad_id), torch.cat([mask[index], attention_mask(tails)], dim=1)) | cached
    return ModelInputs(inputs, list(map(len, heads)), sums[index])


def plan_batches(items: Sequence[Sequence[Masked]], tokens: int, share: bool) -> list[list[int]]:
    """Indices of items, each of one or more rows, in batches of like length that read at most `tokens` when padded.

    An item that is larger gets a batch of its own.
    """
    heads = [_head(rows[0]) if share else () for rows in items]
    longest = [max(len(row.ids) for row in rows) for rows in items]
    order = sorted(range(len(items)), key=lambda index: (len(heads[index]), heads[index], longest[index]), reverse=True)
    batches: list[list[int]] = []
    prompts = rows = head = tail = 0
    for index in order:
        own_rows, own_head = len(items[index]), len(heads[index])
        prompts += not batches or heads[index] != heads[batches[-1][-1]]
        rows, tail = rows + own_rows, max(tail, longest[index] - own_head)
        if not batches or max(prompts * head + rows * tail, rows * (head + tail) / _CACHED_PER_READ) > tokens:
            batches.append([])
            prompts, rows, head, tail = 1, own_rows, own_head, longest[index] - own_head
        batches[-1].append(index)
    return batches


def shared_length(row: Masked) -> int:
    return len(_head(row))


def _head(row: Masked) -> tuple[int, ...]:
    """The prompt but for its last token, whose output predicts the answer's first."""
    mask = row.loss_mask
    return tuple(row.ids[: max(0, (mask.index(1) if 1 in mask else len(mask)) - 1)])


def _inputs(ids: Tensor, mask: Tensor) -> dict[str, Any]:
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions(ids, mask), "use_cache": True}
