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

from overopt.base.settings import Filled, Settings
from overopt.models.settings import Lora
from overopt.training.settings import Supervised

Share = Annotated[float, Field(ge=0, le=1)]


class Trained(Settings):
    """A method that changes the policy's weights, step by step."""

    name: Filled
    steps: PositiveInt
    kl_budget: PositiveFloat | None
    batch_size: PositiveInt
    lr: PositiveFloat
    warmup_steps: NonNegativeInt
    max_grad_norm: PositiveFloat
    lora: Lora

    def lr_factor(self, step: int) -> float:
        return min(1, step / max(1, self.warmup_steps))


class Online(Trained):
    """Reinforcement learning: it trains on the policy's own answers."""

    rollouts: PositiveInt
    epochs: PositiveInt
    clip: PositiveFloat
    kl_coef: NonNegativeFloat
    kl_target: PositiveFloat | None
    kl_adaptation: Share
    unfinished_penalty: NonNegativeFloat

    @property
    def answers_per_prompt(self) -> int:
        return 1

    @model_validator(mode="after")
    def _has_a_penalty_to_adapt(self) -> Self:
        if self.kl_target and not self.kl_coef:
            raise ValueError("kl_target scales kl_coef, which is 0. Give it a start, such as method.kl_coef=0.05")
        return self


class Ppo(Online):
    name: Literal["ppo"]
    value_lr: PositiveFloat
    gamma: Share
    gae_lambda: Share


class Grouped(Online):
    """Answers to one prompt are each other's baseline."""

    name: Literal["grpo", "rloo"]
    group_size: Annotated[int, Field(ge=2)]

    @property
    def answers_per_prompt(self) -> int:
        return self.group_size

    @model_validator(mode="after")
    def _has_whole_groups(self) -> Self:
        if self.rollouts % self.group_size:
            raise ValueError(f"make rollouts ({self.rollouts}) a multiple of group_size ({self.group_size})")
        return self


class Direct(Trained):
    """It trains on the labelled pairs, with no reward model."""

    loss: Filled
    beta: PositiveFloat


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


class Checkpoints(Settings):
    name: Literal["checkpoints"]
    path: Filled | None
    beta: PositiveFloat


class RewardTraining(Supervised):
    freeze_embeddings: bool
    score_l2: NonNegativeFloat


class SftTraining(Supervised):
    turns: Literal["all", "last"]


Method = Ppo | Grouped | Direct | BestOfN | Checkpoints
METHODS: dict[str, type[Method]] = {
    "ppo": Ppo,
    "bon": BestOfN,
    "grpo": Grouped,
    "rloo": Grouped,
    "dpo": Direct,
    "ipo": Direct,
    "slic": Direct,
    "checkpoints": Checkpoints,
}
