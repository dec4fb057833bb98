"""Settings of how training executes, and of training on a fixed set of examples."""

from collections.abc import Collection
from typing import Any, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, field_serializer, field_validator, model_validator

from overopt.base.errors import UserError
from overopt.base.halving import ROWS, TOKENS
from overopt.base.settings import Settings
from overopt.models.settings import Lora

# DeepSpeed's options for these would change the result, which no stage's key would notice, or undo ours.
_OUR_OPTIONS = (
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
    *("managed_gradient_accumulation", "optimizer", "scheduler", "fp16", "bf16", "amp", "torch_autocast"),
)

Sizes = dict[str, int]  # by the names TOKENS and ROWS


class Trainer(Settings):
    """The precision and the batch sizes may be given as `auto`. Until a run decides them, they have these values."""

    zero_stage: Literal[1, 2, 3, "auto"] | None = "auto"  # until it is settled, that is one plain process
    processes: PositiveInt | None = None
    offload: bool = False
    partition_frozen: bool = True
    precision: Literal["fp32", "bf16"] = "fp32"
    gradient_checkpointing: bool = False
    micro_batch_tokens: PositiveInt = 2048
    sampling_batch_size: PositiveInt = 128
    save_every: NonNegativeFloat = 300.0
    patience: PositiveFloat = 60.0
    deepspeed: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)

    @property
    def layout(self) -> str:
        """What an engine's own saved files depend on."""
        return f"ZeRO-{self.zero_stage} on {self.processes} ranks" if self.zero_stage else "one plain process"

    @property
    def sizes(self) -> Sizes:
        return {TOKENS: self.micro_batch_tokens, ROWS: self.sampling_batch_size}

    def is_auto(self, name: str) -> bool:
        return name not in self.model_fields_set

    def with_sizes(self, sizes: Sizes) -> Self:
        """Those that were given stay."""
        return self.model_copy(update={name: size for name, size in sizes.items() if self.is_auto(name)})

    @model_validator(mode="before")
    @classmethod
    def _auto_is_not_given(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: each for name, each in given.items() if each != "auto" or name not in ("precision", TOKENS, ROWS)}

    @field_serializer(TOKENS, ROWS)
    def _as_given(self, size: int, info: Any) -> int | str:
        """Each stage has sizes of its own, so the settings can't name them."""
        return "auto" if self.is_auto(info.field_name) else size

    @field_validator("deepspeed")
    @classmethod
    def _leaves_the_result_alone(cls, options: dict[str, Any]) -> dict[str, Any]:
        zero = options.get("zero_optimization", {})
        if not isinstance(zero, dict) or "stage" in zero:
            raise ValueError("zero_optimization holds further options. Choose the stage with trainer=zero1…zero3")
        if taken := [name for name in options if name in _OUR_OPTIONS]:
            raise ValueError(f"overopt sets {taken[0]} itself, from trainer.precision and the method's settings")
        return options

    @model_validator(mode="after")
    def _plain_is_one_process(self) -> Self:
        if self.zero_stage is None and ((self.processes or 1) > 1 or self.offload or self.deepspeed):
            raise ValueError("trainer=single is one process without DeepSpeed. For more, choose trainer=zero2")
        return self


class Supervised(Settings):
    epochs: PositiveInt
    batch_size: PositiveInt
    lr: PositiveFloat
    schedule: Literal["linear", "constant"]
    weight_decay: NonNegativeFloat
    max_grad_norm: PositiveFloat
    lora: Lora


def settle(trainer: Trainer, gpus: int, begun: Collection[str] = ()) -> Trainer:
    """The trainer with its ZeRO stage and its ranks decided. `begun` has the layouts of half-trained stages."""
    if trainer.zero_stage is None:
        return trainer
    processes = trainer.processes or max(gpus, 1)
    if processes > gpus > 0:
        raise UserError(
            f"trainer.processes={processes}, but the number of visible GPUs is {gpus}, and each rank needs its own.\n"
            f"Set trainer.processes={gpus}, or run on the CPU with CUDA_VISIBLE_DEVICES set to nothing."
        )
    return _decided(trainer, processes, begun)


def settle_among(trainer: Trainer, processes: int, begun: Collection[str] = ()) -> Trainer:
    """The same for ranks that another launcher has started."""
    if trainer.zero_stage is None and processes > 1:
        raise UserError(f"trainer=single is one process, and the launcher started {processes}. Choose trainer=zero2.")
    if trainer.processes not in (None, processes):
        raise UserError(f"trainer.processes={trainer.processes}, but the launcher started {processes}. Remove it.")
    return _decided(trainer, processes, begun)


def _decided(trainer: Trainer, processes: int, begun: Collection[str]) -> Trainer:
    # Earlier releases took ZeRO-2 for a single GPU too, and only that can go on from what it saved.
    was_zero = Trainer(zero_stage=2, processes=processes).layout in begun
    automatic = 2 if processes > 1 or trainer.offload or trainer.deepspeed or was_zero else None
    stage = automatic if trainer.zero_stage == "auto" else trainer.zero_stage
    return trainer.model_copy(update={"zero_stage": stage, "processes": processes})
