"""Real DeepSpeed ranks: on the CPU here, and on GPUs where there are two."""

import os
from functools import partial

import psutil
import pytest
import rank_work
import support
import torch
import transformers
from support import command, rows

from overopt.errors import UserError
from overopt.pipeline.launch import launch, settle

two_ranks = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs, or none")


@pytest.fixture(autouse=True)
def ranks_find_the_tests(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(support.ROOT / "tests"), prepend=os.pathsep)


@pytest.mark.parametrize(
    ("overrides", "gpus", "expected"),
    [
        ([], 0, (None, 1)),
        ([], 4, (2, 4)),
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


@two_ranks
def test_every_zero_stage_takes_the_steps_of_one_plain_process(tiny):
    found = support.inputs(*tiny.overrides, "trainer.micro_batch_tokens=12")
    work = partial(rank_work.train, found.policy, found.config.trainer)
    steps, weights, size = work([None], None)[None]
    for stage, (zero_steps, zero_weights, held) in launch(partial(work, [1, 2, 3]), 2, print).items():
        for step, zero_step in zip(steps, zero_steps, strict=True):
            assert zero_step == pytest.approx(step, rel=1e-4), stage
        assert torch.allclose(zero_weights, weights, atol=1e-5), stage
        assert held == (0 if stage == 3 else size)


@two_ranks
def test_a_sweep_over_trainers_draws_one_curve_with_added_tokens(tiny, tmp_path):
    data = support.write_rows(
        tmp_path / "a.jsonl", [{"question": f"{n}?", "answer": "<new>" * (n % 4 + 1)} for n in range(30)]
    )
    settings = [f"data.path={data}", "sft.enabled=true", "sft.lr=0.02", "method.rollouts=9", "method.lr=0.001"]
    tokens = "tokenizer.extra_tokens=[" + ",".join(["'<new>'", *(f"t{n}" for n in range(20))]) + "]"
    settings += [*tiny.overrides, tokens, "wandb.mode=disabled"]
    plain = support.perform(tmp_path / "plain", *settings, "trainer=single", f"store={tmp_path / 'store'}")
    sweep = [
        "-m",
        "trainer=zero2,zero3",
        "trainer.processes=2",
        "store=store${trainer.zero_stage}",
        "hydra.sweep.dir=s",
    ]
    output = command(tmp_path, *sweep, *settings).stdout
    assert len({sample["length"] for sample in rows(plain / "samples.jsonl")}) > 2
    for job, stage in enumerate((2, 3)):
        assert f"DeepSpeed ZeRO-{stage}, ranks: 2" in output
        folder = tmp_path / "s" / str(job)
        assert not any(support.reused(folder).values())
        assert [row["answer"] for row in rows(folder / "samples.jsonl")] == [
            r["answer"] for r in rows(plain / "samples.jsonl")
        ]
        for row, expected in zip(rows(folder / "curve.jsonl"), rows(plain / "curve.jsonl"), strict=True):
            assert row == pytest.approx(expected, abs=2e-3)
        saved = transformers.AutoModelForCausalLM.from_pretrained(next(tmp_path.glob(f"store{stage}/sft-*")))
        assert saved.get_input_embeddings().weight.shape == (421, 16)


@two_ranks
@pytest.mark.parametrize(("how", "message"), [("raised", "(?s)rank 1: .*the cause"), ("killed", "rank 1 was killed")])
def test_when_one_rank_dies_all_end_with_its_error(how, message):
    logged = []
    with pytest.raises(UserError, match=message):
        launch(partial(rank_work.fail, how), 2, lambda _, row: logged.append(row))
    assert not any(map(psutil.pid_exists, logged[0]["pids"]))
