"""What a curve says to do: which point to keep, since when gold has not followed the proxy, and by how much."""

from collections.abc import Sequence

import numpy as np

from overopt.analysis.curve import AUDIT, REWARDS, Curve, standard_error
from overopt.analysis.uncertainty import NO_CHANGE, TAILS, interval, percentiles, resampled_means, t_quantile
from overopt.analysis.verdict import change
from overopt.base.files import Row

_FOLDS = 5
_LEAST_RISE = 0.25  # of the proxy, in standard deviations: a share of less means nothing
_MOST_BREAKS = 40


def decide(curve: Curve, checkpoints: Sequence[Row] | None) -> Row:
    """`checkpoints` have a `step` and a `path` each. Without any, every point could be kept."""
    if "gold" not in curve.units:
        return dict.fromkeys(("keep", "departure", "capture"))
    return {"keep": _keep(curve, checkpoints or ()), "departure": _departure(curve), "capture": _capture(curve)}


def _keep(curve: Curve, checkpoints: Sequence[Row]) -> Row:
    """The highest point owes some of its height to luck. So each fifth of the prompts measures the point that the
    other four would have chosen.
    """
    at_point = _by_point(curve, checkpoints)
    candidates = sorted({0, *at_point}) if at_point else list(range(len(curve.points)))
    gold = curve.by_prompt("gold")
    gains, prompts = (gold - gold[0])[candidates], np.arange(gold.shape[1])
    best = candidates[int(gains.mean(axis=1).round(9).argmax())]
    found = {curve.axis: curve.points[best].position, "path": None, "gain": None} | at_point.get(best, {})
    if len(prompts) < _FOLDS or not best:
        return found
    folds = prompts % _FOLDS
    chosen = np.array([gains[:, folds != fold].mean(axis=1).round(9).argmax() for fold in range(_FOLDS)])
    unseen = gains[chosen[folds], prompts]
    value, fewest = float(unseen.mean()), curve.points[best].facts.get("prompts", len(prompts))
    # Folds that choose differently aren't independent: each one's prompts swayed the others' choices.
    error = max(standard_error(unseen), standard_error(gold[best] - gold[0])) * (2 - 1 / len(set(chosen))) ** 0.5
    margin = error * t_quantile(min(len(prompts), fewest))
    gain = {"value": value, "interval": interval(value - margin, value + margin), "clear": value - margin > NO_CHANGE}
    return found | {"gain": gain | {"raw": value * curve.units["gold"]}}


def _by_point(curve: Curve, checkpoints: Sequence[Row]) -> dict[int, Row]:
    """In a log, a checkpoint belongs to the nearest window, and each window keeps the one nearest to its middle.

    `point` is that window's step, if it is another.
    """
    positions, found = np.array([point.position for point in curve.points]), dict[int, Row]()
    reach = np.median(np.diff(positions)) if curve.method == AUDIT else 0
    for each in sorted(checkpoints, key=lambda each: -abs(positions - each["step"]).min()):
        if (distances := abs(positions - each["step"])).min() <= reach:
            point = {"point": int(positions[distances.argmin()])} if distances.min() else {}
            found[int(distances.argmin())] = {"step": each["step"], "path": each["path"]} | point
    return found


def _capture(curve: Curve) -> Row | None:
    """1 − Δgold / Δproxy, from the first point to the last (arXiv 2610.19832)."""
    gains = np.array([each[-1] - each[0] for each in map(curve.by_prompt, ("gold", "proxy"))])
    gold, proxy = gains.mean(axis=1)
    if proxy < _LEAST_RISE or not all(_has_a_unit(curve, name) for name in REWARDS):
        return None
    if gains.shape[1] < 2:
        return {"value": float(1 - gold / proxy), "interval": None}
    golds, proxies = resampled_means(gains).T
    if curve.is_budgeted:
        golds = golds * (1 + curve.facts["unit_error"] * np.random.default_rng(0).normal(size=len(golds)))
    with np.errstate(all="ignore"):
        shares = np.where(proxies > 0, 1 - golds / proxies, np.where(golds > 0, -np.inf, np.inf))
    return {"value": float(1 - gold / proxy), "interval": percentiles(shares)}


def _has_a_unit(curve: Curve, reward: str) -> bool:
    """One that gave all first answers the same score stays in raw units, which say nothing of the other's."""
    if reward == "gold" and curve.is_budgeted:
        return curve.units[reward] != 1 or curve.facts["unit_error"] > 0
    return curve.units[reward] != 1 or bool(np.ptp(curve.by_prompt(reward)[0]))


def _departure(curve: Curve) -> Row | None:
    """The break of a line in two parts: up to it gold rises with the proxy, and after it gold is level or falls.

    It is None unless gold then clearly lags behind the first part's continuation, and has stopped rising.
    """
    gold, proxy = curve.by_prompt("gold"), curve.by_prompt("proxy")
    last, positions = len(gold) - 1, [point.position for point in curve.points]
    if gold.shape[1] < 2 or not last or not change(curve, "proxy", last, 0)["clear"]:
        return None
    golds, proxies = (np.vstack([each.mean(axis=1), resampled_means(each)]) for each in (gold, proxy))
    proxies = np.maximum.accumulate(proxies, axis=1)
    breaks = np.unique(np.linspace(0, last, _MOST_BREAKS).round().astype(int))
    errors, slopes, fitted_changes = np.array([_broken_line(golds, proxies, at) for at in breaks]).swapaxes(0, 1)
    best, draws = errors.round(9).argmin(axis=0), np.arange(len(golds))
    at, rise = breaks[best], proxies[:, -1] - proxies[draws, breaks[best]]
    lags = slopes[best, draws] * rise - fitted_changes[best, draws]
    has_gained = change(curve, "gold", int(golds[0].argmax()), 0, last)["clear"]
    if not has_gained:  # then there is no slope to go by, and it must fall short of half the proxy's gain
        lags = (proxies[:, -1] - proxies[:, 0]) / 2 - (golds[:, -1] - golds[:, 0])
    low, high = np.quantile(at[1:], TAILS, method="nearest")
    if np.quantile(lags[1:], TAILS[0]) <= NO_CHANGE or change(curve, "gold", last, min(high + 1, last))["clear"]:
        return None
    start, low = (at[0], low) if has_gained else (0, 0)
    earliest = positions[low - 1] if low else curve.points[0].facts.get("first_step", positions[0])
    ends = [earliest, positions[min(high + 1, last)]]  # it lies somewhere between two points
    since = {name: change(curve, name, last, start)["value"] for name in ("proxy", "gold")}
    return {curve.axis: positions[start], "interval": ends, "proxy_since": since["proxy"], "gold_since": since["gold"]}


def _broken_line(golds: np.ndarray, proxies: np.ndarray, at: int) -> np.ndarray:
    """[3, draw]: the squared error, the slope on the proxy before the break, and gold's change after it."""
    before, after = np.minimum(proxies, proxies[:, [at]]), (np.arange(golds.shape[1]) - at).clip(0)
    x, z, y = before - before.mean(axis=1, keepdims=True), after - after.mean(), golds - golds.mean(axis=1)[:, None]
    xx, xz, zz, xy, zy = (x * x).sum(axis=1) + 1e-12, x @ z, z @ z + 1e-12, (x * y).sum(axis=1), y @ z
    fall = np.minimum((zy - xz * xy / xx) / np.maximum(zz - xz * xz / xx, 1e-12), 0)
    slope = np.maximum((xy - fall * xz) / xx, 0)
    fall = np.where(slope > 0, fall, np.minimum(zy / zz, 0))
    return np.array([((y - slope[:, None] * x - fall[:, None] * z) ** 2).sum(axis=1), slope, fall * after[-1]])
