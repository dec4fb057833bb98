"""The losses and advantages of GRPO, RLOO and the direct methods, by hand."""

import math

import numpy as np
import pytest
import support
import torch
import transformers

from overopt import losses
from overopt.algorithms.grpo import Grpo
from overopt.algorithms.online import Batch, Rollout
from overopt.algorithms.own import of_record, own_functions
from overopt.algorithms.rloo import Rloo
from overopt.algorithms.settings import GroupSettings
from overopt.data.records import Record, question
from overopt.experiment.direct import DirectTraining
from overopt.experiment.online import OnlineTraining, adapted
from overopt.generation.generator import Answer
from overopt.models.policy import load_policy
from overopt.scorers.ensemble import Blend, Ensemble
from overopt.scorers.settings import Rule
from overopt.stages.supervised import encoded


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (losses.dpo, [math.log(1 + math.exp(-1.5)), math.log(2), math.log(1 + math.e)]),
        (losses.ipo, [4, 1, 9]),
        (losses.slic, [0, 1, 2]),
    ],
)
def test_direct_losses_for_margins_of_three_zero_and_minus_two(loss, expected):
    assert loss(torch.tensor([2.0, 1, -1]), torch.tensor([-1.0, 1, 1]), 0.5).tolist() == pytest.approx(expected)


def test_simpo_and_orpo_by_hand():
    """Per token, the chosen answer's probability is 1/2 and the rejected one's 1/4. The reference has no part."""
    logprobs, lengths = torch.tensor([[3 * math.log(1 / 2)], [2 * math.log(1 / 4)]]), torch.tensor([[3.0], [2]])
    pairs = losses.Pairs(*logprobs, *torch.tensor([[-7.0], [-1]]), *lengths, beta=2)
    assert losses.simpo(pairs, gamma=math.log(2)).item() == pytest.approx(-math.log(2 / 3))  # σ(2 ln 2 − ln 2)
    assert losses.orpo(pairs).item() == pytest.approx(math.log(2) - 2 * math.log(3 / 4))  # odds of 1 and 1/3


def test_orpo_stays_finite_for_an_answer_that_is_certain():
    certain = torch.zeros(1, requires_grad=True)
    losses.orpo(losses.Pairs(certain, *torch.tensor([[-1.0], [0], [0], [1], [1]]), beta=0.1)).backward()
    assert certain.grad.item() == pytest.approx(-1)


def test_advantages_within_groups():
    rollout = Rollout(torch.tensor([1.0, 2, 6, 4, 4, 4]), torch.zeros(6, 1), None, None, None, None, group_size=3)
    assert Rloo(GroupSettings(name="rloo")).advantages(rollout).tolist() == pytest.approx([-3, -1.5, 4.5, 0, 0, 0])
    standardized = Grpo(GroupSettings(name="grpo")).advantages(rollout).numpy()
    assert standardized == pytest.approx(np.array([-2, -1, 3, 0, 0, 0]) / math.sqrt(7), rel=1e-4)


def test_grpo_by_hand():
    own, old, initial = (torch.tensor([values]).log() for values in ([0.6, 0.2], [0.4, 0.2], [0.3, 0.4]))
    batch = Batch(own, old, initial, torch.tensor([[1.0, -2]]), mask=None, clip=0.2, kl_coef=0.1)
    grpo = Grpo(GroupSettings(name="grpo"))
    losses = grpo.policy_loss(batch)[0] + grpo.other_loss(batch)
    penalty = (0.5 + math.log(2) - 1) + (2 - math.log(2) - 1)
    assert losses.sum().item() == pytest.approx(-(1.2 - 2) + 0.1 * penalty)


def test_the_kl_controller_by_hand():
    assert [adapted(0.1, kl, 10, 0.5) for kl in (0, 9, 10, 50)] == pytest.approx([0.09, 0.095, 0.1, 0.11])


@pytest.fixture
def letters(tmp_path):
    return support.save_model(tmp_path, support.word_tokenizer(list("abcd")), hidden_dropout=0.1, initializer_range=0.1)


def summed_logprob(model, prompt, answer, temperature=0.7):
    logits = model(torch.tensor([prompt + answer], device=model.device)).logits[0, len(prompt) - 1 : -1] / temperature
    return logits.log_softmax(-1)[range(len(answer)), answer].sum()


def test_rloo_has_the_gradient_of_reinforce_with_the_kl_in_the_reward(letters, tmp_path):
    other = support.save_model(tmp_path / "other", support.word_tokenizer(list("abcd")), seed=1)
    plain, start = map(transformers.AutoModelForCausalLM.from_pretrained, (letters, other))
    texts = [[2, 0], [3, 4, 5]]
    own = torch.stack([summed_logprob(plain, [2], text) for text in texts])
    rewards = torch.tensor([1, 3]) - 0.5 * (own - torch.stack([summed_logprob(start, [2], text) for text in texts]))
    (-(rewards - rewards.flip(0)).detach() * own).mean().backward()

    policy, reference = (load_policy(support.inputs(f"model.path={path}").policy, 0.7) for path in (letters, other))
    gradients = {}
    for name, parameter in policy.model.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda p, name=name: gradients.update({name: p.grad.clone()}))
    settings = GroupSettings(name="rloo", rollouts=2, group_size=2, kl_coef=0.5)
    training = OnlineTraining(policy, reference, Ensemble([], Rule(normalize=False)), Rloo(settings), None, [])
    answers = [Answer([2], text, np.zeros(len(text)), "", True) for text in texts]
    training.sample = lambda *_: (answers, np.array([1.0, 3]))
    training.step(1)
    for name, expected in plain.named_parameters():
        assert torch.allclose(gradients[name].cpu(), expected.grad, atol=1e-4), name


def direct(policy, reference, pairs, config):
    loss = of_record(own_functions(config.method)["loss"], config.method)
    return DirectTraining(policy, reference, pairs, loss, config.method, config.trainer)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["simpo", "orpo"])
def test_a_loss_of_lengths_counts_an_answers_tokens_and_its_end_marker(letters, method):
    found = support.inputs(f"model.path={letters}", "template=plain", "trainer=single", f"method={method}")
    pairs, _ = encoded([Record("pair", question("a b"), (" c", " d d a"))], found.policy, found.limits, "pairs")
    policy, reference = load_policy(found.policy, 0.7), load_policy(found.policy, 0.7)
    chosen, rejected = (summed_logprob(policy.model, [2, 3], ids).item() / len(ids) for ids in ([4, 0], [5, 5, 2, 0]))
    odds = [math.exp(mean) / (1 - math.exp(mean)) for mean in (chosen, rejected)]
    expected = {
        "simpo": math.log(1 + math.exp(1 - 2 * (chosen - rejected))),
        "orpo": -chosen + 0.1 * math.log(1 + odds[1] / odds[0]),
    }
    assert direct(policy, reference, pairs, found.config).step(1)["loss"] == pytest.approx(expected[method], abs=1e-5)


@pytest.mark.slow
def test_dpo_starts_at_ln_two_and_then_equals_a_plain_forward_pass(letters):
    settings = ["method=dpo", "method.batch_size=2", "method.lr=0.01", "method.warmup_steps=0", "method.beta=0.3"]
    found = support.inputs(f"model.path={letters}", "template=plain", "trainer=single", *settings)
    records = [
        Record("pair", question("a b"), (" c", " d d")),
        Record("pair", question("a b c d a b c d a"), (" b a", " c"), finished=(False, True)),
    ]
    pairs, _ = encoded(records, found.policy, found.limits, "pairs")
    policy, reference = load_policy(found.policy, 0.7), load_policy(found.policy, 0.7)
    training = direct(policy, reference, pairs, found.config)
    assert training.step(1)["loss"] == pytest.approx(math.log(2), abs=1e-6)

    def log_ratio(prompt, answer):
        return (summed_logprob(policy.model, prompt, answer) - summed_logprob(reference.model, prompt, answer)).item()

    long = [2, 3, 4, 5, 2, 3, 4, 5, 2]
    margins = [
        log_ratio([2, 3], [4, 0]) - log_ratio([2, 3], [5, 5, 0]),
        log_ratio(long, [3, 2]) - log_ratio(long, [4, 0]),
    ]
    assert min(margins) > 0.1
    assert training.step(2)["loss"] == pytest.approx(np.mean(np.log1p(np.exp(-0.3 * np.array(margins)))), abs=1e-5)


def direct_on_forty_pairs(folder, *overrides):
    """A way to start DPO in bf16, each time with a new reference, and the rows that the references have read."""
    fixed = ["method=dpo", "template=plain", "trainer=single", "trainer.precision=bf16", "method.lr=1e-30"]
    found = support.inputs(f"model.path={folder}", *fixed, "method.batch_size=6", *overrides)
    random, read = np.random.default_rng(0), []
    texts = [[" " + " ".join(random.choice(list("abcd"), random.integers(2, 40))) for _ in range(3)] for _ in range(40)]
    records = [Record("pair", question(prompt), tuple(answers)) for prompt, *answers in texts]
    pairs, _ = encoded(records, found.policy, found.limits, "pairs")

    def start():
        policy, reference = (load_policy(found.policy, 1.0, torch.bfloat16) for _ in range(2))
        reference.register_forward_pre_hook(lambda _, inputs: read.extend(inputs[0]))
        return direct(policy, reference, pairs, found.config)

    return start, read


@pytest.fixture(scope="module")
def rounding(tmp_path_factory):
    return support.save_model(
        tmp_path_factory.mktemp("rounding"), support.word_tokenizer(list("abcd")), "llama", hidden_size=64
    )


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_dpo_starts_with_no_reward_in_bf16(rounding, checkpointing):
    start, _ = direct_on_forty_pairs(rounding, f"trainer.gradient_checkpointing={checkpointing}")
    first = start().step(1)
    assert (first["loss"], first["chosen_reward"]) == pytest.approx((math.log(2), 0), abs=1e-5)


@pytest.mark.slow
def test_the_reference_reads_pairs_only_as_they_are_needed_and_alike_after_a_restart(rounding):
    start, read = direct_on_forty_pairs(rounding)
    training = start()
    training.step(1)
    assert len(read) == 2 * 6
    last = [training.step(step) for step in range(2, 11)][-1]
    assert len(read) == 2 * 6 * 7  # seven batches hold all forty pairs
    assert start().step(10) == last


def test_members_are_normalized_before_they_are_combined():
    rule = Rule(combine="worst", uncertainty_weight=0, normalize=True, length_penalty=0.5)
    blend = Blend.calibrated(rule, np.array([[0.0, 2], [90, 110]]))
    found = blend.columns(np.array([[4.0], [110]]), np.array([1]))
    assert {name: value.item() for name, value in found.items()} == {
        "proxy_raw": 0.5,
        "member_1": 3,
        "member_2": 1,
        "disagreement": 1,
    }
