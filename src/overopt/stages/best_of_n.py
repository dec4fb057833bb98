"""The best-of-n curve of a scored pool. It needs no model."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from overopt.analysis.curve import Curve
from overopt.base.files import Row
from overopt.reporting.measured import log_points, write_measured
from overopt.scorers.ensemble import Blend, Rule
from overopt.stages.pools import Group, Scores, pool_samples
from overopt.store.stage import Job


def best_of_n(
    job: Job,
    groups: Iterable[Group],
    members: Sequence[Scores],
    gold: Scores | None,
    rule: Rule,
    ns: tuple[int, ...],
    unit_answers: int | None,
) -> Row:
    """The units come from each prompt's first `unit_answers` answers: those that other methods draw at step 0."""
    blend = Blend.calibrated(rule, np.array([np.fromiter(chain.from_iterable(member), float) for member in members]))

    def samples() -> Iterator[Row]:
        return ({"method": "bon"} | sample for sample in pool_samples(groups, members, gold, blend))

    curve = Curve.of_pools(samples(), ns, unit_answers)
    write_measured(job.folder, curve, samples())
    log_points(job.log, curve.rows())
    return {"length_unit": "words" if next(iter(groups)).lengths is None else "tokens"}
