"""A published reward checkpoint, rebuilt as a transformers sequence classifier."""

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from overopt.base.console import note
from overopt.base.errors import UserError, first_line
from overopt.base.files import read_json
from overopt.base.sources import Source
from overopt.models import published
from overopt.models.published import CHECKSUM_FILE, checksum
from overopt.models.roles import Role

# The output layer, and buffers that older versions of transformers saved.
_UNUSED = ("lm_head.weight", "embed_out.weight", ".inv_freq", ".attention.bias", ".attention.masked_bias")

_PREFIX = "backbone_model."
_TABLES = ("model.embed_tokens.weight", "lm_head.weight")
_LEAST_GAIN = 0.25  # a norm's gains start at 1 and fine-tuning hardly moves them, so their difference is near 0
_ROPE_BASE = 10_000


def load_published(role: Role, for_training: bool) -> Any:
    """For training the head loses its bias, which no preference depends on and transformers could not load back."""
    import transformers

    source, backbone, config = role.model, role.backbone, role.config
    published.check(source, backbone, role.name)
    if backbone:
        weights, head = recovered_weights(source, backbone), "reward_head"
        kind = transformers.LlamaForSequenceClassification
        if (table := weights.get("model.embed_tokens.weight")) is not None:
            config = config | {"vocab_size": len(table)}  # the backbone's may lack [PAD]
    else:
        weights, head = dict(read_tensors(source)), "out_proj"
        kind = transformers.GPTNeoXForSequenceClassification

    def misfit(problem: str) -> UserError:
        if backbone:
            return UserError(
                f"{backbone.setting}: {source.path} doesn't fit {backbone.path}: {problem}.\n"
                "Name the LLaMA that it was trained from, and check that its own files are complete."
            )
        return UserError(
            f"{source.setting}: {source.path} doesn't fit its config.json: {problem}.\nDownload or save it again."
        )

    weight, bias = (weights.pop(f"{head}.{part}", None) for part in ("weight", "bias"))
    if weight is None or bias is None:
        raise UserError(
            f"{source.setting}: {source.path} lacks {head}.weight or its bias. Name a trained reward model."
        )
    mean, std = published.mean_and_std(source)
    weights = {name: tensor for name, tensor in weights.items() if not name.endswith(_UNUSED)}
    try:  # the model takes over these tensors, so they are in memory once
        model, report = kind.from_pretrained(
            None,
            config=kind.config_class.from_dict(config),
            state_dict=weights | {"score.weight": weight / std},
            dtype=torch.float32,
            ignore_mismatched_sizes=True,  # reported below, by name
            output_loading_info=True,
        )
    except Exception as error:  # a config's validators raise types of their own
        raise misfit(first_line(error)) from error
    problems = [f"{name} has another shape" for name, *_ in sorted(report["mismatched_keys"])]
    problems += [f"{name} is missing" for name in sorted(report["missing_keys"])]
    problems += [f"{name} has no place" for name in sorted(report["unexpected_keys"])]
    if problems:
        raise misfit(problems[0])
    if not for_training:
        model.score.bias = nn.Parameter((bias - mean) / std)
    return model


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


def read_tensors(source: Source) -> Iterator[tuple[str, Tensor]]:
    """Each is an fp32 copy, so it may be changed in place, and only one shard is mapped at a time."""
    entry = source.weights_file()
    read = _safetensors if "safetensors" in entry else _pickled
    for file in _shards(source, entry):
        try:
            for name, tensor in read(file):
                yield name, tensor.to(torch.float32, copy=True)
        except Exception as error:  # each file format raises types of its own
            problem = first_line(error) if read is _safetensors else "it is damaged, or holds more than tensors"
            raise UserError(f"{source.setting}: can't read {file}: {problem}.\nDownload or save it again.") from error


def _shards(source: Source, entry: str) -> list[Path]:
    def fetched(name: str) -> Path:
        if (file := source.optional_file(name)) is None:
            raise UserError(f"{source.setting}: can't get {name} from {source.path}. Download the model again.")
        return file

    if not entry.endswith(".json"):
        return [fetched(entry)]
    try:
        names = {Path(name).name for name in read_json(fetched(entry))["weight_map"].values()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{source.setting}: {entry} of {source.path} is damaged. Download it again.") from error
    return [fetched(name) for name in sorted(names)]


def _safetensors(file: Path) -> Iterator[tuple[str, Tensor]]:
    from safetensors import safe_open

    with safe_open(file, "pt") as opened:
        for name in opened.offset_keys():
            yield name, opened.get_tensor(name)


def _pickled(file: Path) -> Iterator[tuple[str, Tensor]]:
    yield from torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file)).items()
