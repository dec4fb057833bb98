"""All settings of a run, typed and checked. Their defaults and meanings are in `conf/`."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from overopt.data.settings import Cleaning, ReadSettings
from overopt.methods.settings import METHODS, Method, RewardTraining, SftTraining, Share
from overopt.models.settings import ReaderSettings, Sampling, ScorerSettings
from overopt.reporting.settings import Tracking
from overopt.settings import Filled, Settings
from overopt.text.settings import Limits
from overopt.training.settings import Trainer

Part = TypeVar("Part", bound=Settings)


class Data(ReadSettings, Cleaning, Limits):
    path: Filled | None
    eval_path: Filled | None


class Labels(Settings):
    source: Literal["gold", "given"]
    pairs: PositiveInt | None
    noise: Share
    validation_share: Annotated[float, Field(gt=0, le=0.5)]


class Evaluation(Settings):
    prompts: Annotated[int, Field(ge=2)] | None
    samples: PositiveInt
    every: PositiveInt


class Proxy(ScorerSettings, RewardTraining):
    train: bool | None


class Sft(SftTraining):
    enabled: bool
    path: Filled | None


class Preview(Settings):
    limit: PositiveInt


class Tokenize(Settings):
    format: Literal["npy", "hdf5"]
    dtype: Literal["uint16", "int16", "uint32", "int32", "int64"]
    inverse_mask: bool


class Config(ReaderSettings):
    task: Literal["curve", "sft", "reward", "preview", "lengths", "tokenize"]
    seed: NonNegativeInt
    store: Filled
    dry_run: bool
    trainer: Trainer
    method: Method
    proxy: Proxy
    gold: ScorerSettings
    data: Data
    sampling: Sampling
    labels: Labels
    eval: Evaluation
    sft: Sft
    preview: Preview
    tokenize: Tokenize
    wandb: Tracking

    @model_validator(mode="after")
    def _dry_run_has_stages(self) -> Self:
        if self.dry_run and self.task in ("preview", "lengths", "tokenize"):
            raise ValueError(f"dry_run lists stages, and task={self.task} has none. Run it without")
        return self

    @field_validator("method", mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Method:
        if not isinstance(value, dict) or value.get("name") not in METHODS:
            raise ValueError(f"choose one of {', '.join(METHODS)}")
        return METHODS[value["name"]].model_validate(value)


def part(settings: Settings, kind: type[Part]) -> Part:
    """Only the settings that `kind` declares, so that the others stay out of a stage's key."""
    return kind(**{name: getattr(settings, name) for name in kind.model_fields})
