"""From the members' scores to the one reward that is optimized (Coste et al., arXiv 2310.02743)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from overopt.analysis.curve import Scale
from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.scorers.scorer import Answered, Scorer, Scores
from overopt.scorers.settings import Rule
from overopt.text.fitting import Tally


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


class Ensemble:
    """A scorer made of one or more scorers. Training gets its `rewards`, and the curve its `score`."""

    name = "proxy"

    def __init__(self, members: Sequence[Scorer], rule: Rule | None = None) -> None:
        self.members, self.rule, self.tally = members, rule or Rule(), Tally()
        self.blend = None if self.rule.normalize else Blend(self.rule, [Scale(0, 1)] * len(members))

    def calibrate(self, answers: Sequence[Answered]) -> None:
        """These answers are neither trained on nor part of the curve, so their cuts aren't counted."""
        self.blend = Blend.calibrated(self.rule, self._scores(answers, Tally()))

    def rewards(self, answers: Sequence[Answered]) -> np.ndarray:
        return self._calibrated.rewards(self._scores(answers, self.tally), _lengths(answers))

    def score(self, answers: Sequence[Answered]) -> Scores:
        columns = self._calibrated.columns(self._scores(answers, self.tally), _lengths(answers))
        return Scores(columns.pop("proxy_raw").tolist(), {name: part.tolist() for name, part in columns.items()})

    def state(self) -> Row:
        return {"scales": [[scale.mean, scale.std] for scale in self._calibrated.scales]}

    def resume(self, state: Row) -> None:
        if "scales" in state:  # the first release saved none
            self.blend = Blend(self.rule, [Scale(*scale) for scale in state["scales"]])

    @property
    def _calibrated(self) -> Blend:
        if self.blend is None:
            raise UserError("The ensemble isn't normalized yet. First `calibrate` it on the initial policy's answers.")
        return self.blend

    def _scores(self, answers: Sequence[Answered], tally: Tally) -> np.ndarray:
        scores = []
        for member in self.members:
            before = member.tally.copy()
            scores.append(member.score(answers).values)
            tally.update(member.tally - before)
        return np.array(scores)


def _lengths(answers: Sequence[Answered]) -> np.ndarray:
    return np.array([answer.length for answer in answers])
