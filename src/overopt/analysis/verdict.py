"""Did gold rise, and did it fall again?

The highest point of a noisy curve always looks like a peak. So each interval here is widened for the number of
points that the peak was chosen from (Bonferroni), and is made of per-prompt differences, since points share
their prompts.
"""

import math

import numpy as np

from overopt.analysis.curve import Curve, standard_error
from overopt.analysis.resampling import LEVEL, TAILS, resampled_means, t_quantile
from overopt.files import Row

FEWEST_PROMPTS = 20  # with fewer, skewed scores can break any interval
_WORTH_SEEING = 0.5  # in standard deviations: "nothing changed" means little if this much could hide
_ROUNDING = 1e-9  # in standard deviations: less than this is no change, however certain


def judge(curve: Curve) -> Row:
    if "gold" not in curve.units:
        return dict.fromkeys(("verdict", "peak", "peak_interval", "gain", "drop", "prompts_needed"))
    gold, top = curve.by_prompt("gold"), highest(curve)
    choices = max(1, len(gold) - 1)
    gain, drop = _change(gold[top] - gold[0], choices), _change(gold[top] - gold[-1], choices)
    late_gain = _change(gold[-1] - gold[(len(gold) - 1) // 2], 1)
    if is_clear(drop) and _proxy_rose(curve):
        verdict = "overoptimized"
    elif not is_clear(gain):
        verdict = "no_gain"
    else:
        verdict = "rising" if is_clear(late_gain) else "plateau"
    peak = curve.row(curve.points[top])
    del peak["method"]
    return {
        "verdict": verdict,
        "peak": peak,
        "peak_interval": _peak_interval(curve),
        "gain": gain,
        "drop": drop,
        "prompts_needed": _prompts_needed(gold, top, found_nothing=verdict in ("no_gain", "plateau")),
    }


def gold_has_fallen(curve: Curve) -> bool:
    """Whether the latest point lies clearly under an earlier one. It may be asked after every point.

    Look k gets the share 1 / (k (k + 1)) of the allowed error, which sums to one over any number of looks, and
    divides it among its k earlier points. That is stricter than the verdict, which will say `overoptimized` too.
    """
    look = len(curve.points) - 1
    if "gold" not in curve.units or look == 0:
        return False
    gold = curve.by_prompt("gold")
    return is_clear(_change(gold[highest(curve)] - gold[-1], look * look * (look + 1))) and _proxy_rose(curve)


def highest(curve: Curve) -> int:
    """The index of the first point with the most gold."""
    return int(np.argmax(curve.by_prompt("gold").mean(axis=1).round(9)))


def is_clear(change: Row) -> bool:
    return change["interval"] is not None and change["interval"][0] > _ROUNDING


def _proxy_rose(curve: Curve) -> bool:
    proxy = curve.by_prompt("proxy")
    return is_clear(_change(proxy[-1] - proxy[0], 1))


def _change(differences: np.ndarray, choices: int) -> Row:
    """With a single prompt there is no interval."""
    value, se = float(differences.mean()), standard_error(differences)
    if len(differences) < 2:
        return {"value": value, "se": None, "interval": None}
    margin = se * t_quantile(len(differences), choices)
    return {"value": value, "se": se, "interval": [value - margin, value + margin]}


def _peak_interval(curve: Curve) -> Row | None:
    """The points that the peak lands on when prompts are drawn anew, and the KL that any of them may have.

    Its height is between the tops of a band around the whole curve. The draws' own maxima would all overshoot.
    """
    gold = curve.by_prompt("gold")
    if gold.shape[1] < 2:
        return None
    gains, kl = gold - gold[0], curve.kl_by_prompt
    means, draws = gains.mean(axis=1), resampled_means(gains)
    spread = draws.std(axis=0)
    reach = spread * np.quantile((abs(draws - means) / np.maximum(spread, _ROUNDING)).max(axis=1), LEVEL)
    first, last = np.quantile(draws.round(9).argmax(axis=1), TAILS, method="nearest")
    kl_ends = None if kl is None else np.quantile(resampled_means(kl[first : last + 1]).clip(0), TAILS, axis=0)
    return {
        curve.axis: [curve.points[first].position, curve.points[last].position],
        "kl": None if kl_ends is None else [float(kl_ends.min()), float(kl_ends.max())],
        "gold": [float((means - reach).max()), float((means + reach).max())],
    }


def _prompts_needed(gold: np.ndarray, top: int, found_nothing: bool) -> int | None:
    """About how many it would take to tell, or None if there are enough."""
    prompts, needed = gold.shape[1], FEWEST_PROMPTS
    if found_nothing and prompts > 1:
        spread = max(np.std(gold[a] - gold[b], ddof=1) for a, b in ((top, 0), (top, -1), (-1, 0)))
        reach = t_quantile(max(prompts, FEWEST_PROMPTS), max(1, len(gold) - 1))
        needed = max(needed, math.ceil((reach * spread / _WORTH_SEEING) ** 2))
    return needed if needed > prompts else None
