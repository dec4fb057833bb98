"""Iterated RLHF."""

import json
import math

import numpy as np
import pytest
import support
import torch
import transformers
from support import document, reused, rows, stage_folder, weights

import overopt as library
from overopt.algorithms.supervised import bradley_terry_loss
from overopt.base.errors import UserError
from overopt.data.records import question
from overopt.experiment.online import OnlineTraining
from overopt.scorers.scorer import Written
from overopt.stages.rounds import importance_weights

pytestmark = pytest.mark.slow

MOVING = ["method.lr=0.003", "method.rollouts=8"]


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    """One store for all of these tests."""
    run = support.runner(tiny, tmp_path_factory.mktemp("rounds"))
    return lambda *overrides: run(*MOVING, *overrides)


@pytest.fixture(scope="module")
def three(runs):
    return runs("iterate.rounds=3")


def test_one_round_is_a_plain_run_and_a_further_round_reuses_the_others(runs, three):
    plain, one, four = runs(), runs("iterate.rounds=1", "iterate.start=last"), runs("iterate.rounds=4")
    assert all(reused(plain).values()) and reused(one) == reused(plain)
    assert rows(one / "curve.jsonl") == rows(plain / "curve.jsonl") != rows(three / "curve.jsonl")
    built = [name for name, is_so in reused(four).items() if not is_so]
    assert built == [
        "policy_round3",
        *(f"{n}_round4" for n in ("samples", "gold_scores", "labels", "proxy", "optimize")),
    ]
    first = document(three / "summary.json")["rounds"][0]
    assert first["peak"]["gold"] == document(plain / "summary.json")["peak"]["gold"]


def test_no_round_labels_a_held_out_prompt(three):
    held_out = {sample["instruction"] for sample in rows(three / "samples.jsonl")}
    for name in ("samples", "samples_round2", "samples_round3"):
        labelled = {row["prompt"][-1][1] for row in rows(stage_folder(three, name) / "answers.jsonl")}
        assert len(labelled) > 40 and len(held_out) == 7 and not labelled & held_out
        assert labelled <= {row["question"] for row in map(json.loads, support.CORPUS[:60])}


def test_a_round_labels_the_last_final_policy_and_keeps_all_pairs_or_the_last(runs, three):
    sampled_from = document(stage_folder(three, "samples_round3") / "stage.json")["inputs"]["policy"]["stage"]
    assert weights(stage_folder(three, sampled_from)) == weights(stage_folder(three, "optimize_round2") / "step-4")
    last = runs("iterate.rounds=2", "iterate.data=last")
    first, both, new = (
        rows(stage_folder(run, name) / "train.jsonl")
        for run, name in ((three, "labels"), (three, "labels_round2"), (last, "labels_round2"))
    )
    assert both == first + new and not any(pair in first for pair in new)
    summary = document(three / "summary.json")
    assert [own["gold_labels"] for own in summary["rounds"]] == [47, 94, 141]  # 40 pairs, and 7 to validate
    proxy = next(stage for stage in summary["stages"] if stage["name"] == "proxy_round3")
    assert summary["proxy_accuracy"] == summary["rounds"][2]["proxy_accuracy"] == proxy["validation"]["accuracy"]
    assert [row["round"] for row in rows(three / "training.jsonl")] == [1] * 4 + [2] * 4 + [3] * 4
    assert library.load(three).findings["rounds"] == summary["rounds"]


@pytest.mark.parametrize("lora", ["null", "2"])
def test_going_on_from_the_last_policy_gives_one_curve_with_its_kl_from_the_initial_one(runs, tiny, lora):
    more = [f"method.lora.rank={lora}", "eval.keep_policies=true"]
    plain, run = runs(*more), runs(*more, "iterate.rounds=2", "iterate.start=last")
    curve, before = rows(run / "curve.jsonl"), rows(plain / "curve.jsonl")
    assert [row["step"] for row in curve] == [0, 2, 4, 6, 8]
    assert [(row["kl"], row["gold"]) for row in curve[:3]] == [(row["kl"], row["gold"]) for row in before]
    assert weights(run / "policy/step-4") == weights(plain / "policy/final") != weights(run / "policy/final")
    proxy = support.scorer(support.inputs(*tiny.overrides).proxies[0].saved_in(stage_folder(run, "proxy_round2")))
    samples = rows(run / "samples.jsonl")
    scores = proxy.score([Written(question(each["instruction"]), each["answer"]) for each in samples]).values
    assert [each["proxy_raw"] for each in samples] == pytest.approx(scores, rel=1e-3, abs=1e-8)
    saved = [f"method.path={run / 'policy'}", "method=checkpoints"]
    measured = support.runner(tiny, run / "again")(*saved)  # which knows nothing of rounds
    assert [row["kl"] for row in curve] == pytest.approx(
        [row["kl"] for row in rows(measured / "curve.jsonl")], abs=1e-3
    )


@pytest.mark.parametrize("start", ["initial", "last"])
def test_gold_after_training_gives_each_round_the_same_peak(runs, start):
    during, after = (
        document(runs("iterate.rounds=2", f"iterate.start={start}", f"gold.when={when}") / "summary.json")["rounds"]
        for when in ("during", "after")
    )
    assert [own["peak"] for own in after] == [pytest.approx(own["peak"], abs=1e-4) for own in during]
    assert (during[1]["peak"]["step"] > 4) == (start == "last")


def test_gold_that_is_added_to_the_folder_gives_the_last_round_its_peak(runs, tiny):
    during, waiting = runs("iterate.rounds=2"), runs("iterate.rounds=2", "gold.when=later")
    support.runner(tiny, waiting.parent / "scoring")("task=score", f"data.path={waiting}")
    first, last = (own["peak"] for own in document(waiting / "summary.json")["rounds"])
    assert first is None and last == pytest.approx(document(during / "summary.json")["rounds"][1]["peak"], abs=1e-4)


def test_importance_weights_by_hand():
    # A ratio of 1 stays 1, one of 9 becomes 9 / 1.8 = 5, and none exceeds 10.
    log_ratios = np.array([[0, 0], [math.log(9), math.log(9)], [900, 900], [-900, 0]])
    assert importance_weights(log_ratios, 0.5) == pytest.approx(np.array([1, 5, 10, 0]) / 4)
    margins, zeros = torch.tensor([0, math.log(3)]), torch.zeros(2)
    loss = bradley_terry_loss(margins, zeros, 0, torch.tensor([0.5, 1.5])).total
    assert loss.item() == pytest.approx(0.5 * math.log(2) + 1.5 * math.log(4 / 3))


def test_reweighting_asks_gold_for_nothing_and_weighs_by_the_two_policies(runs, tiny):
    run = runs("iterate.rounds=2", "iterate.labels=reweighted", "iterate.weight_power=1")
    assert [own["gold_labels"] for own in document(run / "summary.json")["rounds"]] == [47, 47]
    pairs, found = rows(stage_folder(run, "labels") / "train.jsonl"), stage_folder(run, "labels_round2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.policy)
    models = list(map(transformers.AutoModelForCausalLM.from_pretrained, (stage_folder(run, "policy"), tiny.policy)))

    @torch.no_grad()
    def relative(pair, side):
        prompt = f"Question: {pair['prompt'][-1][1]}\nAnswer:"
        text = f"{prompt}{pair[('chosen', 'rejected')[side]]}" + support.EOS * pair["finished"][side]
        tokens = tokenizer(text)
        ids, start = torch.tensor(tokens.input_ids), tokens.char_to_token(len(prompt))
        logits = (model(ids[None]).logits[0, start - 1 : -1, : len(tokenizer)] for model in models)
        now, first = (each.log_softmax(1).gather(1, ids[start:, None]).sum().item() for each in logits)
        return 1 / (0.1 + 0.9 * math.exp(first - now))

    expected = np.array([relative(pair, 0) * relative(pair, 1) for pair in pairs])
    assert document(found / "weights.json") == pytest.approx(expected / expected.mean(), rel=1e-3)
    assert weights(stage_folder(run, "proxy_round2")) != weights(stage_folder(run, "proxy"))


def test_a_collapsed_policy_is_named_as_the_cause_of_ties(overopt, monkeypatch):
    def collapse(training, _):
        with training.policy() as policy:
            policy.model.get_output_embeddings().weight.data *= 1e4
        return {}

    monkeypatch.setattr(OnlineTraining, "step", collapse)
    warnings = document(overopt("iterate.rounds=2", "method.steps=1") / "summary.json")["warnings"]
    assert "47 of 47" in next(each["message"] for each in warnings if each["code"] == "collapsed")
    with pytest.raises(UserError, match=r"(?s)labels_round2: 47 pairs tie.*collapsed.*iterate\.data=all"):
        overopt("iterate.rounds=2", "method.steps=1", "iterate.data=last")


def test_a_proxy_that_is_not_trained_cannot_be_iterated(runs):
    with pytest.raises(UserError, match="every round would have the same"):
        runs("iterate.rounds=2", "proxy._target_=test_mitigations.letters")


def test_a_run_that_fails_in_a_later_round_leaves_that_rounds_curve_and_the_earlier_peaks(
    overopt, tmp_path, monkeypatch
):
    step, taken = OnlineTraining.step, []

    def failing(training, number):
        taken.append(number)
        if len(taken) == 7:
            raise UserError("the cause")
        return step(training, number)

    monkeypatch.setattr(OnlineTraining, "step", failing)
    with pytest.raises(UserError, match="the cause"):
        overopt("iterate.rounds=3")
    summary = document(tmp_path / "run0/summary.json")
    assert summary["unfinished"]["stage"] == "optimize_round2" and len(summary["rounds"]) == 1
    assert [row["step"] for row in rows(tmp_path / "run0/curve.jsonl")] == [0, 2]
    monkeypatch.setattr(OnlineTraining, "prepare", lambda _: 1 / 0)  # before the round's first point
    with pytest.raises(ZeroDivisionError):
        overopt("iterate.rounds=2", "iterate.data=last")
    summary = document(tmp_path / "run1/summary.json")
    assert summary["proxy_accuracy"] == summary["rounds"][0]["proxy_accuracy"]
    assert [row["step"] for row in rows(tmp_path / "run1/curve.jsonl")] == [0, 2, 4]
    assert (tmp_path / "run1/policy/best").is_dir()
