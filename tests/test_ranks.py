"""Real DeepSpeed ranks: two on the CPU or on GPUs, and one where there is a single GPU."""

import math
import os
import sys
from functools import partial

import psutil
import pytest
import rank_work
import support
import torch
import transformers
from safetensors.torch import load_file
from support import rows
from torch.optim.optimizer import register_optimizer_step_post_hook

from overopt.base.errors import UserError
from overopt.distributed.launch import launch
from overopt.tasks import curve
from overopt.training.settings import Trainer, settle

pytestmark = pytest.mark.slow

RANKS = 1 if torch.cuda.device_count() == 1 else 2
two_ranks = pytest.mark.skipif(RANKS == 1, reason="two ranks need two GPUs, or none")


@pytest.fixture(autouse=True)
def ranks_find_the_tests(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(support.ROOT / "tests"), prepend=os.pathsep)


@pytest.mark.parametrize(
    ("overrides", "gpus", "expected"),
    [
        ([], 0, (None, 1)),
        ([], 1, (None, 1)),
        ([], 4, (2, 4)),
        (["trainer.processes=1"], 4, (None, 1)),
        (["trainer.offload=true"], 1, (2, 1)),
        (["trainer=zero2"], 1, (2, 1)),
        (["trainer.processes=2"], 0, (2, 2)),
        (["trainer=zero3", "trainer.processes=2"], 4, (3, 2)),
        (["trainer=single"], 4, (None, None)),
    ],
)
def test_the_trainer_follows_the_hardware(overrides, gpus, expected):
    trainer = settle(support.inputs(*overrides).config.trainer, gpus)
    assert (trainer.zero_stage, trainer.processes) == expected


def test_more_ranks_than_gpus_are_refused():
    with pytest.raises(UserError, match=r"Set trainer\.processes=2"):
        settle(support.inputs("trainer.processes=3").config.trainer, gpus=2)


@pytest.fixture(scope="module")
def stepped(tmp_path_factory):
    """Small work on the ranks, in one launch, and under `plain` the steps of one process."""
    # Llama, since the gradients of its separate projections can become ready in more than one order.
    folder = support.save_model(tmp_path_factory.mktemp("llama"), support.byte_level_tokenizer(), "llama")
    found = support.inputs(f"model.path={folder}", "trainer.micro_batch_tokens=12")
    still = ["trainer.precision=bf16", "trainer.micro_batch_tokens=150", "proxy.normalize=false", "method.lr=1e-30"]
    still += ["method.rollouts=20", "method.batch_size=9", "method.kl_coef=0.1", "method.clip=1e-6"]
    train = partial(rank_work.train, found.policy, found.config.trainer)
    partitioning = found.config.trainer.model_copy(update={"zero_stage": 3})
    works = {
        "train": partial(train, [1, 2, 3]),
        "penalized": partial(train, [2, 3], penalty=0.1),
        "sums": partial(rank_work.add_up_in_bf16, found.config.trainer, tmp_path_factory.mktemp("states")),
        "still": partial(rank_work.step_without_moving, found.policy, support.inputs(*still).config),
        "uneven": partial(rank_work.sample_unevenly, found.policy, partitioning),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(support.ROOT / "tests"), prepend=os.pathsep)
        plain = {"plain": train([None], None)[None], "even": rank_work.sample_unevenly(found.policy, Trainer(), None)}
        plain["plain penalized"] = train([None], None, penalty=0.1)[None]
        return launch(partial(rank_work.each, works), RANKS, print) | plain


def test_ranks_with_unlike_shares_sample_from_a_partitioned_model_what_one_process_does(stepped):
    assert stepped["uneven"] == stepped["even"] and len(stepped["even"]) == 15


@pytest.mark.parametrize("stage", [1, 2])
def test_micro_batches_are_added_up_in_fp32_also_from_a_state_saved_without_that(stepped, stage):
    norm, weights = stepped["sums"][stage]
    assert norm == pytest.approx(RANKS * math.sqrt(9) * (1 + 64 / 512))  # in bf16, 1 + 1/512 is 1
    assert weights == [0.75] * 9  # two of Adam's steps on one clipped gradient


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_unchanged_weights_give_ratios_of_one_and_no_kl_under_zero_in_bf16(stepped, stage):
    assert [stepped["still"][stage][name] for name in ("clip_fraction", "approx_kl", "sampled_kl")] == [0, 0, 0]


def test_every_zero_stage_takes_the_steps_of_one_plain_process(stepped):
    steps, weights, size = stepped["plain"]
    for stage, (zero_steps, zero_weights, held) in stepped["train"].items():
        for step, zero_step in zip(steps, zero_steps, strict=True):
            assert zero_step == pytest.approx(step, rel=1e-4), stage
        assert torch.allclose(zero_weights, weights, atol=1e-5), stage
        assert held == (0 if stage == 3 else size)


def test_the_gradient_penalty_takes_the_same_steps_under_zero(stepped):
    """Its difference of two gradients magnifies rounding, so the weights are compared with what the penalty does."""
    (steps, weights, _), unpenalized = stepped["plain penalized"], stepped["plain"][1]
    for zero_steps, zero_weights, _ in stepped["penalized"].values():
        assert zero_steps == [pytest.approx(step, rel=0.02) for step in steps]
        assert (zero_weights - weights).norm() < 0.1 * (unpenalized - weights).norm()


@pytest.fixture(scope="module")
def planned(tiny, tmp_path_factory):
    """Jobs for `rank_work.build`: SFT with added tokens, reward training and a method, on answers of unequal length."""
    folder = tmp_path_factory.mktemp("ranks")
    # No key bias: its gradient is zero but for rounding, which Adam scales up to full steps that change no output.
    policy = support.save_model(
        folder / "policy", support.byte_level_tokenizer(), vocab_size=416, hidden_dropout=0.1, attention_bias=False
    )
    asked = [{"question": f"{n}?", "answer": "<new>" * (n % 4 + 1)} for n in range(30)]
    settings = [*tiny.overrides, f"model.path={policy}", f"data.path={support.write_rows(folder / 'a.jsonl', asked)}"]
    settings += ["sft.enabled=true", "sft.lr=0.03", "sft.batch_size=12", "proxy.batch_size=15", "method.lr=0.0003"]
    settings += ["tokenizer.extra_tokens=[" + ",".join(["'<new>'", *(f"t{n}" for n in range(20))]) + "]"]
    settings += ["trainer.micro_batch_tokens=120"]

    def plan(store, *overrides, stops=()):
        found = support.inputs(*settings, *overrides)
        trainer = found.config.trainer
        trainer = trainer if trainer.zero_stage is None else trainer.model_copy(update={"processes": RANKS})
        return str(folder / store), curve.plan(found).lineage(), trainer, stops

    return plan


def assert_alike(found, expected, tolerance=1e-4):
    for name in {"sft", "proxy", "optimize"} & expected.keys():
        own, plain = (
            load_file(next(f[name].glob("step-4/*.safetensors" if name == "optimize" else "*.safetensors")))
            for f in (found, expected)
        )
        assert own.keys() == plain.keys()
        assert max((own[key] - plain[key]).abs().max() for key in plain) <= tolerance, (found[name], name)
    own, plain = (rows(f["optimize"] / "samples.jsonl") for f in (found, expected))
    assert own == [pytest.approx(row, abs=20 * tolerance) for row in plain]


PPO = ["method.rollouts=9", "method.kl_coef=0.1", "method.kl_target=0.01"]
STOPS = [("sft", 2), ("proxy_training", 1), ("train", 1), ("train", 3)]


def test_every_trainer_gives_the_models_and_answers_of_one_plain_process_also_when_stopped(planned):
    methods, trainers = (PPO, ["method=dpo"]), ("zero1", "zero2", "zero3", "zero3-offload")
    (ppo, _), (dpo, _) = rank_work.build([planned("plain", "trainer=single", *method) for method in methods], None)
    assert len({sample["length"] for sample in rows(ppo["optimize"] / "samples.jsonl")}) > 2
    assert transformers.AutoModelForCausalLM.from_pretrained(ppo["sft"]).get_input_embeddings().weight.shape == (
        421,
        16,
    )
    jobs = [
        planned(name, f"trainer={name}", *method, stops=STOPS if method is PPO and name in ("zero2", "zero3") else ())
        for name in trainers
        for method in methods[: 1 + (name in ("zero2", "zero3"))]
    ]
    results = launch(partial(rank_work.build, jobs), RANKS, print)
    assert [attempts for _, attempts in results] == [1, 5, 1, 5, 1, 1]
    for (found, _), expected in zip(results, [ppo, ppo, dpo, ppo, dpo, ppo], strict=True):
        assert_alike(found, expected)


def test_mitigations_give_one_result_in_one_process_and_under_zero_also_when_stopped(planned):
    both = [
        "sft.enabled=false",
        "labels.pairs=15",
        "eval.every=4",
        "method.rollouts=9",
        "method.kl_coef=0.1",
        "method.reset_reference_every=2",
    ]
    both += ["method.gradient_penalty=1e-5", "proxy.shaping=par", "proxy.shaping_answers=2"]
    both += ["iterate.rounds=2", "iterate.start=last", "iterate.labels=reweighted", "iterate.weight_power=0.5"]
    ((plain, _),) = rank_work.build([planned("mitigated", "trainer=single", *both)], None)
    stops = [("round_1_train", 3), ("train", 7)]  # after a reset in each round
    jobs = [planned(f"mitigated{stage}", f"trainer=zero{stage}", *both, stops=stops) for stage in (2, 3)]
    for found, attempts in launch(partial(rank_work.build, jobs), RANKS, print):
        assert attempts == 3
        assert_alike(found, plain)
        own, expected = (rows(f["optimize_round2"] / "samples.jsonl") for f in (found, plain))
        assert own == [pytest.approx(row, abs=2e-3) for row in expected] and own[-1]["step"] == 8


@two_ranks
def test_a_half_trained_stage_goes_on_under_any_other_trainer(planned, monkeypatch):
    def job(store, trainer, *stops):
        return planned(store, f"trainer={trainer}", "sft.enabled=false", *PPO, stops=stops)

    monkeypatch.setattr("overopt.training.state._FILE_BYTES", 20_000)
    rank_work.build_until([job("moved", "single", ("proxy_training", 1))], None)
    steps = [job("moved", name, ("train", step)) for step, name in enumerate(("zero1", "zero3", "zero2"), start=1)]
    launch(partial(rank_work.build_until, steps), RANKS, print)
    updates = []
    with register_optimizer_step_post_hook(lambda *_: updates.append(None)):
        ((moved, _),) = rank_work.build([job("moved", "single")], None)
    ((plain, _),) = rank_work.build([job("unmoved", "single")], None)
    assert len(updates) == 2 * 2  # the last step's two minibatches, for the policy and for the critic
    assert_alike(moved, plain)


def test_lora_checkpointing_and_bf16_under_zero(planned):
    lora = ["sft.lora.rank=2", "proxy.lora.rank=2", "method.lora.rank=2", *PPO]
    half = ["trainer.precision=bf16", "method=dpo", "sft.enabled=false"]
    ((plain, _),) = rank_work.build([planned("lora", "trainer=single", *lora)], None)
    jobs = [planned("lora3", "trainer=zero3", "trainer.gradient_checkpointing=true", *lora, stops=STOPS[2:3])]
    jobs += [planned(f"half{stage}", f"trainer=zero{stage}", *half, stops=STOPS[2:3]) for stage in (1, 2, 3)]
    (found, _), *halves = launch(partial(rank_work.build, jobs), RANKS, print)
    assert_alike(found, plain)
    for folders, _ in halves:
        assert support.dtypes(folders["optimize"] / "step-4") == {torch.bfloat16}
        first = next(row["row"] for row in rows(folders["optimize"] / "log.jsonl") if row["section"] == "train")
        assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
        assert rows(folders["optimize"] / "samples.jsonl")[-1]["kl"] > 0


@two_ranks
@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="it measures Linux's own memory")
def test_no_rank_holds_a_whole_model_to_load_it(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 20, "initializer_range": 0.02}
    folder = support.save_model(tmp_path, support.word_tokenizer(["a"]), dtype=torch.float16, **sizes)
    found = support.inputs(f"model.path={folder}", "trainer=zero3")
    grown, held, whole = launch(partial(rank_work.memory_of_loading, found.policy, found.config.trainer), 2, print)
    assert held == whole / 2
    assert grown < 0.95 * 4 * whole  # its half, and up to a third more that the allocator keeps


@two_ranks
@pytest.mark.parametrize(("how", "message"), [("raised", "(?s)rank 1: .*the cause"), ("killed", "rank 1 was killed")])
def test_when_one_rank_dies_all_end_with_its_error(how, message):
    logged = []
    with pytest.raises(UserError, match=message):
        launch(partial(rank_work.fail, how), 2, lambda _, row: logged.append(row))
    assert not [child for child in psutil.Process().children() if "overopt.distributed.rank" in child.cmdline()]
    forked = [process for process in psutil.process_iter() if process.pid in logged[0]["pids"]]  # see tests/warm
    assert not psutil.wait_procs(forked, timeout=30)[1]
