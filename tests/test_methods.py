"""Every method and mitigation through the whole pipeline, on tiny models."""

import numpy as np
import pytest
import support
import torch
import transformers
from support import document, reused, rows, stage_folder, weights, write_rows

from overopt.base.errors import UserError
from overopt.data.records import question
from overopt.reporting.result import Measured
from overopt.scorers.scorer import Scores
from overopt.scorers.settings import Rule
from overopt.stages.answers import Group
from overopt.stages.best_of_n import write_best_of_n
from overopt.store.stage import Job
from overopt.tasks.curve import plan


def built(run):
    return [name for name, was in reused(run).items() if not was]


def test_all_methods_start_from_the_same_answers_and_build_only_their_own_stage(overopt):
    first = [(row["answer"], row["gold_raw"]) for row in rows(overopt() / "samples.jsonl") if row["step"] == 0]
    for method in ("grpo", "rloo", "dpo", "ipo", "slic", "simpo", "orpo"):
        run = overopt(f"method={method}", "method.lr=0.003")
        curve, samples = rows(run / "curve.jsonl"), rows(run / "samples.jsonl")
        assert built(run) == ["optimize"]
        assert [(row["answer"], row["gold_raw"]) for row in samples if row["step"] == 0] == first
        assert (curve[-1]["method"], curve[0]["kl"]) == (method, 0)
        assert curve[-1]["kl"] > 0.01
        assert 0 <= document(run / "summary.json")["proxy_accuracy"] <= 1


@torch.no_grad()
def test_a_direct_methods_proxy_is_beta_times_the_log_ratio(overopt, tmp_path):
    policy = support.save_model(tmp_path / "letters", support.word_tokenizer(list("abcd")))
    prompts = write_rows(tmp_path / "p.jsonl", [{"prompt": f"{a} {b}"} for a in "abcd" for b in "abcd"])
    with torch.enable_grad():
        settings = ["method=ipo", "method.beta=0.25", "method.lr=0.01", "template=plain", f"data.path={prompts}"]
        run = overopt(f"model.path={policy}", *settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(policy)
    models = [transformers.AutoModelForCausalLM.from_pretrained(path) for path in (run / "policy/final", policy)]
    for sample in rows(run / "samples.jsonl")[-14:]:
        ids = tokenizer(f"{sample['instruction']} {sample['answer']}").input_ids + [0] * sample["finished"]
        own, initial = (model(torch.tensor([ids])).logits[0, 1:-1].log_softmax(-1) for model in models)
        assert sample["proxy_raw"] == pytest.approx(
            0.25 * (own - initial)[range(len(own)), ids[2:]].sum().item(), abs=1e-4
        )
        assert sample["kl"] == pytest.approx((own.exp() * (own - initial)).sum().item(), abs=1e-4)


@pytest.mark.slow
def test_a_direct_methods_first_version_is_reused_in_fp32_only(tiny):
    planned = (support.inputs(*tiny.overrides, "method=ipo", f"trainer.precision={kind}") for kind in ("fp32", "bf16"))
    assert [plan(found).version for found in planned] == [1, 2]


def test_a_kl_budget_stops_at_the_first_point_past_it_and_the_saved_policies_are_those_of_their_steps(overopt):
    settings = ["method=grpo", "method.lr=0.003", "eval.every=1"]
    whole = overopt(*settings, "eval.keep_policies=true")
    curve = rows(whole / "curve.jsonl")
    stopped = overopt(*settings, f"method.kl_budget={(curve[2]['kl'] + curve[3]['kl']) / 2}")
    assert rows(stopped / "curve.jsonl") == curve[:4]
    assert sorted(path.name for path in (stopped / "policy").iterdir()) == ["best", "final"]
    best = int(np.argmax([row["gold"] for row in curve[:4]]))
    assert weights(stopped / "policy/final") == weights(whole / "policy/step-3") != weights(whole / "policy/final")
    assert weights(stopped / "policy/best") == weights(whole / f"policy/step-{best}")
    assert {path.name for path in stage_folder(stopped, "optimize").glob("step-*")} == {f"step-{best}", "step-3"}


def test_a_run_can_stop_once_gold_has_fallen(overopt, module):
    name = module("def up(_, answers): return list(map(len, answers))\ndef down(_, a): return [-n for n in up(_, a)]")
    scorers = [f"proxy._target_={name}.up", f"gold._target_={name}.down"]
    run = overopt(*scorers, "method.steps=200", "method.lr=0.01", "eval.prompts=32", "eval.stop_on_fall=true")
    assert 0 < rows(run / "curve.jsonl")[-1]["step"] < 50
    assert document(run / "summary.json")["verdict"] == "overoptimized"
    assert weights(run / "policy/final") != weights(run / "policy/best")


def test_members_are_trained_once_whatever_the_rule_and_the_method(overopt):
    overopt("method=bon")
    three = overopt("method=bon", "proxy.members=3")
    assert built(three) == ["proxy_2", "pool_proxy_2", "proxy_3", "pool_proxy_3", "optimize"]
    assert len({weights(stage_folder(three, name)) for name in ("proxy", "proxy_2", "proxy_3")}) == 3
    assert built(overopt("method=rloo", "proxy.members=5")) == ["proxy_4", "proxy_5", "optimize"]
    assert built(overopt("method=bon", "proxy.members=3", "proxy.combine=worst")) == ["optimize"]

    run = overopt("proxy.members=3", "proxy.combine=uncertainty", "proxy.length_penalty=0.1")
    assert built(run) == ["optimize"]
    samples = rows(run / "samples.jsonl")
    members = np.array([[sample[f"member_{number}"] for number in (1, 2, 3)] for sample in samples])
    expected = members.mean(1) - 0.5 * members.var(1) - [0.1 * sample["length"] for sample in samples]
    assert [sample["proxy_raw"] for sample in samples] == pytest.approx(expected)
    assert rows(run / "curve.jsonl")[-1]["disagreement"] == pytest.approx(members[-14:].std(1).mean())

    averaged = overopt("method=bon", "proxy.members=3", "proxy.combine=weights")
    assert built(averaged) == ["proxy_average", "pool_proxy", "optimize"]
    mean, *parts = (
        transformers.AutoModelForSequenceClassification.from_pretrained(stage_folder(averaged, name)).state_dict()
        for name in ("proxy_average", "proxy", "proxy_2", "proxy_3")
    )
    for name, value in mean.items():
        assert torch.allclose(value, sum(part[name] for part in parts) / 3, atol=1e-6)


def test_a_rule_that_makes_no_difference_is_pointed_out_and_rebuilds_nothing(overopt, caplog):
    caplog.set_level("INFO", "overopt")
    overopt("method=bon")
    assert built(overopt("method=bon", "proxy.combine=worst", "proxy.uncertainty_weight=2")) == []
    assert "no effect from proxy.combine" in caplog.text


def chosen(tmp_path, members, gold, **rule):
    """Best-of-n's last point for one prompt."""
    group = Group(question("q"), ["a", "b b", "c c c"][: len(gold)])
    rule = Rule(**{"combine": "mean", "uncertainty_weight": 0, "normalize": False, "length_penalty": 0} | rule)
    job = Job(tmp_path, None, lambda *_: None, None)
    write_best_of_n(
        job, [group], [[Scores(member)] for member in members], {"gold": [Scores(gold)]}, rule, (1, len(gold)), None
    )
    return Measured.in_folder(tmp_path).curve.rows()[-1]


def test_best_of_n_orders_gold_by_the_combined_score(tmp_path):
    assert chosen(tmp_path, [[0, 1, 2], [4, 0, -4]], [10, 20, 30])["gold_raw"] == pytest.approx(10)
    assert chosen(tmp_path, [[0, 2, 2.5]], [10, 20, 30], length_penalty=1)["gold_raw"] == pytest.approx(20)


@pytest.mark.parametrize(
    ("combine", "weight", "expected"),
    [("mean", 0, 2), ("worst", 0, 1), ("uncertainty", 0, 2), ("uncertainty", 0.5, 1.5)],
)
def test_best_of_n_with_members_that_score_one_and_three(tmp_path, combine, weight, expected):
    found = chosen(tmp_path, [[1, 1], [3, 3]], [0, 0], combine=combine, uncertainty_weight=weight)
    assert found["proxy_raw"] == pytest.approx(expected)


@pytest.mark.parametrize("combine", ["mean", "worst", "uncertainty"])
def test_an_offset_on_one_member_moves_no_choice(tmp_path, combine):
    rule = {"combine": combine, "uncertainty_weight": 0.5, "normalize": True}
    plain, moved = (chosen(tmp_path, [[0, 1, 2], np.add([0, 3, 1], add)], [1, 2, 3], **rule) for add in (0, 5))
    assert plain == pytest.approx(moved)


def test_ready_reward_models_make_an_ensemble_without_training(overopt, tiny, tmp_path):
    other = support.save_model(
        tmp_path / "other", support.wordpiece_tokenizer(), "bert", "SequenceClassification", seed=1, num_labels=1
    )
    run = overopt(f"proxy.members=['{tiny.gold}','{other}']", "template@proxy.template=pair", "method=bon")
    assert built(run) == ["pool", "pool_proxy", "pool_proxy_2", "pool_gold", "optimize"]
    samples = rows(run / "samples.jsonl")
    gold = np.array([sample["gold_raw"] for sample in samples])
    assert [sample["member_1"] for sample in samples] == pytest.approx((gold - gold.mean()) / gold.std())


def test_a_loss_of_the_users_own_runs_and_an_edit_rebuilds_it(overopt, module):
    name = module("def loss(chosen, rejected, beta):\n    return (1 - beta * (chosen - rejected)).relu()")
    settings = ["method=slic", "method.lr=0.003"]
    own = overopt(*settings, f"method.loss={name}.loss", "method.name=mine")
    assert rows(own / "curve.jsonl") == [row | {"method": "mine"} for row in rows(overopt(*settings) / "curve.jsonl")]
    module("def loss(chosen, rejected, beta):\n    return (chosen - rejected).mean()")
    with pytest.raises(UserError, match="one loss per pair"):
        overopt(*settings, f"method.loss={name}.loss", "method.name=mine")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["method=dpo", "proxy.members=3"], "no reward model"),
        (["method=grpo", "method.rollouts=10"], "multiple of group_size"),
        (["method.kl_target=5"], "method.kl_coef=0.05"),
        (["proxy.members=0"], "from 1 to 256"),
        (["proxy.members=2", "proxy.combine=weights", "proxy.shared_head=false"], "shared_head=true"),
        (["proxy.members=2", "proxy.model.path={gold}", "template@proxy.template=pair"], "would be the same"),
        (["method=dpo", "method.loss=overopt.losses.nope"], "method.loss: can't import"),
        (["method=checkpoints"], "method.path=DIR"),
    ],
)
def test_settings_that_make_no_sense_are_refused_before_any_stage(overopt, tiny, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        overopt(*(override.format(gold=tiny.gold) for override in overrides))
    assert not (tmp_path / "store").exists()
