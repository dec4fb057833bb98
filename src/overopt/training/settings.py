"""Settings of how training executes, and of training on a fixed set of examples."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from overopt.models.settings import Batching
from overopt.settings import Settings


class Trainer(Batching):
    zero_stage: Literal[1, 2, 3, "auto"] | None
    processes: PositiveInt | None

    @model_validator(mode="after")
    def _plain_is_one_process(self) -> Self:
        if self.zero_stage is None and (self.processes or 1) > 1:
            raise ValueError("trainer=single is one process. For several, choose trainer=zero2")
        return self


class Supervised(Settings):
    epochs: PositiveInt
    batch_size: PositiveInt
    lr: PositiveFloat
    schedule: Literal["linear", "constant"]
    weight_decay: NonNegativeFloat
    max_grad_norm: PositiveFloat
