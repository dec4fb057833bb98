"""What a run's summary says of each round of iterated RLHF."""

from collections.abc import Iterable, Iterator, Sequence

from overopt.analysis.curve import Curve
from overopt.base.files import Row
from overopt.reporting.result import Measured
from overopt.runs.costs import gold_labels
from overopt.runs.warnings import proxy_accuracy
from overopt.stages.optimize import OnlineRun
from overopt.store.store import Builds

_OF_A_POINT = ("step", "kl", "proxy", "gold", "gold_se")


def of_rounds(builds: Builds) -> list[Row]:
    """A row for each finished round, with the gold scores from that round's own stages."""
    runs = [stage for stage in builds if isinstance(stage, OnlineRun)]
    scored = {stage.round: stage for run in runs for stage in run.companions}
    stages: list[Row] = [{"name": stage.name} | build.facts for stage, build in builds.items()]
    found = []
    for run in runs:
        rows = Measured.in_folder(builds[scored.get(run.round, run)].folder).curve.rows()
        so_far = stages[: list(builds).index(run)]
        accuracy = proxy_accuracy({each["name"]: each["validation"] for each in so_far if "validation" in each})
        own: Row = {"round": run.round, "gold_labels": gold_labels(so_far), **accuracy}
        found.append(own | _peak_and_curve(rows, run.after))
    return found


def with_gold_of(curve: Curve, rounds: Sequence[Row]) -> list[Row]:
    """The rounds that the final curve passes through get its gold scores, which may have been added later."""
    rows, goes_through_all = curve.rows(), rounds[-1]["curve"][0]["step"] > 0

    def rescored(own: Row) -> Row:
        first, last = own["curve"][0]["step"], own["curve"][-1]["step"]
        return _peak_and_curve([row for row in rows if row["step"] <= last], first)

    return [own | rescored(own) if goes_through_all or own is rounds[-1] else own for own in rounds]


def without_gold(rounds: Sequence[Row]) -> list[Row]:
    blank = {"gold": None, "gold_se": None}
    return [own | {"peak": None, "curve": [point | blank for point in own["curve"]]} for own in rounds]


def _peak_and_curve(rows: Sequence[Row], after: int) -> Row:
    """A round that went on from another begins at that one's last point, which is no peak of its own."""
    own = [{name: row[name] for name in _OF_A_POINT} for row in rows if row["step"] >= after]
    peak = max(own[bool(after) :], key=lambda row: row["gold"]) if own[0]["gold"] is not None else None
    return {"peak": peak, "curve": own}


def training_rows(by_round: Iterable[Iterable[Row]], rounds: int) -> Iterator[Row]:
    for number, rows in enumerate(by_round, start=1):
        yield from (({"round": number} if rounds > 1 else {}) | row for row in rows)
