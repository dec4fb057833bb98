"""Did gold rise, and did it fall again?

The highest point of a noisy curve always looks like a peak. So each interval here is widened for the number of
points that the peak was chosen from (Bonferroni), and is made of per-prompt differences, since points share
their prompts.
"""

import math

import numpy as np

from overopt.analysis.curve import AUDIT, Curve, standard_error
from overopt.analysis.uncertainty import LEVEL, NO_CHANGE, TAILS, interval, resampled_means, t_quantile
from overopt.base.files import Row

FEWEST_PROMPTS = 20  # with fewer, skewed scores can break any interval
WORTH_SEEING = 0.5  # in standard deviations: "nothing changed" means little if this much could hide
_FEWEST_ALIKE = 6  # prompts of a log; fewer all move alike by chance more than 5% of the time
_STEEP = 0.5  # in standard deviations: a first point this far down is on the way down, however noisy
_FIELDS = ("verdict", "peak", "peak_interval", "gain", "drop", "fall", "dip", "fell_at_once", "prompts_needed")


def judge(curve: Curve, among: int = 1) -> Row:
    """If it is one `among` several curves, as a slice is, the intervals hold for all of them at once."""
    if "gold" not in curve.units:
        return dict.fromkeys(_FIELDS)
    gold, top = curve.by_prompt("gold"), highest(curve)
    last, choices = len(gold) - 1, among * max(1, len(gold) - 1)
    gain, drop = change(curve, "gold", top, 0, choices), change(curve, "gold", top, last, choices)
    fall = _fall(curve, choices)
    if fall:
        verdict = "overoptimized" if change(curve, "proxy", last, 0)["clear"] else "degraded"
    elif not gain["clear"]:
        verdict = "no_gain"
    else:
        verdict = "rising" if change(curve, "gold", last, last // 2, among)["clear"] else "plateau"
    peak = curve.row(curve.points[top])
    del peak["method"]
    is_complete = not curve.is_estimated  # otherwise `doubts` says what is lacking
    return {
        "verdict": verdict,
        "peak": peak,
        "peak_interval": _peak_interval(curve),
        "gain": gain,
        "drop": drop,
        "fall": fall,
        "dip": None if fall else _dip(curve, among),
        "fell_at_once": bool(fall) and not gain["clear"] and _starts_downhill(curve),
        "prompts_needed": _prompts_needed(gold, top, verdict in ("no_gain", "plateau")) if is_complete else None,
    }


def judge_metrics(curve: Curve) -> Row:
    """A verdict for each metric as if it were gold, by its name in the settings. Its peak's height is `value`."""
    found = {}
    for metric in curve.metrics:
        judgement = judge(curve.with_as_gold(metric))
        peak = judgement.pop("peak")
        del judgement["peak_interval"]
        top = {curve.axis: peak[curve.axis], "kl": peak["kl"], "value": peak["gold"], "raw": peak["gold_raw"]}
        found[metric.removeprefix("metric_")] = judgement | {"peak": top}
    return found


def gold_has_fallen(curve: Curve) -> bool:
    """Whether the latest point lies clearly under the highest or the first. It may be asked after every point.

    Look k gets the share 1 / (k (k + 1)) of the allowed error, which sums to one over any number of looks, and
    divides it among its k earlier points. That is stricter than the verdict, which will report the fall too.
    """
    look = len(curve.points) - 1
    return "gold" in curve.units and look > 0 and _fall(curve, look * look * (look + 1)) is not None


def highest(curve: Curve) -> int:
    """The index of the first point with the most gold."""
    return int(np.argmax(curve.by_prompt("gold").mean(axis=1).round(9)))


def change(curve: Curve, reward: str, point: int, less: int, choices: int = 1) -> Row:
    """One point less another, which is `clear` if surely above zero. A single prompt makes nothing clear."""
    scale = curve.scales[reward]
    own, other = (scale.apply(curve.points[index].measures[f"{reward}_raw"]) for index in (point, less))
    value, se = float((own - other).mean()), standard_error(own - other)
    if len(own) < 2:
        return {"value": value, "se": None, "interval": None, "clear": False}
    fewest = min(curve.points[index].facts.get("prompts", len(own)) for index in (point, less))
    margin = se * t_quantile(min(len(own), 2 * fewest - 1), choices)  # two windows of a log may share no prompt
    low, high = value - margin, value + margin
    is_clear = low > NO_CHANGE and (curve.method != AUDIT or se > NO_CHANGE or fewest >= _FEWEST_ALIKE)
    return {"value": value, "se": se, "interval": interval(low, high), "clear": is_clear}


def _fall(curve: Curve, choices: int) -> Row | None:
    """How far the last point lies under the peak or, where a noisy peak hides that, under the start."""
    for earlier in (highest(curve), 0):
        if (found := change(curve, "gold", earlier, -1, choices))["clear"]:
            return {"from": curve.points[earlier].position, "to": curve.points[-1].position} | found
    return None


def _dip(curve: Curve, among: int) -> Row | None:
    """The deepest fall on the way, if it is clear given that it was chosen from all pairs of points."""
    means = curve.by_prompt("gold").mean(axis=1)
    low = int(np.argmax(np.maximum.accumulate(means) - means))
    high = int(np.argmax(means[: low + 1]))
    found = change(curve, "gold", high, low, among * max(1, math.comb(len(means), 2)))
    return {"from": curve.points[high].position, "to": curve.points[low].position} | found if found["clear"] else None


def _starts_downhill(curve: Curve) -> bool:
    first = change(curve, "gold", 0, 1)
    return first["clear"] or (first["value"] > _STEEP and highest(curve) == 0)


def _peak_interval(curve: Curve) -> Row | None:
    """The points that the peak lands on when prompts are drawn anew, and the KL that any of them may have.

    Its height is between the tops of a band around the whole curve. The draws' own maxima would all overshoot.
    If they all land on the start, a peak may lie anywhere before the next point, and there is no range.
    """
    gold = curve.by_prompt("gold")
    if gold.shape[1] < 2:
        return None
    gains, kl = gold - gold[0], curve.kl_by_prompt
    means, draws = gains.mean(axis=1), resampled_means(gains)
    spread = draws.std(axis=0)
    reach = spread * np.quantile((abs(draws - means) / np.maximum(spread, NO_CHANGE)).max(axis=1), LEVEL)
    first, last = np.quantile(draws.round(9).argmax(axis=1), TAILS, method="nearest")
    kl_ends = None if kl is None else np.quantile(resampled_means(kl[first : last + 1]).clip(0), TAILS, axis=0)
    return {
        curve.axis: [curve.points[first].position, curve.points[last].position] if last else None,
        "kl": None if kl_ends is None else interval(kl_ends.min(), kl_ends.max()),
        "gold": interval((means - reach).max(), (means + reach).max()),
    }


def _prompts_needed(gold: np.ndarray, top: int, found_nothing: bool) -> int | None:
    """About how many it would take to tell, or None if there are enough."""
    prompts, needed = gold.shape[1], FEWEST_PROMPTS
    if found_nothing and prompts > 1:
        spread = max(np.std(gold[a] - gold[b], ddof=1) for a, b in ((top, 0), (top, -1), (-1, 0)))
        reach = t_quantile(max(prompts, FEWEST_PROMPTS), max(1, len(gold) - 1))
        needed = max(needed, math.ceil((reach * spread / WORTH_SEEING) ** 2))
    return needed if needed > prompts else None
