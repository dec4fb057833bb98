"""A curve's files in the run folder, its table on the terminal, and its conclusion in W&B."""

import shutil
from itertools import islice
from pathlib import Path

from overopt.analysis.laws import fit_law
from overopt.analysis.verdict import judge
from overopt.console import note
from overopt.files import Row, write_jsonl
from overopt.pipeline.measured import POINTS_FILE, SAMPLES_FILE, Measured, write_points
from overopt.reporting.conclusions import as_columns
from overopt.reporting.plots import plot_curve
from overopt.reporting.terminal import print_curve
from overopt.reporting.tracking import Tracker

CURVE_FILES = ("curve.png", "curve.jsonl", SAMPLES_FILE, POINTS_FILE)
_TABLE_PROMPTS, _TABLE_ROWS = 16, 4000  # W&B's table is for reading; samples.jsonl has everything


def publish_curve(measured: Measured, accuracy: Row, folder: Path, tracker: Tracker) -> Row:
    """Returns what the summary says of it."""
    curve, rows = measured.curve, measured.curve.rows()
    accuracy = {"proxy_accuracy": None, "proxy_accuracy_se": None} | accuracy
    findings = judge(curve) | {"fit": fit_law(curve)} | accuracy
    write_jsonl(folder / "curve.jsonl", rows)
    write_points(folder, curve)
    if measured.samples_file != folder / SAMPLES_FILE:
        shutil.copyfile(measured.samples_file, folder / SAMPLES_FILE)
    plot_curve(rows, findings, folder / "curve.png")
    some_answers = (row for row in measured.samples() if row["prompt_index"] < _TABLE_PROMPTS)
    tracker.conclude(as_columns(findings) | accuracy, list(islice(some_answers, _TABLE_ROWS)), folder / "curve.png")
    print_curve(rows, findings)
    for name, unit in curve.units.items():
        if unit == 1 and not rows[0][f"{name}_se"]:
            note(f"{name} gives all of the initial policy's answers one score, so its curve is in raw units.")
    scales = {name: vars(scale) for name, scale in curve.scales.items()}
    return findings | {"prompts": len(curve.points[0].measures["proxy_raw"]), "normalization": scales}
