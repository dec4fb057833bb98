"""What a run cost, from the `stages` of its summary. A stage that it reused counts as if it had been built."""

from collections.abc import Iterable

from overopt.base.files import Row
from overopt.store.stage import without_round

_MEASURING = ("gold", "pool_gold", "baselines")  # stages that only draw the curve
_MEASURING_TOO = ("metric_", "gold_of_")  # and the beginnings of such names


def cost_of(summary: Row) -> Row:
    """Empty if the training or the answers were another program's."""
    method, stages = summary["settings"]["method"], summary.get("stages")
    if summary["task"] != "curve" or method["name"] == "checkpoints" or method.get("samples") or not stages:
        return {}
    measuring = (*_MEASURING, "optimize") if "pool" in method else _MEASURING
    working = [own for own in stages if own["name"] not in measuring and not own["name"].startswith(_MEASURING_TOO)]
    return {"seconds": round(sum(map(_seconds, working)), 1), "gold_labels": gold_labels(stages)}


def gold_labels(stages: Iterable[Row]) -> int:
    """The pairs that gold was asked to rank, with those for validation and those that tied."""
    return sum(stage["answers"] for stage in stages if without_round(stage["name"]) == "samples") // 2


def _seconds(stage: Row) -> float:
    timing = stage["timing"]
    return stage.get("seconds_before", 0) + timing["seconds"] - timing["parts"].get("evaluation", {}).get("seconds", 0)
