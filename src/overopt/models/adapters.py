"""LoRA: training a small change to a frozen model."""

import copy
import math
import warnings
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from overopt.base import seeds
from overopt.base.errors import UserError, first_line
from overopt.base.sources import Source
from overopt.models.settings import Lora


@seeds.keeping_random_state()
def add_adapters(model: Any, lora: Lora, seed: int) -> Any:
    """Only the adapters train from now on. Returns the model with them off, which takes no memory of its own."""
    from peft import LoraConfig, inject_adapter_in_model

    without = copy.deepcopy(model, {id(tensor): tensor for tensor in [*model.parameters(), *model.buffers()]})
    inside = {module for module in model.base_model.modules() if any(p.requires_grad for p in module.parameters())}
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


@seeds.keeping_random_state()
def apply_adapter(model: Any, adapter: Source, base: Source, base_setting: str, merge: bool) -> Any:
    """The model with a saved adapter. Don't `merge` below fp32, where most of a small update is rounded away."""
    from peft import PeftModel
    from peft.utils import ModulesToSaveWrapper

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*missing adapter keys")  # they would stay at no change
            warnings.filterwarnings("ignore", message=".*tie_word_embeddings")  # about merging, which is handled here
            adapted = PeftModel.from_pretrained(model, adapter.path, revision=adapter.commit)
    except Exception as error:  # each mismatch raises a type of its own
        raise UserError(
            f"{adapter.setting}: {adapter.path} doesn't fit {base.path}: {first_line(error)[:200]}\n"
            f"Name the model that it was trained on with {base_setting}=…"
        ) from error
    if merge:
        _untie_adapted(model)
        return adapted.merge_and_unload().eval()
    for name, module in list(model.named_modules()):
        if isinstance(module, ModulesToSaveWrapper):
            model.set_submodule(name, module.modules_to_save["default"])
    return model.eval()


def _untie_adapted(model: Any) -> None:
    """An adapter on the output layer leaves the embeddings as they were, though the two share their weights."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for module in model.modules():
        layer = module.get_base_layer() if hasattr(module, "lora_A") else None
        if layer is not None and uses[id(getattr(layer, "weight", None))] > 1:
            layer.weight = nn.Parameter(layer.weight.detach().clone())


def merged_weights(model: Any) -> dict[str, Tensor] | None:
    """The state of the plain model that equals this one, in fp32: bf16 would round most of a small update away.

    None if it is plain already.
    """
    if not hasattr(model, "peft_config"):
        return None
    state = {name.replace(".base_layer.", "."): own for name, own in model.state_dict().items() if ".lora_" not in name}
    copies = {own.data_ptr(): own.to("cpu", torch.float32) for own in state.values() if own.dtype == torch.bfloat16}
    weights = {name: copies.get(own.data_ptr(), own) for name, own in state.items()}  # tied ones stay one tensor
    for name, module in model.named_modules():
        if hasattr(module, "get_delta_weight"):
            delta = module.get_delta_weight("default").detach()
            weights[f"{name}.weight"] = weights[f"{name}.weight"].cpu() + delta.cpu()
    return weights


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
