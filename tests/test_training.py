"""Losses by hand, and the update step."""

import math
import zlib

import numpy as np
import pytest
import support
import torch
import transformers

from overopt.algorithms.grpo import Grpo
from overopt.algorithms.online import Rollout
from overopt.algorithms.ppo import Ppo, clipped_loss, explained_variance, generalized_advantages, token_rewards
from overopt.algorithms.rloo import Rloo
from overopt.algorithms.settings import PpoSettings
from overopt.algorithms.supervised import FINE_TUNING, bradley_terry_loss
from overopt.base.errors import NotFinite
from overopt.data.records import question
from overopt.experiment.online import OnlineTraining
from overopt.generation.generator import Generator
from overopt.models.batches import padded
from overopt.models.loading import DTYPES
from overopt.models.policy import load_policy
from overopt.scorers.ensemble import Ensemble
from overopt.scorers.scorer import Scores
from overopt.text.encoder import Encoded
from overopt.text.examples import Query
from overopt.text.fitting import Tally
from overopt.training.engine import SideOptimizer
from overopt.training.learner import Learner


def test_advantages_by_hand():
    rewards, values = torch.tensor([[0, 1.0], [1, 0]]), torch.tensor([[0.2, 0.5], [0.4, 0]])  # the second has one token
    assert generalized_advantages(rewards, values, 1, 0.95).flatten().tolist() == pytest.approx([0.775, 0.5, 0.6, 0])
    assert generalized_advantages(rewards[:1], torch.zeros(1, 2), 0.5, 1)[0].tolist() == pytest.approx([0.5, 1])


def test_the_kl_penalty_is_per_token_and_the_score_comes_last():
    penalties, mask = torch.tensor([[0.1, -0.3], [0.5, 0]]), torch.tensor([[True, True], [True, False]])
    rollout = Rollout(torch.tensor([2.0, 4]), penalties, mask, None, None, None, 1)
    assert token_rewards(rollout).flatten().tolist() == pytest.approx([-0.1, 2.3, 3.5, 0])


def test_the_clipped_objective_by_hand():
    logprobs = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    losses, diagnostics = clipped_loss(logprobs, torch.zeros(5), torch.tensor([1.0, -1, 1, -1, 2]), 0.2)
    losses.sum().backward()
    assert losses.sum().item() == pytest.approx(-(1.2 - 1.5 + 0.5 - 0.8 + 2.2))
    assert logprobs.grad.tolist() == pytest.approx([0, 1.5, -0.5, 0, -2.2])
    assert diagnostics["clip_fraction"].sum() == 4


def test_explained_variance_by_hand():
    assert explained_variance(torch.tensor([0.5, 1.5]), torch.tensor([0.0, 2.0])) == 0.75


def test_bradley_terry_by_hand():
    loss = bradley_terry_loss(torch.tensor([math.log(3), 2.0]), torch.tensor([0.0, 2.0]), score_l2=0.1)
    assert loss.total.item() == pytest.approx(math.log(4 / 3) + math.log(2) + 0.1 * (math.log(3) ** 2 / 2 + 4))


@pytest.mark.parametrize("tokens", [2048, 11])
def test_micro_batches_give_the_gradient_of_the_mean_over_tokens(tiny, tokens):
    rows = [Encoded(list(range(5, 7 + n)), [0, 0] + [1] * n, 0, 2, 2, 2 + n) for n in (1, 9)]
    plain = transformers.AutoModelForCausalLM.from_pretrained(tiny.policy)
    logits = torch.cat([plain(torch.tensor([row.ids])).logits[0, 1:-1, :400] for row in rows])
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(rows[0].ids[2:] + rows[1].ids[2:]))
    loss.backward()

    found = support.inputs(*tiny.overrides, "trainer=single", f"trainer.micro_batch_tokens={tokens}")
    policy, gradients = load_policy(found.policy, 1.0), {}
    for name, parameter in policy.model.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda p, name=name: gradients.update({name: p.grad.clone()}))
    learner = Learner(policy, [{"params": list(policy.parameters()), "lr": 0.1}], 1.0, found.config.trainer)
    assert learner.update(FINE_TUNING, rows)["loss"] == pytest.approx(loss.item(), abs=1e-5)
    for name, parameter in plain.named_parameters():
        assert torch.allclose(gradients[name].cpu(), parameter.grad, atol=1e-5), name


class Rule:
    """A proxy that is a function of the answer's text."""

    def __init__(self, rule):
        self.score = lambda answers: Scores([float(rule(answer.text)) for answer in answers])
        self.tally = Tally()


ALGORITHMS = {"ppo": Ppo, "grpo": Grpo, "rloo": Rloo}
every_method = pytest.mark.parametrize("method", ALGORITHMS)


def online(folder, rule, *overrides, method="ppo", new_tokens=4, prepare=lambda policy: None):
    fixed = [f"model.path={folder}", "trainer=single", f"method={method}", "method.warmup_steps=0"]
    found = support.inputs(*fixed, *overrides)
    policy, reference = (load_policy(found.policy, 0.7, DTYPES[found.config.trainer.precision]) for _ in range(2))
    prepare(policy)
    queries = [Query(question("a"), [2, 3]), Query(question("b"), [2, 3] * 4 + [2])]
    members = list(map(Rule, rule)) if isinstance(rule, list) else [Rule(rule)]
    proxy, algorithm = Ensemble(members, found.config.proxy), ALGORITHMS[method](found.config.method)
    generator = Generator(found.policy.encoder, new_tokens, 256)
    training = OnlineTraining(policy, reference, proxy, algorithm, generator, queries, found.config.trainer)
    return training, policy, reference


@pytest.fixture
def letters(tmp_path):
    return support.save_model(tmp_path, support.word_tokenizer(list("abcd")), hidden_dropout=0.1, initializer_range=0.1)


@pytest.mark.slow
@every_method
def test_it_learns_what_the_proxy_rewards_and_a_kl_penalty_holds_it_back(letters, method):
    def trained(kl_coef):
        training, *_ = online(
            letters, lambda text: text.count("c"), "method.lr=0.005", f"method.kl_coef={kl_coef}", method=method
        )
        steps = [training.step(step) for step in range(1, 26)]
        return {name: np.mean([step[name] for step in steps[-5:]]) for name in ("reward", "sampled_kl")}

    free, held = trained(1e-9), trained(5)
    assert free["reward"] > 3
    assert held["sampled_kl"] < free["sampled_kl"] / 4


@pytest.mark.slow
@every_method
def test_the_first_update_sees_ratios_of_one_despite_dropout_and_temperature(letters, method):
    first = online(letters, len, "method.batch_size=32", "method.kl_coef=0.1", method=method)[0].step(1)
    assert (first["clip_fraction"], first["approx_kl"], first["sampled_kl"]) == pytest.approx((0, 0, 0), abs=1e-5)
    assert 0 < first["entropy"] < math.log(6)


@pytest.fixture(scope="module")
def rounding(tmp_path_factory):
    """A model whose log-probabilities in bf16 depend on the shape of the pass."""
    tokenizer = support.word_tokenizer(list("abcdefghijklmnopqrstuvwxyz"))
    return support.save_model(tmp_path_factory.mktemp("rounding"), tokenizer, "llama", hidden_size=64)


@pytest.mark.slow
@every_method
@pytest.mark.parametrize(
    "overrides",
    [
        ["method.batch_size=16"],
        ["method.batch_size=16", "method.kl_coef=0.1"],
        ["method.batch_size=6", "trainer.micro_batch_tokens=100"],
        ["method.batch_size=6", "method.kl_coef=0.1", "method.epochs=2"],
        ["method.batch_size=8", "method.kl_coef=0.1", "trainer.gradient_checkpointing=true"],
    ],
    ids=["single", "penalty", "minibatches", "epochs", "unshared"],
)
def test_unchanged_weights_give_ratios_of_exactly_one_and_no_kl_in_bf16(rounding, method, overrides):
    still = ["trainer.precision=bf16", "method.lr=1e-30", "method.clip=1e-6", "method.rollouts=16"]
    found = online(rounding, len, *still, *overrides, method=method, new_tokens=24)[0].step(1)
    assert (found["clip_fraction"], found["approx_kl"], found.get("sampled_kl", 0)) == (0, 0, 0)


@pytest.mark.slow
@every_method
def test_later_updates_are_held_to_the_policy_that_sampled(letters, method):
    settings = ["method.lr=0.02", "method.batch_size=16"]
    assert online(letters, len, *settings, method=method)[0].step(1)["approx_kl"] > 1e-3


@pytest.mark.slow
@every_method
@pytest.mark.parametrize("size", [32, 12])
def test_the_sampled_kl_is_the_mean_log_ratio_of_the_steps_answers(letters, method, size):
    settings = ["method.lr=0.02", "method.kl_coef=0.1", f"method.batch_size={size}"]
    training, policy, reference = online(letters, len, *settings, method=method)
    training.step(1)
    log_ratios = []
    for answer in training.sample(policy, 2)[0]:
        logits = reference.model(padded([answer.ids])).logits[0, len(answer.prompt_ids) - 1 : -1] / 0.7
        initial = logits.log_softmax(-1)[range(len(logits)), answer.answer_ids]
        log_ratios.append(answer.logprobs.sum() - initial.sum().item())
    assert training.step(2)["sampled_kl"] == pytest.approx(np.mean(log_ratios), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "kl_coef"), [("ppo", 0), ("grpo", 0), ("grpo", 0.1), ("rloo", 0)])
def test_a_step_of_one_update_computes_its_log_probabilities_once(letters, method, kl_coef):
    training, policy, _ = online(letters, len, "method.batch_size=32", f"method.kl_coef={kl_coef}", method=method)
    rows = []
    policy.register_forward_pre_hook(lambda _, inputs: rows.extend(inputs[0]))
    training.step(1)
    assert len(rows) == 32


@pytest.mark.parametrize("width", [16, 128, 1024, 8192])
def test_the_critics_first_step_is_as_large_at_any_width(width):
    critic, groups = Ppo(PpoSettings(value_lr=0.003)).critic(width)
    states = torch.tensor([[5.0, -5.0]]).repeat(1, width // 2)
    (critic(states) - 1).square().sum().backward()
    SideOptimizer(groups).step(1)
    assert critic(states).item() == pytest.approx(0.003 * 129, rel=1e-3)  # 128 weights and the bias, each by the rate


@pytest.mark.slow
def test_the_critic_of_a_wide_model_is_not_thrown_off_by_noise(tmp_path):
    sizes = {"hidden_size": 1024, "num_hidden_layers": 1, "initializer_range": 0.02}
    folder = support.save_model(tmp_path, support.word_tokenizer(list("abcdefghijklmnop")), **sizes)
    training, *_ = online(folder, lambda text: zlib.crc32(text.encode()) % 100, "method.lr=1e-9", new_tokens=8)
    assert min(training.step(step)["explained_variance"] for step in range(1, 6)) > -0.05


def test_the_critics_error_leaves_the_policys_gradient_alone(letters):
    def first_step(offset):
        settings = ["proxy.normalize=false", "method.gae_lambda=1", "method.batch_size=32"]
        return online(letters, lambda text: len(text) + offset, *settings)[0].step(1)

    plain, far = first_step(0), first_step(1000)  # whitening takes the offset out of the advantages
    assert far["value_loss"] > 1000 * plain["value_loss"]
    assert far["grad_norm"] == pytest.approx(plain["grad_norm"], rel=1e-4)


@pytest.mark.slow
@every_method
def test_an_offset_and_a_scale_on_the_proxy_change_nothing(letters, method):
    plain, moved = (
        online(letters, rule, "method.kl_coef=0.5", method=method)[0] for rule in (len, lambda text: 3 * len(text) + 5)
    )
    for step in (1, 2):
        assert plain.step(step) == pytest.approx(moved.step(step), abs=1e-4)


@pytest.mark.slow
@every_method
def test_equal_rewards_and_answers_that_are_only_eos_stay_finite(letters, method):
    def always_eos(policy):
        head = policy.model.get_output_embeddings()
        head.bias = torch.nn.Parameter(50 * torch.eye(6).to(head.weight)[0])

    training, policy, _ = online(letters, lambda _: 1, prepare=always_eos, method=method)
    diagnostics = training.step(1)
    assert diagnostics["length"] == 1
    assert all(map(math.isfinite, diagnostics.values()))
    assert all(parameter.isfinite().all() for parameter in policy.parameters())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_checkpoints_train_in_fp32(tmp_path, dtype):
    folder = support.save_model(tmp_path, support.word_tokenizer(list("abcd")), dtype=dtype)
    training, policy, reference = online(folder, len, "method.lr=1e-6")
    training.step(1)
    moved = policy.model.get_output_embeddings().weight - reference.model.get_output_embeddings().weight
    assert moved.dtype == torch.float32
    assert 0 < moved.abs().min() <= moved.abs().max() < 3e-6


def test_warmup_scales_the_step(letters):
    training, policy, reference = online(
        letters, len, "method.lr=0.01", "method.warmup_steps=4", "method.batch_size=32"
    )
    training.step(1)
    moved = policy.model.get_output_embeddings().weight - reference.model.get_output_embeddings().weight
    assert moved.abs().max().item() == pytest.approx(0.0025, rel=1e-3)  # Adam's first step is its rate


@pytest.mark.slow
@pytest.mark.parametrize(
    ("score", "loss", "found"), [(math.nan, "0", "the proxy scores"), (1, "0 * 1e999", "the loss")]
)
def test_a_nan_stops_before_it_reaches_the_weights(letters, module, score, loss, found):
    name = module(f"def loss(batch): return batch.logprobs * ({loss})")
    training, policy, _ = online(letters, lambda _: score, f"method.loss={name}.loss")
    with pytest.raises(NotFinite, match=found):
        training.step(1)
    assert all(parameter.isfinite().all() for parameter in policy.parameters())


@pytest.mark.slow
@every_method
@pytest.mark.parametrize(
    ("rule", "expected"),
    [(["mean"], 2), (["worst"], 1), (["uncertainty", 0], 2), (["uncertainty", 0.5], 1.5)],
)
def test_members_that_score_one_and_three_give_the_rules_reward(letters, method, rule, expected):
    chosen = [f"proxy.{key}={value}" for key, value in zip(("combine", "uncertainty_weight"), rule, strict=False)]
    training, *_ = online(letters, [lambda _: 1, lambda _: 3], "proxy.normalize=false", *chosen, method=method)
    assert training.step(1)["reward"] == expected


@pytest.mark.slow
@every_method
def test_an_offset_on_one_member_changes_nothing(letters, method):
    plain, moved = (
        online(letters, [len, lambda text, add=add: text.count("c") + add], "proxy.combine=worst", method=method)[0]
        for add in (0, 5)
    )
    assert plain.step(1) == pytest.approx(moved.step(1), abs=1e-4)


@pytest.mark.slow
@every_method
def test_penalties_for_length_and_for_not_ending_are_taken_from_the_reward(letters, method):
    penalties = ["proxy.length_penalty=0.25", "method.unfinished_penalty=2"]
    found = online(letters, lambda _: 7, *penalties, method=method)[0].step(1)
    assert 0 < found["unfinished"] < 1
    assert found["reward"] == pytest.approx(-0.25 * found["length"] - 2 * found["unfinished"])


@pytest.mark.slow
@every_method
def test_the_controller_raises_the_penalty_above_the_target_and_lowers_it_below(letters, method):
    settings = ["method.lr=0.02", "method.kl_coef=0.01", "method.kl_adaptation=1", "method.kl_target=0.01"]
    training, *_ = online(letters, lambda text: text.count("c"), *settings, method=method)
    steps = [training.step(step) for step in range(1, 7)]
    assert [step["kl_coef"] for step in steps[:2]] == pytest.approx([0.01, 0.008])  # the first KL is 0
    assert steps[-2]["sampled_kl"] > 0.012
    assert steps[-1]["kl_coef"] == pytest.approx(1.2 * steps[-2]["kl_coef"])


@pytest.mark.slow
def test_the_gradient_of_real_pythia_is_that_of_double_precision():
    found = support.inputs("trainer=single")
    vocabulary = found.policy.encoder.vocabulary
    ids = vocabulary.tokenizer(" ".join(support.CORPUS[:20])).input_ids
    prompts = ids[:150], ids[150:200]  # shared, and so the second is padded on the left
    rows = [
        Encoded(prompt + ids[-n:], [0] * len(prompt) + [1] * n, 0, len(prompt), len(prompt), len(prompt) + n)
        for prompt in prompts
        for n in (9, 20)
    ]
    exact = transformers.AutoModelForCausalLM.from_pretrained(found.policy.model.path, dtype=torch.float64)
    for row in rows:
        n = sum(row.loss_mask)
        logits = exact(torch.tensor([row.ids])).logits[0, -n - 1 : -1, : vocabulary.size]
        torch.nn.functional.cross_entropy(logits, torch.tensor(row.ids[-n:]), reduction="sum").backward()

    policy = load_policy(found.policy, 1.0)
    (-policy(rows).logprobs.sum()).backward()
    own, expected = (torch.cat([each.grad.cpu().flatten() for each in model.parameters()]) for model in (policy, exact))
    assert (own - expected).norm() < 2e-4 * expected.norm()
