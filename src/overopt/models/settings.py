"""Settings of sampling, of reward models, and of how much is computed at a time."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from overopt.settings import Filled, Settings
from overopt.sources import ModelSettings
from overopt.text.settings import Template, TokenizerSettings


class Sampling(Settings):
    max_new_tokens: PositiveInt
    temperature: PositiveFloat


class Batching(Settings):
    micro_batch_tokens: PositiveInt
    sampling_batch_size: PositiveInt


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
