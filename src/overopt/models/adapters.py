"""LoRA: training a small change to a frozen model."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from overopt import seeds
from overopt.errors import UserError, first_line
from overopt.models.settings import Lora


def add_adapters(model: Any, lora: Lora, seed: int) -> Any:
    """Only the adapters train from now on. Returns the model with them off, which takes no memory of its own."""
    from peft import LoraConfig, inject_adapter_in_model

    without = copy.deepcopy(model, {id(tensor): tensor for tensor in [*model.parameters(), *model.buffers()]})
    inside = set(model.base_model.modules())
    layers = {name: module for name, module in model.named_modules() if module in inside and _is_linear(module)}
    targets = list(lora.targets or layers)
    is_transposed = not any(isinstance(layer, nn.Linear) for layer in layers.values())  # as GPT-2's are
    config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets, fan_in_fan_out=is_transposed)
    names = sorted({name.rpartition(".")[2] for name in layers})
    if unknown := set(lora.targets or ()) - set(names):
        raise UserError(f"lora.targets: this model has no layer {min(unknown)}. It has {', '.join(names)}.")
    try:
        inject_adapter_in_model(config, model)
    except ValueError as error:
        raise UserError(f"lora: {first_line(error)}\nTrain this model whole, with lora.rank=null.") from error
    for name, parameter in model.named_parameters():
        if ".lora_A." in name:  # peft's own draw would depend on the device and on the stored dtype
            bound = 1 / math.sqrt(parameter.shape[1])
            parameter.data = torch.from_numpy(seeds.generator(seed, name).uniform(-bound, bound, parameter.shape)).to(
                parameter.device, torch.float32 if parameter.dtype == torch.float16 else parameter.dtype
            )
    model.eval()
    return without


def merged_weights(model: Any) -> dict[str, Tensor] | None:
    """The state of the plain model that equals this one. None if it is plain already."""
    if not hasattr(model, "peft_config"):
        return None
    weights = {
        name.replace(".base_layer.", "."): value for name, value in model.state_dict().items() if ".lora_" not in name
    }
    for name, module in model.named_modules():
        if hasattr(module, "get_delta_weight"):
            weights[f"{name}.weight"] = (weights[f"{name}.weight"] + module.get_delta_weight("default").detach()).cpu()
    return weights


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
