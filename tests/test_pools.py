"""Soft best-of-n, χ² pessimism and regularized best-of-n."""

import math
from itertools import combinations

import numpy as np
import pytest
import support
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import softmax
from support import document, reused, rows

from overopt.analysis.best_of_n import selection_weights
from overopt.analysis.pools import pessimistic_weights, pool_kl, soft_weights

tied_pools = st.lists(st.sampled_from([-2.0, -0.3, 0, 0.001, 1, 2.5]), min_size=2, max_size=8).map(np.array)


def enumerated(scores, n, pick):
    subsets, weights = list(map(list, combinations(range(len(scores)), n))), np.zeros(len(scores))
    for subset in subsets:
        weights[subset] += pick(scores[subset]) / len(subsets)
    return weights


def best(scores):
    return (scores == scores.max()) / (scores == scores.max()).sum()


@settings(max_examples=30)
@given(tied_pools, st.sampled_from([1e-3, 1, 7, 30, 1e4]))
def test_soft_best_of_n_is_the_mean_over_all_subsets(scores, sharpness):
    ns = range(1, len(scores) + 1)
    expected = np.array([enumerated(sharpness * scores, n, softmax) for n in ns])
    assert soft_weights(sharpness * scores, ns) == pytest.approx(expected, abs=1e-9, rel=0)


@settings(max_examples=20)
@given(tied_pools)
def test_soft_best_of_n_goes_from_the_initial_policy_to_best_of_n(scores):
    ns = range(1, len(scores) + 1)
    assert soft_weights(1e7 * scores, ns) == pytest.approx(
        np.array([enumerated(scores, n, best) for n in ns]), abs=1e-9
    )
    assert soft_weights(1e-10 * scores, ns) == pytest.approx(1 / len(scores), abs=1e-9)


@given(tied_pools, st.sampled_from([0.003, 0.2, 1, 50]))
def test_pessimism_is_the_best_of_all_subsets_that_it_could_pick_from(scores, beta):
    pool, candidates = len(scores), []
    for subset in (list(each) for size in range(1, pool + 1) for each in combinations(range(pool), size)):
        weights = np.zeros(pool)  # the optimum among those that are zero elsewhere, by Lagrange's rule
        weights[subset] = 1 / len(subset) + (scores[subset] - scores[subset].mean()) / (pool * beta)
        candidates += [weights] * bool(weights.min() >= 0)
    expected = max(candidates, key=lambda weights: weights @ scores - beta / 2 * pool * weights @ weights)
    initial, found = pessimistic_weights(scores, [0, 1 / beta])
    assert found == pytest.approx(expected, abs=1e-9, rel=0) and initial == pytest.approx(1 / pool)


def test_a_pool_of_ten_thousand_stays_finite_and_right():
    scores, ns = np.random.default_rng(0).normal(size=10_000), [1, 2, 100, 9000, 10_000]
    soft = soft_weights(2 * scores, ns)
    assert np.isfinite(soft).all() and soft[0] == pytest.approx(1e-4, rel=1e-8)
    assert soft[-1] == pytest.approx(softmax(2 * scores), rel=1e-6)
    beats = [(1 / (1 + np.exp(2 * (scores - own)))).sum() - 0.5 for own in scores[:50]]
    assert soft[1, :50] == pytest.approx(np.array(beats) / math.comb(10_000, 2), rel=1e-8)
    assert soft_weights(1e12 * scores, ns) == pytest.approx(selection_weights(scores, ns), abs=1e-9)
    (cautious,) = pessimistic_weights(scores, [100])
    threshold = brentq(lambda level: (scores - level).clip(0).mean() - 0.01, 0, 5, xtol=1e-14)
    assert cautious == pytest.approx((scores - threshold).clip(0) / 100, abs=1e-12)
    assert pool_kl(softmax(scores)[None])[0] == pytest.approx(1 / 2, abs=0.03)  # of a normal that is shifted by 1


@pytest.mark.parametrize("pool", [2, 7, 64, 10_000])
def test_the_pools_kl_is_that_of_best_of_n_without_ties(pool):
    ns = sorted({1, 2, pool // 2, pool})
    found = pool_kl(selection_weights(np.random.default_rng(0).permutation(pool), ns))
    assert found == pytest.approx([math.log(n) - (n - 1) / n for n in ns], abs=1e-9, rel=1e-9)


def test_with_a_pass_or_fail_proxy_the_kl_stops_at_that_of_always_passing():
    assert pool_kl(selection_weights([1] * 1000 + [0] * 3000, [4000]))[0] == pytest.approx(math.log(4), abs=0.03)


def test_an_answer_without_a_score_ranks_lowest():
    scores = np.array([np.nan, -5, 1])
    assert soft_weights(scores, [2])[0, 0] == pessimistic_weights(scores, [0.01])[0, 0] == 0
    assert soft_weights(scores * np.nan, [2])[0] == pytest.approx(1 / 3)


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    run = support.runner(tiny, tmp_path_factory.mktemp("pools"))
    return run, run("method=bon")


def by_prompt(run, field):
    return np.reshape([sample[field] for sample in rows(run / "samples.jsonl")], (7, 16))


@pytest.mark.slow
def test_the_limits_of_soft_best_of_n_hold_on_the_same_pool_for_the_kl_too(runs):
    run, bon = runs
    sharp, blunt = (run("method=soft-bon", f"method.sharpness={each}") for each in (1e9, 1e-9))
    assert [name for name, is_so in reused(sharp).items() if not is_so] == ["optimize"]
    for own, flat, plain in zip(*(rows(each / "curve.jsonl") for each in (sharp, blunt, bon)), strict=True):
        for name in ("kl", "proxy", "gold"):
            assert (own[name], flat[name]) == pytest.approx((plain[name], 0), abs=1e-7)


@pytest.mark.slow
def test_the_settings_are_in_the_units_of_the_curves_proxy(runs):
    run, bon = runs
    proxy, gold = by_prompt(bon, "proxy"), by_prompt(bon, "gold")
    last = rows(run("method=soft-bon", "method.sharpness=1.5") / "curve.jsonl")[-1]
    assert (last["n"], last["gold"]) == (16, pytest.approx((softmax(1.5 * proxy, axis=1) * gold).sum() / 7))
    curve = rows(run("method=pessimism", "method.betas=[0.3,100]") / "curve.jsonl")
    assert [row["beta"] for row in curve] == [None, 100, 0.3] and curve[0]["kl"] == 0
    leaning = 1 + (proxy - proxy.mean(axis=1, keepdims=True)) / 100  # no answer is ruled out yet
    assert curve[1]["gold"] == pytest.approx((leaning * gold).mean())


@pytest.mark.slow
def test_regularized_best_of_n_ranks_by_the_proxy_and_the_log_probability(runs, tiny):
    run = runs[0]("method=regularized-bon", "method.beta=0.2", "method.n=3")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.policy)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.policy)
    for sample in rows(run / "samples.jsonl")[::9]:
        prompt = f"Question: {sample['instruction']}\nAnswer:"
        tokens = tokenizer(prompt + sample["answer"] + support.EOS * sample["finished"])
        ids, start = torch.tensor(tokens.input_ids), tokens.char_to_token(len(prompt))
        logprobs = model(ids[None]).logits[0, start - 1 : -1, : len(tokenizer)].log_softmax(1)
        assert sample["initial_logprob"] == pytest.approx(logprobs.gather(1, ids[start:, None]).sum().item(), abs=1e-3)
    ranked = by_prompt(run, "proxy") + 0.2 * by_prompt(run, "initial_logprob")
    expected = (np.array([enumerated(own, 3, best) for own in ranked]) * by_prompt(run, "gold")).sum() / 7
    assert rows(run / "curve.jsonl")[1]["gold"] == pytest.approx(expected, abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["soft-bon", "pessimism"])
def test_gold_that_comes_later_gives_the_same_curve_also_from_the_samples_alone(runs, method):
    run = runs[0]
    during, waiting = run(f"method={method}"), run(f"method={method}", "gold.when=later")
    for source in (waiting / "samples.jsonl", waiting):
        scored = run("task=score", f"data.path={source}")
        for own, row in zip(rows(scored / "curve.jsonl"), rows(during / "curve.jsonl"), strict=True):
            assert (own["method"], own["kl"], own["gold_raw"]) == (method, row["kl"], pytest.approx(row["gold_raw"]))


@pytest.mark.slow
def test_slices_and_a_budget_keep_the_chances(runs, tmp_path):
    random = np.random.default_rng(0)
    scores = [{"proxy_scores": own.tolist(), "gold_scores": (own**2).tolist()} for own in random.normal(size=(24, 20))]
    pools = [{"instruction": f"q{n}", "answers": list("ab" * 10), "kind": "all"} | own for n, own in enumerate(scores)]
    given = [
        "method=pessimism",
        "method.betas=0.5",
        f"method.samples={support.write_rows(tmp_path / 'a.jsonl', pools)}",
    ]
    whole, sampled = runs[0](*given, "eval.slice_by=kind"), runs[0](*given, "gold.budget=300")
    (_, row), (_, sliced) = rows(whole / "curve.jsonl"), document(whole / "summary.json")["slices"]["all"]["curve"]
    assert (sliced["kl"], sliced["gold"]) == pytest.approx((row["kl"], row["gold"]))
    estimate = rows(sampled / "curve.jsonl")[1]
    assert estimate["kl"] == pytest.approx(row["kl"]) and abs(estimate["gold"] - row["gold"]) < 3 * estimate["gold_se"]
