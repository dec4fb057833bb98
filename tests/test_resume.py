"""Runs that are killed, stopped or short of disk, and then repeated."""

import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import support
import torch
from support import document, rows, wandb_records, weights

from overopt.base.errors import UserError, release_frames
from overopt.generation.generator import Generator
from overopt.models.policy import Policy
from overopt.models.reward_model import RewardModel
from overopt.models.slots import Slots
from overopt.scorers.ensemble import Ensemble
from overopt.stages import answers
from overopt.store.resume import Resume
from overopt.training.engine import PlainEngine

pytestmark = pytest.mark.slow

SETTINGS = ["method.steps=12", "method.lr=0.003", "method.kl_coef=0.1", "method.kl_target=0.1", "trainer.save_every=0"]
MITIGATED = ["method.kl_coef=0.1", "method.reset_reference_every=1", "method.gradient_penalty=0.01", "method.lr=0.003"]
MITIGATED += ["proxy.shaping=logsigmoid", "proxy.shaping_answers=2"]


def assert_same(run, straight):
    for name in ("curve.jsonl", "samples.jsonl", "training.jsonl"):
        if (straight / name).exists():
            assert rows(run / name) == rows(straight / name)
    assert {path.name: weights(path) for path in run.glob("policy/*")} == {
        path.name: weights(path) for path in straight.glob("policy/*")
    }
    own, expected = ([stage.get("counts") for stage in document(f / "summary.json")["stages"]] for f in (run, straight))
    assert own == expected


def stop_at_every(monkeypatch, every):
    """Sends SIGTERM before every n-th place to go on from, and counts those places."""
    reached, seen = Resume.reached, []

    def counted(self, *arguments):
        seen.append(None)
        if len(seen) % every == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        return reached(self, *arguments)

    monkeypatch.setattr(Resume, "reached", counted)
    return seen


@pytest.fixture
def stopping(monkeypatch):
    return partial(stop_at_every, monkeypatch)


def until_done(overopt, *overrides):
    for _ in range(99):
        try:
            return overopt(*overrides)
        except KeyboardInterrupt:
            pass
    raise AssertionError("it makes no progress")


@pytest.mark.parametrize(
    "settings",
    [
        [*SETTINGS[:-1], "gold.when=after"],
        ["method=dpo", "method.lr=0.003", "trainer.precision=bf16", "method.lora.rank=2"],
        ["method=regularized-bon"],
        [*MITIGATED, "iterate.rounds=2", "iterate.start=last"],
    ],
    ids=["ppo", "dpo", "pool", "mitigated"],
)
def test_sigterm_in_any_stage_repeats_no_work_and_changes_no_number(overopt, tmp_path, monkeypatch, stopping, settings):
    monkeypatch.setattr(answers, "_PART", 40)
    seen = stopping(10**9)
    straight, places = overopt(*settings, f"store={tmp_path / 'straight'}"), len(seen)
    seen = stopping(2 if "method=regularized-bon" in settings else 4)
    assert_same(run := until_done(overopt, *settings), straight)
    resumed, plain = (
        [s.get("seconds_before", 0) for s in document(f / "summary.json")["stages"]] for f in (run, straight)
    )
    assert max(resumed) > 0 == max(plain)
    assert len(seen) == places >= 10


@pytest.fixture
def sampled(monkeypatch):
    """How many answers each call of the sampler drew."""
    counts, sample = [], Generator.sample

    def counted(self, policy, requests):
        counts.append(sum(request.count for request in requests))
        return sample(self, policy, requests)

    monkeypatch.setattr(Generator, "sample", counted)
    return counts


@pytest.fixture
def ready(tiny, tmp_path):
    """Settings under which only `optimize` is built, by method."""
    for step in (1, 2):
        shutil.copytree(tiny.policy, tmp_path / f"saved/checkpoint-{step}")
    proxy = [f"proxy.model.path={tiny.gold}", "template@proxy.template=pair"]
    return {
        "grpo": [*proxy, "method=grpo", "method.steps=2"],
        "checkpoints": [*proxy, "method=checkpoints", f"method.path={tmp_path / 'saved'}"],
    }


@pytest.mark.parametrize(
    ("method", "overrides", "expected"),
    [
        ("grpo", [], [256, 14, 16, 16, 14]),
        ("grpo", ["proxy.normalize=false"], [14, 16, 16, 14]),
        ("checkpoints", [], [14, 14, 14]),
    ],
)
def test_answers_are_sampled_to_normalize_with_only_where_that_is_used(
    overopt, ready, sampled, capsys, method, overrides, expected
):
    overopt(*ready[method], *overrides)
    assert sampled == expected
    set_up = capsys.readouterr().err.partition(f"{method}: ")[0]  # what is shown before the bar of steps
    assert all(f"{count}/{count}" in set_up for count in {256, 14} & set(expected))
    assert "scoring with gold" in set_up


@pytest.mark.parametrize(("method", "is_saved"), [("grpo", True), ("checkpoints", True), ("checkpoints", False)])
def test_a_resumed_run_keeps_the_proxys_normalization_or_finds_it_again_if_none_was_saved(
    overopt, tmp_path, monkeypatch, stopping, ready, sampled, method, is_saved
):
    settings = [*ready[method], "proxy.length_penalty=0.5"]  # which is in units of the proxy's spread
    straight = overopt(*settings, f"store={tmp_path / 'straight'}")
    sampled.clear()
    if not is_saved:
        monkeypatch.setattr(Ensemble, "state", lambda _: {})
    stopping(1)
    assert_same(until_done(overopt, *settings), straight)
    assert sampled.count(256) == (1 if is_saved else 3)


@pytest.fixture(scope="module")
def straight(tiny, tmp_path_factory):
    """A run with `SETTINGS` that nothing disturbed."""
    return support.runner(tiny, tmp_path_factory.mktemp("straight"))(*SETTINGS)


@pytest.fixture(scope="module")
def stopped_store(tiny, tmp_path_factory, straight):
    """The store of that run, had it got SIGTERM in its eleventh step."""
    folder = tmp_path_factory.mktemp("stopped")
    shutil.copytree(straight.parent / "store", folder / "store", ignore=shutil.ignore_patterns("optimize-*"))
    with pytest.MonkeyPatch.context() as patch:
        stop_at_every(patch, 11)
        with pytest.raises(KeyboardInterrupt):
            support.runner(tiny, folder)(*SETTINGS)
    return folder / "store"


def test_sigkill_at_any_moment_leaves_the_curve_as_it_was_and_links_the_wandb_runs(straight, tiny, tmp_path):
    command = [sys.executable, "-m", "overopt", *tiny.overrides, *SETTINGS, "store=store"]
    for attempt, sign in enumerate(
        ["proxy-*/.states/1", "optimize-*/.states/[3-9]/trained-0.safetensors", "optimize-*/.states/1?"]
    ):
        arguments = [*command, f"hydra.run.dir=killed{attempt}"]
        with subprocess.Popen(arguments, cwd=tmp_path, env=support.environment(), stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not list(tmp_path.glob(f"store/.building/{sign}")):
                time.sleep(0.002)
            process.kill()
        assert not list(tmp_path.glob("store/optimize-*"))
    assert "going on from" in support.command(tmp_path, *command[3:], "hydra.run.dir=last").stdout
    assert_same(tmp_path / "last", straight)
    assert not [*tmp_path.glob("store/.building/*"), *tmp_path.glob("store/*/.states")]
    records = wandb_records(tmp_path / "last")
    history = [record["history"]["item"] for record in records if record["type"] == "history"]
    assert [item["train/step"] for item in history if "train/step" in item] == list(range(1, 13))
    (earlier,) = tmp_path.glob("killed2/wandb/offline-run-*")
    assert {"continues": earlier.name.rpartition("-")[2]} in [
        r["config"]["update"] for r in records if r["type"] == "config"
    ]


@pytest.mark.parametrize(
    "damaged", ["11/trained-0.safetensors", "11/state.json", "*/trained-0.safetensors", "../samples.jsonl"]
)
def test_a_truncated_state_falls_back(overopt, tmp_path, straight, stopped_store, stopping, damaged):
    shutil.copytree(stopped_store, tmp_path / "store")
    stopping(11)
    files = list(next(tmp_path.glob("store/.building/optimize-*/.states")).glob(damaged))
    assert files
    for file in files:
        os.truncate(file, file.stat().st_size // 2)
    assert_same(until_done(overopt, *SETTINGS), straight)


@pytest.mark.parametrize("damaged", [".states/2/weights", ".states/2/state.json", "samples.jsonl"])
def test_a_state_with_a_changed_digit_falls_back(tmp_path, damaged):
    resume = Resume(tmp_path, support.inputs("trainer.save_every=0").config.trainer)
    for step in (1, 2):
        (tmp_path / "samples.jsonl").write_text("0\n" + "777\n" * (step - 1))
        engine = SimpleNamespace(save=lambda folder: (folder / "weights").write_text("777"))
        resume.reached({"step": step, "kl_coef": 777}.copy, engine)
    (tmp_path / "samples.jsonl").write_text("0\n777\nlater\n")
    assert Resume(tmp_path, resume._trainer).facts["step"] == 2
    (tmp_path / damaged).write_text((tmp_path / damaged).read_text().replace("777", "778"))
    assert Resume(tmp_path, resume._trainer).facts["step"] == 1


def test_a_state_outlives_the_best_policy_that_it_knew(tmp_path):
    trainer = support.inputs("trainer=single", "trainer.save_every=0").config.trainer
    resume = Resume(tmp_path, trainer)
    for step in range(1, 5):  # each is the best so far, and the run is killed before it saves the last
        (tmp_path / f"step-{step}").mkdir()
        (tmp_path / f"step-{step}/weights").write_text(str(step))
        resume.discard(tmp_path / f"step-{step - 1}")
        if step < 4:
            resume.reached({"step": step}.copy)
    for step in (3, 2):
        assert Resume(tmp_path, trainer).facts == {"step": step}
        assert [path.read_text() for path in tmp_path.glob("step-*/weights")] == [str(step)]
        (tmp_path / f".states/{step}/state.json").write_text("{")


def test_another_precision_reuses_nothing(overopt):
    overopt("method=bon")
    assert not any(support.reused(overopt("method=bon", "trainer.precision=bf16")).values())


def test_a_kept_error_lets_go_of_the_models():
    def job(model):
        try:
            raise MemoryError
        except MemoryError as error:
            raise UserError("out of memory") from error

    models = [torch.nn.Linear(1, 1)]
    alive = weakref.ref(models[0])
    with pytest.raises(UserError) as kept:
        job(models.pop())
    assert alive()
    release_frames(kept.value)
    assert not alive()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 1, "layout": "ZeRO-2 on 2 ranks"}, "begun by ZeRO-2 on 2 ranks"), ({"format": 3}, "newer")],
)
def test_a_state_that_this_trainer_cant_read_is_kept_and_explained(overopt, tmp_path, stopped_store, change, message):
    shutil.copytree(stopped_store, tmp_path / "store")
    (file,) = tmp_path.glob("store/.building/optimize-*/.states/11/state.json")
    file.write_text(json.dumps(document(file) | change))
    with pytest.raises(UserError, match=message):
        overopt(*SETTINGS)
    assert list(tmp_path.glob("store/.building/optimize-*/.states/11/state.json"))


@pytest.mark.parametrize("room", [3_000, 30_000, 150_000])  # for answers, for a model, for a state
def test_a_full_disk_is_named_and_spoils_nothing(overopt, tmp_path, capsys, room):
    settings = ["trainer.save_every=0", "method.steps=2"] if room > 100_000 else ["method.steps=2"]
    straight = overopt(*settings, f"store={tmp_path / 'straight'}")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(UserError, match="disk is full"):
            overopt(*settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(overopt(*settings), straight)


def test_running_out_of_memory_names_the_settings(overopt, monkeypatch):
    monkeypatch.setattr(Policy, "tempered", lambda _, logits: logits.new_empty(2**50))
    with pytest.raises(UserError, match=r"samples: out of memory.*trainer\.sampling_batch_size"):
        overopt()


def test_batches_that_run_out_of_memory_are_halved_and_change_only_the_rounding(
    overopt, ready, tmp_path, monkeypatch, caplog
):
    def refusing(kind, name, is_too_large):
        own = getattr(kind, name)

        def limited(self, *given):
            if is_too_large(self, *given):
                torch.empty(2**50)
            return own(self, *given)

        monkeypatch.setattr(kind, name, limited)

    settings = [*ready["grpo"][:2], "method.kl_coef=0.1", "method.lr=0.0003"]
    straight, backward_passes = overopt(*settings, f"store={tmp_path / 'straight'}"), itertools.count()
    refusing(Slots, "run", lambda slots, *_: slots.count > 40)
    refusing(RewardModel, "forward", lambda _, rows: len(rows) > 20)
    refusing(Policy, "read", lambda _, rows, __: len(rows) > 7)
    # The third of a step's passes, when the policy and the critic have a part of their gradients already.
    refusing(
        PlainEngine, "backward", lambda engine, _: isinstance(engine._model, Policy) and next(backward_passes) == 2
    )
    caplog.set_level("INFO", "overopt")
    run = overopt(*settings)
    assert "Going on with trainer.sampling_batch_size=32." in caplog.text
    assert "Going on with trainer.micro_batch_tokens=" in caplog.text
    for name in ("curve.jsonl", "training.jsonl"):
        for row, wanted in zip(rows(run / name), rows(straight / name), strict=True):
            # This gold reads some unlike texts as one, and rounding breaks such ties.
            blanks = dict.fromkeys(["win_rate", "win_rate_se"], 0)
            assert row | blanks == pytest.approx(wanted | blanks, abs=2e-4)


def test_bf16_keeps_steps_that_are_too_small_for_it():
    layer = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    torch.nn.init.ones_(layer.weight)
    engine = PlainEngine(layer, [{"params": [layer.weight], "lr": 1e-3}], 1.0)
    for _ in range(125):  # each is a quarter of the gap below 1
        engine.backward(engine.forward(torch.ones(1, dtype=torch.bfloat16)).sum())
        engine.step(1)
    assert layer.weight.item() == 0.875
