"""transformers' fused attention, on keys from which their common part has been taken."""

from typing import Any

from torch import Tensor, nn


def centre_attention() -> None:
    """For all models in this process, since some tell the kernel by its name.

    Softmax ignores a shift that all keys share, but rounding doesn't. Pythia's keys share so much that its attention
    logits reach 70,000, and in fp32 the fused kernel's gradient then comes out wrong by 70% or more.
    """
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def attend(module: nn.Module, query: Tensor, key: Tensor, *more: Any, **named: Any) -> Any:
        if query.shape[-2] > 1 or query.requires_grad:  # too dear for each sampled token: see caches.py
            key = key - key[..., :1, :].detach()
        return sdpa_attention_forward(module, query, key, *more, **named)

    AttentionInterface.register("sdpa", attend)
