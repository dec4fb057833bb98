"""Settings of how training executes, and of training on a fixed set of examples."""

from typing import Any, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from overopt.models.settings import Lora
from overopt.settings import Settings

# DeepSpeed's options for these would change the result, which no stage's key would notice, or undo ours.
_OUR_OPTIONS = (
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
    *("managed_gradient_accumulation", "optimizer", "scheduler", "fp16", "bf16", "amp", "torch_autocast"),
)


class Trainer(Settings):
    zero_stage: Literal[1, 2, 3, "auto"] | None
    processes: PositiveInt | None
    offload: bool
    partition_frozen: bool
    precision: Literal["fp32", "bf16"]
    gradient_checkpointing: bool
    micro_batch_tokens: PositiveInt
    sampling_batch_size: PositiveInt
    save_every: NonNegativeFloat
    deepspeed: dict[str, Any]

    @property
    def layout(self) -> str:
        """What a saved optimizer's files depend on."""
        return f"ZeRO-{self.zero_stage} on {self.processes} ranks" if self.zero_stage else "one plain process"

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
