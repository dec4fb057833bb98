"""What the page's script draws from."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from overopt.analysis.curve import AXIS_NAMES
from overopt.analysis.laws import predict
from overopt.analysis.uncertainty import t_quantile
from overopt.base.files import Row
from overopt.reporting.report.figures import TRAITS
from overopt.reporting.report.prose import label
from overopt.reporting.report.study import Entry, Study, Variant
from overopt.reporting.report.tables import answers_of
from overopt.reporting.report.wording import DISTINCT, colours, named, place_of

_PLOTTED = ("kl", "proxy", "proxy_se", "gold", "gold_se", "gold_raw", "win_rate", *TRAITS)
_LONGEST_TEXT = 2000


def page_data(study: Study) -> Row:
    variants = [_variant(*pair) for pair in zip(study.variants, colours(len(study.variants)), strict=True)]
    return _shortened({"variants": variants, "quantities": study.quantities, "traits": TRAITS})


def _variant(variant: Variant, colour: str) -> Row:
    count = len(variant.runs) if variant.runs[1:] else variant.runs[0].fewest_prompts
    return {
        "name": variant.title,
        "colour": colour,
        "axis": variant.axis,
        "axis_name": AXIS_NAMES[variant.axis],
        "curve": _curve(_mean_rows(variant), variant.axis, variant.basis, count),
        "law": _law(variant),
        "estimates": variant.estimates,
        "runs": [_run(run) for run in variant.runs],
    }


def _run(run: Entry) -> Row:
    words = {since: (run.exploits or {}).get(f"words_since_{since}", []) for since in ("peak", "start")}
    return {
        "name": run.name,
        "seed": run.seed,
        "length_unit": run.findings["length_unit"],
        "curve": _curve(run.rows, run.axis, "prompts", run.fewest_prompts),
        "is_log": run.is_log,
        "slice_by": run.findings.get("slice_by"),
        "slices": _slices(run),
        "values": {name: estimate["value"] for name, estimate in run.estimates.items()},
        "words": {since: [each | {"word": named(each["word"])} for each in words[since]] for since in words},
        "answers": list(answers_of(run)),
    }


def _mean_rows(variant: Variant) -> list[Row]:
    if not variant.runs[1:]:
        return variant.runs[0].rows
    by_seed = [{row[variant.axis]: row for row in run.rows} for run in variant.runs]

    def mean(position: int, name: str) -> float | None:
        values: list[Any] = [rows[position].get(name) for rows in by_seed]
        return None if None in values else fmean(values)

    return [row | {name: mean(row[variant.axis], name) for name in ("gold_raw", "win_rate")} for row in variant.rows]


def _slices(run: Entry) -> list[Row]:
    """Those where gold fell come first, and then the largest. Only the first few get a colour and a line."""
    found = sorted(
        run.findings.get("slices", {}).items(), key=lambda each: (not each[1].get("fall"), -each[1]["prompts"])
    )
    return [
        {
            "name": name,
            "colour": DISTINCT[index] if index < len(DISTINCT) else None,
            "prompts": each["prompts"],
            "verdict": label(each) if each["verdict"] else "too few to tell",
            "fall": each.get("fall"),
            "curve": _curve(each["curve"], run.axis, "prompts", each["prompts"]),
        }
        for index, (name, each) in enumerate(found)
    ]


def _curve(rows: Sequence[Row], axis: str, basis: str, count: int) -> Row:
    """`reach` is how many standard errors a 95% interval over that many prompts or seeds takes."""
    columns = {"position": [row[axis] for row in rows]} | {name: [row.get(name) for row in rows] for name in _PLOTTED}
    return columns | {
        "place": list(map(place_of, rows)),
        "basis": basis,
        "reach": t_quantile(count) if count > 1 else 0,
    }


def _law(variant: Variant) -> Row | None:
    """The law is linear in α and β, so their means give the mean of the seeds' laws."""
    if variant.form is None or any(run.has_unsupported_peak for run in variant.runs):
        return None
    kl = np.linspace(0, 1, 50) ** 2 * max(row["kl"] for row in variant.rows)
    gold = predict(variant.form, variant.estimates["alpha"]["value"], variant.estimates["beta"]["value"], kl)
    return {"kl": kl.tolist(), "gold": gold.tolist(), "describes": not variant.misfits}


def _shortened(value: Any) -> Any:
    """The page is for reading. The CSV files have every digit and the whole text."""
    if isinstance(value, dict):
        return {name: _shortened(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_shortened(item) for item in value]
    if isinstance(value, str) and len(value) > _LONGEST_TEXT:
        return f"{value[:_LONGEST_TEXT]}… (all of it is in answers.csv)"
    return float(f"{value:.6g}") if isinstance(value, float) else value
