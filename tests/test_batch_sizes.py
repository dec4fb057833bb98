"""Defaults that fit the machine. The GPUs here are only answers to torch's queries."""

import json
from types import SimpleNamespace

import psutil
import pytest
import support
import torch
from support import document

from overopt.base import ranks
from overopt.base.errors import UserError
from overopt.base.halving import ROWS, TOKENS
from overopt.models.roles import policy_role
from overopt.runs import batch_sizes, execute, precision
from overopt.runs.memory import Load, Shape, available
from overopt.store.store import Store
from overopt.tasks import curve
from overopt.training.settings import Trainer

GB = 10**9
QWEN = Shape(1_543_714_304, layers=28, hidden=1536, inner=8960, keys=256, vocabulary=151_936)  # Qwen2.5-1.5B


@pytest.fixture
def machine(monkeypatch):
    def fake(gpus, free, total=None):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free * GB, (total or free) * GB))
        if not gpus:
            memory = SimpleNamespace(available=free * GB, total=(total or free) * GB)
            monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)

    return fake


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Its config, with weights that no estimate reads."""
    folder = support.save_model(tmp_path_factory.mktemp("qwen"), support.byte_level_tokenizer(), "llama")
    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151_936}
    sizes |= {"num_attention_heads": 12, "num_key_value_heads": 2, "head_dim": 128, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(document(folder / "config.json") | sizes))
    return policy_role(str(folder))


# With its reference, in bf16, Qwen holds 0.9 GB + 22 bytes a parameter = 34.9 GB. A token of a pass keeps
# 28 * 2 * (16 * 1536 + 4 * 8960) bytes = 3.38 MB, beside 0.8 GB of logits. A row of 1,024 tokens takes
# 1024 * 28 * 2 * 256 * 2 bytes of cache and 1.8 MB of logits = 31.2 MB.
@pytest.mark.parametrize(
    ("gpus", "free", "given", "tokens", "rows"),
    [
        (1, 140, {}, 16384, 512),  # 77 GB to spare
        (1, 80, {}, 8192, 512),  # 29.1 GB
        (1, 56, {}, 2048, 256),  # 9.9 GB
        (1, 56, {"gradient_checkpointing": True}, 16384, 256),
        (1, 56, {TOKENS: 50_000, ROWS: "auto"}, 50_000, 256),
        (1, 140, {TOKENS: 2048, ROWS: 128}, 2048, 128),
        (1, 24, {}, 1024, 32),  # it won't fit: one row in a pass, and a twentieth of the memory for sampling
        (0, 1000, {}, 2048, 128),
        (0, 48, {}, 1024, 64),  # 3.5 GB
    ],
)
def test_the_sizes_follow_the_free_memory(machine, gpus, free, given, tokens, rows):
    machine(gpus, free, total=1000)
    trainer, load = Trainer(precision="bf16", **given), Load(QWEN, (QWEN,), 1024, samples=True, trains=True)
    assert batch_sizes.fitting(load, trainer, available(trainer)) == {TOKENS: tokens, ROWS: rows}


@pytest.mark.slow
def test_the_default_trainer_reads_grouped_key_heads_from_the_config(machine, qwen):
    machine(1, 56)
    found = batch_sizes.default_trainer(Trainer(precision="bf16"), qwen, [qwen], length=1024, samples=True, trains=True)
    assert (found.zero_stage, found.micro_batch_tokens, found.sampling_batch_size) == (None, 2048, 256)


def test_jobs_and_ranks_share_the_memory(machine):
    machine(1, free=70, total=80)
    assert [available(Trainer(processes=2), jobs) for jobs in (1, 4)] == [70 * GB, 20 * GB]
    machine(0, free=70, total=80)
    assert [available(Trainer(processes=2), jobs) for jobs in (1, 4)] == [35 * GB, 10 * GB]


def test_all_ranks_take_the_smallest_sizes(tiny, machine, monkeypatch):
    found = support.inputs(*tiny.overrides)
    stage = curve.plan(found)
    machine(2, 80)
    monkeypatch.setattr(ranks, "gather", lambda own: [own, {TOKENS: 64, ROWS: 4096}])
    assert batch_sizes.for_stage(found.config, 1, stage, found.config.trainer) == {TOKENS: 64, ROWS: 512}


def test_a_model_without_an_estimate_gets_the_plain_sizes(tiny, monkeypatch):
    found = support.inputs(*tiny.overrides)
    monkeypatch.setattr(Shape, "of", lambda role: 1 / 0)
    assert batch_sizes.for_stage(found.config, 1, curve.plan(found), found.config.trainer) == {TOKENS: 2048, ROWS: 128}


@pytest.mark.parametrize(
    ("given", "is_released", "expected"),
    [({}, False, (512, 32)), ({ROWS: 4}, False, (512, 4)), ({}, True, (2048, 128))],
)
def test_a_resumed_stage_keeps_its_sizes(tmp_path, given, is_released, expected):
    def body(job):
        if not job.resume.facts:
            job.resume.reached({"step": 1}.copy)
            raise KeyboardInterrupt
        return {"used": [job.trainer.micro_batch_tokens, job.trainer.sampling_batch_size]}

    stage, store = support.MadeUp("made", body), Store(tmp_path)
    stage.needs_models = True
    (tmp_path / ".jobs").mkdir()
    with pytest.raises(KeyboardInterrupt):
        store.build([stage], Trainer(save_every=0), print, lambda *_: {TOKENS: 512, ROWS: 32})
    if is_released:
        (state,) = tmp_path.glob(".building/*/.states/1/state.json")
        released = document(state) | {"format": 1}
        state.write_text(json.dumps({key: each for key, each in released.items() if key != "batch_sizes"}))
    (build,) = store.build([stage], Trainer(**given), print, lambda *_: {TOKENS: 8192, ROWS: 256})
    assert tuple(build.facts["used"]) == expected == (build.facts["trainer"][TOKENS], build.facts["trainer"][ROWS])


@pytest.mark.parametrize(("layout", "zero_stage"), [("one plain process", None), ("ZeRO-2 on 1 ranks", 2)])
def test_one_gpu_launches_nothing_unless_zero_began_the_stage(tmp_path, machine, monkeypatch, layout, zero_stage):
    stage, config = support.MadeUp("made", None), support.inputs().config
    stage.needs_models = True
    state = tmp_path / f".building/made-{stage.key({'precision': 'fp32'})}/.states/1"
    state.mkdir(parents=True)
    (state / "state.json").write_text(json.dumps({"layout": layout}))
    machine(1, 80)
    monkeypatch.setattr(torch.cuda, "mem_get_info", None)  # it would start CUDA
    seen, built = [], [SimpleNamespace(facts={})]
    monkeypatch.setattr(Store, "build", lambda _, stages, trainer, log, fit: seen.append(trainer.zero_stage) or built)
    monkeypatch.setattr(execute, "launch", lambda work, processes, log, _: seen.append("launched") or work(log))
    execute._execute(stage, Store(tmp_path), config, print)
    assert seen == (["launched", 2] if zero_stage else [None])


@pytest.mark.skipif(torch.cuda.is_available(), reason="these are the choices for a CPU")
def test_what_is_chosen_is_shown_and_recorded(overopt, caplog, capsys):
    caplog.set_level("INFO", "overopt")
    settings = ["method=bon", "trainer.precision=auto", "trainer.sampling_batch_size=24"]
    overopt(*settings, "dry_run=true")
    assert "GB per rank  micro_batch_tokens=2048  sampling_batch_size=24\n" in capsys.readouterr().out
    summary = document(overopt(*settings) / "summary.json")
    assert "pool: using trainer.micro_batch_tokens=2048\n" in caplog.text
    assert "trainer.precision=fp32, since there is no GPU" in caplog.text
    used = {stage["name"]: stage.get("trainer") for stage in summary["stages"]}
    plain = {"zero_stage": None, "processes": 1, "precision": "fp32", TOKENS: 2048}
    assert (used["pool"], used["proxy"], used["labels"]) == (plain | {ROWS: 24}, plain, None)
    assert [summary["settings"]["trainer"][key] for key in ("precision", TOKENS, ROWS)] == ["fp32", "auto", 24]
    assert all(support.reused(overopt("method=bon")).values())


@pytest.mark.parametrize(
    ("gpus", "capability", "pythia", "expected"),
    [
        (1, 8, None, "bf16"),
        (0, 9, None, "fp32"),
        (1, 7, None, "fp32"),
        (1, 9, "model.path={}", "fp32"),
        (1, 9, "gold.model.path={}", "fp32"),
        (1, 9, "proxy.members=[{}]", "fp32"),
    ],
)
def test_chat_takes_bf16_where_it_is_right(tiny, qwen, machine, monkeypatch, gpus, capability, pythia, expected):
    models = [f"model.path={qwen.model.path}", f"gold.model.path={tiny.gold}"]
    config = support.inputs("experiment=chat", *models, *[pythia.format(tiny.policy)] if pythia else []).config
    machine(gpus, 80)
    monkeypatch.setattr(precision, "_oldest_gpu", lambda: capability)
    assert config.trainer.is_auto("precision")
    assert precision.with_precision(config).trainer.precision == expected


def test_a_given_precision_is_not_decided_again():
    assert not support.inputs("experiment=chat", "trainer.precision=fp32").config.trainer.is_auto("precision")
    assert not support.inputs().config.trainer.is_auto("precision")


def test_another_process_asks_the_gpus_what_they_can_do(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    cards = (
        "class cuda:\n    device_count = lambda: 3\n    get_device_capability = [(9, 0), (7, 5), (8, 0)].__getitem__"
    )
    (tmp_path / "torch.py").write_text(cards)
    assert precision._oldest_gpu() == 7
    (tmp_path / "torch.py").write_text("raise RuntimeError('the driver is too old')")
    with pytest.raises(UserError, match="the driver is too old\nSet it to fp32 or bf16"):
        precision._oldest_gpu()
