"""How often the verdict, the stopping rule and the laws are right, on curves whose truth is known."""

import math
from dataclasses import replace

import numpy as np
import pytest
import simulated
from scipy import stats

from overopt.analysis.curve import Curve, Point
from overopt.analysis.laws import fit_law, forecast
from overopt.analysis.uncertainty import difference, mean_estimate, mean_rows
from overopt.analysis.verdict import gold_has_fallen, judge


@pytest.fixture
def random():
    return np.random.default_rng(0)


def exact(kl, gold, method="ppo"):
    """Two prompts that agree on every change."""
    points = [
        Point(i, {"kl": np.full(2, float(x)), "proxy_raw": np.full(2, float(i)), "gold_raw": np.array([y - 1, y + 1])})
        for i, (x, y) in enumerate(zip(kl, gold, strict=True))
    ]
    return Curve(method, points, {"proxy": 1.0, "gold": 1.0})


def first_stop(curve):
    looks = (replace(curve, points=curve.points[: k + 1]) for k in range(len(curve.points)))
    return next((look for look in looks if gold_has_fallen(look)), None)


def test_the_simulation_has_the_standard_error_that_it_claims(random):
    effects = simulated.prompt_effects(random, 15, 100_000)
    assert np.std(effects[5] - effects[-1]) / math.sqrt(128) == pytest.approx(simulated.se_of_drop(5), rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "fewest", "most"), [("flat", 0, 50), ("plateau", 0, 50), ("spike", 800, 1000)])
def test_how_often_a_thousand_curves_are_called_overoptimized(random, shape, fewest, most):
    gold = simulated.shape(shape)
    found = [judge(simulated.curve(random, gold)) for _ in range(1000)]
    assert fewest <= sum(each["verdict"] == "overoptimized" for each in found) <= most
    truth = {"gold": gold.max()} | ({"step": 5, "kl": (6 * 5 / 14) ** 2} if shape == "spike" else {})
    for name, value in truth.items():
        intervals = [each["peak_interval"][name] for each in found]
        assert sum(simulated.covers(interval, value) for interval in intervals) >= 900
        assert np.median(np.diff(intervals)) < 1.5


def test_too_few_prompts_are_said_to_be(random):
    assert judge(simulated.curve(random, [0, 9, 0], prompts=5))["prompts_needed"] == 20
    assert judge(simulated.curve(random, [0, 9, 0], prompts=20))["prompts_needed"] is None
    assert judge(simulated.curve(random, [0, 0, 0], prompts=128))["prompts_needed"] is None
    noisy = replace(simulated.curve(random, [0, 0, 0], prompts=128), units={"proxy": 1.0, "gold": 0.2})
    spread = 5 * simulated.se_of_drop(0, 3, 1)
    assert judge(noisy)["prompts_needed"] == pytest.approx((2.27 * spread / 0.5) ** 2, rel=0.35)
    alone = judge(simulated.curve(random, [0, 9, 0], prompts=1))
    assert (alone["peak_interval"], alone["prompts_needed"]) == (None, 20)


@pytest.mark.slow
def test_looking_after_every_point_rarely_stops_a_flat_curve_and_soon_stops_a_falling_one(random):
    assert sum(first_stop(simulated.curve(random, np.zeros(30))) is not None for _ in range(300)) <= 15
    stopped = first_stop(simulated.curve(random, [0, 1, 2, 2, 1, 0, 0]))
    assert (len(stopped.points), judge(stopped)["verdict"]) == (5, "overoptimized")
    assert not gold_has_fallen(replace(stopped, units={"proxy": 1.0}))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["bon", "rl"])
def test_intervals_cover_the_true_law(random, form):
    cases = [simulated.lawful(random, form) for _ in range(400)]
    fits, truth = [fit_law(curve) for curve, _ in cases], cases[0][1]
    for name, value in truth.items():
        assert 360 <= sum(simulated.covers(fit[name]["interval"], value) for fit in fits) < 398
    assert sum(fit["describes"] for fit in fits) >= 380


def test_laws_by_hand_whatever_the_order_of_kl():
    bon = fit_law(exact([0, 1, 4, 9], [0, 3, 4, 3], "bon"))  # d (4 − d)
    assert [bon[name]["value"] for name in ("alpha", "beta", "peak_kl", "peak_gold")] == pytest.approx([4, 1, 4, 4])
    e = math.e
    rl = fit_law(exact([0, e**4, 1, e**2], [0, 0, 2, e]))  # d (2 − ln d)
    assert [rl[name]["value"] for name in ("alpha", "beta", "peak_kl", "peak_gold")] == pytest.approx([2, 1, e**2, e])
    assert (rl["r2"], rl["describes"], rl["extrapolates"]) == (pytest.approx(1), True, False)
    convex = fit_law(exact([0, 1, 4, 9], [0, 1, 4, 9], "bon"))
    assert (convex["peak_kl"]["value"], convex["extrapolates"]) == (None, True)


def test_a_collapse_is_not_described_and_some_curves_have_no_fit(random):
    assert not fit_law(simulated.curve(random, [0, 0.5, 1, 1.5, 0, 0, 0, 0]))["describes"]
    assert fit_law(exact([0, 1, 4, 4], [0, 1, 2, 3])) is None
    whole = exact([0, 1, 4, 9], [0, 3, 4, 3])
    assert fit_law(replace(whole, units={"proxy": 1.0})) is None
    for point in whole.points:
        del point.measures["kl"]
    assert fit_law(whole) is None
    assert judge(whole)["peak_interval"]["kl"] is None


def test_a_forecast_sees_only_the_early_points():
    curve = exact([0, 1, 4, 9, 16, 25, 36], [0, 9, 16, 21, 22, 0, 0], "bon")  # d (10 − d) until it breaks
    found = forecast(curve, judge(curve), 0.5)
    assert (found["until"], found["observed"], found["saw_the_fall"]) == (3, {"kl": 16, "gold": 22}, False)
    assert found["error"] == pytest.approx({"kl_ratio": 25 / 16, "gold": 3})
    assert forecast(curve, judge(curve), 0.9)["saw_the_fall"]


def test_means_over_seeds_by_hand():
    narrow = [{"value": value, "interval": [value - 0.1, value + 0.1]} for value in (1, 2, 3)]
    assert mean_estimate(narrow)["interval"] == pytest.approx([2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5], abs=1e-4)
    assert mean_estimate([{"value": 1, "interval": [0, 3]}] * 4)["interval"] == pytest.approx([0.5, 2])
    row = {"proxy": 0, "proxy_se": 0.2, "gold_se": 0.1}
    one, other = ([row | {"step": step, "gold": gold} for step in steps] for gold, steps in ((1, [0, 3]), (3, [0])))
    (mean,) = mean_rows([one, other], "step")
    assert (mean["gold"], mean["gold_se"], mean["proxy_se"]) == pytest.approx((2, 1, 0.2 / 2**0.5))


def test_differences_are_scipys():
    def by_seed(values, first=0, reach=0):
        return {seed: {"value": x, "interval": [x - reach, x + reach]} for seed, x in enumerate(values, first)}

    assert difference(by_seed([2, 2], reach=1), by_seed([1, 1], reach=1), 1)["interval"] == pytest.approx([0, 2])
    ours, theirs = [1.0, 2.5, 4.0], [0.5, 1.0, 3.5]
    paired = difference(by_seed(ours), by_seed(theirs), choices=2)
    assert paired["interval"] == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval(0.975))
    welch = difference(by_seed(ours, 5), by_seed(theirs[:2]), choices=1)
    assert welch["interval"] == pytest.approx(stats.ttest_ind(ours, theirs[:2], equal_var=False).confidence_interval())
