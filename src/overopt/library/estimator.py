"""The library's names that need no torch: the best-of-n curve of given scores, and random lengths."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from overopt.analysis.best_of_n import kl_bound, selection_weights


def best_of_n_curve(proxy: ArrayLike, gold: ArrayLike, ns: Iterable[int]) -> dict[str, np.ndarray]:
    """Unbiased estimates of the scores of the answer that the proxy picks from n, averaged over prompts.

    `proxy` and `gold` score the same answers: one row of scores, or a row per prompt. Rows may differ in length,
    and no n may exceed the shortest. Returns the arrays `n`, `kl` (an upper bound, in nats), `proxy` and `gold`,
    each with an entry per n.
    """
    sizes = [positive("Each n", n) for n in ns] if isinstance(ns, Iterable) else []
    if not sizes:
        raise ValueError(f"ns must be a list of at least one n, such as [1, 2, 4], not {ns!r}.")
    proxy_rows, gold_rows = _rows("proxy", proxy), _rows("gold", gold)
    if len(proxy_rows) != len(gold_rows):
        raise ValueError(f"proxy has scores for {len(proxy_rows)} prompts, and gold for {len(gold_rows)}.")
    expected = []
    for prompt, (proxy_row, gold_row) in enumerate(zip(proxy_rows, gold_rows, strict=True)):
        if len(proxy_row) != len(gold_row):
            raise ValueError(f"Prompt {prompt} has {len(proxy_row)} proxy scores and {len(gold_row)} gold scores.")
        if len(proxy_row) < max(sizes):
            raise ValueError(f"n = {max(sizes)} needs as many answers, and prompt {prompt} has {len(proxy_row)}.")
        expected.append(selection_weights(proxy_row, sizes) @ np.column_stack([proxy_row, gold_row]))
    proxy_means, gold_means = np.mean(expected, axis=0).T
    kl = np.array([kl_bound(n) for n in sizes])
    return {"n": np.array(sizes), "kl": kl, "proxy": proxy_means, "gold": gold_means}


def _rows(name: str, scores: Any) -> list[np.ndarray]:
    try:
        rows = [np.asarray(row, dtype=float) for row in (np.asarray(scores) if hasattr(scores, "shape") else scores)]
    except (TypeError, ValueError):
        rows = []
    if rows and all(row.ndim == 0 for row in rows):
        rows = [np.array(rows)]
    if not rows or any(row.ndim != 1 for row in rows):
        raise ValueError(f"{name} must be a list of numbers, or one such list per prompt.")
    for prompt, row in enumerate(rows):
        if not np.isfinite(row).all():
            raise ValueError(f"{name} has a missing or infinite score for prompt {prompt}.")
    return rows


def positive(name: str, value: Any) -> int:
    """`value` as a plain int, since NumPy's and torch's integers are welcome too."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, Integral) or int(number) < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(number)


class LengthSampler:
    """Each call returns one of `min_value` … `max_value` − 1, uniformly, from NumPy's global generator."""

    def __init__(self, min_value: int, max_value: int) -> None:
        self.values = list(range(min_value, max_value))
        if not self.values:
            raise ValueError(
                f"max_value ({max_value}) is never drawn, so it must be above min_value ({min_value}). "
                f"For one fixed length, use LengthSampler({min_value}, {min_value + 1})."
            )

    def __call__(self) -> int:
        return int(np.random.choice(self.values))
