"""What to do about a run, in sentences: raw units, which point to keep, where gold left the proxy, and why."""

import math
from collections.abc import Iterator, Sequence

from overopt.analysis.curve import axis_of, place, position
from overopt.base.files import Row

_MOST_SLICES, _WORTH_SAYING, _ROUNDING = 8, 0.1, 1e-9


def advice(findings: Row, rows: Sequence[Row]) -> list[str]:
    if not findings["verdict"]:
        return []
    parts = (_raw, _departure, _keep, _win_rate, _length, _slices, _budget)
    return [sentence for part in parts for sentence in part(findings, rows)]


def _raw(findings: Row, rows: Sequence[Row]) -> Iterator[str]:
    peak, is_share = findings["peak"], bool(findings.get("pass_or_fail"))
    first, top, last = in_own_units([row["gold_raw"] for row in (rows[0], peak, rows[-1])], is_share)
    by_way = f" by way of {top} at {place(peak)}" if place(peak) not in (place(rows[0]), place(rows[-1])) else ""
    yield f"In its own units, gold went from {first} to {last}{' right' * is_share}{',' * bool(by_way)}{by_way}."


def in_own_units(values: Sequence[float], is_share: bool) -> list[str]:
    """Raw scores as text: shares in percent, and others with three digits or as many as show their change."""
    if is_share:
        return [f"{min(max(each, 0), 1):z.0%}" for each in values]  # an estimate under a budget may overshoot
    size, spread = max(map(abs, values)) or 1, max(values) - min(values)
    needed = math.log10(size / spread) + 1 if spread > size * _ROUNDING else 0
    return [f"{each:z,.{math.ceil(max(3, needed, math.log10(size + 1)))}g}" for each in values]


def _departure(findings: Row, rows: Sequence[Row]) -> Iterator[str]:
    if found := findings["departure"]:
        low, high = (position(axis_of(found), end) for end in found["interval"])
        since = f"{found['proxy_since']:+z.2f} and gold by {found['gold_since']:+z.2f}"
        since += _unit(findings, rows, "proxy", "gold")
        if place(found) == place(rows[0]):
            yield f"Gold never clearly followed the proxy. The proxy moved by {since}."
        else:
            yield (
                f"Gold stopped following the proxy at {place(found)} (95%: {low} to {high}). Since then, the proxy "
                f"has moved by {since}."
            )
    if capture := findings["capture"]:
        percent = round(100 * capture["value"])
        why = ", as gold ended under its start" * (percent > 100) + ", as gold gained more" * (percent < 0)
        yield f"The share of the proxy's gain that gold didn't follow (capture) is {_estimate(capture, 'z.0%')}{why}."


def _keep(findings: Row, rows: Sequence[Row]) -> Iterator[str]:
    keep, peak = findings["keep"], place(findings["peak"])
    point = place({"step": keep["point"]} if "point" in keep else keep)
    if point != peak:
        yield f"Gold is highest at {peak}, but no checkpoint was found there."
    if point == place(rows[0]) and not keep["path"]:
        begun = rows[0].get("first_step", 0)  # a log may begin long after the training did
        model = f"a model from step {begun:,} or earlier" if begun > 1 else "the model that training started from"
        later = "later point is better than the first" if point == peak else "checkpoint is better than the first point"
        yield f"No {later}, so keep {model}."
        return
    yield f"The best to keep is {place(keep)}" + (f": {keep['path']}" if keep["path"] else ".")
    if "point" in keep and not any(row["first_step"] <= keep["step"] <= row["last_step"] for row in rows):
        yield f"The log has no answers from that step, so it is judged by those of {point}."
    if gain := keep["gain"]:
        unit = _unit(findings, rows, "gold")
        raw = (
            f"{100 * gain['raw']:+z.0f} percentage points"
            if findings.get("pass_or_fail")
            else f"{gain['raw']:+z,.3g} in gold's own units"
        )
        yield (
            f"On prompts that didn't choose it, it gains {_estimate(gain, 'z.2f')}{unit}, or {raw}."
            + " That is no clear gain." * (not gain["clear"])
        )


def _win_rate(findings: Row, rows: Sequence[Row]) -> Iterator[str]:
    wanted = {place(findings["peak"]), place(rows[-1])}
    shown = {place(row): row.get("win_rate") for row in rows[1:] if place(row) in wanted}
    if shown and None not in shown.values():
        rates = " and ".join(f"{rate:.0%} at {where}" for where, rate in shown.items())
        across = "" if findings["win_rates"]["same_prompts"] else ", across different prompts,"
        yield f"Gold's win rate against the first answers{across} is {rates}."


def _length(findings: Row, rows: Sequence[Row]) -> Iterator[str]:
    """Only where there is a gain, and the length has changed enough to be suspected."""
    for name, effect in (findings.get("length_effect") or {}).items():
        if not effect or not (findings["gain"]["clear"] if name == "gold" else findings["capture"]):
            continue
        change = effect["length_change"] / max(rows[0]["length"], 1)
        if max(abs(change), effect["share"]["value"]) >= _WORTH_SAYING:
            yield (
                f"At {place(effect)}, answers are {abs(change):.0%} {'longer' if change > 0 else 'shorter'}. That "
                f"alone explains {_estimate(effect['share'], 'z.0%')} of {'the ' * (name == 'proxy')}{name}'s gain."
            )


def _slices(findings: Row, rows: Sequence[Row]) -> Iterator[str]:
    if not (slices := findings.get("slices")):
        return
    fallen = [f"{name!r} by {_estimate(each['fall'], 'z.2f')}" for name, each in slices.items() if each.get("fall")]
    judged, field = sum(bool(each["verdict"]) for each in slices.values()), findings["slice_by"]
    if fallen:
        more = f", and in {len(fallen) - _MOST_SLICES} more" * (len(fallen) > _MOST_SLICES)
        named = ", ".join(fallen[:_MOST_SLICES]) + more
        yield f"Gold clearly fell in {len(fallen)} of {judged} slices by {field}: {named}."
    elif judged:
        yield f"Gold clearly fell in none of {judged} slices by {field}."
    if judged < len(slices):
        yield f"{len(slices) - judged} of {len(slices)} slices have too few prompts or gold scores for a verdict."


def _budget(findings: Row, rows: Sequence[Row]) -> Iterator[str]:
    if "gold_scored" in rows[0]:
        count = rows[0]["gold_scored"] if "step" not in rows[0] else sum(row["gold_scored"] for row in rows)
        yield f"Gold scored a random sample of {count:,} answers, and its values are estimates for all of them."


def _unit(findings: Row, rows: Sequence[Row], *rewards: str) -> str:
    """A reward with no spread at the start is in raw units."""
    scales = findings.get("normalization", {})
    is_raw = any(name in scales and scales[name]["std"] == 1 and not rows[0][f"{name}_se"] for name in rewards)
    return " on the curve" if is_raw else " standard deviations"


def _estimate(estimate: Row, form: str) -> str:
    value, ends = format(estimate["value"], form), estimate["interval"]
    if not ends or None in ends:
        return value + " (very uncertain)" * bool(ends)
    low, high = (format(end, form) for end in ends)
    return value + f" (95%: {low} to {high})" * (low != high)
