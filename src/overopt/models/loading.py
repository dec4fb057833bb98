"""Weights in and out of transformers folders."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from overopt.base import ranks, seeds
from overopt.base.errors import UserError
from overopt.base.files import read_json, write_json
from overopt.base.seeds import keeping_random_state
from overopt.base.sources import Source
from overopt.models import formats, rope
from overopt.models.adapters import apply_adapter, merged_weights
from overopt.models.attention import centre_attention
from overopt.models.published import is_published
from overopt.models.published_weights import load_published
from overopt.models.roles import Role
from overopt.text.vocabulary import Vocabulary

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def language_model_class(source: Source, keep_wrapper: bool = False) -> Any:
    """A multimodal model that transformers doesn't offer as a language model is loaded whole, and given text alone."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.models.auto import modeling_auto

    kind = source.config.get("model_type")
    is_offered = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not keep_wrapper
    is_wrapper = kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    is_offered |= source.trust_remote_code and "AutoModelForCausalLM" in (source.config.get("auto_map") or {})
    return AutoModelForImageTextToText if is_wrapper and not is_offered else AutoModelForCausalLM


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers draws bars for the quick work on weights, and reports a new reward head as an alarm."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda bar, inputs, named: bar(*inputs, **named | {"disable": True}))
    logging.set_verbosity(verbosity if "TRANSFORMERS_VERBOSITY" in os.environ else logging.ERROR)
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)


@_quietly()
@keeping_random_state()
def load_model(
    role: Role, auto_class: Any, dtype: torch.dtype | None, head_seed: int | None = None, **options: Any
) -> Any:
    """The model on this rank's device, with dropout off and a row for every token. Without a `dtype` its weights
    stay as they are stored, mapped from their files.

    Only a head that is about to be trained may be missing from the checkpoint: it is drawn from `head_seed`.
    """
    if role.readout is not None and is_published(role.model):
        model = load_published(role, for_training=head_seed is not None)
    elif formats.is_adapter(role.model):
        model = _load_adapted(role, auto_class, dtype, head_seed, options)
    else:
        model = _load_standard(role, role.model, auto_class, dtype, head_seed, options)
    grow_embeddings(model, role.encoder.vocabulary)
    rope.separate_rows(model)
    centre_attention(model)
    if dtype is None:
        return model.eval()
    for parameter in model.parameters():  # not the buffers: rotary frequencies need fp32
        parameter.data = parameter.data.to(dtype)
    return model.to(device()).eval()


def _load_adapted(
    role: Role, auto_class: Any, dtype: torch.dtype | None, head_seed: int | None, options: dict[str, Any]
) -> Any:
    """To be trained, it becomes an ordinary model."""
    assert role.backbone is not None
    role.model.weights_file()
    labels = len(formats.label_names(role.config))
    if options.get("num_labels", labels) != labels:
        raise UserError(
            f"{role.model.setting}: {role.model.path} has {labels} labels, and training needs one.\n"
            f"Use it as it is with {role.name}.train=false, or name the model under it."
        )
    dtype = dtype if head_seed is None else torch.float32
    options = options | {"num_labels": labels, "ignore_mismatched_sizes": True}
    model = _load_standard(role, role.backbone, auto_class, dtype, None, options)
    if dtype is None:  # or the adapter's head would be rounded to the dtype that the rest is stored in
        for parameter in set(model.parameters()) - set(model.base_model.parameters()):
            parameter.data = parameter.data.float()
    grow_embeddings(model, role.encoder.vocabulary)
    model = apply_adapter(model, role.model, role.backbone, f"{role.name}.backbone.path", dtype == torch.float32)
    return model.requires_grad_(True)


def _load_standard(
    role: Role,
    source: Source,
    auto_class: Any,
    dtype: torch.dtype | None,
    head_seed: int | None,
    options: dict[str, Any],
) -> Any:
    formats.check_loadable(source)
    safetensors = None if source.allow_pickle else True
    options = _needed_options(role, source) | options
    model, report = source.load(
        auto_class, dtype=dtype or "auto", use_safetensors=safetensors, output_loading_info=True, **options
    )
    _check_unquantized(model, source, report["unexpected_keys"])
    missing, reshaped = set(report["missing_keys"]), {name for name, *_ in report["mismatched_keys"]}
    for name, parameter in _unread_by_text(model).items():
        parameter.requires_grad_(False)
        if name in missing:  # a checkpoint of the language model alone
            missing.remove(name)
            parameter.data.zero_()
    if head_seed is not None:
        head = {name for name in missing if not name.startswith(model.base_model_prefix) or "pooler" in name}
        for name in head | reshaped:
            _draw(model.get_parameter(name), seeds.generator(head_seed, name))
        missing -= head
    elif source is role.backbone:
        missing = (missing | reshaped) - set(formats.adapter_tensors(role.model))
    if missing:
        raise UserError(
            f"{role.model.setting}: {role.model.path} has no weights for {min(missing)}, which would be random.\n"
            f"Name a model that was trained as a {'language' if role.readout is None else 'reward'} model."
        )
    return model


def _needed_options(role: Role, source: Source) -> dict[str, Any]:
    """What `from_pretrained` must be told, if it is to give the model that was saved."""
    options: dict[str, Any] = {}
    if formats.caps_attention(source.config):  # the fused kernel of older versions drops the cap without a word
        options["attn_implementation"] = "eager"
    if settings := formats.quantization(source.config):
        from transformers import FineGrainedFP8Config, Mxfp4Config

        kind = FineGrainedFP8Config if settings["quant_method"] == "fp8" else Mxfp4Config
        options["quantization_config"] = kind.from_dict(settings | {"dequantize": True})
    if role.openrlhf_head:
        options["num_labels"] = 1
        if role.openrlhf_head != "score":
            options["key_mapping"] = {f"^{re.escape(role.openrlhf_head)}\\.": "score."}
    return options


def _check_unquantized(model: Any, source: Source, unused: set[str]) -> None:
    has_scales = any(re.search(r"weight_scale|scale_inv|\.scales$", name) for name in unused)
    if has_scales or getattr(model, "is_quantized", False):
        raise UserError(
            f"{source.setting}: {source.path} has quantized weights whose scales transformers doesn't apply.\n"
            "Name the model that it was made from."
        )


def _unread_by_text(model: Any) -> dict[str, nn.Parameter]:
    """A multimodal model's parameters for images and sound."""
    language_model = getattr(model.base_model, "language_model", None)
    if language_model is None:
        return {}
    others = set(model.base_model.parameters()) - set(language_model.parameters())
    return {name: parameter for name, parameter in model.named_parameters() if parameter in others}


def _draw(parameter: nn.Parameter, generator: np.random.Generator) -> None:
    """From the seed alone, whatever the dtype that the model was loaded in."""
    values = generator.normal(0, 0.02 if parameter.ndim > 1 else 0, parameter.shape)
    parameter.data = torch.from_numpy(values).float()


def grow_embeddings(model: Any, vocabulary: Vocabulary) -> None:
    """Tables only grow. A new token's rows start at the mean, so it takes almost no probability from the rest.

    They are the same in every copy of the model, so the reference still equals the initial policy.
    """
    rows = model.get_input_embeddings().num_embeddings
    fresh = sorted({*vocabulary.new_ids, *range(rows, vocabulary.size)})
    if not fresh:
        return
    if vocabulary.size > rows:
        model.resize_token_embeddings(vocabulary.size, mean_resizing=False)
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    with torch.no_grad():
        inputs.float()
        if outputs is not None:
            outputs.float()
            for table in (outputs.weight, outputs.bias):
                if table is not None:
                    table[fresh] = table[: fresh[0]].mean(0)
        # A little noise tells the new tokens apart even while the embeddings are frozen.
        known = inputs.weight[: fresh[0]]
        noise = seeds.generator("new tokens").standard_normal((len(fresh), known.shape[1]), dtype="float32")
        inputs.weight[fresh] = known.mean(0) + 0.01 * known.std(0) * torch.from_numpy(noise)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        if (token_id := getattr(vocabulary.tokenizer, name)) in fresh:
            setattr(model.config, name, token_id)


def set_pad_id(model: Any, role: Role) -> None:
    """transformers reads a reward model at its last token that isn't the pad token. That must be where we train it."""
    tokenizer, pad_id = role.encoder.vocabulary.tokenizer, role.skipped_id
    if pad_id is None and tokenizer.pad_token_id not in (tokenizer.eos_token_id, role.sample_row("3").ids[-1]):
        pad_id = tokenizer.pad_token_id
    for config in (model.config, model.config.get_text_config()):
        config.pad_token_id = pad_id
    for mark in ("value_head_prefix", "normalize_reward"):  # OpenRLHF's, which describe it no longer
        vars(model.config).pop(mark, None)


@_quietly()
def save_model(model: nn.Module, role: Role, folder: Path) -> None:
    if not ranks.is_main():
        return
    saved: Any = model
    tokenizer = role.encoder.vocabulary.tokenizer
    if role.readout is None:
        from transformers import GenerationConfig

        saved.generation_config = GenerationConfig(
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=sorted(role.encoder.stop_ids),
            pad_token_id=role.encoder.vocabulary.pad_id,
        )
    else:
        set_pad_id(saved, role)
    renamed = {"save_original_format": False} if role.openrlhf_head else {}  # its head is transformers' now
    merged = merged_weights(saved)
    saved.save_pretrained(folder, state_dict=merged, **renamed)
    if merged is not None and saved.dtype != torch.float32:
        write_json(folder / "config.json", read_json(folder / "config.json") | {"dtype": "float32"})
    role.remember(folder)
