"""A user's own loss and advantages."""

import pytest
import support

from overopt.algorithms.grpo import Grpo
from overopt.algorithms.ppo import Ppo
from overopt.algorithms.rloo import Rloo
from overopt.base.errors import UserError
from overopt.experiment.online import OnlineTraining
from overopt.generation.generator import Generator
from overopt.models.policy import load_policy
from overopt.scorers.function import FunctionScorer

CLIPPED = """
import torch

def loss(batch):
    ratios = torch.exp(batch.logprobs - batch.old_logprobs)
    return torch.max(-batch.advantages * ratios, -batch.advantages * ratios.clamp(1 - batch.clip, 1 + batch.clip))
"""


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    return support.save_model(tmp_path_factory.mktemp("letters"), support.word_tokenizer(list("abcd")))


@pytest.fixture
def trained(letters):
    """The diagnostics of some steps against a proxy that counts the letter c."""

    def train(method, *overrides, steps=2):
        fixed = [f"model.path={letters}", "trainer=single", "method.warmup_steps=0", "method.lr=0.01"]
        found = support.inputs(*fixed, f"method={method}", "method.batch_size=16", *overrides)
        policy, reference = (load_policy(found.policy, 1.0) for _ in range(2))
        proxy = FunctionScorer.of("proxy", lambda _, answers: [answer.count("c") for answer in answers])
        algorithm = {"ppo": Ppo, "grpo": Grpo, "rloo": Rloo}[method](found.config.method)
        generator = Generator(found.policy.encoder, 5, 256)
        prompts = generator.queries(["a", "b c d"])
        training = OnlineTraining(policy, reference, proxy, algorithm, generator, prompts, found.config.trainer)
        return [training.step(step) for step in range(1, steps + 1)]

    return train


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ppo", "grpo"])
def test_the_clipped_loss_written_by_a_user_trains_as_the_method_does(trained, module, method):
    own = trained(method, f"method.loss={module(CLIPPED)}.loss", "method.kl_coef=0.1")
    for step, plain in zip(own, trained(method, "method.kl_coef=0.1"), strict=True):
        assert step == pytest.approx({name: plain[name] for name in step}, abs=1e-4)
        assert {"loss", "grad_norm", "reward", "sampled_kl"} <= step.keys()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ppo", "grpo", "rloo"])
def test_advantages_of_the_opposite_sign_unlearn_what_the_proxy_pays_for(trained, module, method):
    name = module("def signed(rollout, sign): return sign * (rollout.rewards - rollout.rewards.mean())")
    up, down = (
        trained(method, f"method.advantages={name}.signed", f"+method.arguments.sign={sign}", steps=6)[-1]["reward"]
        for sign in (1, -1)
    )
    assert down < 0 < 1 < up


@pytest.mark.parametrize("tokens", [2048, 40])
def test_a_loss_per_answer_is_averaged_over_answers_and_one_per_token_over_tokens(trained, module, tokens):
    name = module(
        "def loss(batch):\n"
        "    lengths = batch.mask.sum(1).float()\n"
        "    known = {'per_token': 7 * batch.mask, 'drift': batch.logprobs - batch.reference_logprobs}\n"
        "    return lengths + 0 * batch.logprobs.sum(1), known"
    )
    settings = [f"method.loss={name}.loss", "method.batch_size=32", f"trainer.micro_batch_tokens={tokens}"]
    (step,) = trained("grpo", *settings, steps=1)
    assert 1 < step["length"] < 5
    assert (step["loss"], step["per_token"], step["drift"]) == pytest.approx((step["length"], 7, 0), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "source", "message"),
    [
        ("loss", "def f(batch): return batch.logprobs.mean()", "Take no mean"),
        ("loss", "def f(batch): return batch.old_logprobs", "has no gradient"),
        ("loss", "def f(batch): return batch.logprobs, {'loss': batch.mask}", "logs `loss` itself"),
        ("loss", "def f(batch): return batch.logprobs, {'entropy': batch.mask}", "logs `entropy` itself"),
        ("loss", "def f(batch): return batch.ratios", r"AttributeError at .*users_own\.py, line 1"),
        ("loss", "def f(chosen, rejected, beta): ...", r"must take \(batch\) with method=rloo"),
        ("advantages", "def f(rollout): return rollout.rewards[:3]", r"returned the shape \[3\]"),
        ("advantages", "def f(rollout): return rollout.rewards / 0", "division by zero"),
        ("advantages", "def f(rollout): return rollout.logprobs", "one advantage per answer"),
    ],
)
def test_a_function_that_would_train_wrongly_is_refused(trained, module, setting, source, message):
    with pytest.raises(Exception, match=message) as raised:
        trained("rloo", f"method.{setting}={module(source)}.f")
    assert raised.typename in ("UserError", "NotFinite")


def test_an_argument_that_no_function_takes_is_refused_before_any_stage(overopt, module, tmp_path):
    with pytest.raises(UserError, match=r"method\.arguments\.clipp"):
        overopt(f"method.loss={module(CLIPPED)}.loss", "+method.arguments.clipp=1")
    assert not (tmp_path / "store").exists()


def test_an_edit_of_an_rl_loss_or_of_its_arguments_rebuilds_the_run(overopt, module):
    source = "def loss(batch, scale=1): return -scale * batch.advantages * batch.logprobs"
    name = module(source)
    settings = [f"method.loss={name}.loss", "method.steps=1", "proxy.normalize=false"]

    def is_reused(*overrides):
        return support.reused(overopt(*settings, *overrides))["optimize"]

    assert [is_reused(), is_reused(), is_reused("+method.arguments.scale=2")] == [False, True, False]
    module(source.replace("-scale", "scale"))
    assert not is_reused()


@pytest.mark.slow
def test_a_method_is_one_function_and_one_yaml_file(tiny, tmp_path, monkeypatch):
    """As docs/how-to/add-a-method.md has them."""
    page = (support.ROOT / "docs/how-to/add-a-method.md").read_text(encoding="utf-8").partition("## A direct")[2]
    blocks = dict(reversed([block.split("\n", 1) for block in page.split("```")[1::2]]))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_conf/method").mkdir(parents=True)
    (tmp_path / "my_losses.py").write_text(blocks["python"])
    (tmp_path / "my_conf/method/rdpo.yaml").write_text(blocks["yaml"])
    support.command(tmp_path, *blocks["bash"].split()[1:], *tiny.overrides, "hydra.run.dir=run", "wandb.mode=disabled")
    assert [(row["method"], row["step"]) for row in support.rows("run/curve.jsonl")] == [("rdpo", n) for n in (0, 2, 4)]
