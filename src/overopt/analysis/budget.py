"""Gold on a budget: which answers to score, and what they say of the rest with the proxy's help.

This is prediction-powered inference (Angelopoulos et al., arXiv 2311.01453). The proxy only corrects for how the
scored answers differ from all. That correction is zero on average, whatever the proxy is worth.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from overopt.analysis.curve import is_rounding, standard_error
from overopt.analysis.uncertainty import t_quantile
from overopt.base import seeds
from overopt.base.errors import UserError

FEWEST = 5  # scores for a point
_PRIOR = 20  # the other points' spread counts for as much as this many of a point's own scores
_FAR = 3  # standard deviations of the proxy, past which a score says no more


def from_steps(steps: np.ndarray, prompts: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each answer's chance of being drawn, or NaN if it wasn't. The answers are in the order of their steps.

    The first point gets more, since all others are compared with it. Points that share their prompts get the same.
    """
    _, starts, sizes = np.unique(steps, return_index=True, return_counts=True)
    wishes = np.array([np.sqrt(max(1, len(sizes) - 1)), *np.ones(len(sizes) - 1)])
    check(count, len(steps), len(sizes), is_pool=False)
    counts = np.diff(np.floor(_shared_out(wishes, sizes, count).cumsum() + 1e-9), prepend=0).astype(int)
    chances = np.full(len(steps), np.nan)
    for start, size, own in zip(starts, sizes, counts, strict=True):
        by_prompt = np.argsort(prompts[start : start + size], kind="stable")
        chances[start + by_prompt[seeds.generator(seed, "budget").permutation(size)[:own]]] = own / size
    return chances


def from_pools(weights: Iterable[np.ndarray], count: int, seed: int) -> np.ndarray:
    """The same for best-of-n, from each n's weights. An answer that is often picked is more often drawn."""
    rest = iter(weights)
    squares, points = next(rest) ** 2, 0
    first = squares.copy()
    for points, own in enumerate(rest, start=1):  # noqa: B007 (it counts them)
        squares += own**2
    check(count, len(first), points + 1, is_pool=True)
    chances = _shared_out(np.sqrt(squares + points * first), np.ones(len(first)), count)
    random = seeds.generator(seed, "budget")
    order, is_drawn = random.permutation(len(chances)), np.zeros(len(chances), dtype=bool)
    reached = np.minimum(np.floor(chances[order].cumsum() + random.random()), count)  # systematic sampling
    is_drawn[order] = np.diff(reached, prepend=0) > 0
    return np.where(is_drawn, chances, np.nan)


def check(count: int, answers: int, points: int, is_pool: bool) -> None:
    shares = 4 * points if is_pool else points - 1 + np.sqrt(max(1, points - 1))
    if count < (least := min(answers, int(np.ceil(FEWEST * shares)))):
        raise UserError(f"gold.budget={count} is too little for {points} points. Set it to {least} or more.")


def _shared_out(wishes: np.ndarray, limits: np.ndarray, total: int) -> np.ndarray:
    """In proportion to the wishes, with none above its limit."""
    is_full = np.zeros(len(wishes), dtype=bool)
    while not is_full.all():
        shares = np.where(is_full, limits, wishes * (total - limits[is_full].sum()) / wishes[~is_full].sum())
        if not (shares > limits).any():
            return shares
        is_full |= shares > limits
    return limits.astype(float)


class Sampled(NamedTuple):
    """One point's answers."""

    clusters: np.ndarray
    cluster_count: int
    weights: np.ndarray
    gold_weights: np.ndarray  # the weights over the chances, and zero without a score
    proxy: np.ndarray
    gold: np.ndarray


def unit(gold: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The standard deviation of all answers' scores, and its standard error as a share of itself."""
    weights = weights / weights.sum()
    mean, count = float(weights @ gold), 1 / float(weights @ weights)
    variance = float(weights @ (gold - mean) ** 2)
    if is_rounding(variance**0.5, mean):
        return 1.0, 0.0
    kurtosis, unscored = max(3, weights @ (gold - mean) ** 4 / variance**2), max(0, 1 - count / len(gold))
    return (variance / (1 - unscored / count)) ** 0.5, float(np.sqrt(unscored * (kurtosis - 1) / (4 * count)))


def estimated(points: Iterable[Sampled]) -> Iterator[np.ndarray]:
    """For each point, a term for each cluster, with gold's estimate as their mean and its error as theirs.

    A few scores can miss a rare kind of answer, and then seem certain too. So a point's spread is raised towards
    that of all points, and widened from Student's t to the normal distribution.
    """
    found = list(map(_terms, points))
    spreads = np.array([standard_error(terms) ** 2 * count for terms, count, _ in found])
    for number, ((terms, count, unscored), own) in enumerate(zip(found, spreads, strict=True)):
        spread = own + max(0, spreads.mean() - own) * unscored * _PRIOR / (_PRIOR + count)
        widening = 1 + unscored * (t_quantile(max(2, count)) / t_quantile(np.inf) - 1)
        yield _with_variance(terms, spread * widening**2 / count, number)


def _terms(point: Sampled) -> tuple[np.ndarray, float, float]:
    """With the effective number of scores, and the share of the answers that have none.

    A cluster's slope on the proxy comes from the other clusters' scores, or its own would bias the correction.
    """

    def totals(values: np.ndarray) -> np.ndarray:
        return np.bincount(point.clusters, values, point.cluster_count)

    scored, gold = point.gold_weights / point.gold_weights.sum(), np.nan_to_num(point.gold)
    mean, count, proxy = scored @ gold, 1 / (scored @ scored), _standardized(point.proxy, point.weights)
    gold = gold - mean
    own = np.array([totals(scored * each) for each in (1, proxy, gold, proxy**2, proxy * gold, gold**2, scored)])
    others = own.sum(axis=1, keepdims=True) - own
    with np.errstate(all="ignore"):
        f, g, ff, fg, gg = others[1:6] / others[0]
        covariance, freedom = fg - f * g, others[0] ** 2 / others[6] - 2
        explained = (covariance**2 / ((ff - f * f) * (gg - g * g))).clip(0, 1)
        trust = np.where(freedom > 1, 1 - 2 * (1 - explained) / (explained * freedom), 0)  # a slope may be luck
        slopes = np.nan_to_num(trust.clip(0, 1) * covariance / np.maximum(ff - f * f, point.weights @ proxy**2))
    corrections = slopes * (totals(point.weights * proxy) - own[1])
    unscored = float(point.weights @ (point.gold_weights == 0))
    bessel = 1 + unscored / (2 * max(1, count - 1))
    return mean + point.cluster_count * (bessel * own[2] + corrections), count, unscored


def _standardized(proxy: np.ndarray, weights: np.ndarray) -> np.ndarray:
    known = np.where(np.isnan(proxy), 0, weights)
    mean = known @ np.nan_to_num(proxy) / known.sum()
    centred = np.nan_to_num(proxy - mean)
    if is_rounding(spread := np.sqrt(weights @ centred**2), mean):
        return np.zeros(len(proxy))
    clipped = (centred / spread).clip(-_FAR, _FAR)
    return clipped - weights @ clipped


def _with_variance(terms: np.ndarray, variance: float, number: int) -> np.ndarray:
    """It adds a fixed pattern that changes no mean, and is unrelated to these terms and to other points' patterns."""
    if len(terms) < 3 or (lacking := variance - standard_error(terms) ** 2) <= 0:
        return terms
    basis = np.column_stack([np.ones(len(terms)), terms - terms.mean()])
    pattern = np.random.default_rng(number).normal(size=len(terms))
    pattern -= basis @ np.linalg.lstsq(basis, pattern)[0]
    return terms + pattern * np.sqrt(lacking) / standard_error(pattern)
