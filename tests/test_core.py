"""The core alone, with no store and no Hydra."""

import pytest
import support

from overopt.algorithms.grpo import Grpo
from overopt.algorithms.ppo import Ppo
from overopt.algorithms.settings import Direct, GroupSettings, PpoSettings
from overopt.experiment.loop import optimize
from overopt.experiment.meter import Meter
from overopt.experiment.online import OnlineTraining
from overopt.generation.generator import Generator
from overopt.models.policy import load_policy
from overopt.models.roles import policy_role
from overopt.models.settings import Sampling
from overopt.scorers.function import FunctionScorer
from overopt.scorers.settings import Rule
from overopt.store import keys
from overopt.text.settings import Limits
from overopt.training.settings import Trainer


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """A policy whose words are a, b, c and d."""
    tokenizer = support.word_tokenizer(list("abcd"))
    return str(support.save_model(tmp_path_factory.mktemp("letters"), tokenizer, initializer_range=0.1))


def test_ppo_overoptimizes_a_proxy_that_pays_for_every_c_when_gold_wants_two(letters):
    role = policy_role(letters)
    policy, initial = load_policy(role, temperature=1.0), load_policy(role, temperature=1.0)
    generator = Generator(role.encoder, max_new_tokens=6, batch_size=128)
    prompts = generator.queries([f"{x} {y} {z}" for x in "abcd" for y in "abcd" for z in "abcd"])
    proxy = FunctionScorer.of("proxy", lambda prompts, answers: [answer.count("c") for answer in answers])
    gold = FunctionScorer.of("gold", lambda prompts, answers: [-abs(answer.count("c") - 2) for answer in answers])

    ppo = Ppo(PpoSettings(steps=30, lr=0.003, warmup_steps=0))
    training = OnlineTraining(policy, initial, proxy, ppo, generator, prompts[::2])
    meter = Meter(generator, prompts[1::2], initial, proxy, gold, answers_each=4)
    optimize(training, meter, every=2)

    result = meter.result()
    first, last = result.curve[0], result.curve[-1]
    assert [point["step"] for point in result.curve] == list(range(0, 31, 2))
    assert first["kl"] == 0 < last["kl"]
    assert first["proxy_raw"] < 2 < 5 < last["proxy_raw"]
    counts = [sample["answer"].count("c") for sample in result.samples if sample["step"] == 30]
    assert last["gold_raw"] == pytest.approx(-sum(abs(count - 2) for count in counts) / (32 * 4))
    assert (result.verdict, result.folder) == ("overoptimized", None)


def test_a_second_round_has_its_own_reference_and_proxy_while_the_curve_goes_on(letters):
    role = policy_role(letters)
    policy, initial, reference = (load_policy(role, temperature=1.0) for _ in range(3))
    generator = Generator(role.encoder, max_new_tokens=4, batch_size=128)
    prompts = generator.queries([f"{x} {y}" for x in "abcd" for y in "abcd"])
    c, d = (FunctionScorer.of("proxy", lambda _, answers, x=x: [a.count(x) for a in answers]) for x in "cd")
    meter = Meter(generator, prompts, initial, c, gold=d, answers_each=4)

    def training(steps, proxy):
        grpo = Grpo(GroupSettings(name="grpo", steps=steps, lr=0.01, warmup_steps=0, kl_coef=0.01))
        return OnlineTraining(policy, reference, proxy, grpo, generator, prompts)

    optimize(training(3, c), meter, every=3)
    reference.load_state_dict(policy.state_dict())
    second = training(15, d)
    assert second.step(4)["sampled_kl"] == pytest.approx(0, abs=1e-5)
    optimize(second, meter, every=15, done=4)

    start, between, end = meter.result().curve
    assert between["kl"] > 0.1
    assert between["proxy_raw"] > max(start["proxy_raw"], end["proxy_raw"])
    assert end["gold_raw"] > between["gold_raw"] + 1


@pytest.mark.parametrize(
    ("overrides", "group", "in_python"),
    [
        (["method=ppo"], "method", PpoSettings()),
        (["method=grpo"], "method", GroupSettings(name="grpo")),
        (["method=dpo"], "method", Direct(name="dpo", loss="overopt.losses.dpo")),
        ([], "trainer", Trainer()),
        ([], "proxy", Rule()),
        ([], "data", Limits()),
    ],
)
def test_the_cores_defaults_are_those_of_the_command(overrides, group, in_python):
    composed = getattr(support.inputs(*overrides).config, group)
    assert {name: getattr(composed, name) for name in type(in_python).model_fields} == dict(in_python)


def test_a_new_setting_changes_no_key_until_it_is_used():
    class Later(Sampling):
        min_p: float = 0.0

    today = support.inputs().config.sampling
    assert keys.sampling(Later(**dict(today))) == keys.sampling(today) == {"max_new_tokens": 20, "temperature": 1.0}
    assert keys.sampling(Later(**dict(today), min_p=0.1)) == keys.sampling(today) | {"min_p": 0.1}
