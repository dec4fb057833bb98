"""How an ensemble's scores become one reward."""

from typing import Literal

from pydantic import NonNegativeFloat

from overopt.base.settings import Settings


class Rule(Settings):
    combine: Literal["mean", "worst", "uncertainty", "weights"] = "mean"
    uncertainty_weight: NonNegativeFloat = 0.5
    normalize: bool = True
    length_penalty: NonNegativeFloat = 0.0
