"""Settings of each method."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from overopt.settings import Filled, Settings
from overopt.training.settings import Supervised

Share = Annotated[float, Field(ge=0, le=1)]


class Ppo(Settings):
    name: Literal["ppo"]
    steps: PositiveInt
    rollouts: PositiveInt
    batch_size: PositiveInt
    epochs: PositiveInt
    lr: PositiveFloat
    warmup_steps: NonNegativeInt
    value_lr: PositiveFloat
    kl_coef: NonNegativeFloat
    clip: PositiveFloat
    gamma: Share
    gae_lambda: Share
    max_grad_norm: PositiveFloat


class BestOfN(Settings):
    name: Literal["bon"]
    pool: Annotated[int, Field(ge=2)]
    n: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] | None
    samples: Filled | None

    @field_validator("n", mode="before")
    @classmethod
    def _one_value_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, int | str) else value

    @model_validator(mode="after")
    def _n_fits_the_pool(self) -> Self:
        if self.samples is None and self.n and max(self.n) > self.pool:
            raise ValueError(
                f"method.n={max(self.n)} is greater than the pool of {self.pool} answers per prompt. "
                f"Lower method.n, or set method.pool={max(self.n)}"
            )
        return self


class RewardTraining(Supervised):
    freeze_embeddings: bool
    score_l2: NonNegativeFloat


class SftTraining(Supervised):
    turns: Literal["all", "last"]


Method = Ppo | BestOfN
METHODS: dict[str, type[Method]] = {"ppo": Ppo, "bon": BestOfN}
