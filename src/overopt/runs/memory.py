"""A rough estimate of the memory that each stage needs on one rank, from the models' configs alone."""

from dataclasses import dataclass
from typing import Any

import psutil
import torch

from overopt.config import Config
from overopt.models.formats import own_class
from overopt.models.loading import language_model_class
from overopt.models.published import is_published
from overopt.models.roles import Role
from overopt.scorers.judge import JudgeRole
from overopt.stages.answers import Paired
from overopt.store.stage import Stage
from overopt.training.settings import Trainer

_LIBRARIES = 0.9e9
_KEPT_PER_LAYER = 20  # numbers per token and hidden unit that a layer keeps for the backward pass


@dataclass(frozen=True)
class Shape:
    parameters: int
    layers: int
    hidden: int
    vocabulary: int  # 0 for a reward model, which has no output layer

    @classmethod
    def of(cls, role: Role) -> "Shape":
        import transformers
        from transformers import AutoConfig, AutoModel

        is_policy, source = role.readout is None, role.backbone or role.model
        config = AutoConfig.for_model(**role.config) if is_published(role.model) else source.load(AutoConfig)
        kind = language_model_class(source) if is_policy else AutoModel
        if role.has_own_code and not is_policy:  # which may offer no model without a head
            kind = getattr(transformers, own_class(role.config) or "AutoModel")
        with torch.device("meta"):
            model = kind.from_config(config, trust_remote_code=role.model.trust_remote_code)
        text = config.get_text_config()
        sizes = (getattr(text, name, 1) for name in ("num_hidden_layers", "hidden_size"))
        return cls(model.num_parameters(), *sizes, text.vocab_size * is_policy)  # type: ignore[call-arg]


def available(trainer: Trainer) -> float:
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory
    return psutil.virtual_memory().total / (trainer.processes or 1)


def needed(stage: Stage[Any], config: Config, trainer: Trainer) -> float:
    """In bytes. Every batch is taken to be full, and of the longest prompts."""
    inputs, width = vars(stage), 2 if trainer.precision == "bf16" else 4
    split = trainer.processes or 1
    training = inputs.get("settings")
    main = _shapes(inputs.get("policy") or inputs.get("proxy"))
    frozen = _shapes(tuple(scorer for scorer, _ in stage.scorings()) or tuple(inputs.get("members", ())))
    if "protocol" in stage.description and not (training and training.lora.rank):
        frozen += main  # the reference
    is_split = trainer.zero_stage == 3 and trainer.partition_frozen
    weights = width * sum(shape.parameters for shape in frozen) / (split if is_split else 1)
    total = _LIBRARIES + (0 if is_split and _is_offloaded(trainer) else weights)
    longest = max((len(query.ids) for name in ("queries", "held_out") for query in inputs.get(name, ())), default=0)
    tokens, length = trainer.micro_batch_tokens, longest + config.sampling.max_new_tokens
    passes = [width * _KEPT_PER_LAYER * tokens * shape.hidden for shape in frozen]
    for shape in main:
        total += width * shape.parameters  # whole, to sample from or to save
        if "sampling" in inputs:
            cache = 2 * width * shape.layers * shape.hidden * length
            passes.append(trainer.sampling_batch_size * (2 * cache + 12 * shape.vocabulary))
        if training:
            total += _optimizer(shape, training.lora.rank, trainer, width)
            layer = width * _KEPT_PER_LAYER * shape.hidden
            kept = (
                layer + width * shape.hidden * shape.layers if trainer.gradient_checkpointing else layer * shape.layers
            )
            passes.append(tokens * (kept + 12 * shape.vocabulary))
    return total + max(passes, default=0)


def _optimizer(shape: Shape, lora_rank: int | None, trainer: Trainer, width: int) -> float:
    """Gradients, Adam's two moments, fp32 masters, and under ZeRO-3 the rank's own part of the weights."""
    trained = 18 * lora_rank * shape.hidden * shape.layers if lora_rank else shape.parameters
    stage, split = trainer.zero_stage, trainer.processes or 1
    if not isinstance(stage, int):
        return trained * (12 if width == 4 else 18)
    gradients = (4 if stage >= 2 or width == 4 else 6) * trained / (split if stage >= 2 else 1)  # summed in fp32
    partitioned = (16 * trained + (width * shape.parameters if stage == 3 else 0)) / split
    return gradients + (0 if _is_offloaded(trainer) else partitioned)


def _is_offloaded(trainer: Trainer) -> bool:
    return trainer.offload and torch.cuda.is_available()


def _shapes(source: Any) -> list[Shape]:
    """A model that a stage will train has the shape of the one that it starts from."""
    if isinstance(source, Paired):
        return _shapes(source.judge)
    if isinstance(source, tuple):
        return [shape for item in source for shape in _shapes(item)]
    if isinstance(source, Stage):
        return _shapes(vars(source).get("policy") or vars(source).get("proxy") or vars(source)["members"][0])
    if isinstance(source, JudgeRole):
        return _shapes(source.model)
    return [Shape.of(source)] if isinstance(source, Role) else []
