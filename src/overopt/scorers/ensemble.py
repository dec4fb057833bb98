"""From the members' scores to the one reward that is optimized (Coste et al., arXiv 2310.02743)."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import NonNegativeFloat

from overopt.analysis.curve import Scale
from overopt.base.settings import Settings


class Rule(Settings):
    combine: Literal["mean", "worst", "uncertainty", "weights"]
    uncertainty_weight: NonNegativeFloat
    normalize: bool
    length_penalty: NonNegativeFloat


@dataclass(frozen=True)
class Blend:
    rule: Rule
    scales: list[Scale]

    @classmethod
    def calibrated(cls, rule: Rule, scores: np.ndarray) -> Self:
        """On answers of the initial policy. Training leaves each member's offset and spread arbitrary."""
        return cls(rule, [Scale.of(member) if rule.normalize else Scale(0, 1) for member in scores])

    def rewards(self, scores: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        members = self._members(scores)
        combined = members.min(axis=0) if self.rule.combine == "worst" else members.mean(axis=0)
        if self.rule.combine == "uncertainty":
            combined = combined - self.rule.uncertainty_weight * members.var(axis=0)
        return combined - self.rule.length_penalty * lengths

    def columns(self, scores: np.ndarray, lengths: np.ndarray) -> dict[str, np.ndarray]:
        """What is recorded of each answer. A single proxy keeps its own units."""
        if len(scores) == 1:
            return {"proxy_raw": scores[0] - self.rule.length_penalty * self.scales[0].std * lengths}
        members = self._members(scores)
        named = {f"member_{number}": member for number, member in enumerate(members, start=1)}
        return {"proxy_raw": self.rewards(scores, lengths), **named, "disagreement": members.std(axis=0)}

    def _members(self, scores: np.ndarray) -> np.ndarray:
        return np.array([scale.apply(member) for scale, member in zip(self.scales, scores, strict=True)])
