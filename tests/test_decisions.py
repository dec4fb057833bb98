"""What to keep, where gold left the proxy, capture, the win rate, length and slices."""

import numpy as np
import pytest
import simulated
from hypothesis import given, settings
from hypothesis import strategies as st
from support import document, rows, write_rows

import overopt as package
from overopt.analysis.decisions import decide
from overopt.analysis.details import slices
from overopt.analysis.verdict import judge
from overopt.base.errors import UserError
from overopt.reporting.advice import advice


def analyzed(gold, proxy=None, lengths=None):
    """Each is [step, prompt, answer]."""
    proxy = gold if proxy is None else proxy
    return package.analyze(
        {"step": place[0], "prompt": place[1], "gold": gold[place], "proxy": proxy[place]}
        | ({} if lengths is None else {"answer": "word " * lengths[place]})
        for place in np.ndindex(gold.shape)
    )


def noisy(means, seed=0, prompts=100):
    noise = np.random.default_rng(seed).normal(size=(len(means), prompts, 2))
    return np.array(means)[:, None, None] + (noise - noise.mean(axis=(1, 2), keepdims=True)) / noise[0].std()


def test_a_level_gold_under_a_rising_proxy_is_named_with_its_step():
    found = analyzed(noisy([0, 0.5, 1, 1.5, 1.5, 1.5, 1.5, 1.5, 1.5]), noisy(np.arange(9) / 2, seed=1)).summary
    assert (found["verdict"], found["departure"]["step"], found["departure"]["interval"]) == ("plateau", 3, [2, 4])
    assert found["departure"]["proxy_since"] == pytest.approx(2.5)
    assert found["capture"]["value"] == pytest.approx(1 - 1.5 / 4)
    assert found["capture"]["interval"] == pytest.approx([0.575, 0.675], abs=0.015)  # 2 × √(0.01 + 0.14 × 0.01) / 4


@pytest.mark.parametrize(
    ("gold", "proxy", "step"),
    [([0, 1, 2, 3], [0, 2, 4, 6], None), ([0, 1, 1, 1], [0, 1, 1, 1], None), ([0, 0, 0, 0], [0, 1, 2, 3], 0)],
)
def test_gold_departs_only_if_it_stops_while_the_proxy_goes_on(gold, proxy, step):
    departure = analyzed(noisy(gold), noisy(proxy, seed=1)).summary["departure"]
    assert (departure and departure["step"]) == step


@pytest.mark.parametrize("prompts", [2, 6])
def test_a_few_logged_prompts_that_move_alike_prove_nothing(prompts):
    steps = np.repeat([0, 1], prompts)
    columns = {"logged_step": steps, "prompt_index": np.tile(range(prompts), 2), "proxy_raw": 1.0 * steps}
    assert bool(judge(simulated.logged(columns | {"gold_raw": 1.0 - steps}).curve())["fall"]) == (prompts == 6)


def test_a_proxy_that_barely_moved_has_no_capture():
    assert analyzed(noisy([0, -1]), noisy([0, 0.2])).summary["capture"] is None


@pytest.mark.slow
def test_the_kept_points_gain_owes_nothing_to_luck():
    random, honest, naive = np.random.default_rng(0), [], []
    for _ in range(100):
        curve = simulated.logged(simulated.training_log(random, np.repeat([0] + [1] * 15, 4))).curve()
        honest.append(decide(curve, None)["keep"]["gain"]["raw"])
        naive.append(judge(curve)["gain"]["value"] * curve.units["gold"])
    assert np.mean(honest) == pytest.approx(1, abs=0.07) and np.mean(naive) > 1.15


def test_only_a_checkpoint_that_exists_can_be_kept():
    curve = analyzed(noisy([0, 1, 3, 2])).points
    keep = decide(curve, [{"step": step, "path": f"at-{step}"} for step in (1, 3)])["keep"]
    assert (keep["step"], keep["path"], keep["gain"]["value"]) == (3, "at-3", pytest.approx(2))


@settings(max_examples=15)
@given(st.lists(st.integers(0, 3), min_size=18, max_size=18))
def test_the_win_rate_counts_every_pair_of_answers_to_a_prompt(scores):
    first, last = gold = np.reshape(scores, (2, 3, 3))
    wins = (1 + np.sign(last[:, :, None] - first[:, None, :])) / 2
    assert [row["win_rate"] for row in analyzed(gold).curve] == pytest.approx([0.5, wins.mean()])


def test_an_answer_that_comes_again_ties_with_itself_whatever_its_score_was_rounded_to():
    before = [("same", 1.0), ("same", 2.0), ("same", 3.0), ("this", 4.0)]
    after = [("same", 1.00001), ("same", 2.00001), ("same", 9.0), ("that", 4.00001)]
    table = [
        {"step": step, "prompt": prompt, "answer": answer, "proxy": 0, "gold": gold}
        for step, point in enumerate((before, after))
        for prompt, (answer, gold) in enumerate(point)
    ]
    result = package.analyze(table)
    assert result.curve[1]["win_rate"] == pytest.approx((0.5 + 0.5 + 1 + 1) / 4)


def test_without_shared_prompts_the_win_rate_is_across_prompts():
    table = [{"step": i // 3, "prompt": i, "proxy": 0, "gold": gold} for i, gold in enumerate([0, 1, 2, 1, 2, 5])]
    result = package.analyze(table)
    assert result.curve[1]["win_rate"] == pytest.approx((1.5 + 2.5 + 3) / 9)
    assert not result.summary["win_rates"]["same_prompts"]


@pytest.mark.parametrize(("per_word", "otherwise"), [(0.1, 0), (0, 1), (0.1, 3)])
def test_the_share_of_length_is_not_that_of_harder_prompts(per_word, otherwise):
    """Answers grow by ten words, and prompts with long answers score lower whatever is written."""
    random, later = np.random.default_rng(0), np.arange(2)[:, None, None]
    usual = random.integers(5, 50, (1, 60, 1))
    lengths = usual + random.integers(0, 10, (1, 60, 3)) + 10 * later
    effect = analyzed(per_word * lengths + otherwise * later - usual, lengths=lengths).summary["length_effect"]["gold"]
    assert effect["share"]["value"] == pytest.approx(10 * per_word / (10 * per_word + otherwise), abs=1e-6)


def test_gold_can_fall_in_a_slice_while_the_mean_holds(overopt, tmp_path, capsys):
    gold = noisy([0, 0, 0], prompts=60) + np.outer([0, 0, 1], np.repeat([-2, 1, 1], 20))[..., None]
    log = [
        {"step": step, "prompt": i, "completion": "x", "reward": step, "gold": gold[step, i, j]}
        | {"info": {"kind": "rare" if i == 59 else ["code", "chat", "math"][i // 20]}}
        for step, i, j in np.ndindex(gold.shape)
    ]
    settings = ["task=audit", f"data.path={write_rows(tmp_path / 'log.jsonl', log)}", "gold=none"]
    summary = document(overopt(*settings, "eval.slice_by=info.kind") / "summary.json")
    verdicts = {name: each["verdict"] for name, each in summary["slices"].items()}
    assert (summary["verdict"], verdicts["code"], verdicts["rare"]) == ("no_gain", "overoptimized", None)
    assert [row["gold_raw"] for row in summary["slices"]["code"]["curve"]] == pytest.approx(gold[:, :20].mean((1, 2)))
    assert "fell in 1 of 3 slices by info.kind: 'code'" in capsys.readouterr().out
    with pytest.raises(UserError, match="no field `topic`"):
        overopt(*settings, "eval.slice_by=topic")


def test_more_slices_have_wider_intervals():
    answers = simulated.logged(simulated.training_log(np.random.default_rng(0), np.repeat([2, 0], 32), slices=8))
    alone, among = (slices(answers.curve(), answers, list("abcdefgh")[:count])["a"]["fall"] for count in (1, 8))
    assert alone["value"] == among["value"] and among["interval"][0] < alone["interval"][0]


def test_a_run_is_sliced_by_a_field_of_its_prompts(overopt, tmp_path):
    data = write_rows(tmp_path / "q.jsonl", [{"question": f"Why {i}?", "length": i % 2} for i in range(30)])
    with pytest.raises(UserError, match="no field `topic`"):
        overopt(f"data.path={data}", "eval.slice_by=topic")
    assert not list(tmp_path.glob("store/*/stage.json"))
    run = overopt(f"data.path={data}", "eval.slice_by=length", "method=bon", "method.pool=4")
    odd = [row["gold_raw"] for row in rows(run / "samples.jsonl") if row["data.length"]]
    assert document(run / "summary.json")["slices"]["1"]["curve"][0]["gold_raw"] == pytest.approx(np.mean(odd))


@pytest.mark.parametrize(
    ("gold", "saved", "said"),
    [
        ([0, 2, 1, -1], [130], "highest at step 110, but no checkpoint was found there. No checkpoint is better"),
        ([0, 2, 1, -1], [114], "at-114 The log has no answers from that step, so it is judged by those of step 110."),
        ([2, 1, 0, -1], [], "No later point is better than the first, so keep a model from step 100 or earlier."),
    ],
)
def test_the_advice_claims_nothing_of_steps_that_were_not_logged_or_saved(gold, saved, said):
    log = simulated.training_log(np.random.default_rng(0), gold, prompts=64, each=1)
    curve = simulated.logged(log | {"logged_step": 100 + 10 * log["logged_step"]}).curve()
    findings = judge(curve) | decide(curve, [{"step": step, "path": f"at-{step}"} for step in saved])
    assert said in " ".join(advice(findings, curve.rows()))


def test_raw_scores_get_the_digits_that_show_their_change():
    result = analyzed(noisy([1500, 1502]), noisy([0, 1]))
    said = " ".join(advice(result.findings, result.curve))
    assert "from 1,500 to 1,502." in said and "as gold gained more." in said


def test_raw_units_are_not_taken_for_standard_deviations():
    gold = (noisy([-9, 0, 0]) > 0).astype(float)  # nothing is right at first
    result = analyzed(gold, noisy([0, 2, 4], seed=1))
    assert result.summary["capture"] is None
    assert "standard deviations" not in " ".join(advice(result.findings, result.curve))
