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

CALIBRATION_ANSWERS = 256  # of the initial policy, on which a proxy is normalized

Share = Annotated[float, Field(ge=0, le=1)]


class Trained(Settings):
    """A method that changes the policy's weights, step by step."""

    name: Filled
    steps: PositiveInt = 42
    kl_budget: PositiveFloat | None = None
    batch_size: PositiveInt
    lr: PositiveFloat
    warmup_steps: NonNegativeInt
    max_grad_norm: PositiveFloat = 1.0
    lora: Lora = Lora()
    arguments: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)

    def lr_factor(self, step: int) -> float:
        return min(1, step / max(1, self.warmup_steps))


class Online(Trained):
    """Reinforcement learning: it trains on the policy's own answers."""

    rollouts: PositiveInt = 32
    batch_size: PositiveInt = 16
    epochs: PositiveInt = 1
    lr: PositiveFloat = 6e-5
    warmup_steps: NonNegativeInt = 30
    clip: PositiveFloat = 0.2
    kl_coef: NonNegativeFloat = 0.0
    kl_target: PositiveFloat | None = None
    kl_adaptation: Share = 0.5
    unfinished_penalty: NonNegativeFloat = 0.0
    loss: Filled | None = None
    advantages: Filled | None = None

    @property
    def answers_per_prompt(self) -> int:
        return 1

    @model_validator(mode="after")
    def _has_a_penalty_to_adapt(self) -> Self:
        if self.kl_target and not self.kl_coef:
            raise ValueError("kl_target scales kl_coef, which is 0. Give it a start, such as method.kl_coef=0.05")
        return self


class PpoSettings(Online):
    name: Literal["ppo"] = "ppo"
    value_lr: PositiveFloat = 3e-3
    gamma: Share = 1.0
    gae_lambda: Share = 0.95


class GroupSettings(Online):
    """Answers to one prompt are each other's baseline."""

    name: Literal["grpo", "rloo"]
    group_size: Annotated[int, Field(ge=2)] = 4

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
    beta: PositiveFloat = 0.1
    batch_size: PositiveInt = 32
    lr: PositiveFloat = 2e-5
    warmup_steps: NonNegativeInt = 5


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
    watch: bool
    poll_seconds: PositiveFloat
    idle_minutes: PositiveFloat | None


class RewardTraining(Supervised):
    freeze_embeddings: bool
    score_l2: NonNegativeFloat


class SftTraining(Supervised):
    turns: Literal["all", "last"]


Method = PpoSettings | GroupSettings | Direct | BestOfN | Checkpoints
METHODS: dict[str, type[Method]] = {
    "ppo": PpoSettings,
    "bon": BestOfN,
    "grpo": GroupSettings,
    "rloo": GroupSettings,
    "dpo": Direct,
    "ipo": Direct,
    "slic": Direct,
    "simpo": Direct,
    "orpo": Direct,
    "checkpoints": Checkpoints,
}
