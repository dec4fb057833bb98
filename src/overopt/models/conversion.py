"""A published reward checkpoint, rebuilt as a transformers sequence classifier."""

from typing import Any

import torch
from torch import nn

from overopt.errors import UserError, first_line
from overopt.models import published
from overopt.models.recovery import recovered_weights
from overopt.models.roles import Role
from overopt.models.tensors import read_tensors

# The output layer, and buffers that older versions of transformers saved.
_UNUSED = ("lm_head.weight", "embed_out.weight", ".inv_freq", ".attention.bias", ".attention.masked_bias")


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
