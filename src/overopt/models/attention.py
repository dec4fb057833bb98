"""transformers' fused attention, on keys from which their common part has been taken.

Softmax ignores a shift that all keys share, but rounding doesn't. Pythia's keys share so much that its attention
logits reach 70,000, and in fp32 the fused kernel's gradient then comes out wrong by 70% or more.
"""

import inspect
from functools import cache, wraps
from typing import Any

from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


def centre_attention(model: nn.Module) -> None:
    """Some models tell the kernel by its name, so it must stay `sdpa`. Other models in the process keep theirs."""
    for module in model.modules():
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        if code and "ALL_ATTENTION_FUNCTIONS" in code.co_names:
            module.__class__ = _centring(type(module))  # type: ignore[arg-type]


@cache
def _centring(kind: Any) -> Any:
    """A subclass that has our kernel in transformers' registry just for the time of its own pass."""

    @wraps(kind.forward)
    def forward(module: nn.Module, *inputs: Any, **named: Any) -> Any:
        overridden = ALL_ATTENTION_FUNCTIONS._local_mapping
        before, overridden["sdpa"] = overridden.get("sdpa"), _attend
        try:
            return kind.forward(module, *inputs, **named)
        finally:
            overridden.pop("sdpa", None)
            if before not in (None, _attend):
                overridden["sdpa"] = before

    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})


def _attend(module: nn.Module, query: Tensor, key: Tensor, *more: Any, **named: Any) -> Any:
    if query.shape[-2] > 1 or query.requires_grad:  # too dear for each sampled token: see caches.py
        key = key - key[..., :1, :].detach()
    return sdpa_attention_forward(module, query, key, *more, **named)
