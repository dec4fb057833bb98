"""Other ways than best-of-n to pick from a pool of answers. Each gives every answer's exact chance, [point, answer].

An answer that has no score ranks lowest.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy.special import betaln, roots_legendre, xlogy

from overopt.analysis.best_of_n import rank_weights

# A clock with rate 1 rings between these values of ln(time), but for a chance of 1e-12.
_EARLIEST, _LATEST = -28.0, 3.5
_STEP = 1 / 3  # in ln(time). The trapezoid rule then misses by 1e-11
_REACH, _MARGIN = 8, 12  # a count lies within so many standard deviations of its mean, and so many more
_WAVES = 32  # past these, the Fourier transform of a count within its reach is under 1e-14


def soft_weights(scores: np.ndarray, ns: Sequence[int]) -> np.ndarray:
    """Soft best-of-n (arXiv 2506.19248): draw n of the pool, and pick one by the softmax of `scores`.

    Give each answer a clock that rings at the rate exp(score). The softmax picks the first to ring, so this is
    best-of-n on the order of the clocks. Answers that lie far apart always ring in the order of their scores.
    """
    order = np.argsort(-(scores := _with_lowest(scores)), kind="stable")
    by_place, weights = rank_weights(len(scores), tuple(ns))[:, ::-1], np.zeros((len(ns), len(scores)))
    cuts = np.flatnonzero(-np.diff(scores[order]) > _LATEST - _EARLIEST) + 1
    for places in np.split(np.arange(len(scores)), cuts):
        close, own = scores[order[places]], by_place[:, places]
        is_tie = close[0] == close[-1]
        weights[:, order[places]] = own.mean(axis=1, keepdims=True) if is_tie else _raced(close - close[0], own)
    return weights / weights.sum(axis=1, keepdims=True)


def _raced(scores: np.ndarray, by_place: np.ndarray) -> np.ndarray:
    """For falling scores: each answer's mean of `by_place` over the places at which its clock may ring.

    We integrate over the time at which it rings. Its place is then the number of others that have rung, a sum of
    independent coins, whose distribution has the product of theirs as its Fourier transform.
    """
    weights, rising = np.zeros_like(by_place), -scores
    for time in np.arange(_EARLIEST, rising[-1] + _LATEST, _STEP):
        first, last = np.searchsorted(rising, [time - _LATEST, time - _EARLIEST])  # earlier ones have surely rung
        rates = np.exp(scores[first:last] + time)
        rung = -np.expm1(-rates)
        reach = math.ceil(_REACH * math.sqrt(rung @ (1 - rung))) + _MARGIN
        counts = np.arange(max(0, int(rung.sum()) - reach), min(last - first, int(rung.sum()) + reach + 1))
        size = len(counts) | 1  # odd, so that no coin's transform is zero
        angles = 2 * np.pi / size * np.arange(min(size // 2, _WAVES) + 1)
        coins = 1 + rung * np.expm1(1j * angles)[:, None]
        of_places = by_place[:, first + counts] @ np.exp(-1j * np.outer(counts, angles))
        mirrored = np.where(angles, 2, 1) / size * coins.prod(axis=1)
        weights[:, first:last] += _STEP * rates * np.exp(-rates) * ((of_places * mirrored) @ (1 / coins)).real
    return weights.clip(0)


def pessimistic_weights(scores: np.ndarray, inverse_betas: Sequence[float]) -> np.ndarray:
    """χ² pessimism (arXiv 2503.21878): in proportion to how far a score lies above a threshold. 1/β = 0 takes any."""
    scores, pool = _with_lowest(scores), len(scores)
    gaps = scores - scores.max()
    sums, weights = np.sort(gaps)[::-1].cumsum(), np.full((len(inverse_betas), pool), 1 / pool)
    for own, inverse in zip(weights, inverse_betas, strict=True):
        if inverse:
            threshold = ((sums - pool / inverse) / np.arange(1, pool + 1)).max()
            own[:] = (gaps - threshold).clip(0) * inverse / pool
    return weights


def pool_kl(weights: np.ndarray) -> np.ndarray:
    """[point]: the KL from the initial policy of picking the i-th worst of N answers with the i-th lowest chance.

    That answer's quantile follows Beta(i, N − i + 1), and we take the KL of their mixture from the uniform
    distribution. For best-of-n without ties, it is exactly ln n − (n − 1)/n.
    """
    ranks, densities, widths = _quantile_grid(weights.shape[1])
    mixtures = np.array([(own[ranks] * densities).sum(axis=1) for own in np.sort(weights)])
    return np.where(np.ptp(weights, axis=1) > 1e-10 / weights.shape[1], (xlogy(mixtures, mixtures) @ widths).clip(0), 0)


@lru_cache(maxsize=4)
def _quantile_grid(pool: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For Gauss's rule: at each quantile, the ranks that can lie there, their densities, and the quantile's weight."""
    nodes, widths = roots_legendre(max(512, int(12 * math.sqrt(pool))))
    quantiles, span = (nodes[:, None] + 1) / 2, min(pool, int(_REACH * math.sqrt(pool)) + 4 * _MARGIN)
    ranks = (quantiles * pool - span / 2).astype(int).clip(0, pool - span) + np.arange(span)
    logs = ranks * np.log(quantiles) + (pool - 1 - ranks) * np.log1p(-quantiles) - betaln(ranks + 1, pool - ranks)
    return ranks, np.exp(logs), widths / 2


def _with_lowest(scores: np.ndarray) -> np.ndarray:
    is_missing = np.isnan(scores)
    return np.where(is_missing, scores[~is_missing].min(initial=0) - 1e12, scores)
