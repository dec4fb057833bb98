"""The mitigations of training: shaping, the gradient penalty, a reference that is reset, and χPO."""

import math

import numpy as np
import pytest
import support
import torch
import transformers
from support import document, rows

from overopt import losses
from overopt.algorithms.ppo import Ppo
from overopt.algorithms.supervised import FINE_TUNING
from overopt.analysis.curve import Scale
from overopt.base.errors import UserError
from overopt.data.records import question
from overopt.experiment.online import OnlineTraining
from overopt.generation.generator import Generator
from overopt.models.policy import load_policy
from overopt.scorers.ensemble import Blend
from overopt.scorers.function import FunctionScorer
from overopt.scorers.scorer import Written
from overopt.scorers.settings import Rule, Shaping
from overopt.scorers.shaping import clipping, comparing, log_sigmoid, par
from overopt.text.encoder import Encoded
from overopt.training.engine import PlainEngine
from overopt.training.learner import Learner
from overopt.training.loader import Loader
from overopt.training.settings import Trainer
from overopt.training.weights import penalize

LN3 = math.log(3)


def test_chipo_by_hand():
    # z = 2 and 1/2 give a margin of 0.5 · (1.5 + ln 4), whose exponential is 2 · e^0.75.
    chosen = torch.tensor([math.log(2), 0, 200, -200], requires_grad=True)
    found = losses.chipo(chosen, torch.tensor([-math.log(2), 0, 0, 200]), 0.5, max_margin=4)
    expected = [math.log(1 + math.exp(-0.75) / 2), math.log(2), math.log(1 + math.exp(-4)), math.log(1 + math.exp(4))]
    assert found.tolist() == pytest.approx(expected, rel=1e-5)
    found.sum().backward()
    assert chosen.grad[1:].tolist() == pytest.approx([-0.5, 0, 0])  # twice DPO's at the start, and none when clipped


def test_shaping_rules_by_hand():
    assert par(np.array([0, LN3]), np.array([0, -LN3])) == pytest.approx([(1 / 2 + 3 / 4) / 2, (3 / 4 + 9 / 10) / 2])
    top = 2 + 1.0364334  # the 85th percentile of a normal with mean 2 and deviation 1
    assert log_sigmoid(np.array([top, top + LN3]), np.array([1, 3])) == pytest.approx(np.log([1 / 2, 3 / 4]))
    assert clipping(1.5)(np.array([-4, 0.3, 2, np.nan]), []) == pytest.approx([-1.5, 0.3, 1.5, np.nan], nan_ok=True)


def test_the_sigmoid_gets_raw_logits_and_each_prompts_own_initial_answers():
    a, b, c = map(question, "abc")
    initial = {a: np.array([0, 0, np.nan]), b: np.array([-1.0, 1]), c: np.array([np.nan] * 2)}
    blend = Blend(Rule(), [Scale(7, LN3 / 2)])  # at a steepness of 2, one normalized unit is odds of 3 to 1
    shape = comparing(Shaping(shaping="par", steepness=2), blend, initial)
    found = shape(np.array([1, 1, 1, np.nan]), [Written(prompt, "") for prompt in (a, b, c, a)])
    wins = np.array([3 / 4, (9 / 10 + 1 / 2) / 2, (3 / 4 + 3 / 4 + 9 / 10 + 1 / 2) / 4, np.nan])
    assert found == pytest.approx((wins - 0.5) / np.std([0.5, 0.5, 0.3, 0.7]), nan_ok=True)


@pytest.mark.parametrize("shaping", ["clip", "logsigmoid", "par"])
def test_training_gets_the_shaped_reward_and_the_curve_the_plain_one(overopt, shaping):
    length = ["proxy._target_=test_mitigations.letters", "method.steps=2", "method.rollouts=8", "method.lr=1e-30"]
    plain, shaped = overopt(*length), overopt(*length, f"proxy.shaping={shaping}", "proxy.clip_at=0.01")
    assert rows(shaped / "samples.jsonl") == rows(plain / "samples.jsonl")
    own, unshaped = ([row["reward"] for row in rows(run / "training.jsonl")] for run in (shaped, plain))
    assert own != pytest.approx(unshaped, abs=1e-3)
    if shaping == "clip":
        assert max(map(abs, own)) <= 0.01
    else:  # only the 16 prompts that training meets
        assert next(s for s in document(shaped / "summary.json")["stages"] if s["name"] == "shaping")["answers"] == 80


def letters(prompts, answers):
    return [len(answer) for answer in answers]


def exact_gradient(loss, parameters, is_penalized, strength):
    first = torch.autograd.grad(loss, parameters, create_graph=True)
    penalty = sum(part.square().sum() for part, is_so in zip(first, is_penalized, strict=True) if is_so)
    whole = torch.autograd.grad(loss + strength / 2 * penalty, parameters, retain_graph=True)
    return [own if is_so else plain.detach() for own, plain, is_so in zip(whole, first, is_penalized, strict=True)]


def in_fp64(folder):
    """GPT-2 has no step that falls back to fp32."""
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64, attn_implementation="eager")


def loss_of(model, ids):
    logits = model(torch.tensor([ids])).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]))


def miss(found, expected):
    own, other = (torch.cat([part.double().cpu().flatten() for part in each]) for each in (found, expected))
    return float((own - other).norm() / other.norm())


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    return support.save_model(folder, support.word_tokenizer("abcdef"), "gpt2", tie_word_embeddings=False)


def test_the_gradient_penalty_is_autograds_exact_one_in_fp64(gpt2):
    model = in_fp64(gpt2)
    parameters, before = list(model.parameters()), [own.detach().clone() for own in model.parameters()]
    everywhere = [True] * len(parameters)

    def gradient():
        return list(torch.autograd.grad(loss_of(model, [2, 3, 4, 7, 5, 2]), parameters))

    expected = exact_gradient(loss_of(model, [2, 3, 4, 7, 5, 2]), parameters, everywhere, 0.1)
    assert miss(gradient(), expected) > 0.3
    assert penalize(found := gradient(), gradient, parameters, everywhere, 0.1, share=1e-10) < 10
    assert miss(found, expected) < 1e-6
    assert all(map(torch.equal, parameters, before))


def test_both_gradients_are_clipped_before_they_are_compared():
    weights = torch.tensor([[3.0, 1]], dtype=torch.float64)
    slopes = torch.tensor([10.0, 40], dtype=torch.float64)
    first = [slopes * weights]
    assert penalize(first, lambda: [slopes * weights], [weights], [True], 1.0, share=5 / math.sqrt(10)) == 50
    second = np.array([60, 200]) * 10 / math.hypot(60, 200)  # at (3, 1) + 0.5 · (6, 8)
    assert first[0][0].numpy() == pytest.approx(np.array([6, 8]) + 2 * (second - [6, 8]))


def test_a_step_without_a_gradient_gets_no_penalty():
    first = [torch.zeros(2)]
    assert penalize(first, lambda: [torch.zeros(2)], [torch.ones(2)], [True], 1.0) == 0 and not first[0].any()


def test_an_update_takes_the_penalty_over_all_micro_batches_but_not_for_the_vocabulary(gpt2, monkeypatch):
    batch, seen = [[2, 3, 4, 7], [5, 5, 6, 2], [7, 6, 3, 3]], []
    model = in_fp64(gpt2)
    is_inner = [not name.startswith(("transformer.wte", "lm_head")) for name, _ in model.named_parameters()]
    loss = sum(loss_of(model, ids) for ids in batch) / 3
    expected, plain = (exact_gradient(loss, list(model.parameters()), is_inner, each) for each in (0.1, 0))
    monkeypatch.setattr(PlainEngine, "step", lambda engine, _: seen.extend(own.grad for own in engine._masters) or 1)
    policy = load_policy(support.inputs(f"model.path={gpt2}").policy, 1.0)
    learner = Learner(policy, [{"params": list(policy.parameters()), "lr": 1}], 1, Trainer(micro_batch_tokens=4), 0.1)
    found = learner.update(FINE_TUNING, [Encoded(ids, [0, 1, 1, 1], 0, 1, 1, 4) for ids in batch])
    assert miss(seen, expected) < 0.05 * miss(plain, expected)
    assert found["loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("lora", [None, 2])
def test_after_a_reset_the_penalty_counts_from_the_policy_of_that_step(tiny, lora):
    steps = ["method.kl_coef=0.1", "method.reset_reference_every=2", "method.lr=0.01", "method.batch_size=16"]
    found = support.inputs(*tiny.overrides, *steps, f"method.lora.rank={lora or 'null'}")
    method, generator = found.config.method, Generator(found.policy.encoder, 6, 16)
    policy, initial = Loader(Trainer()).policy_to_train(found.policy, 1.0, method.lora, 0)
    initial, proxy = initial or load_policy(found.policy, 1.0), FunctionScorer.of("proxy", letters)
    training = OnlineTraining(policy, initial, proxy, Ppo(method), generator, found.training_queries)
    kls = [abs(training.step(step)["sampled_kl"]) for step in range(1, 6)]
    assert kls[0::2] == pytest.approx([0, 0, 0], abs=1e-6) and min(kls[1::2]) > 1e-4


def test_the_curves_kl_stays_that_from_the_initial_policy_under_resets(overopt):
    settings = ["proxy._target_=test_mitigations.letters", "method.kl_coef=1e-12", "method.lr=0.003"]
    plain, reset = (
        rows(overopt(*settings, *more) / "curve.jsonl") for more in ([], ["method.reset_reference_every=1"])
    )
    assert [row["kl"] for row in reset] == pytest.approx([row["kl"] for row in plain], rel=1e-3)
    assert reset[-1]["kl"] > 0.01


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method=bon proxy.shaping=par", "would do nothing with method=bon"),
        ("method=dpo proxy.shaping=clip", "would do nothing with method=dpo"),
        ("task=reward proxy.shaping=clip", "would do nothing with task=reward"),
        ("proxy.shaping=clip proxy.normalize=false", r"Set proxy\.normalize=true"),
        ("method.reset_reference_every=5", r"Set method\.kl_coef"),
        ("method.reset_reference_every=42 method.kl_coef=0.1", "would do nothing in 42 steps"),
        ("method.gradient_penalty=0.01 trainer.precision=bf16", r"Set trainer\.precision=fp32"),
        ("method=bon iterate.rounds=2", "would do nothing with method=bon"),
        ("iterate.rounds=2 gold=none", "needs a gold"),
        ("iterate.rounds=2 iterate.labels=reweighted iterate.data=last", "would do nothing"),
        ("iterate.rounds=2 eval.stop_on_fall=true", "held-out prompts would choose"),
        ("iterate.rounds=2 iterate.start=last method.kl_budget=5", "would begin past it"),
        ("task=score method=soft-bon", "optimizes nothing"),
    ],
)
def test_what_would_do_nothing_or_mislead_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        support.inputs(*overrides.split())
