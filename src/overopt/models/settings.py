"""Settings of sampling, of adapters and of reward models."""

import re
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_serializer

from overopt.settings import Filled, Settings
from overopt.sources import ModelSettings
from overopt.text.settings import Template, TokenizerSettings

_SECRET = re.compile(r"(key|token|secret|password|authorization|credentials)$", re.IGNORECASE)


class Sampling(Settings):
    max_new_tokens: PositiveInt
    temperature: PositiveFloat


class Lora(Settings):
    rank: PositiveInt | None
    alpha: PositiveFloat
    targets: tuple[Filled, ...] | None


class Readout(Settings):
    """How a reward model's outputs become one score."""

    pooling: Literal["last", "mean"] | None
    label: str | None
    versus: str | None


class ReaderSettings(Settings):
    """A model with the tokenizer and template through which it reads text."""

    model: ModelSettings
    tokenizer: TokenizerSettings
    template: Template


class Backbone(Settings):
    """The LLaMA that an AlpacaFarm reward model was trained from."""

    path: Filled | None
    revision: str | None
    allow_pickle: bool


class ScorerSettings(ReaderSettings, Readout):
    backbone: Backbone

    @property
    def title(self) -> str:
        return self.model.path


class FunctionSettings(Settings):
    target: Filled = Field(alias="_target_")
    arguments: dict[str, Any]

    @property
    def title(self) -> str:
        return self.target

    @field_serializer("arguments")
    def _without_secrets(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {
            name: "(hidden)"
            if _SECRET.search(name)
            else self._without_secrets(value)
            if isinstance(value, dict)
            else value
            for name, value in arguments.items()
        }
