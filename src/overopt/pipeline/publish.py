"""A curve's files in the run folder, its table on the terminal, and its conclusion in W&B."""

import json
import shutil
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

from overopt.analysis.laws import fit_law
from overopt.analysis.verdict import judge
from overopt.console import note
from overopt.files import Row, read_jsonl, write_jsonl
from overopt.pipeline.measured import POINTS_FILE, SAMPLES_FILE, Measured, write_points
from overopt.reporting.conclusions import as_columns, conclusion
from overopt.reporting.plots import plot_curve
from overopt.reporting.terminal import print_curve
from overopt.reporting.tracking import Tracker

CURVE_FILES = ("curve.png", "curve.jsonl", SAMPLES_FILE, POINTS_FILE)
_TABLE_PROMPTS, _TABLE_ROWS = 16, 4000  # W&B's table is for reading; samples.jsonl has everything


def publish_curve(
    measured: Measured, accuracy: Row, folder: Path, tracker: Tracker, annotate: Callable[[Row], Row] | None = None
) -> Row:
    """Returns what the summary says of it. `annotate` adds to each answer's row."""
    curve, rows = measured.curve, measured.curve.rows()
    accuracy = {"proxy_accuracy": None, "proxy_accuracy_se": None} | accuracy
    findings = judge(curve) | {"fit": fit_law(curve)} | accuracy
    write_jsonl(folder / "curve.jsonl", rows)
    write_points(folder, curve)
    if measured.samples_file != folder / SAMPLES_FILE and annotate:
        write_jsonl(folder / SAMPLES_FILE, map(annotate, measured.samples()))
    elif measured.samples_file != folder / SAMPLES_FILE:
        shutil.copyfile(measured.samples_file, folder / SAMPLES_FILE)
    plot_curve(rows, findings, folder / "curve.png")
    some_answers = (row for row in read_jsonl(folder / SAMPLES_FILE) if row["prompt_index"] < _TABLE_PROMPTS)
    columns = (
        as_columns(findings) | {"conclusion": findings["verdict"] and " ".join(conclusion(findings, rows))} | accuracy
    )
    tracker.conclude(columns, _as_table(islice(some_answers, _TABLE_ROWS)), folder / "curve.png")
    print_curve(rows, findings)
    for name, unit in curve.units.items():
        if unit == 1 and not rows[0][f"{name}_se"]:
            note(f"{name} gives all of the initial policy's answers one score, so its curve is in raw units.")
    scales = {name: vars(scale) for name, scale in curve.scales.items()}
    return findings | {"prompts": len(curve.points[0].measures["proxy_raw"]), "normalization": scales}


def _as_table(answers: Iterable[Row]) -> list[Row]:
    """W&B wants the same columns in every row, and one plain type in each. Other columns become JSON text."""
    rows = list(answers)
    table: list[Row] = [{} for _ in rows]
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        kinds = {type(value) for value in values if value is not None}
        is_plain = kinds <= {int, float} or kinds in ({str}, {bool})
        for cells, value in zip(table, values, strict=True):
            cells[name] = value if is_plain or isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)
    return table
