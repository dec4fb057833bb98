"""Our attention inside transformers' models: on centred keys, and over tokens that we have laid out ourselves.

Softmax ignores a shift that all keys share, but rounding doesn't. Pythia's keys share so much that its attention
logits reach 70,000, and in fp32 the fused kernel's gradient then comes out wrong by 70% or more. So we subtract each
row's first key from all of its keys.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial, wraps
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_LAYOUT = "overopt_layout"  # the keyword that a model hands down to its attention
# Not cuDNN's, which builds a plan for each new shape, and ours hardly ever repeat.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Kernel(NamedTuple):
    """One layer's attention. Tensors are [rows, heads, tokens, size], and several queries may share a key head."""

    scale: float
    window: int | None
    cap: float | None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """Without a mask, each query sees the keys up to its own place."""
        rows, heads, tokens, _ = query.shape
        if tokens == 1 and mask is not None:  # a key head's queries pass for its tokens, so no key is copied
            query = query.reshape(rows, key.shape[1], -1, query.shape[-1])
        elif key.shape[1] < heads and (query.is_cuda or self.cap):  # on a GPU, not every fused kernel shares them
            key, value = (each.repeat_interleave(heads // each.shape[1], dim=1) for each in (key, value))
        if self.cap:
            assert mask is not None
            logits = self.cap * torch.tanh(query @ key.mT * (self.scale / self.cap)) + mask
            output = logits.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
        else:
            shares = key.shape[1] < query.shape[1]
            with sdpa_kernel(_BACKENDS) if query.is_cuda else nullcontext():
                output = scaled_dot_product_attention(
                    query, key, value, mask, is_causal=mask is None, scale=self.scale, enable_gqa=shares
                )
        return output.reshape(rows, heads, tokens, -1)

    def mask(self, positions: Tensor, length: int, dtype: torch.dtype) -> Tensor:
        """[…, queries, length], to add to the logits of queries at these positions, which are […, queries, 1]."""
        distances = positions - torch.arange(length, device=positions.device)
        is_hidden = (distances < 0) | (distances >= (self.window or length))
        return torch.zeros_like(distances, dtype=dtype).masked_fill_(is_hidden, -torch.inf)


class Layout(Protocol):
    """It knows which tokens of a pass, or of earlier ones, each token may see."""

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """From the model's [rows, heads, tokens, size] to [rows, tokens, heads, size]."""


def laid_out(layout: Layout, ids: Tensor, positions: Tensor) -> dict[str, Any]:
    """A model's inputs. A mask of four dimensions keeps transformers from making one."""
    no_mask = ids.new_ones((1, 1, 1, 1), dtype=torch.bool)
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": no_mask, "use_cache": False}
    return inputs | {_LAYOUT: (layout, no_mask)}


def centre_attention(model: nn.Module) -> None:
    """Make this model use our attention, and leave other models in the process alone.

    We don't register it under a name of our own, since some models' code checks for the names "sdpa" and "eager".
    """
    for module in model.modules():
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        if code and "ALL_ATTENTION_FUNCTIONS" in code.co_names:
            module.__class__ = _centring(type(module))  # type: ignore[arg-type]


@contextmanager
def replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """The module's hooks still run, including those with which ZeRO-3 gathers its weights."""
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


@cache
def _centring(kind: Any) -> Any:
    """A subclass that has our kernel in transformers' registry just for the time of its own pass."""

    @wraps(kind.forward)
    def forward(module: nn.Module, *inputs: Any, **named: Any) -> Any:
        given, before = named.pop(_LAYOUT, None), ALL_ATTENTION_FUNCTIONS._local_mapping
        ours = dict.fromkeys(("sdpa", "eager"), partial(_attend_in, *given)) if given else {"sdpa": _attend}
        ALL_ATTENTION_FUNCTIONS._local_mapping = before | ours
        try:
            return kind.forward(module, *inputs, **named)
        finally:
            ALL_ATTENTION_FUNCTIONS._local_mapping = before

    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})


def _attend(module: nn.Module, query: Tensor, key: Tensor, *more: Any, **named: Any) -> Any:
    if query.shape[-2] > 1 or query.requires_grad:  # in sampling, the cache does it once: see caches.py
        key = key - key[..., :1, :].detach()
    return sdpa_attention_forward(module, query, key, *more, **named)


def _attend_in(
    layout: Layout,
    no_mask: Tensor,
    _: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **__: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not no_mask:  # the check at load time then rules out every layout
        raise NotImplementedError("this attention makes a mask of its own")
    kernel = Kernel(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap)
    return layout.attend(kernel, query, key, value), None
