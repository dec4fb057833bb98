"""AlpacaFarm's weights, whether they are stored whole or as a difference from LLaMA.

The two have the same config and tensor names, so only their numbers tell them apart.
"""

import math

import torch
from torch import Tensor

from overopt.console import note
from overopt.errors import UserError
from overopt.models.published import CHECKSUM_FILE, checksum
from overopt.models.tensors import read_tensors
from overopt.sources import Source

_PREFIX = "backbone_model."
_TABLES = ("model.embed_tokens.weight", "lm_head.weight")
_LEAST_GAIN = 0.25  # a norm's gains start at 1 and fine-tuning hardly moves them, so their difference is near 0
_ROPE_BASE = 10_000


def recovered_weights(model: Source, backbone: Source) -> dict[str, Tensor]:
    """Named as in LLaMA, beside `reward_head`."""
    expected = checksum(model)
    weights = {name.removeprefix(_PREFIX): tensor for name, tensor in read_tensors(model)}
    gains = weights.get("model.norm.weight")
    looks_whole = gains is None or gains.mean() > _LEAST_GAIN
    if expected is None:
        if not looks_whole:
            raise UserError(
                f"{model.setting}: {model.path} looks like a weight difference, but has no {CHECKSUM_FILE} to check "
                "its recovery with.\nAdd that file from the repository that the weights came from."
            )
        return weights
    if looks_whole and _close(_total(weights), expected):  # recovered already, and the checksum was copied along
        return weights
    note(f"adding {backbone.path} to the weight difference {model.path}")
    _add_backbone(weights, backbone)
    if not _close(total := _total(weights), expected):
        raise UserError(
            f"{backbone.setting}: with {backbone.path} added, the weights of {model.path} sum to {total:.3f}, but "
            f"its {CHECKSUM_FILE} says {expected:.3f}.\n"
            + (
                f"They look recovered already. If they are, remove {CHECKSUM_FILE}."
                if looks_whole
                else "Name raw LLaMA-7B: not a fine-tuned, quantized or Llama 2 model, nor an early conversion."
            )
        )
    return weights


def _add_backbone(weights: dict[str, Tensor], backbone: Source) -> None:
    waiting = set(weights)
    for name, raw in read_tensors(backbone):
        if name not in weights:
            continue
        waiting.discard(name)
        if name in _TABLES and len(weights[name]) == len(raw) + 1:  # the row of [PAD]
            raw = torch.cat([raw, raw.mean(0, keepdim=True)])
        if raw.shape == weights[name].shape:
            weights[name] += raw
    # transformers used to save the rotary frequencies, so the checksum counts them. A newer LLaMA folder has none.
    for name in waiting:
        if name.endswith("rotary_emb.inv_freq"):
            count = len(weights[name])
            weights[name] += _ROPE_BASE ** -(torch.arange(count) / count)


def _total(weights: dict[str, Tensor]) -> float:
    return sum(float(tensor.sum()) for tensor in weights.values())


def _close(total: float, expected: float) -> bool:
    """AlpacaFarm's own tolerance, with a floor for sums that cancel."""
    return math.isclose(total, expected, rel_tol=1e-5, abs_tol=1e-3)
