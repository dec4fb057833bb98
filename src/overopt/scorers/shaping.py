"""Reward shaping: RL trains on a reward that gains little from very high scores (Fu et al., arXiv 2502.18770)."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from scipy.special import expit, log_expit, ndtri

from overopt.analysis.curve import Scale
from overopt.data.records import Prompt
from overopt.scorers.ensemble import Blend
from overopt.scorers.scorer import Answered
from overopt.scorers.settings import Shaping

Shape = Callable[[np.ndarray, Sequence[Answered]], np.ndarray]  # from the answers' rewards to their shaped ones

_PERCENTILE = 0.85


def par(logits: np.ndarray, initial: np.ndarray) -> np.ndarray:
    """Preference as reward: the chance of being preferred to one of the initial policy's answers."""
    return expit(logits[:, None] - initial).mean(axis=1)


def log_sigmoid(logits: np.ndarray, initial: np.ndarray) -> np.ndarray:
    """The log of the chance of being preferred to a good initial answer: a percentile of a normal fitted to them."""
    return log_expit(logits - initial.mean() - ndtri(_PERCENTILE) * initial.std())


def clipping(bound: float) -> Shape:
    return lambda rewards, _: rewards.clip(-bound, bound)


def comparing(settings: Shaping, blend: Blend, initial: Mapping[Prompt, np.ndarray]) -> Shape:
    """`initial` has the rewards of the initial policy's answers to each prompt, with NaN for those that have none.

    The sigmoid gets the proxy's raw units, in which a Bradley-Terry model's differences are log-odds. The result is
    normalized as the proxy is, so that a penalty means as much with shaping as without.
    """
    rule = par if settings.shaping == "par" else log_sigmoid
    unit = settings.steepness * float(np.mean([scale.std for scale in blend.scales]))
    known = {prompt: unit * own[~np.isnan(own)] for prompt, own in initial.items() if not np.isnan(own).all()}
    everyone = np.concatenate(list(known.values()))  # for a prompt that has none of its own
    scale = (
        Scale.of(np.concatenate([rule(own, own) for own in known.values()])) if blend.rule.normalize else Scale(0, 1)
    )

    def shaped(rewards: np.ndarray, answers: Sequence[Answered]) -> np.ndarray:
        pairs = zip(unit * rewards[:, None], answers, strict=True)
        return scale.apply(np.concatenate([rule(own, known.get(answer.prompt, everyone)) for own, answer in pairs]))

    return shaped
