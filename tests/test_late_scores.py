"""Scores that are added to a curve's answers later."""

import numpy as np
import pytest

from overopt.analysis.answers import curve_of
from overopt.data.scored_rows import as_samples
from overopt.reporting.result import write_measured
from overopt.stages.late_scores import LateScores
from overopt.store.stage import Job


@pytest.mark.parametrize("chances", [None, np.array([0.75, 0.75, 0.75, np.nan] * 2)], ids=["all", "budget"])
def test_a_score_without_an_answer_is_refused(tmp_path, chances):
    samples = as_samples([{"step": s, "prompt": str(p), "proxy": s + p, "gold": p} for s in (0, 1) for p in range(4)])
    (tmp_path / "late").mkdir()
    stage = LateScores("gold", write_measured(tmp_path, curve_of(samples), samples), None, None)
    job = Job(tmp_path / "late", None, lambda *_: None, None)
    fields = [{"gold_raw": float(number)} for number in range(8 if chances is None else 6)]
    stage._write(job, fields.copy, chances)
    with pytest.raises(ValueError, match="more scores than there are answers"):
        stage._write(job, [*fields, {"gold_raw": 0.0}].copy, chances)
