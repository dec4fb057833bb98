"""Weights in and out of transformers folders."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from overopt import ranks, seeds
from overopt.errors import UserError
from overopt.models.adapters import merged_weights
from overopt.models.attention import centre_attention
from overopt.models.conversion import load_published
from overopt.models.published import is_published
from overopt.models.roles import Role
from overopt.text.vocabulary import Vocabulary

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def load_model(
    role: Role, auto_class: Any, dtype: torch.dtype | None, head_seed: int | None = None, **options: Any
) -> Any:
    """The model on this rank's device, with dropout off and a row for every token. Without a `dtype` its weights
    stay as they are stored, mapped from their files.

    Only a head that is about to be trained may be missing from the checkpoint: it is drawn from `head_seed`.
    """
    from huggingface_hub.utils.tqdm import enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()  # reading weights is quick; only downloading them needs a bar
    enable_progress_bars()
    centre_attention()
    if role.readout is not None and is_published(role.model):
        model = load_published(role, for_training=head_seed is not None)
    else:
        model = _load_standard(role, auto_class, dtype, head_seed, options)
    grow_embeddings(model, role.encoder.vocabulary)
    if dtype is None:
        return model.eval()
    for parameter in model.parameters():  # not the buffers: rotary frequencies need fp32
        parameter.data = parameter.data.to(dtype)
    return model.to(device()).eval()


def _load_standard(
    role: Role, auto_class: Any, dtype: torch.dtype | None, head_seed: int | None, options: dict[str, Any]
) -> Any:
    safetensors = None if role.model.allow_pickle else True
    model, report = role.model.load(
        auto_class, dtype=dtype or "auto", use_safetensors=safetensors, output_loading_info=True, **options
    )
    missing = sorted(report["missing_keys"])
    if head_seed is not None:
        head = [name for name in missing if not name.startswith(model.base_model_prefix) or "pooler" in name]
        for name in head + [name for name, *_ in report["mismatched_keys"]]:
            _draw(model.get_parameter(name), seeds.generator(head_seed, name))
        missing = [name for name in missing if name not in head]
    if missing:
        raise UserError(
            f"{role.model.setting}: {role.model.path} has no weights for {missing[0]}, which would be random.\n"
            f"Name a model that was trained as a {'language' if role.readout is None else 'reward'} model."
        )
    return model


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
    else:  # transformers reads the last token that isn't the pad token, which must not hide a final EOS
        distinct = tokenizer.pad_token_id != tokenizer.eos_token_id
        saved.config.pad_token_id = tokenizer.pad_token_id if distinct else None
    saved.save_pretrained(folder, state_dict=merged_weights(saved))
    role.remember(folder)
