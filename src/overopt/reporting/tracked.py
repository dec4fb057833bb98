"""What W&B gets of a finished curve, whether from the run itself or from its folder."""

import json
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from overopt.base.files import Row
from overopt.base.settings import flattened
from overopt.reporting.advice import advice
from overopt.reporting.conclusions import ADD_GOLD, NO_GOLD, as_columns, conclusion, decision_columns, grown
from overopt.reporting.tracking import Tracker

_TABLE_PROMPTS, _TABLE_ROWS = 16, 4000  # W&B's table is for reading; samples.jsonl has everything


def send_curve(tracker: Tracker, findings: Row, rows: Sequence[Row], table: Sequence[Row], plot: Path) -> None:
    """The points themselves have been logged by now."""
    columns = as_columns(findings) | {"conclusion": findings["verdict"] and " ".join(conclusion(findings, rows))}
    columns |= {key: findings[key] for key in ("proxy_accuracy", "proxy_accuracy_se")}
    columns |= {f"metric_{name}_verdict": each["verdict"] for name, each in findings.get("metrics", {}).items()}
    columns |= {key: findings[key] for key in ("model_labelled",) if key in findings}
    if findings["verdict"]:
        columns |= decision_columns(findings) | {"advice": " ".join(advice(findings, rows))}
    elif "words" in findings:
        columns["conclusion"] = f"{NO_GOLD} {ADD_GOLD}"
    if "words" in findings:
        columns["words_that_grew"] = grown(findings["words"])
    for own in findings.get("rounds", ()):
        of_peak = {f"peak_{name}": own["peak"][name] for name in ("gold", "kl") if own["peak"]}
        columns |= flattened(of_peak | {"gold_labels": own["gold_labels"]}, round_prefix(own["round"]))
    tracker.add_to_curve(rows)
    tracker.conclude(columns, table, plot)


def round_prefix(number: int) -> str:
    return f"round_{number}_"


def run_columns(summary: Row, warnings: Sequence[Row]) -> Row:
    """What the summary has of any task: the time of the stages that it built, what its scorers spent, its warnings."""
    built = (stage for stage in summary["stages"] if not stage["reused"] and "timing" in stage)
    columns = flattened({stage["name"]: stage["timing"] for stage in built}, "timing.")
    columns |= flattened(summary.get("usage", {}), "usage.")
    return columns | {"warnings": warnings, "warning_codes": " ".join(each["code"] for each in warnings)}


def ending_columns(unfinished: Row | None) -> Row:
    """Also of a finished run, which may continue an unfinished one."""
    return {"unfinished": bool(unfinished), "unfinished_cause": unfinished["cause"] if unfinished else ""}


def answers_table(answers: Iterable[Row]) -> list[Row]:
    """W&B wants the same columns in every row, and one plain type in each. Other columns become JSON text."""
    rows = list(islice((row for row in answers if row["prompt_index"] < _TABLE_PROMPTS), _TABLE_ROWS))
    table: list[Row] = [{} for _ in rows]
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        kinds = {type(value) for value in values if value is not None}
        is_plain = kinds <= {int, float} or kinds in ({str}, {bool})
        for cells, value in zip(table, values, strict=True):
            cells[name] = value if is_plain or isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)
    return table
