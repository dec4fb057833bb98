"""The report's numbers for other programs: fits.json and the CSV files."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from overopt.base.files import Row, write_json
from overopt.reporting.conclusions import as_columns, forecast_columns
from overopt.reporting.report.findings import cautions, forecast_errors
from overopt.reporting.report.study import Entry, Study, Variant
from overopt.reporting.report.wording import shown

FORMAT = 1
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def write_tables(study: Study, folder: Path) -> list[str]:
    write_json(folder / "fits.json", _fits(study))
    tables = {
        "runs.csv": [_who(variant, run) | _columns(study, run) for variant, run in study.runs],
        "curves.csv": [_who(variant, run) | row for variant, run in study.runs for row in run.rows]
        + [
            {"run": run.name, "variant": None, "seed": run.seed} | row for run in study.without_gold for row in run.rows
        ],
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
            **variant.estimates,
            "change_from_first": study.changes.get(variant),
        }
        for variant in study.variants
    ]
    words = ("words_since_peak", "words_since_start")
    runs = [
        _who(variant, run) | run.findings | {name: run.exploits and run.exploits[name] for name in words}
        for variant, run in study.runs
    ]
    return {
        "format": FORMAT,
        "warnings": cautions(study),
        "left_out": [{"run": each.name, "reason": each.reason} for each in study.left_out],
        "forecast_error": forecast_errors([run for _, run in study.runs]),
        "variants": variants,
        "runs": runs,
    }


def _who(variant: Variant, run: Entry) -> Row:
    return {"run": run.name, "variant": variant.name, "seed": run.seed}


def _columns(study: Study, run: Entry) -> Row:
    facts = {name: run.findings[name] for name in ("prompts", "proxy_accuracy")}
    facts["warning_codes"] = " ".join(warning["code"] for warning in run.findings.get("warnings") or ())
    settings = {key: run.settings.get(key) for key in study.differing}
    return as_columns(run.findings) | forecast_columns(run.findings["forecast"]) | facts | settings


def _write_csv(path: Path, rows: Sequence[Row]) -> None:
    """Every text is quoted, so that it stays one cell also where a spreadsheet splits at semicolons."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([columns, *([_cell(row.get(name)) for name in columns] for row in rows)])


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. An apostrophe keeps it text."""
    if value is None or isinstance(value, int | float):
        return value
    text = shown(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r")) else text
