"""Figures."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from overopt.analysis.curve import AXIS_NAMES, axis_of, place
from overopt.base.files import Row
from overopt.reporting.conclusions import METHOD_NAMES, conclusion

_KL_LABEL = r"$\sqrt{\mathrm{KL}(\mathrm{policy}\,\Vert\,\mathrm{initial})}$, KL in nats per answer"
# Told apart also in grey, and by the colour-blind.
_STYLES = {"proxy": ("#0072B2", "--", "s"), "gold": ("#D98E04", "-", "o")}
_COLOURS = ("#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#222222", "#8C6D31")
_ALARM = "#B3261E"
_ABREAST, _MOST_PARTS = 3, len(_COLOURS)
_WITHOUT_GOLD = {
    "length": "answer length",
    "repetition": "share of repeated words",
    "disagreement": "members' disagreement",
}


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
    details, labelled = detail_panels(rows, judgement), judgement.get("model_labelled", ())
    whole = _ShownFigure(figsize=(4.4 + 2 * len(across), 4.2), layout="constrained")
    figure: Any = whole
    if details:
        lines = -(-len(details) // _ABREAST)
        whole.set_size_inches(8.4, 4.2 + 2.1 * lines)
        figure, below = figure.subfigures(2, 1, height_ratios=(4.2, 2.1 * lines))
        _draw_details(below, details, rows, judgement.get("normalization", {}))
    panels = _panels(figure, (3, 2)[: len(across)])
    for axes, (label, x) in zip(panels, across.items(), strict=True):
        _draw_rewards(axes, x, rows, labelled)
        _draw_earlier_rounds(axes, judgement.get("rounds", ()), rows, by_step=label == "step")
        if judgement["peak"]:
            _mark_peak(axes, x[[row["gold"] for row in rows].index(judgement["peak"]["gold"])], judgement)
        if label == "step" and (departure := judgement.get("departure")) and departure["step"] > x[0]:
            axes.axvspan(*departure["interval"], color="0.5", alpha=0.12, lw=0, label="where gold stopped following")
        axes.set_xlabel(label)
    method: str = METHOD_NAMES.get(rows[0]["method"]) or rows[0]["method"]
    method = method[0].upper() + method[1:] if method.islower() and method[0].isascii() else method
    waiting = "no verdict without gold" if "repetition" in rows[0] else "gold is still to be scored"
    verdict = (judgement["verdict"] or waiting).replace("_", " ")
    title, said = f"{method}: {verdict}", conclusion(judgement, rows) if judgement["verdict"] else []
    if unfinished := judgement.get("unfinished"):
        title = f"{method}, unfinished at {place(rows[-1])}: {verdict}{' so far' * bool(judgement['verdict'])}"
        said.insert(0, shorten("".join(filter(str.isprintable, unfinished["cause"])), 72, placeholder=" …"))
    figure.suptitle(title, x=0.015, ha="left", color=_ALARM if unfinished else "black", parse_math=False)
    if said:
        panels[0].set_title("\n".join(said), loc="left", fontsize=8.5, color="0.3", parse_math=False)
    panels[0].set_ylabel("reward, in s.d. of the initial policy")
    legend = {label: handle for axes in panels for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    columns = 2 if labelled or len(legend) > 3 else 3
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=columns, frameon=False, fontsize=9)
    return whole


def detail_panels(rows: Sequence[Row], judgement: Row) -> dict[str, dict[str, str]]:
    """The small panels by their titles, each with its fields and their labels."""
    names, panels = list(rows[0]), dict[str, dict[str, str]]()
    if "repetition" in names and not judgement["verdict"]:
        panels |= {title: {name: ""} for name, title in _WITHOUT_GOLD.items() if name in names}
    if "accuracy" in names:
        panels["pass or fail"] = {"accuracy": "accuracy by gold", "false_positive_rate": "proxy's false positives"}
    for name, own in judgement.get("metrics", {}).items():
        label = " (model-labelled)" * (f"metric_{name}" in judgement.get("model_labelled", ()))
        panels[f"{name}{label}: {own['verdict'].replace('_', ' ')}"] = {f"metric_{name}_raw": ""}
    for name in names:
        scorer, _, part = name.partition("/")
        if part and len(parts := panels.setdefault(f"parts of {scorer}", {})) < _MOST_PARTS:
            parts[name] = part
        elif name.endswith("_missing") and not part:
            panels.setdefault("share skipped", {})[name] = name.removesuffix("_missing")
    return panels


def _draw_details(figure: Any, details: dict[str, dict[str, str]], rows: Sequence[Row], units: Row) -> None:
    """In raw units, against the step or n."""
    axis = axis_of(rows[0])
    x, lines = [row[axis] for row in rows], -(-len(details) // _ABREAST)
    for number, (title, fields) in enumerate(details.items(), start=1):
        axes = figure.add_subplot(lines, min(_ABREAST, max(2, len(details))), number)
        for (name, label), colour in zip(fields.items(), _COLOURS, strict=False):
            y, scorer = np.array([row.get(name) for row in rows], dtype=float), name.removesuffix("_raw")
            error = np.array([row.get(f"{scorer}_se") or 0 for row in rows]) * units.get(scorer, {"std": 1})["std"]
            axes.plot(x, y, "o-", color=colour, markersize=2.5, label=label.replace("$", r"\$").lstrip("_"))
            axes.fill_between(x, y - error, y + error, color=colour, alpha=0.2, lw=0)
        if axis != "step":
            axes.set_xscale(**{"value": "log", "base": 2} if x[0] else {"value": "symlog", "linthresh": x[1]})
            axes.xaxis.set_major_formatter("{x:g}")
        axes.set_title(title, loc="left", fontsize=9, parse_math=False)
        axes.set_xlabel(AXIS_NAMES[axis], fontsize=9)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        if any(fields.values()):
            axes.legend(frameon=False, fontsize=7.5)


def _draw_rewards(axes: Any, x: np.ndarray, rows: Sequence[Row], labelled: Sequence[str]) -> None:
    """Lines join the points that go further than any before. The others stand alone, so that no line doubles back."""
    onward = x >= np.maximum.accumulate(x)
    axes.axhline(0, color="0.6", linewidth=0.7)
    for name, (colour, line, marker) in _STYLES.items():
        if rows[0][name] is None:
            continue
        mean, error = (np.array([row[key] for row in rows]) for key in (name, f"{name}_se"))
        style = {"color": colour, "marker": marker, "markersize": 3.5}
        axes.plot(
            x[onward], mean[onward], line, label=f"{name}{', model-labelled' * (name in labelled)} (±1 s.e.)", **style
        )
        axes.fill_between(x[onward], (mean - error)[onward], (mean + error)[onward], color=colour, alpha=0.2, lw=0)
        axes.errorbar(x[~onward], mean[~onward], error[~onward], ls="", mfc="white", elinewidth=0.7, **style)
    if not onward.all():
        axes.plot([], [], "o", color="0.3", mfc="white", markersize=3.5, label="after KL fell back")


def _draw_earlier_rounds(axes: Any, rounds: Sequence[Row], rows: Sequence[Row], by_step: bool) -> None:
    """Each round's peak with its number, and the gold of those that the curve itself doesn't run through."""
    for own in (each for each in rounds if each["peak"]):
        points, peak = own["curve"], own["peak"]
        x = np.array([point["step"] if by_step else max(point["kl"], 0) ** 0.5 for point in points])
        gold, onward = np.array([point["gold"] for point in points]), x >= np.maximum.accumulate(x)
        colour = _COLOURS[(own["round"] - 1) % len(_COLOURS)]
        if not any(row["step"] == points[-1]["step"] and row["gold"] == gold[-1] for row in rows):
            axes.plot(x[onward], gold[onward], color=colour, linewidth=1)
        label = f"round {own['round']}: peak gold {peak['gold']:+z.2f}, {own['gold_labels']:,} labels"
        axes.plot(x[points.index(peak)], peak["gold"], "D", color=colour, mfc="none", markersize=9, label=label)


def _mark_peak(axes: Any, x: float, judgement: Row) -> None:
    peak, title = (
        judgement["peak"],
        "peak" if judgement["gain"]["clear"] and judgement["drop"]["clear"] else "highest gold",
    )
    label = f"{title}: {peak['gold']:+z.2f} at {place(peak)}" + ("" if peak["kl"] is None else f", KL {peak['kl']:.1f}")
    axes.plot(x, peak["gold"], "*", color="black", markersize=11, label=label)
    axes.axvline(x, color="black", linewidth=0.6, linestyle=":")


def plot_lengths(splits: dict[str, np.ndarray], limit: int, path: Path) -> None:
    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    (axes,) = _panels(figure, (1,))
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


def _panels(figure: Any, widths: Sequence[int]) -> Any:
    (panels,) = figure.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return panels
