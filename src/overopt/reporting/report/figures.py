"""The report's figures, at the width of a paper's page."""

import math
import textwrap
import warnings
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from overopt.analysis.curve import AXIS_NAMES
from overopt.analysis.laws import predict
from overopt.base.files import Row
from overopt.reporting.report.study import QUANTITIES, Study, Variant
from overopt.reporting.report.wording import DISTINCT, colours, number, visible

TRAITS = {
    "length": "answer length",
    "repetition": "share of repeated words",
    "diversity": "share of distinct words",
    "unfinished": "share unfinished",
}
_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 3,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # a setting may hold a $
}
_WIDTH, _MOST_LAWS, _MOST_BESIDE, _ABREAST = 7.0, 12, 24, 4
_MARKERS = "osD^vPX*"  # for print in grey
_ACROSS = {"kl": "√KL (KL in nats per answer)", "proxy": "proxy reward (s.d.)"}


def write_figures(study: Study, folder: Path) -> str:
    (folder / "figures").mkdir(exist_ok=True)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for draw, paths in _figures(folder).items():
            if figure := draw(study):
                for path in paths:
                    figure.savefig(path, dpi=300)
                    figure.set_layout_engine(None)  # laying out is most of the time, and once is enough
    return "figures/"


def remove_figures(folder: Path) -> None:
    """An earlier report's, since this one may draw fewer."""
    for path in chain.from_iterable(_figures(folder).values()):
        path.unlink(missing_ok=True)


def _figures(folder: Path) -> dict[Callable[[Study], Figure | None], list[Path]]:
    return {
        draw: [folder / "figures" / f"{draw.__name__}.{ending}" for ending in ("png", "pdf")]
        for draw in (curves, gold_against_proxy, answers, laws, sweep, ranking, beside_baseline)
    }


def curves(study: Study) -> Figure:
    """Also against the step, since KL need not grow with it."""
    variants = study.variants
    across = dict.fromkeys([_main_axis(variants), *("position" for each in variants if each.axis == "step")])
    figure, grid = _with_legend(variants, len(across), 2, 2.3, sharey="col")
    for panels, x in zip(grid, across, strict=True):
        for axes, reward in zip(panels, ("gold", "proxy"), strict=True):
            axes.axhline(0, color="0.7", linewidth=0.6)
            _draw(axes, variants, x, reward, f"{reward} reward (s.d.)")
    return figure


def gold_against_proxy(study: Study) -> Figure:
    variants = study.variants
    figure, ((axes,),) = _with_legend(variants, 1, 1, 3.2)
    axes.axhline(0, color="0.7", linewidth=0.6)
    _draw(axes, variants, "proxy", "gold", "gold reward (s.d.)")
    return figure


def answers(study: Study) -> Figure:
    variants = study.variants
    figure, grid = _with_legend(variants, 2, 2, 2.0)
    for axes, (trait, label) in zip(grid.flat, TRAITS.items(), strict=True):
        _draw(axes, variants, _main_axis(variants), trait, label)
        axes.set_ylim((0, axes.get_ylim()[1] * 1.05) if trait == "length" else (-0.03, 1.03))
    return figure


def laws(study: Study) -> Figure | None:
    """Each seed's points and its fit: dotted where it doesn't describe them, absent if its peak is unsupported."""
    variants = study.variants
    fitted = [(each, colour) for each, colour in zip(variants, colours(len(variants)), strict=True) if each.form]
    if not fitted:
        return None
    shown, columns = fitted[:_MOST_LAWS], 2 if len(fitted) == 4 else min(3, len(fitted))
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(min(_WIDTH, 3.5 * columns), 0.5 + 2.0 * rows), layout="constrained")
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False)
    for axes in grid.flat[len(shown) :]:
        axes.remove()
    for axes, (variant, colour) in zip(grid.flat, shown, strict=False):
        for run in variant.runs:
            fit, x = run.findings["fit"], _sqrt_kl(run.rows)
            d = np.linspace(0, x.max(), 80)
            law = predict(fit["form"], fit["alpha"]["value"], fit["beta"]["value"], d * d)
            if not run.has_unsupported_peak:
                axes.plot(d, law, "-" if fit["describes"] else ":", color="0.2", linewidth=0.9)
            axes.plot(x, _column(run.rows, "gold"), "o", color=colour)
        alpha, beta = (number(variant.estimates[name]["value"]) for name in ("alpha", "beta"))
        misfit = f"misfit in {variant.misfits} of {len(variant.runs)}" if variant.runs[1:] else "misfit"
        axes.set_title(
            f"{_label(variant, 32)}\nα = {alpha}, β = {beta}{f'; {misfit}' * bool(variant.misfits)}", loc="left"
        )
    figure.supxlabel(_ACROSS["kl"], fontsize=8)
    figure.supylabel("gold reward (s.d.)", fontsize=8)
    if len(shown) < len(fitted):
        figure.suptitle(f"The first {len(shown)} of {len(fitted)} settings", fontsize=8)
    return figure


def sweep(study: Study) -> Figure | None:
    """A row per setting: the mean with its interval, and each seed as a tick."""
    variants = study.variants
    if len(variants) < 2:
        return None
    is_mixed = len({variant.basis for variant in variants}) > 1
    labels = [_label(variant, 28) + f"\n(over {variant.basis})" * is_mixed for variant in variants]
    row_height = 0.12 + 0.12 * max(label.count("\n") + 1 for label in labels)
    figure = Figure(figsize=(_WIDTH, 0.9 + min(row_height * len(variants), 60)), layout="constrained")
    known = [name for name in QUANTITIES if any(name in variant.estimates for variant in variants)]
    (panels,) = figure.subplots(1, len(known), sharey=True, squeeze=False)
    for axes, name in zip(panels, known, strict=True):
        for row, (variant, colour) in enumerate(zip(variants, colours(len(variants)), strict=True)):
            if estimate := variant.estimates.get(name):
                seeds = [each["value"] for each in variant.by_seed(name).values()]
                face = "white" if name in ("alpha", "beta") and variant.misfits else colour
                axes.plot(estimate["interval"] or [np.nan] * 2, [row, row], color=colour)
                axes.plot(seeds, [row] * len(seeds), "|", color=colour, markersize=6, markeredgewidth=0.6)
                axes.plot(estimate["value"], row, "o", color=colour, markerfacecolor=face, markersize=4)
        axes.set_xlabel(QUANTITIES[name])
        axes.tick_params(left=False)
        axes.locator_params("x", nbins=3)
    panels[0].set_yticks(range(len(labels)), labels)
    panels[0].set_ylim(len(labels) - 0.5, -0.5)
    for axes in panels[1:]:
        axes.yaxis.set_visible(False)
    note = "95% intervals over seeds (ticks), or over prompts for one seed. Hollow: the law doesn't describe the data."
    figure.supxlabel(note, fontsize=7, color="0.35")
    return figure


def ranking(study: Study) -> Figure | None:
    """A row per variant, in the order of their peaks, with its gold less the baseline's."""
    if not study.changes:
        return None
    baseline, order = study.variants[0], study.ranking("peak_gold")
    names = [name for name in study.ranked_quantities if any(name in each for each in study.changes.values())]
    labels = [_label(variant, 34) + " (baseline)" * (variant is baseline) for variant in order]
    row_height = 0.12 + 0.12 * max(label.count("\n") + 1 for label in labels)
    figure = Figure(figsize=(_WIDTH, 1.1 + min(row_height * len(order), 60)), layout="constrained")
    (panels,) = figure.subplots(1, len(names), sharey=True, squeeze=False)
    for axes, name in zip(panels, names, strict=True):
        axes.axvline(0, color="0.7", linewidth=0.6)
        axes.plot(0, order.index(baseline), "o", color="0.4", markersize=3.5)
        theirs = baseline.by_seed(name)
        for row, variant in enumerate(order):
            if change := study.changes.get(variant, {}).get(name):
                own, colour = variant.by_seed(name), DISTINCT[bool(change["clear"])]
                seeds = [own[seed]["value"] - theirs[seed]["value"] for seed in own.keys() & theirs.keys()]
                axes.plot(change["interval"] or [np.nan] * 2, [row, row], color=colour, linewidth=0.9)
                axes.plot(seeds, [row] * len(seeds), "|", color=colour, markersize=6, markeredgewidth=0.6)
                axes.plot(change["value"], row, "D" if change["clear"] else "o", color=colour, markersize=3.5)
        axes.set_title(f"{study.quantities[name]}\nbaseline: {number(baseline.estimates[name]['value'], True)}")
        axes.tick_params(left=False)
        axes.locator_params("x", nbins=4)
    panels[0].set_yticks(range(len(labels)), labels)
    panels[0].set_ylim(len(labels) - 0.5, -0.5)
    note = (
        f"Gold (s.d.) less that of {visible(baseline.title)}, with each seed as a tick. The 95% intervals hold for all "
        "rows at once, and a diamond marks a clear change. A row is empty where some seed has no point at that KL."
    )
    figure.supxlabel(textwrap.fill(note, 130), fontsize=7, color="0.35")
    return figure


def beside_baseline(study: Study) -> Figure | None:
    """A panel per variant, where there are too many to tell apart in one: each seed's gold, over the baseline's."""
    baseline, *others = study.variants
    others = [each for each in others if each.furthest_kl is not None][:_MOST_BESIDE]
    if len(study.variants) <= len(DISTINCT) or baseline.furthest_kl is None or not others:
        return None
    rows = math.ceil(len(others) / _ABREAST)
    figure = Figure(figsize=(_WIDTH, 0.5 + 1.5 * rows), layout="constrained")
    grid = figure.subplots(rows, _ABREAST, sharex=True, sharey=True, squeeze=False)
    for axes in grid.flat[len(others) :]:
        axes.remove()
    for axes in grid.flat[: len(others)][-_ABREAST:]:  # each column's lowest, which may be above the last row
        axes.tick_params(labelbottom=True)
    for axes, variant in zip(grid.flat, others, strict=False):
        for each, colour in ((baseline, "0.75"), (variant, DISTINCT[0])):
            for run in each.runs:
                x, gold = _sqrt_kl(run.rows), _column(run.rows, "gold")
                axes.plot(x, gold, "o-", color=colour, linewidth=0.7, markersize=2.5, markevery=[-1])
        axes.set_title(_label(variant, 26), loc="left")
    note = f"{_ACROSS['kl']}. A line is one seed, and ends in a dot. Grey: {visible(baseline.title)}"
    figure.supxlabel(textwrap.fill(note, 120), fontsize=8)
    figure.supylabel("gold reward (s.d.)", fontsize=8)
    return figure


def _draw(axes: Any, variants: Sequence[Variant], across: str, name: str, label: str) -> None:
    """Against KL, lines join the points that go further than any before. The others are hollow."""
    has_bands = name in ("gold", "proxy") and across != "proxy" and len(variants) <= len(DISTINCT)
    label += ", ±1 s.e." * has_bands
    for variant, style in zip(variants, _styles(variants), strict=True):
        field = variant.axis if across == "position" else across
        x, y = _sqrt_kl(variant.rows) if field == "kl" else _column(variant.rows, field), _column(variant.rows, name)
        onward = x >= np.maximum.accumulate(x) if across == "kl" else np.isfinite(x)
        axes.plot(x[onward], y[onward], **style)
        if not onward.all():
            axes.plot(x[~onward], y[~onward], linestyle="", markerfacecolor="white", markeredgewidth=0.6, **style)
        if has_bands:
            error = _column(variant.rows, f"{name}_se")
            axes.fill_between(
                x[onward], (y - error)[onward], (y + error)[onward], color=style["color"], alpha=0.15, lw=0
            )
    positions = dict.fromkeys(AXIS_NAMES[variant.axis] for variant in variants)
    axes.set(xlabel=" or ".join(positions) if across == "position" else _ACROSS[across], ylabel=label)


def _with_legend(
    variants: Sequence[Variant], rows: int, columns: int, height: float, **shared: Any
) -> tuple[Figure, Any]:
    labels = [_label(variant, 100) for variant in variants]
    per_line = max(1, min(len(labels), 112 // (max(map(len, labels)) + 9)))
    lines = math.ceil(len(labels) / per_line) * max(label.count("\n") + 1 for label in labels)
    figure = Figure(figsize=(_WIDTH, rows * height + 0.15 + min(0.17 * lines, 60)), layout="constrained")
    handles = [Line2D([], [], **style) for style in _styles(variants)]
    figure.legend(handles, labels, loc="outside lower center", ncols=per_line, frameon=False)
    return figure, figure.subplots(rows, columns, squeeze=False, **shared)


def _styles(variants: Sequence[Variant]) -> list[Row]:
    return [{"color": colour, "marker": _MARKERS[i % len(_MARKERS)]} for i, colour in enumerate(colours(len(variants)))]


def _main_axis(variants: Sequence[Variant]) -> str:
    return "kl" if any(variant.rows[0]["kl"] is not None for variant in variants) else "position"


def _label(variant: Variant, width: int) -> str:
    return textwrap.fill(visible(variant.full_title), width)


def _sqrt_kl(rows: Sequence[Row]) -> np.ndarray:
    """An estimate of a small KL can be negative."""
    return np.sqrt(_column(rows, "kl").clip(0))


def _column(rows: Sequence[Row], name: str) -> np.ndarray:
    return np.array([row[name] for row in rows], dtype=float)
