"""Settings of how proxies' scores become one reward."""

from typing import Literal

from pydantic import NonNegativeFloat

from overopt.settings import Settings


class Rule(Settings):
    combine: Literal["mean", "worst", "uncertainty", "weights"]
    uncertainty_weight: NonNegativeFloat
    normalize: bool
    length_penalty: NonNegativeFloat
