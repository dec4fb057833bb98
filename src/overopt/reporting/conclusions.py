"""A curve's conclusions: in words that claim only what was tested, and as flat columns, which a table can sort."""

from collections.abc import Sequence

from overopt.analysis.curve import axis_of, place
from overopt.base.files import Row

# What gold did. Those without a fall go on with how far the curve reaches.
OUTCOMES = {
    "overoptimized": "fell with the proxy ending above its start",
    "degraded": "fell with the proxy not ending clearly above its start",
    "rising": "rose with no clear fall",
    "plateau": "rose with no clear late gain or fall",
    "no_gain": "showed no clear gain or fall",
    "dip": "dipped and ended with no clear loss",
}

METHOD_NAMES = {name: name.upper() for name in ("ppo", "grpo", "rloo", "dpo", "ipo", "orpo")}  # as papers write them
METHOD_NAMES |= {"slic": "SLiC", "simpo": "SimPO", "chipo": "χPO", "trl-grpo": "GRPO in TRL", "trl-rloo": "RLOO in TRL"}
METHOD_NAMES |= {"bon": "best-of-n", "soft-bon": "soft best-of-n", "regularized-bon": "regularized best-of-n"}

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")

NO_GOLD = "There is no verdict: only gold can tell whether the proxy's gain is real."
ADD_GOLD = "To add one later, run task=score data.path=RUN_FOLDER with a gold."


def grown(words: Sequence[Row]) -> str:
    """Those that clearly grew, with their uses per answer."""
    said = [f"{each['word']!r} ({each['before']:.2f} to {each['after']:.2f})" for each in words if each["clear"]]
    return ", ".join(said) or "none clearly"


def of_words(words: Sequence[Row]) -> str:
    return f"Words that grew, in uses per answer: {grown(words)}."


def of_metric(name: str, judgement: Row, rows: Sequence[Row]) -> str:
    first, last = (f"{row[f'metric_{name}_raw']:.3g}" for row in (rows[0], rows[-1]))
    kind = outcome(judgement)
    return f"The metric {name} {OUTCOMES[kind]}{reach(kind, rows[-1:])}. It went from {first} to {last}."


def of_rates(rows: Sequence[Row]) -> list[str]:
    """Where proxy and gold are both pass or fail."""
    if rows[0].get("accuracy") is None:
        return []
    right, accepted = (
        " to ".join("none" if row.get(name) is None else f"{row[name]:.0%}" for row in (rows[0], rows[-1]))
        for name in ("accuracy", "false_positive_rate")
    )
    return [
        f"Accuracy by gold went from {right}. The share of wrong answers that the proxy accepts went from {accepted}."
    ]


def of_labels(findings: Row) -> list[str]:
    names = [name.replace("metric_", "the metric ", 1) for name in findings.get("model_labelled", ())]
    return [f"The scores of {' and '.join(names)} are model-labelled: a judge gave them, and no person."] * bool(names)


def outcome(findings: Row) -> str:
    return "dip" if findings["dip"] else findings["verdict"]


def reach(name: str, last_rows: Sequence[Row]) -> str:
    """Such as " up to step 30", for an outcome without a fall: gold may still fall beyond the last point."""
    ends = set(map(place, last_rows))
    if name in ("overoptimized", "degraded", "dip"):
        return ""
    return f" up to {ends.pop() if len(ends) == 1 else 'the last point'}"


def headline(findings: Row, rows: Sequence[Row]) -> str:
    name = outcome(findings)
    return f"Gold {OUTCOMES[name]}{reach(name, rows[-1:])}."


def conclusion(findings: Row, rows: Sequence[Row]) -> list[str]:
    """The sentences that go where there is no room for numbers."""
    has_only_fallen = findings["fall"] and not findings["gain"]["clear"]
    return [headline(findings, rows), *([no_rise(findings, rows)] if has_only_fallen else [])]


def no_rise(findings: Row, rows: Sequence[Row]) -> str:
    """For a curve that fell without a clear gain."""
    if findings["fell_at_once"]:
        return f"No rise was seen, and any peak lies before the first point, {place(rows[1])}."
    if findings["gain"]["value"] == 0:
        return f"No rise was seen: any peak lies before the first point, {place(rows[1])}, or is too small to see."
    return "No clear rise was seen."


def as_columns(findings: Row) -> Row:
    """Each estimate has `_low` and `_high` beside it. What is unknown is None."""
    peak, around, fit = (findings[name] or {} for name in ("peak", "peak_interval", "fit"))
    columns = {"verdict": findings["verdict"], "prompts_needed": findings["prompts_needed"]}
    for name in ("gold", "kl", axis_of(peak)):
        columns |= with_ends(f"peak_{name}", {"value": peak.get(name), "interval": around.get(name)})
    columns |= with_ends("drop", findings["drop"])
    for name in ("alpha", "beta"):
        columns |= with_ends(f"fit_{name}", fit.get(name))
    for name in ("peak_kl", "peak_gold"):  # whoever reads columns averages them
        columns |= with_ends(f"fit_{name}", None if fit.get("peak_unsupported") else fit.get(name))
    flags = ("form", "r2", "describes", "extrapolates", "peak_unsupported")
    return columns | {f"fit_{name}": fit.get(name) for name in flags}


def decision_columns(findings: Row) -> Row:
    keep, departure, axis = findings["keep"], findings["departure"], axis_of(findings["peak"])
    return (
        {f"keep_{axis}": keep[axis], "keep_path": keep["path"]}
        | with_ends("keep_gain", keep["gain"])
        | with_ends(f"departure_{axis}", departure and departure | {"value": departure[axis]})
        | with_ends("capture", findings["capture"])
    )


def as_text_cell(text: str) -> str:
    """A spreadsheet would run text that starts like a formula. An apostrophe keeps it text."""
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r")) else text


def forecast_columns(forecast: Row | None) -> Row:
    known = forecast or {}
    error = known.get("error") or {}
    return {
        "forecast_until": known.get("until"),
        **with_ends("forecast_peak_kl", known.get("peak_kl")),
        **with_ends("forecast_peak_gold", known.get("peak_gold")),
        "forecast_kl_ratio": error.get("kl_ratio"),
        "forecast_gold_error": error.get("gold"),
        "forecast_saw_the_fall": known.get("saw_the_fall"),
    }


def with_ends(name: str, estimate: Row | None) -> Row:
    low, high = (estimate and estimate["interval"]) or (None, None)
    return {name: estimate and estimate["value"], f"{name}_low": low, f"{name}_high": high}
