"""Settings of each method."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from overopt.base.settings import Filled, OneOrMore, Settings
from overopt.models.settings import Lora
from overopt.training.settings import Supervised

CALIBRATION_ANSWERS = 256  # of the initial policy, on which a proxy is normalized
MOST_ROUNDS = 100
ROLLOUTS = "rollout"  # the random stream that orders the training prompts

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
    gradient_penalty: NonNegativeFloat = 0.0
    reset_reference_every: PositiveInt | None = None
    loss: Filled | None = None
    advantages: Filled | None = None

    @property
    def answers_per_prompt(self) -> int:
        return 1

    def draws(self, first_step: int, last_step: int) -> range:
        """The places that these steps take of the endless walk through the prompts."""
        prompts = self.rollouts // self.answers_per_prompt
        return range((first_step - 1) * prompts, last_step * prompts)

    @model_validator(mode="after")
    def _has_a_penalty_to_change(self) -> Self:
        if self.kl_target and not self.kl_coef:
            raise ValueError("kl_target scales kl_coef, which is 0. Give it a start, such as method.kl_coef=0.05")
        if self.reset_reference_every and not (self.kl_coef or self.loss or self.advantages):
            raise ValueError(
                "reset_reference_every moves the reference of the KL penalty, which is 0. Set method.kl_coef, such as "
                "to 0.05"
            )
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


class Pooled(Settings):
    """It trains no policy, and picks from a pool of the initial policy's answers."""

    name: Filled
    pool: Annotated[int, Field(ge=2)]
    samples: Filled | None


class BestOfN(Pooled):
    n: Annotated[tuple[PositiveInt, ...], Field(min_length=1), OneOrMore] | None

    @model_validator(mode="after")
    def _n_fits_the_pool(self) -> Self:
        if self.samples is None and self.n and max(self.n) > self.pool:
            raise ValueError(
                f"method.n={max(self.n)} is greater than the pool of {self.pool} answers per prompt. "
                f"Lower method.n, or set method.pool={max(self.n)}"
            )
        return self


class SoftBestOfN(BestOfN):
    sharpness: PositiveFloat


class RegularizedBestOfN(BestOfN):
    beta: PositiveFloat


class Pessimism(Pooled):
    betas: Annotated[tuple[Annotated[float, Field(ge=1e-9, le=1e9)], ...], Field(min_length=1), OneOrMore]


class Checkpoints(Settings):
    name: Literal["checkpoints"]
    path: Filled | None
    beta: PositiveFloat
    watch: bool
    poll_seconds: PositiveFloat
    idle_minutes: PositiveFloat | None


class Iteration(Settings):
    rounds: Annotated[int, Field(ge=1, le=MOST_ROUNDS)] = 1
    data: Literal["all", "last"] = "all"
    start: Literal["initial", "last"] = "initial"
    labels: Literal["gold", "reweighted"] = "gold"
    weight_power: Annotated[float, Field(gt=0, le=1)] = 0.001


class RewardTraining(Supervised):
    freeze_embeddings: bool
    score_l2: NonNegativeFloat


class SftTraining(Supervised):
    turns: Literal["all", "last"]


Method = PpoSettings | GroupSettings | Direct | BestOfN | SoftBestOfN | RegularizedBestOfN | Pessimism | Checkpoints
METHODS: dict[str, type[Method]] = {
    "ppo": PpoSettings,
    "bon": BestOfN,
    "soft-bon": SoftBestOfN,
    "regularized-bon": RegularizedBestOfN,
    "pessimism": Pessimism,
    "grpo": GroupSettings,
    "rloo": GroupSettings,
    "dpo": Direct,
    "ipo": Direct,
    "slic": Direct,
    "simpo": Direct,
    "orpo": Direct,
    "chipo": Direct,
    "checkpoints": Checkpoints,
}
