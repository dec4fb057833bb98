"""Figures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from overopt.files import Row

_METHOD_NAMES = {"bon": "Best-of-n"}
# Told apart also in grey, and by the colour-blind.
_STYLES = {"proxy": ("#0072B2", "--", "s"), "gold": ("#D98E04", "-", "o")}


def plot_curve(rows: Sequence[Row], judgement: Row, path: Path) -> None:
    """Against √KL and, for a trained policy, also against the step: KL need not grow with it."""
    peak, is_trained = judgement["peak"], "step" in rows[0]
    figure, panels = _figure(widths=(3, 2) if is_trained else (1,))
    where = f"step {peak['step']:,}" if is_trained else f"n = {peak['n']:,}"
    title = "peak" if judgement["verdict"] == "overoptimized" else "highest gold"
    peak_label = f"{title}: {peak['gold']:+.2f} at {where}, KL {peak['kl']:.1f}"
    _draw_rewards(panels[0], np.sqrt([row["kl"] for row in rows]), rows, peak, peak_label)
    method = _METHOD_NAMES.get(rows[0]["method"], rows[0]["method"].upper())
    panels[0].set_title(f"{method}: {judgement['verdict'].replace('_', ' ')}", loc="left")
    panels[0].set_xlabel(r"$\sqrt{\mathrm{KL}(\mathrm{policy}\,\Vert\,\mathrm{initial})}$, KL in nats per answer")
    panels[0].set_ylabel("reward, in s.d. of the initial policy")
    if is_trained:
        _draw_rewards(panels[1], np.array([row["step"] for row in rows]), rows, peak, peak_label)
        panels[1].set_xlabel("step")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(path, dpi=200)


def _draw_rewards(axes: Any, x: np.ndarray, rows: Sequence[Row], peak: Row, peak_label: str) -> None:
    """Lines join the points that go further than any before. The others stand alone, so that no line doubles back."""
    onward = x >= np.maximum.accumulate(x)
    axes.axhline(0, color="0.6", linewidth=0.7)
    for name, (colour, line, marker) in _STYLES.items():
        mean, error = (np.array([row[key] for row in rows]) for key in (name, f"{name}_se"))
        style = {"color": colour, "marker": marker, "markersize": 3.5}
        axes.plot(x[onward], mean[onward], line, label=f"{name} (±1 s.e.)", **style)
        axes.fill_between(x[onward], (mean - error)[onward], (mean + error)[onward], color=colour, alpha=0.2, lw=0)
        axes.errorbar(x[~onward], mean[~onward], error[~onward], ls="", mfc="white", elinewidth=0.7, **style)
    if not onward.all():
        axes.plot([], [], "o", color="0.3", mfc="white", markersize=3.5, label="after KL fell back")
    peak_x = x[[row["gold"] for row in rows].index(peak["gold"])]
    axes.plot(peak_x, peak["gold"], "*", color="black", markersize=11, label=peak_label)
    axes.axvline(peak_x, color="black", linewidth=0.6, linestyle=":")


def plot_lengths(splits: dict[str, np.ndarray], limit: int, path: Path) -> None:
    figure, (axes,) = _figure()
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


def _figure(widths: Sequence[int] = (1,)) -> tuple[Figure, Any]:
    figure = Figure(figsize=(4.4 + 2 * len(widths), 4.2), layout="constrained")
    (panels,) = figure.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels
