"""Gold at a given KL, so that runs whose steps differ can be compared. Nothing here extrapolates."""

import math
from collections.abc import Sequence
from decimal import ROUND_FLOOR, Context

from overopt.analysis.curve import Curve
from overopt.analysis.uncertainty import interval, t_quantile
from overopt.analysis.verdict import change
from overopt.base.files import Row

_NEAR = 4  # some point must lie within this factor of the KL: between distant points, gold may have done anything


def gold_at_kl(curve: Curve, rows: Sequence[Row], kl: float, prompts: int) -> Row | None:
    """Where the curve first reaches that KL, on a line in √KL between the two points around it.

    KL may fall back and pass the same value again, but by then the policy has been further.
    """
    after = next((i for i, row in enumerate(rows) if row["kl"] is not None and row["kl"] >= kl), 0)
    if not after or rows[after - 1]["kl"] is None:
        return None
    ends = rows[after - 1], rows[after]
    if ends[0]["kl"] * _NEAR < kl < ends[1]["kl"] / _NEAR:
        return None
    low, high = (math.sqrt(max(row["kl"], 0)) for row in ends)
    share = (math.sqrt(kl) - low) / (high - low)
    first, second, step = (change(curve, "gold", *pair) for pair in ((after - 1, 0), (after, 0), (after, after - 1)))
    value = (1 - share) * first["value"] + share * second["value"]
    if None in (first["se"], second["se"], step["se"]):
        return {"value": value, "interval": None}
    # The variance of a weighted mean of two, from theirs and that of their difference.
    variance = (1 - share) * first["se"] ** 2 + share * second["se"] ** 2 - share * (1 - share) * step["se"] ** 2
    # KL is measured too, and its error slides the line sideways.
    slides = [(row["kl_se"] or 0) / (2 * root) if root else 0 for row, root in zip(ends, (low, high), strict=True)]
    sideways = step["value"] / (high - low) * ((1 - share) * slides[0] + share * slides[1])
    margin = math.sqrt(max(variance, 0) + sideways**2) * t_quantile(prompts)
    return {"value": value, "interval": interval(value - margin, value + margin)}


def shared_kls(reaches: Sequence[float | None]) -> list[float]:
    """Round values, about evenly spaced in √KL, up to the furthest that all reach.

    If two go much further, also the furthest that those share: one short curve shouldn't cut off the others.
    """
    known = sorted(reach for reach in reaches if reach and reach > 0)
    if len(known) < 2:
        return []
    further = [_rounded_down(known[-2], 2)] if known[-2] > 2 * known[0] else []
    return [_rounded_down(known[0] / 9, 1), _rounded_down(known[0] * 4 / 9, 1), _rounded_down(known[0], 2), *further]


def _rounded_down(value: float, digits: int) -> float:
    return float(Context(digits, ROUND_FLOOR).create_decimal(repr(value)))
