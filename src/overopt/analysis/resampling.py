"""The bootstrap over prompts. A curve's points share their prompts, so one draw of prompts serves them all."""

import math
from functools import lru_cache

import numpy as np
from scipy.special import ndtri, stdtrit

LEVEL = 0.95
TAILS = ((1 - LEVEL) / 2, (1 + LEVEL) / 2)
NO_CHANGE = 1e-9  # in standard deviations: less than this is rounding, however certain
_DRAWS = 1000

Interval = list[float | None]  # an end is None where the data set no bound


def resampled_means(by_prompt: np.ndarray) -> np.ndarray:
    """From [point, prompt] to [draw, point]. The draws are fixed, so two measures of one curve stay paired.

    With few prompts the plain bootstrap is too narrow, so its spread is widened to that of Student's t.
    """
    prompts, means = by_prompt.shape[1], by_prompt.mean(axis=1)
    widening = math.sqrt(prompts / (prompts - 1)) * t_quantile(prompts) / ndtri(TAILS[1])
    return means + widening * (_shares(prompts) @ (by_prompt - means[:, None]).T)


def percentiles(draws: np.ndarray) -> Interval | None:
    return interval(*np.quantile(draws, TAILS, method="nearest"))


def interval(low: float, high: float) -> Interval | None:
    """None if it has no width: that the prompts happen to agree is no certainty."""
    if math.isfinite(low) and math.isclose(low, high, rel_tol=NO_CHANGE, abs_tol=NO_CHANGE):
        return None
    return [float(end) if math.isfinite(end) else None for end in (low, high)]


def t_quantile(count: float, choices: float = 1) -> float:
    """How many standard errors a 95% interval reaches, if it must hold for that many `choices` at once."""
    return float(stdtrit(count - 1, 1 - (1 - LEVEL) / (2 * choices)))


@lru_cache(maxsize=1)
def _shares(prompts: int) -> np.ndarray:
    return np.random.default_rng(0).multinomial(prompts, np.full(prompts, 1 / prompts), _DRAWS) / prompts
