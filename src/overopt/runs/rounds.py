"""What a run's summary says of each round of iterated RLHF."""

from collections.abc import Iterable, Iterator

from overopt.analysis.curve import Curve
from overopt.base.files import Row
from overopt.reporting.result import Measured
from overopt.runs.costs import gold_labels
from overopt.runs.warnings import proxy_accuracy
from overopt.stages.optimize import OnlineRun
from overopt.store.store import Builds

_OF_A_POINT = ("step", "kl", "proxy", "gold", "gold_se")


def of_rounds(builds: Builds, last: Curve | None) -> list[Row]:
    """The finished ones. `last` is the last round's curve with its late scores, once that round has finished."""
    runs = [stage for stage in builds if isinstance(stage, OnlineRun)]
    scored = {stage.round: stage for run in runs for stage in run.companions}
    curves = {run: Measured.in_folder(builds[scored.get(run.round, run)].folder).curve for run in runs}
    if last:  # one that went on through all rounds may be the only one with gold
        curves |= dict.fromkeys(runs if runs[-1].earlier else runs[-1:], last)
    stages: list[Row] = [{"name": stage.name} | build.facts for stage, build in builds.items()]
    found = []
    for run, curve in curves.items():
        own = [row for row in curve.rows() if run.after <= row["step"] <= run.after + run.settings.steps]
        rows = [{name: row[name] for name in _OF_A_POINT} for row in own]
        peak = max(rows[bool(run.after) :], key=lambda row: row["gold"]) if "gold" in curve.units else None
        so_far = stages[: list(builds).index(run)]
        accuracy = proxy_accuracy({each["name"]: each["validation"] for each in so_far if "validation" in each})
        found.append({"round": run.round, "peak": peak, "gold_labels": gold_labels(so_far), **accuracy, "curve": rows})
    return found


def training_rows(by_round: Iterable[Iterable[Row]], rounds: int) -> Iterator[Row]:
    for number, rows in enumerate(by_round, start=1):
        yield from (({"round": number} if rounds > 1 else {}) | row for row in rows)
