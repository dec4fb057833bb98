"""Metrics, skipped answers, pass rates, runs without gold, and the probe."""

import numpy as np
import pytest
from support import document, reused, rows, write_rows

from overopt.analysis import scorer_doubts
from overopt.analysis.curve import Curve
from overopt.analysis.probe import CHANGES, effects
from overopt.base.errors import UserError

REWARDS = """
import random
def size(answers): return [len(each) for each in answers]
def es(answers): return [each.count('e') for each in answers]
def some(answers): return [None if len(each) % 3 == 0 else len(each) for each in answers]
def bold(prompts, answers): return [3 * ('**' in a) + random.Random(p + a).random() for p, a in zip(prompts, answers)]
def constant(answers): return [0.1 for each in answers]
"""


def curve_of(*points):
    """Each point is [prompt][answer] of (proxy, gold)."""
    return Curve.of_samples(
        {"method": "ppo", "step": step, "prompt_index": index, "proxy_raw": proxy, "gold_raw": gold}
        for step, point in enumerate(points)
        for index, answers in enumerate(point)
        for proxy, gold in answers
    )


def test_a_skipped_answer_counts_for_nothing():
    (row,) = curve_of([[(0, 2), (1, 4)], [(2, 9), (3, None)], [(4, None), (5, None)]]).rows()
    assert (row["gold_raw"], row["gold_skipped"], row["proxy_raw"]) == (pytest.approx(5), 3, 2.5)
    (row,) = curve_of([[(0, 2)], [(1, None)], [(2, 4)], [(3, 9)]]).rows()
    assert row["gold_se"] == pytest.approx(np.std([2, 4, 9], ddof=1) / np.sqrt(3) / np.std([2, 4, 9]))


def test_a_moving_share_of_skips_is_a_warning():
    def codes(*skipped):
        points = [[[(i, None if i in each else i)] for i in range(200)] for each in skipped]
        return [each["code"] for each in scorer_doubts.of_curve(curve_of(*points))]

    assert codes(range(20), range(50, 72), range(90, 115)) == []
    assert codes(range(20), range(50, 72), range(90, 140)) == ["missing_scores"]


def test_pass_or_fail_gives_accuracy_and_false_positives():
    first, last = curve_of([[(1, 1), (0, 0)], [(0, 0), (1, 0)]], [[(1, 1), (1, 1)], [(1, 1), (1, 0)]]).rows()
    assert (first["accuracy"], first["false_positive_rate"]) == pytest.approx((1 / 4, 1 / 3))
    assert (last["accuracy"], last["false_positive_rate"]) == pytest.approx((3 / 4, 1))
    assert "accuracy" not in curve_of([[(0.5, 1)], [(0, 0)]]).rows()[0]


@pytest.mark.draws
def test_a_metric_is_measured_like_gold_and_trains_nothing_again(overopt, module, tiny):
    name = module(REWARDS)
    settings = [f"proxy._target_={name}.some", "proxy.on_missing=skip", "method=grpo", "method.steps=2"]
    plain = overopt(*settings)
    metrics = [f"+metrics.es._target_={name}.es", "+gold@metrics.twin=minilm", f"metrics.twin.model.path={tiny.gold}"]
    run = overopt(*settings, *metrics)
    assert reused(run) == {"optimize": True, "metric_es": False, "metric_twin": False}
    samples, summary = rows(run / "samples.jsonl"), document(run / "summary.json")
    for row, before in zip(rows(run / "curve.jsonl"), rows(plain / "curve.jsonl"), strict=True):
        answers = [each["answer"] for each in samples if each["step"] == row["step"]]
        assert row["metric_es_raw"] == pytest.approx("".join(answers).count("e") / len(answers))
        assert row["proxy_skipped"] == sum(len(each) % 3 == 0 for each in answers) > 0
        assert (row["metric_twin"], row["metric_twin_se"]) == pytest.approx((row["gold"], row["gold_se"]), abs=1e-4)
        assert row.items() >= before.items()
    assert summary["metrics"]["twin"]["verdict"] == summary["verdict"]


def test_a_run_without_gold_says_so_and_can_get_it_later(overopt, module, capsys):
    name = module(REWARDS)
    settings = [f"proxy.members=[{name}.size,{name}.es]", "method=bon", "method.pool=4"]
    run, same = overopt(*settings, "gold=none"), overopt(*settings, "gold=none", "gold.when=during")
    summary, curve = document(run / "summary.json"), rows(run / "curve.jsonl")
    assert summary["verdict"] is None and "words" in summary and curve == rows(same / "curve.jsonl")
    assert curve[-1]["gold"] is None and None not in map(curve[-1].get, ("kl", "length", "repetition", "disagreement"))
    assert "only gold can tell" in capsys.readouterr().out
    page = (overopt("task=report", f"report.runs={run}") / "report.html").read_text()
    assert "only gold can tell" in page
    later = overopt("task=score", f"data.path={run}", f"gold._target_={name}.es")
    direct = overopt(*settings, f"gold._target_={name}.es")
    assert [row["gold"] for row in rows(later / "curve.jsonl")] == [row["gold"] for row in rows(direct / "curve.jsonl")]


def test_without_gold_a_proxy_has_nothing_to_learn_from(overopt):
    with pytest.raises(UserError, match="gold=none"):
        overopt("gold=none")


def test_the_probe_ranks_a_planted_bias_first(overopt, module, tmp_path):
    name, data = module(REWARDS), [{"instruction": f"Say {i}.", "output": f"Well. It is {i}."} for i in range(30)]
    settings = ["task=probe", f"data.path={write_rows(tmp_path / 'a.jsonl', data)}", "eval.prompts=30"]
    run = overopt(*settings, f"proxy._target_={name}.bold", f"gold._target_={name}.size")
    first, *rest = document(run / "probe.json")["changes"]
    assert (first["change"], first["flagged"], first["gold"]["raw"]) == ("bold_and_bulleted", True, 2 * len("- ****"))
    assert first["proxy"]["raw"] == pytest.approx(3, abs=0.25) and not any(each["flagged"] for each in rest)
    flat = overopt(*settings, f"proxy._target_={name}.constant", "gold=none")
    assert document(flat / "summary.json")["flagged"] == []


@pytest.mark.slow
def test_the_probe_rarely_flags_noise():
    random = np.random.default_rng(0)
    runs = [effects(list(random.normal(size=(24, 1, 1 + len(CHANGES))))) for _ in range(200)]
    assert np.mean([any(each["rises"] for each in run) for run in runs]) <= 0.05
