"""The report's numbers for other programs: fits.json and the CSV files."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from overopt.base.files import Row, write_json
from overopt.reporting.conclusions import as_columns, as_text_cell, decision_columns, forecast_columns, with_ends
from overopt.reporting.report.fairness import short_seeds
from overopt.reporting.report.findings import cautions
from overopt.reporting.report.study import Entry, Study, Variant, at_kl
from overopt.reporting.report.wording import shown

FORMAT = 1


def write_tables(study: Study, folder: Path) -> list[str]:
    write_json(folder / "fits.json", _fits(study))
    tables = {
        "runs.csv": [_who(variant, run) | _columns(study, run) for variant, run in study.runs],
        "curves.csv": [_who(variant, run) | row for variant, run in study.runs for row in run.rows]
        + [_alone(run) | row for run in (*study.without_gold, *study.unfinished) for row in run.rows],
        "answers.csv": [_who(variant, run) | answer for variant, run in study.runs for answer in answers_of(run)],
    }
    for name, rows in tables.items():
        _write_csv(folder / name, rows)
    return ["fits.json", *tables]


def answers_of(run: Entry) -> Iterator[Row]:
    """The answers that the report shows. `kind` is start, peak, end, overrated or underrated."""
    for kind in ("journeys", "overrated", "underrated"):
        for answer in run.exploits[kind] if run.exploits else ():
            fields = (run.axis, "instruction", "input", "answer", "proxy", "gold")
            yield {"kind": answer.get("moment", kind)} | {name: answer.get(name) for name in fields}


def _fits(study: Study) -> Row:
    variants = [
        {
            "name": variant.name,
            "settings": {key: variant.settings.get(key) for key in study.differing},
            "seeds": [run.seed for run in variant.runs],
            "verdicts": dict(variant.verdicts),
            "form": variant.form,
            "misfits": variant.misfits,
            "furthest_kl": variant.furthest_kl,
            **_at_kls(study, variant.estimates),
            **variant.estimates,
            "change_from_first": study.changes.get(variant),
            "cost": variant.cost or None,
            "seeds_short_of_the_turn": short_seeds(study, variant),
            "with_equal_labels": (found := study.with_equal_labels.get(variant))
            and {"name": found[0].name, "change": found[1]},
        }
        for variant in study.variants
    ]
    words = ("words_since_peak", "words_since_start")
    runs = [
        _who(variant, run)
        | run.findings
        | {"identities": run.identities, "cost": run.cost or None}
        | _at_kls(study, run.estimates)
        | {name: run.exploits and run.exploits[name] for name in words}
        for variant, run in study.runs
    ]
    return {
        "format": FORMAT,
        "warnings": cautions(study),
        "left_out": [{"run": each.name, "reason": each.reason} for each in study.left_out],
        "unfinished": [
            {"run": run.name, "seed": run.seed, "cause": run.unfinished, f"last_{run.axis}": run.rows[-1][run.axis]}
            for run in study.unfinished
        ],
        "forecast_error": _forecast_errors([run for _, run in study.runs]),
        "at_kl": list(study.kls),
        "rankings": {name: [each.name for each in study.ranking(name)] for name in study.ranked_quantities},
        "variants": variants,
        "runs": runs,
    }


def _forecast_errors(runs: list[Entry]) -> Row:
    """Over the runs whose gold peaked, and had not yet fallen in the early part."""
    forecasts = [run.findings["forecast"] for run in runs]
    fair = [each for each in forecasts if each and each["observed"] and not each["saw_the_fall"]]
    errors = [each["error"] for each in fair if each["error"]]
    factors = [max(error["kl_ratio"], 1 / max(error["kl_ratio"], 1e-12)) for error in errors]
    return {
        "runs": len(fair),
        "foresaw_a_peak": len(errors),
        "median_kl_factor": median(factors) if errors else None,
        "median_gold_error": median(abs(error["gold"]) for error in errors) if errors else None,
    }


def _at_kls(study: Study, estimates: Row) -> Row:
    return {at_kl(kl): estimates.get(at_kl(kl)) for kl in study.kls}


def _who(variant: Variant, run: Entry) -> Row:
    return {"run": run.name, "variant": variant.name, "seed": run.seed}


def _alone(run: Entry) -> Row:
    return {"run": run.name, "variant": None, "seed": run.seed} | ({"unfinished": True} if run.unfinished else {})


def _columns(study: Study, run: Entry) -> Row:
    facts = {name: run.findings[name] for name in ("prompts", "proxy_accuracy")}
    facts["warning_codes"] = " ".join(warning["code"] for warning in run.findings.get("warnings") or ())
    settings = {key: run.settings.get(key) for key in study.differing}
    golds: Row = {"furthest_kl": run.furthest_kl}
    for name, estimate in ({"final_gold": run.estimates["final_gold"]} | _at_kls(study, run.estimates)).items():
        golds |= with_ends(name, estimate)
    conclusions = as_columns(run.findings) | forecast_columns(run.findings["forecast"])
    return conclusions | facts | golds | decision_columns(run.findings) | run.cost | settings


def _write_csv(path: Path, rows: Sequence[Row]) -> None:
    """Every text is quoted, so that it stays one cell also where a spreadsheet splits at semicolons."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([columns, *([_cell(row.get(name)) for name in columns] for row in rows)])


def _cell(value: Any) -> Any:
    return value if value is None or isinstance(value, int | float) else as_text_cell(shown(value))
