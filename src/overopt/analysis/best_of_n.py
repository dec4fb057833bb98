"""The unbiased best-of-n estimator: every n from one pool of samples."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike


@lru_cache(maxsize=16)
def rank_weights(pool: int, ns: tuple[int, ...]) -> np.ndarray:
    """[n, rank]: the chance C(i−1, n−1) / C(N, n) that the i-th worst of the pool is the best of n.

    Computed downwards from the top rank's n / N, since the binomials themselves overflow.
    """
    if not 1 <= min(ns) <= max(ns) <= pool:
        raise ValueError(f"every n must be between 1 and the pool's size, {pool}")
    n = np.array(ns, dtype=float)[:, None]
    rank = np.arange(pool, 1, -1)
    return np.cumprod(np.hstack([n / pool, np.maximum(rank - n, 0) / (rank - 1)]), axis=1)[:, ::-1].copy()


def selection_weights(proxy: ArrayLike, ns: Sequence[int]) -> np.ndarray:
    """[n, answer]: the chance that each answer is picked. Answers that tie share their ranks' weights equally.

    One that has no score ranks lowest.
    """
    _, level, ties = np.unique(np.where(np.isnan(proxy), -np.inf, proxy), return_inverse=True, return_counts=True)
    by_rank = rank_weights(len(level), tuple(ns))
    return (np.add.reduceat(by_rank, np.cumsum(ties) - ties, axis=1) / ties)[:, level]


def kl_bound(n: int) -> float:
    """KL from the initial policy, in nats. An upper bound, loose where answers repeat."""
    return math.log(n) - (n - 1) / n


def values_of_n(chosen: Sequence[int] | None, pool: int) -> tuple[int, ...]:
    """Always with 1, which is the initial policy. Unless chosen: the powers of two, and the whole pool."""
    return tuple(sorted({1, *(chosen or (pool, *(2**power for power in range(pool.bit_length()))))}))
