"""What a curve's answers tell beyond its points: the win rate, the part that length plays, and slices."""

from dataclasses import replace

import numpy as np

from overopt.analysis.answers import SLICE, TEXT, Answers, Cell, windows
from overopt.analysis.budget import FEWEST
from overopt.analysis.curve import AUDIT, CHANCE, Curve, ratio_terms, standard_error
from overopt.analysis.uncertainty import percentiles, resampled_means
from overopt.analysis.verdict import highest, judge
from overopt.base.errors import UserError
from overopt.base.files import Row

FIELDS = ("win_rates", "length_effect", "pass_or_fail")

_FEWEST_IN_A_SLICE = 10  # prompts at each point; fewer could all move alike by chance, and seem certain
_FEWEST_COMPARISONS = 10
_ROUNDING = 0.05  # of the scores' standard deviation, which is enough for bf16


def details(curve: Curve, answers: Answers) -> Row:
    if "gold" not in curve.units:
        return dict.fromkeys(FIELDS)
    lengths = {
        "gold": _length_effect(curve, answers, "gold", highest(curve)),
        "proxy": _length_effect(curve, answers, "proxy", len(curve.points) - 1),
    }
    gold = answers.columns["gold_raw"]
    is_share = bool(np.isin(gold[~np.isnan(gold)], (0, 1)).all())
    return {"win_rates": _win_rates(answers), "length_effect": lengths, "pass_or_fail": is_share}


def _win_rates(answers: Answers) -> Row:
    """Against the initial policy's answers to the same prompt, or to any prompt where it hasn't answered them all."""
    gold, prompts, start = answers.columns["gold_raw"], answers.columns["prompt_index"], answers.cell(0)
    is_paired = CHANCE not in answers.columns and bool(np.isin(prompts, prompts[start.rows]).all())
    ranks = np.unique(np.nan_to_num(_with_exact_ties(answers)), return_inverse=True)[1]
    span = int(ranks.max()) + 1
    floors = prompts * span if is_paired else np.zeros(len(gold), dtype=int)
    keys = floors + ranks

    def wins(own: Cell, other: Cell) -> tuple[np.ndarray, np.ndarray]:
        """Each answer's chance of beating one of the other point's, and its weight."""
        order = np.argsort(keys[other.rows], kind="stable")
        rivals, below = keys[other.rows][order], np.append(0, answers.gold_weights(other)[order].cumsum())
        edges = (floors[own.rows], keys[own.rows], keys[own.rows] + 1, floors[own.rows] + span)
        low, beaten, reached, high = (below[np.searchsorted(rivals, edge)] for edge in edges)
        chances = ((beaten + reached) / 2 - low) / np.where(high > low, high - low, 1)
        return chances, answers.gold_weights(own) * (high > low)

    def terms(own: Cell, chances: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return ratio_terms(answers.totals(own, weights * chances), answers.totals(own, weights))

    rows: list[Row] = [{"win_rate": 0.5, "win_rate_se": 0.0}]
    for cell in map(answers.cell, range(1, len(answers.positions))):
        chances, weights = wins(cell, start)
        if not weights.any():
            rows.append({"win_rate": None, "win_rate_se": None})
            continue
        own = terms(cell, chances, weights)
        error = standard_error(own if is_paired else own - terms(start, *wins(start, cell)))
        rows.append({"win_rate": float(own.mean()), "win_rate_se": error})
    return {"same_prompts": is_paired, "points": rows}


def _with_exact_ties(answers: Answers) -> np.ndarray:
    """Gold's scores. An answer that comes again at a later point is in another batch, and so is rounded otherwise."""
    gold = answers.columns["gold_raw"].copy()
    if TEXT in answers.columns and len(scored := np.flatnonzero(~np.isnan(gold))):
        pairs = np.stack([answers.columns[name][scored] for name in ("prompt_index", TEXT)], axis=1)
        _, firsts, groups = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
        own, first = gold[scored], gold[scored[firsts[groups.ravel()]]]
        gold[scored] = np.where(abs(own - first) <= _ROUNDING * own.std(), first, own)
    return gold


def _length_effect(curve: Curve, answers: Answers, reward: str, point: int) -> Row | None:
    """How much of the gain at this point a longer or shorter answer would have got anyway.

    That is the change in length, times the score's slope on length among answers to one prompt, with the two points'
    own difference taken out. Where few prompts have several answers, the slope is taken across prompts.
    """
    if not point or "length" not in curve.points[point].measures or len(curve.points[0].measures["length"]) < 2:
        return None
    cells, scores = [answers.cell(0), answers.cell(point)], answers.columns[f"{reward}_raw"]
    weights = np.concatenate([answers.gold_weights(cell) if reward == "gold" else cell.weights for cell in cells])
    y, x, prompts, clusters = (
        np.concatenate([values[cell.rows] for cell in cells])
        for values in (scores, answers.columns["length"], answers.columns["prompt_index"], answers.clusters)
    )
    is_late, known = np.arange(len(y)) >= len(cells[0].weights), (weights > 0) & ~np.isnan(x + y)
    y, x, prompts, clusters, is_late, weights = (each[known] for each in (y, x, prompts, clusters, is_late, weights))
    groups = np.unique(prompts, return_inverse=True)[1]
    if len(y) - groups.max(initial=0) <= _FEWEST_COMPARISONS:
        groups = np.zeros(len(y), dtype=int)
    x, y, t = (
        each - (np.bincount(groups, weights * each) / np.bincount(groups, weights))[groups] for each in (x, y, is_late)
    )
    before, after = (curve.points[index].measures for index in (0, point))
    products = (x * x, x * t, t * t, x * y, t * y)
    by_cluster = np.array(
        [np.bincount(clusters, weights * each, len(before["length"])) for each in products]
        + [after[name] - before[name] for name in ("length", f"{reward}_raw")]
    )
    xx, xt, tt, xy, ty, growth, gain = np.vstack([by_cluster.mean(axis=1), resampled_means(by_cluster)]).T
    spread = xx - xt * xt / (tt + 1e-18)
    if gain[0] <= 0 or (abs(growth[0]) > 1e-9 and spread[0] <= 1e-6 * xx[0]):  # or length can't be told from the rest
        return None
    with np.errstate(all="ignore"):
        by_length = np.where(spread > 1e-18, (xy - xt * ty / (tt + 1e-18)) / spread * growth, 0)
        shares = np.where(gain > 0, by_length / gain, np.where(by_length < 0, -np.inf, np.inf))
    controlled = (gain - by_length) / curve.units[reward]
    return {
        curve.axis: curve.points[point].position,
        "length_change": float(growth[0]),
        "share": {"value": float(shares[0]), "interval": percentiles(shares[1:])},
        "gain_at_equal_length": {"value": float(controlled[0]), "interval": percentiles(controlled[1:])},
    }


def slices(curve: Curve, answers: Answers, names: list[str]) -> Row:
    """A curve and a verdict for each, in the whole run's units. The column `more` numbers each answer's name."""
    found: dict[str, Row] = {}
    for number, name in sorted(enumerate(names), key=lambda each: each[1]):
        own = answers.where(answers.columns[SLICE] == number)
        prompts = own.columns["prompt_index"]
        if curve.method == AUDIT:  # a slice has fewer prompts at each step, so it may need wider windows
            steps = windows(own.columns["step"], prompts)
            own = replace(own, positions=np.unique(steps).tolist(), columns=own.columns | {"step": steps})
        found[name] = {"prompts": len(np.unique(prompts)), "verdict": None, "curve": []}
        if len(own.positions) < 2 or not all(len(cell.weights) for cell in own.cells()):
            continue
        try:
            sliced = own.curve(curve.units)
        except UserError:  # it has next to no scores at some point
            continue
        found[name]["curve"] = rows = sliced.rows()
        if all(_is_enough(row, sliced) for row in rows):
            found[name] |= judge(sliced, len(names))
    return found


def _is_enough(row: Row, curve: Curve) -> bool:
    return row.get("prompts", curve.prompts) >= _FEWEST_IN_A_SLICE and row.get("gold_scored", FEWEST) >= FEWEST
