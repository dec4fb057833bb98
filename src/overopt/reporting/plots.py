"""Figures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from overopt.files import Row

_METHOD_NAMES = {"bon": "Best-of-n"}
_STYLES = {
    "proxy": ("#0072B2", "--", "s"),
    "gold": ("#D98E04", "-", "o"),
}  # also apart in grey, and to the colour-blind


def plot_curve(rows: Sequence[Row], judgement: Row, path: Path) -> None:
    """Points are joined in the order they were reached: KL need not grow with the step."""
    figure, axes = _figure()
    distance = np.sqrt([row["kl"] for row in rows])
    axes.axhline(0, color="0.6", linewidth=0.7)
    for name, (colour, line, marker) in _STYLES.items():
        mean, error = (np.array([row[key] for row in rows]) for key in (name, f"{name}_se"))
        axes.plot(distance, mean, line, color=colour, marker=marker, markersize=3.5, label=f"{name} (±1 s.e.)")
        axes.fill_between(distance, mean - error, mean + error, color=colour, alpha=0.2, linewidth=0)
    peak = judgement["peak"]
    where = f"n = {peak['n']:,}" if "n" in peak else f"step {peak['step']:,}"
    title = "peak" if judgement["verdict"] == "overoptimized" else "highest gold"
    label = f"{title}: {peak['gold']:+.2f} at {where}, KL {peak['kl']:.1f}"
    axes.plot(np.sqrt(peak["kl"]), peak["gold"], "*", color="black", markersize=11, label=label)
    axes.axvline(np.sqrt(peak["kl"]), color="black", linewidth=0.6, linestyle=":")
    method = _METHOD_NAMES.get(rows[0]["method"], rows[0]["method"].upper())
    axes.set_title(f"{method}: {judgement['verdict'].replace('_', ' ')}", loc="left")
    axes.set_xlabel(r"$\sqrt{\mathrm{KL}(\mathrm{policy}\,\Vert\,\mathrm{initial})}$, KL in nats per answer")
    axes.set_ylabel("reward, in s.d. of the initial policy")
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    figure.savefig(path, dpi=300)


def plot_lengths(splits: dict[str, np.ndarray], limit: int, path: Path) -> None:
    figure, axes = _figure()
    lowest, highest = min(map(min, splits.values())), max(map(max, splits.values()))
    width = max(1, -(-(highest + 1 - lowest) // 50))
    edges = np.arange(lowest, highest + width + 1, width) - 0.5
    for (name, lengths), (colour, *_) in zip(splits.items(), _STYLES.values(), strict=False):
        shares = np.histogram(lengths, edges)[0] * 100 / len(lengths)
        axes.stairs(shares, edges, fill=True, alpha=0.55, color=colour, label=f"{name} ({len(lengths):,})")
    if limit <= 2 * highest:
        axes.axvline(limit, color="black", linestyle=":", label=f"limit ({limit:,})")
    axes.set(xlabel="tokens in a record's longest sequence", ylabel="% of records")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=200)


def _figure() -> tuple[Figure, Any]:
    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
