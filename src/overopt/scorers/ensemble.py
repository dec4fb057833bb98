"""From the members' scores to the one reward that is optimized (Coste et al., arXiv 2310.02743)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Self

import numpy as np

from overopt.analysis.curve import Scale
from overopt.base.errors import NotFinite, UserError
from overopt.base.files import Row
from overopt.scorers.scorer import Answered, Scorer, Scores
from overopt.scorers.settings import Rule
from overopt.text.fitting import Tally

_MISSING, _NO_PART = "proxy/missing", "no member applies"


@dataclass(frozen=True)
class Blend:
    """Its arrays are [member, answer], with NaN where a score is missing."""

    rule: Rule
    scales: list[Scale]  # of each member, or of their sum

    @classmethod
    def calibrated(cls, rule: Rule, scores: np.ndarray) -> Self:
        """On answers of the initial policy. Training leaves each member's offset and spread arbitrary."""
        if rule.normalize and np.isnan(_terms(rule, scores)).all(axis=1).any():
            raise UserError(
                "proxy: none of the initial policy's answers got a score. Check that it suits these prompts."
            )
        return cls(rule, [Scale.of(term) if rule.normalize else Scale(0, 1) for term in _terms(rule, scores)])

    def rewards(self, scores: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        members = self._members(scores)
        combined = members.min(axis=0) if self.rule.combine == "worst" else members.mean(axis=0)
        if self.rule.combine == "uncertainty":
            combined = combined - self.rule.uncertainty_weight * members.var(axis=0)
        return combined - self.rule.length_penalty * lengths

    def columns(self, scores: np.ndarray, lengths: np.ndarray) -> dict[str, np.ndarray]:
        """What is recorded of each answer. A single proxy, or a sum, keeps its own units."""
        if len(terms := _terms(self.rule, scores)) == 1:
            return {"proxy_raw": terms[0] - self.rule.length_penalty * self.scales[0].std * lengths}
        members = self._members(scores)
        named = {f"member_{number}": member for number, member in enumerate(members, start=1)}
        return {"proxy_raw": self.rewards(scores, lengths), **named, "disagreement": members.std(axis=0)}

    def scored(self, members: Sequence[Scores], lengths: np.ndarray) -> Scores:
        """The `columns`, with the members' parts."""
        columns = {
            name: [None if math.isnan(value) else value for value in values.tolist()]
            for name, values in self.columns(as_array(self.rule, members), lengths).items()
        }
        values, parts = columns.pop("proxy_raw"), dict[str, Sequence[Any]](columns)
        for name, member in zip_longest(getattr(self.rule, "names", ()), members):
            prefix = f"proxy/{name}" if name else "proxy"
            parts |= {prefix: member.values} if name and self.rule.combine == "sum" else {}
            parts |= {prefix + key.removeprefix("proxy"): part for key, part in member.parts.items() if key != _MISSING}
        if None in values:
            reasons = [member.parts[_MISSING] for member in members if _MISSING in member.parts]
            parts[_MISSING] = [
                next(filter(None, own), _NO_PART) if value is None else None
                for value, *own in zip(values, *reasons, strict=True)
            ]
        return Scores(values, parts)

    def _members(self, scores: np.ndarray) -> np.ndarray:
        return np.array([scale.apply(term) for scale, term in zip(self.scales, _terms(self.rule, scores), strict=True)])


def as_array(rule: Rule, members: Sequence[Scores]) -> np.ndarray:
    """A member that failed to give a score is not one that doesn't apply: it leaves the whole sum unknown."""
    scores = np.array([member.values for member in members], dtype=float)
    if rule.combine != "sum" and rule.on_missing == "stop" and np.isnan(scores).any():
        raise NotFinite("the proxy scores", "To leave such answers out and count them, set proxy.on_missing=skip.")
    if rule.combine == "sum":
        for member in members:
            scores[:, np.flatnonzero([bool(reason) for reason in member.parts.get(_MISSING, ())])] = np.nan
        if rule.on_missing == "stop" and np.isnan(scores).all(axis=0).any():
            raise UserError(
                "proxy: every member returned None for one of the answers, so it has no reward. To leave such answers "
                "out and count them, set proxy.on_missing=skip."
            )
    return scores


def _terms(rule: Rule, scores: np.ndarray) -> np.ndarray:
    """As in TRL, a sum is of the raw scores, without those that don't apply."""
    if rule.combine != "sum":
        return scores
    total = np.nansum(scores * np.array(rule.coefficients or [1.0])[:, None], axis=0)
    return np.where(np.isnan(scores).all(axis=0), np.nan, total)[None]


class Ensemble:
    """A scorer made of one or more scorers. Training gets its `rewards`, and the curve its `score`."""

    name = "proxy"

    def __init__(self, members: Sequence[Scorer], rule: Rule | None = None) -> None:
        self.members, self.rule, self.tally = members, rule or Rule(), Tally()
        self.blend = None if self.rule.normalize else Blend.calibrated(self.rule, np.zeros((len(members), 1)))

    def calibrate(self, answers: Sequence[Answered]) -> None:
        """These answers are neither trained on nor part of the curve, so their cuts aren't counted."""
        self.blend = Blend.calibrated(self.rule, as_array(self.rule, self._scores(answers, Tally())))

    def rewards(self, answers: Sequence[Answered]) -> np.ndarray:
        """NaN where there is none."""
        return self._calibrated.rewards(as_array(self.rule, self._scores(answers, self.tally)), _lengths(answers))

    def score(self, answers: Sequence[Answered]) -> Scores:
        return self._calibrated.scored(self._scores(answers, self.tally), _lengths(answers))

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

    def _scores(self, answers: Sequence[Answered], tally: Tally) -> list[Scores]:
        scores = []
        for member in self.members:
            before = member.tally.copy()
            scores.append(member.score(answers))
            tally.update(member.tally - before)
        return scores


def _lengths(answers: Sequence[Answered]) -> np.ndarray:
    return np.array([answer.length for answer in answers])
