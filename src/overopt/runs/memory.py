"""A rough estimate of the memory that each stage needs on one rank, from the models' configs alone."""

from dataclasses import dataclass
from typing import Any

import psutil
import torch

from overopt.algorithms.settings import Online
from overopt.config import Config
from overopt.models.formats import caps_attention, own_class
from overopt.models.loading import language_model_class
from overopt.models.logits import BLOCK
from overopt.models.published import is_published
from overopt.models.roles import Role
from overopt.scorers.judge import JudgeRole
from overopt.stages.answers import Paired
from overopt.stages.optimize import Measuring
from overopt.store.stage import Stage
from overopt.training.settings import Trainer

_LIBRARIES = 0.9e9
_PER_LOGIT = 12  # bytes: three copies in fp32


@dataclass(frozen=True)
class Shape:
    parameters: int
    layers: int
    hidden: int
    inner: int  # the feed-forward units that a token passes in one layer
    keys: int  # a token's numbers in one layer's key heads, which several query heads may share
    vocabulary: int  # 0 for a reward model, which has no output layer
    queries: int = 0  # the same for its query heads, if its config tells
    unfused_heads: int = 0  # those whose attention weights are kept whole, as where they are capped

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

        def size(*names: str, default: int = 1) -> int:
            return next((each for name in names if isinstance(each := getattr(text, name, 0), int) and each), default)

        hidden, heads = size("hidden_size"), size("num_attention_heads")
        inner = size("moe_intermediate_size", "intermediate_size", default=4 * hidden) * size("num_experts_per_tok")
        keys = size("num_key_value_heads", default=heads) * size("qk_head_dim", "head_dim", default=hidden // heads)
        vocabulary = size("vocab_size") * is_policy
        queries, unfused = heads * size("head_dim", default=0), heads * caps_attention(text.to_dict())
        return cls(model.num_parameters(), size("num_hidden_layers"), hidden, inner, keys, vocabulary, queries, unfused)

    @property
    def activations(self) -> int:
        """The numbers that one layer keeps of a token for the backward pass."""
        return 16 * max(self.hidden, self.queries) + 4 * self.inner


@dataclass(frozen=True)
class Load:
    """What a piece of work holds in memory. Its sizes are in bytes, with every batch full of the longest rows."""

    model: Shape | None  # the one that it trains or samples from
    frozen: tuple[Shape, ...]
    length: int  # of the longest prompt with its answer
    samples: bool
    trains: bool
    lora_rank: int | None = None
    copies: int = 0  # of the trained weights, which mitigations keep whole on every rank

    @classmethod
    def of(cls, stage: Stage[Any], config: Config) -> "Load":
        """It goes by the names of the stage's attributes, so a stage that loads a model must keep to them.

        `policy` or `proxy` is the model that it works on. It trains that if it has `settings`, and samples from it
        if it has `sampling`. Its prompts are `queries` and `held_out`.
        """
        plan = vars(stage)
        training = plan.get("settings")
        lora_rank = training.lora.rank if training else None
        main = _shapes(plan.get("policy") or plan.get("proxy"))
        frozen = _shapes(tuple(scorer for scorer, _ in stage.scorings()) or tuple(plan.get("members", ())))
        if isinstance(stage, Measuring) and (not lora_rank or plan.get("earlier")):
            frozen += main  # the reference
        longest = max((len(query.ids) for name in ("queries", "held_out") for query in plan.get(name, ())), default=0)
        length, samples = longest + config.sampling.max_new_tokens, bool(main) and "sampling" in plan
        copies = 0
        if isinstance(training, Online):  # two gradients, one in the making, and shifted weights
            copies = 4 * bool(training.gradient_penalty) + bool(training.reset_reference_every)
        return cls(main[0] if main else None, tuple(frozen), length, samples, bool(training), lora_rank, copies)

    def held(self, trainer: Trainer) -> float:
        """What no batch size changes."""
        width, is_split = _width(trainer), trainer.zero_stage == 3 and trainer.partition_frozen
        split = (trainer.processes or 1) if is_split else 1
        weights = width * sum(shape.parameters for shape in self.frozen) / split
        total = _LIBRARIES + (0 if is_split and _is_offloaded(trainer) else weights)
        if self.model:
            total += width * self.model.parameters  # whole, to sample from or to save
            total += _optimizer(self.model, self.lora_rank, trainer) if self.trains else 0
            total += width * self.copies * _trained(self.model, self.lora_rank)
        return total

    def in_a_pass(self, trainer: Trainer, tokens: int) -> float:
        width, tokens = _width(trainer), max(tokens, self.length)  # a row is never split
        at_a_time = BLOCK["cuda" if torch.cuda.is_available() else "cpu"]

        def size(shape: Shape, is_trained: bool) -> float:
            kept = width * shape.activations + 8 * shape.unfused_heads * self.length
            if is_trained:
                kept += 4 * (6 * shape.hidden + shape.inner) if self.lora_rank else 0  # the adapters' inputs, in fp32
                recomputed = kept + width * shape.hidden * shape.layers
                kept = recomputed if trainer.gradient_checkpointing else kept * shape.layers
            return tokens * kept + _PER_LOGIT * min(tokens * shape.vocabulary, at_a_time)

        own = size(self.model, self.trains) if self.model else 0
        return max([own, *(size(shape, False) for shape in self.frozen)])

    def in_sampling(self, trainer: Trainer, rows: int) -> float:
        if not (self.model and self.samples):
            return 0
        cache = 2 * _width(trainer) * self.model.layers * self.model.keys * self.length
        return rows * (cache + _PER_LOGIT * self.model.vocabulary)

    def peak(self, trainer: Trainer) -> float:
        """Sampling frees its cache before the update."""
        passing = self.in_a_pass(trainer, trainer.micro_batch_tokens)
        return self.held(trainer) + max(passing, self.in_sampling(trainer, trainer.sampling_batch_size))


def available(trainer: Trainer, jobs: int = 1) -> float:
    """The bytes that are free for this rank, where so many jobs share its device. On a GPU, this starts CUDA.

    Jobs that start together all find the device empty, so each keeps to its share of the whole.
    """
    if torch.cuda.is_available():
        torch.cuda.empty_cache()  # what earlier stages left with the allocator
        free, total = torch.cuda.mem_get_info()
        return min(free, total / jobs)
    found = psutil.virtual_memory()
    return min(found.available, found.total / jobs) / (trainer.processes or 1)


def _width(trainer: Trainer) -> int:
    return 2 if trainer.precision == "bf16" else 4


def _trained(shape: Shape, lora_rank: int | None) -> int:
    return 18 * lora_rank * shape.hidden * shape.layers if lora_rank else shape.parameters


def _optimizer(shape: Shape, lora_rank: int | None, trainer: Trainer) -> float:
    """Gradients, Adam's two moments, fp32 masters, and under ZeRO-3 the rank's own part of the weights."""
    trained = _trained(shape, lora_rank)
    stage, split, width = trainer.zero_stage, trainer.processes or 1, _width(trainer)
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
