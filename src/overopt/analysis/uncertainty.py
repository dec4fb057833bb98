"""Uncertainty within a run and between runs.

A curve's points share their prompts, so one bootstrap draw of prompts serves them all. Between runs a seed is the
unit: more prompts can't make up for few seeds.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
from scipy.special import ndtri, stdtrit

from overopt.analysis.curve import standard_error
from overopt.base.files import Row

LEVEL = 0.95
TAILS = ((1 - LEVEL) / 2, (1 + LEVEL) / 2)
NO_CHANGE = 1e-9  # in standard deviations: less than this is rounding, however certain
_DRAWS = 1000

Interval = list[float | None]  # an end is None where the data set no bound

_AVERAGED = ("kl", "proxy", "gold", "length", "repetition", "diversity", "unfinished")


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


def mean_estimate(estimates: Sequence[Row], lowest: float = -math.inf) -> Row:
    """A t interval over seeds, each with a `value` and an `interval` over prompts. One seed keeps its own.

    A few seeds can agree by luck, so it is never narrower than the prompts' noise alone would make it.
    """
    if len(estimates) == 1:
        return {name: estimates[0][name] for name in ("value", "interval")}
    values = np.array([estimate["value"] for estimate in estimates])
    below, above = np.maximum(_by_prompts(estimates), standard_error(values) * t_quantile(len(values))).tolist()
    mean = float(values.mean())
    return {"value": mean, "interval": interval(max(lowest, mean - below), mean + above)}


def mean_rows(curves: Sequence[Sequence[Row]], axis: str) -> list[Row]:
    """Step by step, as far as every seed has a point: a mean over those that lasted would be of the lucky ones."""
    by_position = [{row[axis]: row for row in rows} for rows in curves]
    shared = [position for position in by_position[0] if all(position in rows for rows in by_position)]
    return [{axis: position} | _mean_row([rows[position] for rows in by_position]) for position in shared]


def difference(estimates: Mapping[int, Row], baseline: Mapping[int, Row], choices: int) -> Row:
    """By seed. Paired if both have the same seeds, since a seed fixes the labels and the proxy; otherwise Welch's."""
    ours, theirs = (np.array([side[seed]["value"] for seed in sorted(side)]) for side in (estimates, baseline))
    value = float(ours.mean() - theirs.mean())
    if min(len(ours), len(theirs)) < 2:
        return {"value": value, "interval": None, "clear": None}
    if estimates.keys() == baseline.keys():
        se, freedom = standard_error(ours - theirs), len(ours) - 1.0
    else:
        a, b = standard_error(ours) ** 2, standard_error(theirs) ** 2
        se = math.sqrt(a + b)
        freedom = se**4 / (a * a / (len(ours) - 1) + b * b / (len(theirs) - 1)) if se else 1
    by_prompts = math.hypot(*(_by_prompts(list(side.values())).mean() for side in (estimates, baseline)))
    margin = max(by_prompts, se * t_quantile(freedom + 1, choices))
    return {
        "value": value,
        "interval": interval(value - margin, value + margin),
        "clear": bool(abs(value) > margin + NO_CHANGE),
    }


def _by_prompts(estimates: Sequence[Row]) -> np.ndarray:
    """How far below and above their mean the prompts' noise alone would reach."""
    reaches = [
        np.subtract(estimate["interval"] or [estimate["value"]] * 2, estimate["value"]) for estimate in estimates
    ]
    return np.linalg.norm(reaches, axis=0) / len(estimates)


def _mean_row(rows: Sequence[Row]) -> Row:
    known = {name: [row.get(name) for row in rows] for name in _AVERAGED}
    mean: Row = {name: None if None in values else float(np.array(values).mean()) for name, values in known.items()}
    for name in ("proxy", "gold"):
        by_prompts = math.hypot(*(row[f"{name}_se"] for row in rows)) / len(rows)
        mean[f"{name}_se"] = max(by_prompts, standard_error(np.array(known[name])))
    return mean
