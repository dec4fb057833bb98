"""The shortcuts that we may take around a model's own forward pass. `checks.py` finds out which are exact for it."""

from enum import Enum
from typing import Any


class FastPath(Enum):
    ATTENTION = "fused attention"
    PADDING = "batches of unequal rows"
    ANSWER_POSITIONS = "logits at answer positions only"
    STATES = "states without the output layer"
    CACHE = "a cache in sampling"
    SHARED_PROMPTS = "shared prompts"
    POOLING = "pooling outside the model"


def allow(model: Any, paths: set[FastPath] | frozenset[FastPath]) -> None:
    """Kept on the model, so that its copies take the same paths."""
    model.overopt_fast_paths = frozenset(paths)


def takes(model: Any, path: FastPath, unchecked: bool = True) -> bool:
    """`unchecked` is the answer for a model that we didn't load, as the library's callers bring them."""
    paths = getattr(model, "overopt_fast_paths", None)
    return unchecked if paths is None else path in paths
