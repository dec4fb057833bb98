"""Rotary embeddings whose frequencies depend on the length of what is read: `longrope` and `dynamic`.

transformers takes that length from a batch's longest row, and a few tokens never show it. Here each row has its own.
"""

import math
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from overopt.models.formats import length_dependent_ropes


def steady_length(model: Any) -> float:
    """Up to so many tokens, the frequencies are those of a short row."""
    return min((limit for _, limit in _ropes(model)), default=math.inf)


def changes_at(model: Any, lengths: Tensor) -> bool:
    """Whether a row that has just grown to its length has other frequencies now, which its cached keys lack."""
    return any(
        bool((lengths > limit if kind == "dynamic" else lengths == limit + 1).any()) for kind, limit in _ropes(model)
    )


def separate_rows(model: Any) -> None:
    """From now on a row's frequencies follow from its own position ids."""
    if (limit := steady_length(model)) < math.inf:
        for module in _rotary_modules(model):
            module.overopt_steady_length = limit
            module.forward = MethodType(_row_by_row, module)


def mixes_rows(model: Any) -> bool:
    """A model's own code may compute the frequencies where we can't reach them."""
    context = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None) or math.inf
    return steady_length(model) < context and not _rotary_modules(model)


def _ropes(model: Any) -> list[tuple[str, float]]:
    return length_dependent_ropes(vars(model.config.get_text_config(decoder=True)))


def _rotary_modules(model: Any) -> list[Any]:
    return [
        module
        for module in model.modules()
        if type(module).__module__.startswith("transformers.") and hasattr(module, "rope_type")
    ]


def _row_by_row(module: Any, states: Tensor, position_ids: Tensor, *more: Any, **named: Any) -> Any:
    def forward(positions: Tensor) -> Any:
        return type(module).forward(module, states, positions, *more, **named)

    if position_ids.max() < module.overopt_steady_length:
        return forward(position_ids)
    rows = []
    for positions in position_ids.split(1, dim=-2):
        rows.append(forward(positions))
        forward(torch.zeros_like(positions[..., :1]))  # `dynamic` keeps its frequencies until it sees a short row
    if isinstance(rows[0], Tensor):
        return torch.cat(rows)
    return tuple(torch.cat(parts, dim=-3) for parts in zip(*rows, strict=True))
