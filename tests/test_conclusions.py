"""What is concluded from a curve that collapses, that only falls, or whose scores differ by rounding alone."""

import html
import json
import math
import re
from dataclasses import replace

import numpy as np
import pytest
import support
from hypothesis import given
from hypothesis import strategies as st
from simulated import write_run
from support import document, rows, write_rows

from overopt.analysis.curve import Curve, Point, Scale
from overopt.analysis.decisions import decide
from overopt.analysis.laws import fit_law, forecast
from overopt.analysis.verdict import gold_has_fallen, judge
from overopt.reporting.conclusions import as_columns
from overopt.reporting.result import Measured, Result
from overopt.reporting.terminal import print_curve
from overopt.runs.folder import publish_curve
from overopt.scorers.ensemble import Blend
from overopt.scorers.settings import Rule

ZERO_WIDTH = re.compile(r"(?<![\d.])([-−]?\d+\.\d+) to \1(?!\d)|± 0\.0+(?!\d)")
THIRD = np.float32(0.3)
ROUNDED = {
    "fp64": [0.3, 0.1 + 0.2],
    "fp64 at zero": [0.0, 0.1 + 0.2 - 0.3],
    "fp32": [float(THIRD), float(np.nextafter(THIRD, 1))],
    "fp32 beside fp64": [0.3, float(THIRD)],
    "fp32, large": [-812.25, float(np.nextafter(np.float32(-812.25), 0))],
}


def made(gold, proxy=None, kl=None, ns=None, prompts=40):
    """Its means are exactly those given. The prompts scatter by 0.3 around them, anew at each point."""
    noise = np.random.default_rng(0).normal(0, 0.3, (2, len(gold), prompts))
    noise -= noise.mean(axis=2, keepdims=True)
    proxy, kl = proxy or range(len(gold)), kl or [i * i for i in range(len(gold))]
    points = [
        Point(
            ns[i] if ns else 3 * i,
            {"kl": np.full(prompts, float(kl[i])), "length": np.ones(prompts)}
            | {"proxy_raw": proxy[i] + noise[0, i], "gold_raw": gold[i] + noise[1, i]},
        )
        for i in range(len(gold))
    ]
    return Curve("bon" if ns else "ppo", points, {"proxy": 1.0, "gold": 1.0})


@pytest.fixture
def said(capsys):
    def printed(curve):
        print_curve(
            curve.rows(), judge(curve) | decide(curve, None) | {"proxy_accuracy": 1.0, "proxy_accuracy_se": 0.0}
        )
        return capsys.readouterr().out

    return printed


@pytest.mark.parametrize("prompts", [8, 40])
def test_a_collapse_with_a_proxy_under_its_start_is_degraded(said, prompts):
    curve = made([0, 1.9, -5.9], proxy=[0, 1, -0.5], prompts=prompts)
    assert judge(curve)["fall"]["value"] == pytest.approx(7.8)
    text = said(curve)
    assert "Verdict: degraded. Gold fell with the proxy not ending clearly above its start." in text
    assert "Too few prompts to tell" not in text


def test_a_fall_beside_a_proxy_that_rose_by_chance_is_degraded():
    assert judge(made([0, -0.6, -1.33], proxy=[0, 0.02, 0.05]))["verdict"] == "degraded"


@pytest.mark.parametrize(("proxy", "verdict"), [([0, 1, 2], "overoptimized"), ([0, 0, 0], "degraded")])
def test_a_noisy_peak_does_not_hide_a_fall_from_the_start(said, proxy, verdict):
    curve = made([0, 0.1, -1], proxy)
    curve.points[1].measures["gold_raw"] += np.resize([9, -9], 40)
    found = judge(curve)
    assert found["drop"]["interval"][0] < 0
    assert (found["verdict"], found["fall"]["from"], found["fall"]["value"]) == (verdict, 0, pytest.approx(1))
    assert gold_has_fallen(curve)
    assert "No clear rise was seen. Gold drops 1.00" in said(curve)


def test_a_fall_from_the_first_point_on_claims_no_gain_and_no_place_of_a_peak(said):
    curve = made([0, -1, -2, -3])
    found, text = judge(curve), said(curve)
    assert (found["verdict"], found["gain"]["interval"]) == ("overoptimized", None)
    assert found["peak_interval"] == {"step": None, "kl": None, "gold": None}
    assert "No rise was seen, and any peak lies before the first point, step 3. Gold drops 3.00" in text
    assert "gains" not in text


def test_only_the_proxys_end_is_compared_with_its_start(said):
    text = said(made([0, 2, 0], proxy=[0, 0.73, 0.64]))
    assert "Verdict: overoptimized. Gold fell with the proxy ending above its start." in text


def test_best_of_n_that_ends_just_under_its_highest_is_not_said_to_be_still_rising(said):
    text = said(made([0, 0.3, 0.5, 0.7, 0.9, 1.09, 1.03], ns=[1, 2, 4, 8, 16, 32, 64]))
    assert "Gold rose with no clear fall up to n = 64." in text


def test_a_fall_that_gold_came_back_from_is_told(said):
    text = said(made([0, 2, -4, 2.1]))
    assert "From step 3 to step 6, it fell by 6.00" in text
    assert "no clear fall" not in text
    assert judge(made([0, 2, 1.9, 2.1]))["dip"] is None


def intervals(tree):
    if isinstance(tree, dict):
        for name, child in tree.items():
            yield from [child] if isinstance(child, list) and name not in ("step", "n") else intervals(child)


@pytest.mark.slow
@given(st.lists(st.integers(-3, 3), min_size=1, max_size=5), st.booleans(), st.booleans())
def test_no_interval_has_no_width_and_a_sure_fall_is_always_one(gold, is_exact, proxy_rises):
    curve = made([0, *gold], proxy=None if proxy_rises else [0] * 6)
    for point, mean in zip(curve.points, [0, *gold], strict=True) if is_exact else ():
        point.measures["gold_raw"] = mean + np.linspace(-1, 1, 40)
    found = judge(curve) | {"fit": fit_law(curve)}
    assert not [ends for ends in intervals(found) if None not in ends and math.isclose(*ends, abs_tol=1e-12)]
    fall = "overoptimized" if proxy_rises else "degraded"
    assert (found["verdict"] == fall) == (gold[-1] < max(0, *gold))


@pytest.mark.parametrize("gold", [[0, 1, 2], [0, -1, -2], [0, 0, 0], [0]])
def test_the_terminal_shows_no_interval_without_width(said, gold):
    curve = made(gold)
    agreed = replace(curve, points=[replace(p, measures=dict(p.measures)) for p in curve.points])
    for point, mean in zip(agreed.points, gold, strict=True):
        point.measures["gold_raw"] = np.full(40, float(mean))
    assert not ZERO_WIDTH.search(said(curve) + said(agreed))


def by_the_law(kl):
    d = np.sqrt(kl)
    return list(d * (4 - 1.5 * np.log(np.maximum(d, 1e-9))))  # its peak is 7.94, at KL 28.0


@pytest.mark.parametrize(
    ("kl", "is_unsupported"),
    [([0, 220, 260, 330, 400], True), ([0, 0.01, 260, 330, 400], True), ([0, 9, 36, 100, 400], False)],
)
def test_a_fitted_peak_needs_a_measurement_near_it(kl, is_unsupported):
    curve = made(by_the_law(kl), kl=kl)
    fit, columns = fit_law(curve), as_columns(judge(curve) | {"fit": fit_law(curve)})
    assert fit["peak_gold"]["value"] == pytest.approx(1.5 * math.exp(4 / 1.5 - 1))
    assert fit["peak_unsupported"] == fit["extrapolates"] == (not fit["describes"]) == is_unsupported
    assert (columns["fit_peak_gold"] is None) == (forecast(curve, judge(curve), 0.25) is None) == is_unsupported


def test_a_fitted_peak_far_above_the_points_beside_it_is_unsupported():
    fit = fit_law(made([0, -0.5, -0.5, -1.2, -5.8, -9, -14], kl=[0, 9, 16, 220, 260, 330, 400]))
    assert 9 / 4 < fit["peak_kl"]["value"] < 16 * 4
    assert fit["peak_gold"]["value"] > 1
    assert fit["peak_unsupported"]


@pytest.mark.slow
def test_the_report_words_each_fall_and_leaves_out_an_unsupported_law(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("overopt.tasks.report.write_figures", lambda *_: "figures/")
    kl = [0, 220, 260, 330, 400]
    write_run(tmp_path / "runs/gap", by_the_law(kl), kl=kl)
    write_run(tmp_path / "runs/broken", [0, 1.9, -5.9], changes={"method.lr": 1.0}, proxy=[0, 1, -1])
    out = support.perform(tmp_path / "out", "task=report", f"report.runs={tmp_path / 'runs'}")
    text, data = re.split("<script[^>]*>|</script>", (out / "report.html").read_text())[:2]
    assert "in 1 of 2 runs and fell with the proxy not ending clearly above its start in 1." in capsys.readouterr().out
    assert "any peak lies before the first point" in text
    assert "where no measurement supports it" in text
    assert not ZERO_WIDTH.search(html.unescape(text))
    assert [variant["law"] for variant in json.loads(data)["variants"]] == [None, None]
    assert document(out / "fits.json")["variants"][0]["misfits"] == 1


@pytest.mark.parametrize("two", ROUNDED.values(), ids=ROUNDED)
def test_scores_that_differ_by_rounding_are_one_score(two):
    samples = [
        {"method": "ppo", "step": step, "prompt_index": prompt, "proxy_raw": step, "gold_raw": two[prompt < high]}
        for step, high in enumerate([15, 30, 0])
        for prompt in range(30)
    ]
    curve = Curve.of_samples(samples)
    assert (curve.units["gold"], judge(curve)["verdict"]) == (1, "no_gain")
    assert {(row["gold"], row["gold_se"]) for row in curve.rows()} == {(0, 0)}

    pools = [{"prompt_index": 0, "proxy_raw": score, "gold_raw": gold} for gold, score in enumerate(two)]
    assert [row["gold_raw"] for row in Curve.of_samples(pools).rows()] == [0.5, 0.5]

    scores = np.array([two * 2, [1, 1, 5, 5]])
    blend = Blend.calibrated(Rule(combine="mean", uncertainty_weight=0, normalize=True, length_penalty=0), scores)
    assert blend.rewards(scores, np.zeros(4)).tolist() == [-0.5, -0.5, 0.5, 0.5]


@pytest.mark.parametrize(("offset", "unit"), [(0, 1e-9), (3e-9, 1e-9), (0, 1e-12), (0, 1e-30), (1, 1e-5), (1e9, 1)])
def test_small_scores_and_large_offsets_keep_their_spread(offset, unit):
    scores = offset + unit * np.array([-1.0, 1, -1, 1])
    assert Scale.of(scores).apply(scores) == pytest.approx([-1, 1, -1, 1])


def test_a_released_run_whose_unit_was_rounding_is_read_as_constant(tmp_path):
    samples = [
        {"method": "bon", "prompt_index": 0, "proxy_raw": score, "gold_raw": gold, "proxy": 2 * gold - 1}
        for gold, score in enumerate(ROUNDED["fp64"])
    ]
    points = [{"position": n, "proxy_raw": [0.3], "gold_raw": [gold]} for n, gold in ((1, 0.5), (2, 1.0))]
    stored = {"format": 1, "method": "bon", "units": {"proxy": 3e-17, "gold": 0.5}, "unit_answers": None}
    (tmp_path / "points.json").write_text(json.dumps(stored | {"points": points}))
    assert Measured.in_folder(tmp_path).curve.units == {"proxy": 1, "gold": 0.5}
    write_rows(tmp_path / "samples.jsonl", samples)
    measured = Measured.in_folder(tmp_path)
    assert (
        [row["gold"] for row in measured.curve.rows()] == [sample["proxy"] for sample in measured.samples()] == [0, 0]
    )


def test_added_fields_reach_the_run_folder_and_one_table_but_are_no_measures(tmp_path):
    class Listener:
        def add_to_curve(self, rows):
            pass

        def conclude(self, summary, answers, plot):
            self.answers = answers

    added = [{"length_hint": "short", "tags": {"a": [1]}, "level": 1}, {"klass": "x", "level": "hard", "member_of": []}]
    source, tracker = write_run(tmp_path / "stage", [0, 1], prompts=2), Listener()
    before = rows(source / "samples.jsonl")
    publish_curve(Measured.in_folder(source), {}, tmp_path, tracker, lambda row: row | added[row["prompt_index"]])
    after = rows(tmp_path / "samples.jsonl")
    assert after == [row | added[row["prompt_index"]] for row in before]
    assert rows(source / "samples.jsonl") == before
    assert Result.of(Curve.of_samples(after), after.copy).curve == rows(tmp_path / "curve.jsonl")
    cells = [[row[name] for name in ("tags", "level", "klass")] for row in tracker.answers[:2]]
    assert cells == [['{"a": [1]}', "1", None], [None, "hard", "x"]]
