"""A curve's conclusions as flat columns, which a table can sort: W&B's, the page's and the CSV."""

from overopt.files import Row


def as_columns(findings: Row) -> Row:
    """Each estimate has `_low` and `_high` beside it. What is unknown is None."""
    peak, around, fit = (findings[name] or {} for name in ("peak", "peak_interval", "fit"))
    columns = {"verdict": findings["verdict"], "prompts_needed": findings["prompts_needed"]}
    for name in ("gold", "kl", "n" if "n" in peak else "step"):
        columns |= _with_ends(f"peak_{name}", {"value": peak.get(name), "interval": around.get(name)})
    columns |= _with_ends("drop", findings["drop"])
    for name in ("alpha", "beta", "peak_kl", "peak_gold"):
        columns |= _with_ends(f"fit_{name}", fit.get(name))
    return columns | {f"fit_{name}": fit.get(name) for name in ("form", "r2", "describes")}


def forecast_columns(forecast: Row | None) -> Row:
    known = forecast or {}
    error = known.get("error") or {}
    return {
        "forecast_until": known.get("until"),
        **_with_ends("forecast_peak_kl", known.get("peak_kl")),
        **_with_ends("forecast_peak_gold", known.get("peak_gold")),
        "forecast_kl_ratio": error.get("kl_ratio"),
        "forecast_gold_error": error.get("gold"),
        "forecast_saw_the_fall": known.get("saw_the_fall"),
    }


def _with_ends(name: str, estimate: Row | None) -> Row:
    low, high = (estimate and estimate["interval"]) or (None, None)
    return {name: estimate and estimate["value"], f"{name}_low": low, f"{name}_high": high}
