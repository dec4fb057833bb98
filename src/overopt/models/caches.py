"""The fast paths that a model allows, and its cache of the tokens that it has read.

`checks.py` finds out which fast paths are exact for a model.
"""

import copy
import inspect
import math
from collections.abc import Container
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from overopt.models.rope import steady_length


class FastPath(Enum):
    ATTENTION = "fused attention"
    PADDING = "batches of unequal rows"
    ANSWER_POSITIONS = "logits at answer positions only"
    STATES = "states without the output layer"
    CACHE = "a cache in sampling"
    UNEQUAL_PROMPTS = "sampling from prompts of unequal length together"
    PACKING = "packed rows that share their prompts"
    SLOTS = "sampling in slots"
    BLOCKS = "logits in blocks"
    POOLING = "pooling outside the model"


def allow(model: Any, paths: set[FastPath] | frozenset[FastPath]) -> None:
    """Kept on the model, so that its copies take the same paths."""
    model.overopt_fast_paths = frozenset(paths)


def takes(model: Any, path: FastPath, unchecked: bool = True) -> bool:
    """`unchecked` is the answer for a model that we didn't load, as the library's callers bring them."""
    paths = getattr(model, "overopt_fast_paths", None)
    return unchecked if paths is None else path in paths


def cache_name(names: Container[str]) -> str:
    return "cache" if "cache" in names else "past_key_values"  # renamed in transformers 5.27


def has_plain_cache(model: Any) -> bool:
    """Whether our sampling loop may keep a cache for it."""
    return takes(model, FastPath.CACHE, unchecked=has_common_cache(model) and steady_length(model) == math.inf)


def takes_unequal_prompts(model: Any) -> bool:
    """Whether they may be padded on the left, and their cache be continued."""
    is_usual = has_plain_cache(model) and may_pad_left(model) and not model.config.is_encoder_decoder
    return takes(model, FastPath.UNEQUAL_PROMPTS, unchecked=is_usual)


def accepts_cache(model: Any) -> bool:
    accepted = inspect.signature(model.forward).parameters
    return cache_name(accepted) in accepted and "cache_position" not in accepted  # older remote code


def has_common_cache(model: Any) -> bool:
    """Whether its cache holds only keys and values, and no recurrent state."""
    layers = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or []
    return accepts_cache(model) and set(layers) <= {"full_attention", "sliding_attention"}


def may_pad_left(model: Any) -> bool:
    """Only if it takes position ids: padding would shift the positions of a model that counts them itself."""
    return "position_ids" in inspect.signature(model.forward).parameters


def context_of(model: Any) -> float:
    """The most positions that it can read. Some models count padding towards them."""
    return getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None) or math.inf


def centres_keys(model: Any) -> bool:
    """Whether we subtract each row's first key from its cached keys too (see attention.py). Only Pythia needs that.

    It would be wrong for a model that caps its attention logits. In half precision it gains nothing, and would only
    round differently from `generate`.
    """
    return (model.config.model_type, model.dtype) == ("gpt_neox", torch.float32)


def selected(model: Any, cache: Any, rows: Tensor, room: int) -> Any:
    """A cache of these rows, for `room` more tokens. The original stays as it is."""
    if not hasattr(cache, "layers") or any(type(layer) is not DynamicLayer for layer in cache.layers):
        chosen = copy.deepcopy(cache)
        chosen.reorder_cache(rows)
        return chosen
    roomy = _CentredLayer if centres_keys(model) else _RoomyLayer
    chosen = copy.copy(cache)
    chosen.layers = [roomy(layer, rows, room) if layer.is_initialized else layer for layer in cache.layers]
    return chosen


class Uncached:
    """Stands in for the cache of a model that has none we know: it keeps the tokens, to be read all over again."""

    ids: Tensor | None = None

    def extended(self, ids: Tensor) -> Tensor:
        self.ids = ids if self.ids is None else torch.cat([self.ids, ids], dim=1)
        return self.ids

    def reorder_cache(self, rows: Tensor) -> None:
        assert self.ids is not None
        self.ids = self.ids[rows]


class _RoomyLayer(DynamicLayer):  # type: ignore[misc]
    """It writes each new token in place, where its parent class would copy all the earlier ones."""

    def __init__(self, layer: Any, rows: Tensor, room: int) -> None:
        self.__dict__.update(vars(layer))
        self._space = [torch.nn.functional.pad(own, (0, 0, 0, room))[rows] for own in (layer.keys, layer.values)]
        self._show(layer.keys.shape[-2])

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, end = self._length, self._length + keys.shape[-2]
        for space, new in zip(self._space, (keys, values), strict=True):
            space[..., start:end, :] = new
        return self._show(end)

    def reorder_cache(self, rows: Tensor) -> None:
        self._space = [space[rows] for space in self._space]
        self._show(self._length)

    def _show(self, length: int) -> tuple[Tensor, Tensor]:
        self._length = length
        self.keys, self.values = (space[..., :length, :] for space in self._space)
        return self.keys, self.values


class _CentredLayer(_RoomyLayer):
    """It subtracts each row's first key from all of its keys."""

    def __init__(self, layer: Any, rows: Tensor, room: int) -> None:
        super().__init__(layer, rows, room)
        self._first = self.keys[..., :1, :].clone()
        self.keys -= self._first

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return super().update(keys - self._first, values)

    def reorder_cache(self, rows: Tensor) -> None:
        super().reorder_cache(rows)
        self._first = self._first[rows]
