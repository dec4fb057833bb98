"""Figures."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from overopt.base.files import Row
from overopt.reporting.conclusions import conclusion, place

_METHOD_NAMES = {"bon": "Best-of-n", "slic": "SLiC", "simpo": "SimPO"}
_METHOD_NAMES |= {name: name.title() for name in ("checkpoints", "evaluations", "policy")}
_KL_LABEL = r"$\sqrt{\mathrm{KL}(\mathrm{policy}\,\Vert\,\mathrm{initial})}$, KL in nats per answer"
# Told apart also in grey, and by the colour-blind.
_STYLES = {"proxy": ("#0072B2", "--", "s"), "gold": ("#D98E04", "-", "o")}


class _ShownFigure(Figure):
    """A notebook shows it without pyplot, which would pick a backend for the user's process."""

    def _repr_png_(self) -> bytes:
        self.savefig(picture := BytesIO(), format="png", dpi=110)
        return picture.getvalue()


def curve_figure(rows: Sequence[Row], judgement: Row) -> Figure:
    """Against √KL where it is known and, for a trained policy, also against the step: KL need not grow with it."""
    across = {} if rows[0]["kl"] is None else {_KL_LABEL: np.sqrt([max(row["kl"], 0) for row in rows])}
    if "step" in rows[0]:
        across["step"] = np.array([row["step"] for row in rows])
    figure, panels = _figure(widths=(3, 2)[: len(across)])
    for axes, (label, x) in zip(panels, across.items(), strict=True):
        _draw_rewards(axes, x, rows)
        if judgement["peak"]:
            _mark_peak(axes, x[[row["gold"] for row in rows].index(judgement["peak"]["gold"])], judgement)
        axes.set_xlabel(label)
    method = _METHOD_NAMES.get(rows[0]["method"], rows[0]["method"].upper())
    verdict = (judgement["verdict"] or "gold is still to be scored").replace("_", " ")
    figure.suptitle(f"{method}: {verdict}", x=0.015, ha="left", parse_math=False)
    if judgement["verdict"]:
        panels[0].set_title("\n".join(conclusion(judgement, rows)), loc="left", fontsize=8.5, color="0.3")
    panels[0].set_ylabel("reward, in s.d. of the initial policy")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure


def _draw_rewards(axes: Any, x: np.ndarray, rows: Sequence[Row]) -> None:
    """Lines join the points that go further than any before. The others stand alone, so that no line doubles back."""
    onward = x >= np.maximum.accumulate(x)
    axes.axhline(0, color="0.6", linewidth=0.7)
    for name, (colour, line, marker) in _STYLES.items():
        if rows[0][name] is None:
            continue
        mean, error = (np.array([row[key] for row in rows]) for key in (name, f"{name}_se"))
        style = {"color": colour, "marker": marker, "markersize": 3.5}
        axes.plot(x[onward], mean[onward], line, label=f"{name} (±1 s.e.)", **style)
        axes.fill_between(x[onward], (mean - error)[onward], (mean + error)[onward], color=colour, alpha=0.2, lw=0)
        axes.errorbar(x[~onward], mean[~onward], error[~onward], ls="", mfc="white", elinewidth=0.7, **style)
    if not onward.all():
        axes.plot([], [], "o", color="0.3", mfc="white", markersize=3.5, label="after KL fell back")


def _mark_peak(axes: Any, x: float, judgement: Row) -> None:
    peak, title = (
        judgement["peak"],
        "peak" if judgement["gain"]["clear"] and judgement["drop"]["clear"] else "highest gold",
    )
    label = f"{title}: {peak['gold']:+z.2f} at {place(peak)}" + ("" if peak["kl"] is None else f", KL {peak['kl']:.1f}")
    axes.plot(x, peak["gold"], "*", color="black", markersize=11, label=label)
    axes.axvline(x, color="black", linewidth=0.6, linestyle=":")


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
    figure = _ShownFigure(figsize=(4.4 + 2 * len(widths), 4.2), layout="constrained")
    (panels,) = figure.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels
