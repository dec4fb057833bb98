"""All settings of a run, typed and checked. Their defaults and meanings are in `conf/`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from overopt.algorithms.settings import METHODS, BestOfN, Direct, Method, RewardTraining, SftTraining, Share
from overopt.base.files import Row
from overopt.base.settings import Filled, Settings
from overopt.data.settings import Cleaning, ReadSettings
from overopt.functions import FunctionSettings
from overopt.models.settings import ReaderSettings, Sampling, ScorerSettings
from overopt.reporting.settings import Dashboard, Report, Tracking
from overopt.scorers.settings import Rule
from overopt.text.settings import Limits
from overopt.training.settings import Trainer

Part = TypeVar("Part", bound=Settings)

_MOST_MEMBERS = 256


class Data(ReadSettings, Cleaning, Limits):
    path: Filled | None
    eval_path: Filled | None
    prompt_tokens: PositiveInt | None = None


class Labels(Settings):
    source: Literal["gold", "given"]
    pairs: PositiveInt | None
    noise: Share
    validation_share: Annotated[float, Field(gt=0, le=0.5)]


class Evaluation(Settings):
    prompts: Annotated[int, Field(ge=2)] | None
    samples: PositiveInt
    every: PositiveInt
    keep_policies: bool | None
    stop_on_fall: bool


class Gold(Settings):
    when: Literal["during", "after", "later"]


class ModelGold(ScorerSettings, Gold):
    pass


class FunctionGold(FunctionSettings, Gold):
    pass


class Proxy(Rule):
    members: int | tuple[Filled, ...]

    @property
    def size(self) -> int:
        return self.members if isinstance(self.members, int) else len(self.members)

    @property
    def is_asked_for(self) -> bool:
        """Whether these settings make sense only with a reward model, and not with an implicit reward."""
        return self.members != 1 or self.length_penalty > 0

    @field_validator("members", mode="before")
    @classmethod
    def _a_count_or_a_list(cls, value: Any) -> Any:
        count = len(value) if isinstance(value, list | tuple) else value
        if not isinstance(count, int) or not 1 <= count <= _MOST_MEMBERS:
            raise ValueError(f"give a number from 1 to {_MOST_MEMBERS}, or a list of models: 'proxy.members=[A,B]'")
        return value


class ModelProxy(ScorerSettings, RewardTraining, Proxy):
    train: bool | None
    shared_head: bool

    @property
    def is_asked_for(self) -> bool:
        return super().is_asked_for or bool(self.train)

    @model_validator(mode="after")
    def _can_average(self) -> Self:
        if self.combine == "weights" and self.size > 1 and not (isinstance(self.members, int) and self.shared_head):
            raise ValueError(
                "combine=weights averages members that were trained from one start. "
                "Give proxy.members a number, and set proxy.shared_head=true"
            )
        return self


class FunctionProxy(FunctionSettings, Proxy):
    @model_validator(mode="after")
    def _is_alone(self) -> Self:
        if self.members != 1:
            raise ValueError("a function is one scorer. Remove proxy.members, and combine scores in the function")
        return self


class Sft(SftTraining):
    enabled: bool
    path: Filled | None


class Score(Settings):
    proxy: bool


class Prune(Settings):
    days: NonNegativeFloat | None
    confirm: bool

    @model_validator(mode="after")
    def _names_an_age(self) -> Self:
        if self.confirm and self.days is None:
            raise ValueError("say what to remove with prune.days=N")
        return self


class Preview(Settings):
    limit: PositiveInt


class Tokenize(Settings):
    format: Literal["npy", "hdf5"]
    dtype: Literal["uint16", "int16", "uint32", "int32", "int64"]
    inverse_mask: bool


class Config(ReaderSettings):
    task: Literal["curve", "sft", "reward", "score", "preview", "lengths", "tokenize", "report", "dashboard", "store"]
    seed: NonNegativeInt
    store: Filled
    dry_run: bool
    trainer: Trainer
    method: Method
    proxy: ModelProxy | FunctionProxy
    gold: ModelGold | FunctionGold
    data: Data
    sampling: Sampling
    labels: Labels
    eval: Evaluation
    sft: Sft
    score: Score
    prune: Prune
    preview: Preview
    tokenize: Tokenize
    report: Report
    dashboard: Dashboard
    wandb: Tracking

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        if self.dry_run and self.task in ("preview", "lengths", "tokenize", "report", "dashboard", "store"):
            raise ValueError(f"dry_run lists stages, and task={self.task} has none. Run it without")
        is_function = isinstance(self.proxy, FunctionProxy)
        if self.task == "reward" and (is_function or self.proxy.members != 1):
            raise ValueError("task=reward trains one model. Remove proxy.members and proxy._target_, and sweep seed")
        if self.task == "curve" and isinstance(self.method, Direct) and (is_function or self.proxy.is_asked_for):
            raise ValueError(
                f"method={self.method.name} has no reward model, so proxy.members, proxy.length_penalty, proxy.train "
                "and proxy._target_ would do nothing. Remove them, or choose bon, ppo, grpo or rloo"
            )
        if self.eval.stop_on_fall and self.gold.when != "during":
            raise ValueError("eval.stop_on_fall needs gold as the run goes on. Set gold.when=during")
        if self.task == "score" and not isinstance(self.method, BestOfN):
            raise ValueError("task=score optimizes nothing. Remove method=…")
        return self

    @field_validator("method", mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Method:
        if isinstance(value, dict) and "loss" in value and "rollouts" not in value:  # also a user's own, by any name
            return Direct.model_validate(value)
        if isinstance(value, dict) and "rollouts" in value and value.get("name") not in ("ppo", "grpo", "rloo"):
            raise ValueError("an RL method keeps the name of the one that it changes: ppo, grpo or rloo")
        if not isinstance(value, dict) or value.get("name") not in METHODS:
            raise ValueError(f"choose one of {', '.join(METHODS)}")
        return METHODS[value["name"]].model_validate(value)

    @field_validator("proxy", "gold", mode="before")
    @classmethod
    def _model_or_function(cls, value: Any, info: ValidationInfo) -> Settings:
        """A `_target_` takes the model's place."""
        if not isinstance(value, dict):
            raise ValueError(f"choose an entry of conf/{info.field_name}")
        kinds: list[type[Settings]] = (
            [ModelGold, FunctionGold] if info.field_name == "gold" else [ModelProxy, FunctionProxy]
        )
        kind, other = kinds[::-1] if value.get("_target_") else kinds
        if value.get("arguments") and not value.get("_target_"):
            raise ValueError(f"arguments are for a function. Name it with {info.field_name}._target_=MODULE.FUNCTION")
        unused = keys_of(other) - keys_of(kind)
        return kind.model_validate({key: item for key, item in value.items() if key not in unused})


def keys_of(kind: type[Settings]) -> set[str]:
    return {field.alias or name for name, field in kind.model_fields.items()}


def part(settings: Settings, kind: type[Part]) -> Part:
    """Only the settings that `kind` declares, so that the others stay out of a stage's key."""
    return kind(**{name: getattr(settings, name) for name in kind.model_fields})


@dataclass(frozen=True)
class Run:
    folder: Path
    overrides: tuple[str, ...] = ()  # as typed, less their secrets
    sweep: str | None = None  # the name that a sweep's jobs share
    template_keys: dict[str, set[str]] = field(default_factory=dict)  # per role, those that the user chose
    swept_keys: frozenset[str] = frozenset()
    warnings: tuple[Row, ...] = ()  # about how it was started; each has a code and a message
    callables: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # proxy and gold, from `overopt.run`

    @property
    def differences(self) -> list[str]:
        """The overrides that tell it from the other jobs of its sweep. Alone, all of them."""
        swept = [override for override in self.overrides if override.partition("=")[0] in self.swept_keys]
        return swept or list(self.overrides)

    @property
    def variant(self) -> str:
        """What the seeds of one setting share."""
        return " ".join(override for override in self.differences if not override.startswith("seed=")) or "default"

    def typed(self, *groups: str) -> list[str]:
        """The keys on the command line that are one of these, or lie under one."""
        keys = map(key_of, self.overrides)
        return [key for key in keys if any(key == group or key.startswith(f"{group}.") for group in groups)]


def key_of(override: str) -> str:
    return override.lstrip("+").partition("=")[0].rpartition("@")[2]
