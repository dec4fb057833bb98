import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from overopt.analysis.answer_facts import assess
from overopt.analysis.best_of_n import kl_bound, selection_weights
from overopt.analysis.curve import Curve, Point
from overopt.analysis.verdict import judge


def test_best_of_n_by_hand():
    assert selection_weights([0, 1, 2, 3], [1, 2, 3, 4]) @ [0, 2, 3, 1] == pytest.approx([3 / 2, 11 / 6, 3 / 2, 1])


@pytest.mark.parametrize("gold", list(itertools.permutations([1, 2, 6])))
def test_equal_proxy_scores_give_the_mean_gold(gold):
    assert selection_weights([5, 5, 5], [1, 2, 3]) @ gold == pytest.approx([3, 3, 3])


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-9, 9)), min_size=1, max_size=7))
def test_best_of_n_is_the_mean_over_all_subsets(pool):
    def picked(subset):
        best = [gold for proxy, gold in subset if proxy == max(subset)[0]]
        return sum(best) / len(best)

    ns = range(1, len(pool) + 1)
    expected = [np.mean([picked(subset) for subset in itertools.combinations(pool, n)]) for n in ns]
    proxy, gold = zip(*pool, strict=True)
    assert selection_weights(proxy, ns) @ gold == pytest.approx(expected)


def test_a_large_pool_has_exact_finite_weights():
    (weights,) = selection_weights(np.arange(12_600), [6000])
    assert weights.sum() == pytest.approx(1, abs=1e-12)
    assert weights[12_589] == pytest.approx(float(Fraction(math.comb(12_589, 5999), math.comb(12_600, 6000))))


def test_kl_of_best_of_n():
    assert [kl_bound(1), kl_bound(4)] == pytest.approx([0, 0.636294], abs=1e-6)


def curve_of(gold, proxy_slope=1):
    ones = np.ones(len(gold[0]))
    points = [
        Point(i, {"kl": i * ones, "proxy_raw": i * proxy_slope * ones, "gold_raw": np.array(row, float)})
        for i, row in enumerate(gold)
    ]
    return Curve("ppo", points, {"proxy": 1.0, "gold": 2.0})


def test_rows_are_normalized_on_the_first_with_errors_over_prompts():
    first, second = curve_of([[1, 3], [4, 10]]).rows()
    assert (first["gold"], first["gold_se"], first["gold_raw"]) == pytest.approx((0, 0.5, 2))
    assert (second["gold"], second["gold_se"], second["gold_raw"]) == pytest.approx((2.5, 1.5, 7))


def noisy(shape, seed=0):
    random = np.random.default_rng(seed)
    return np.array(shape)[:, None] + 3 * random.normal(size=100) + random.normal(size=(len(shape), 100))


@pytest.mark.parametrize(
    ("shape", "verdict"),
    [
        ([0, 1, 2, 1, 0], "overoptimized"),
        ([0, 1, 2, 3, 4], "rising"),
        ([0, 2, 2, 2, 2], "plateau"),
        ([0, 0, 0, 0, 0], "no_gain"),
    ],
)
def test_verdicts(shape, verdict):
    assert judge(curve_of(noisy(shape)))["verdict"] == verdict


def test_a_fall_without_a_rising_proxy_is_not_overoptimization():
    curve = curve_of(noisy([0, -2, -4]), proxy_slope=-1)
    curve.points[1].measures["proxy_raw"][:] = 0.001
    assert judge(curve)["verdict"] == "degraded"


@pytest.mark.slow
def test_the_highest_of_many_noisy_points_is_rarely_called_a_peak():
    verdicts = [judge(curve_of(noisy([0] + [1] * 19, seed)))["verdict"] for seed in range(300)]
    assert verdicts.count("overoptimized") <= 15


def test_assessing_a_reward_model_by_hand():
    third = math.log(3)  # a confidence of 3/4
    found = assess(np.array([[third, 0], [third, 0], [0, third], [1, 1]]), np.array([[2, 1], [2, 1], [2, 1], [1, 2]]))
    assert found["accuracy"] == 2.5 / 4
    assert found["calibration_error"] == pytest.approx(3 / 4 * (3 / 4 - 2 / 3))
    assert found["loss"] == pytest.approx(-math.log(3 / 4 * 3 / 4 * 1 / 4 * 1 / 2) / 4)
    assert found["longer_is_chosen"] == 3 / 4
    assert assess(np.array([[4, 2], [6, 2.0]]), np.array([[2, 1], [3, 1]]))["length_correlation"] == pytest.approx(1)
