"""Settings of sampling, of adapters and of reward models."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from overopt.base.settings import Filled, Settings
from overopt.base.sources import ModelSettings
from overopt.text.settings import Template, TokenizerSettings


class Sampling(Settings):
    max_new_tokens: PositiveInt = 20
    temperature: PositiveFloat = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: PositiveInt | None = None
    stop: tuple[Filled, ...] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_text_is_a_list(cls, value: object) -> object:
        return [value] if isinstance(value, str | int | float) else value or None

    @property
    def stop_texts(self) -> tuple[str, ...]:
        return tuple(text.replace("\\n", "\n") for text in self.stop or ())  # Hydra reads no escapes


class Lora(Settings):
    rank: PositiveInt | None = None
    alpha: PositiveFloat = 16.0
    targets: tuple[Filled, ...] | None = None


class Readout(Settings):
    """How a reward model's outputs become one score."""

    pooling: Literal["last", "last_attended", "mean"] | None
    label: str | None
    versus: str | None


class ReaderSettings(Settings):
    """A model with the tokenizer and template through which it reads text."""

    model: ModelSettings
    tokenizer: TokenizerSettings
    template: Template


class Backbone(Settings):
    """The model that an adapter, or an AlpacaFarm reward model, was trained from."""

    path: Filled | None
    revision: str | None
    allow_pickle: bool


class ScorerSettings(ReaderSettings, Readout):
    backbone: Backbone
    reasoning: Literal["show", "hide"] | None = None

    @property
    def title(self) -> str:
        return self.model.path
