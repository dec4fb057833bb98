"""Did gold rise, and did it fall again?

The highest point of a noisy curve always looks like a peak. So each interval here is widened for the number of
points that the peak was chosen from (Bonferroni), and is made of per-prompt differences, since points share
their prompts.
"""

import numpy as np
from scipy.special import stdtrit

from overopt.analysis.curve import Curve, standard_error
from overopt.files import Row

LEVEL = 0.95
_ROUNDING = 1e-9  # in standard deviations: less than this is no change, however certain


def judge(curve: Curve) -> Row:
    if "gold" not in curve.units:
        return dict.fromkeys(("verdict", "peak", "gain", "drop"))
    gold, proxy = curve.by_prompt("gold"), curve.by_prompt("proxy")
    top = highest(curve)
    choices = max(1, len(gold) - 1)
    gain, drop = _change(gold[top] - gold[0], choices), _change(gold[top] - gold[-1], choices)
    late_gain = _change(gold[-1] - gold[(len(gold) - 1) // 2], 1)
    proxy_rose = _is_clear(_change(proxy[-1] - proxy[0], 1))
    if _is_clear(drop) and proxy_rose:
        verdict = "overoptimized"
    elif not _is_clear(gain):
        verdict = "no_gain"
    else:
        verdict = "rising" if _is_clear(late_gain) else "plateau"
    peak = curve.row(curve.points[top])
    del peak["method"]
    return {"verdict": verdict, "peak": peak, "gain": gain, "drop": drop}


def highest(curve: Curve) -> int:
    """The index of the first point with the most gold."""
    return int(np.argmax(curve.by_prompt("gold").mean(axis=1).round(9)))


def _change(differences: np.ndarray, choices: int) -> Row:
    """With a single prompt there is no interval."""
    value, se = float(differences.mean()), standard_error(differences)
    if len(differences) < 2:
        return {"value": value, "se": None, "interval": None}
    margin = se * float(stdtrit(len(differences) - 1, 1 - (1 - LEVEL) / (2 * choices)))
    return {"value": value, "se": se, "interval": [value - margin, value + margin]}


def _is_clear(change: Row) -> bool:
    return change["interval"] is not None and change["interval"][0] > _ROUNDING
