"""Ranks that never come, fail or freeze, and jobs that are preempted."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
import support
import torch
from support import rows
from test_launching import deepspeed_ranks, finished, free_port, slurm_tasks, torchrun_nodes

from overopt.base.errors import UserError
from overopt.distributed.requeue import may_return
from overopt.distributed.waits import Waits

two_ranks = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs, or none")
PSEUDO_TERMINAL = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_JOB_ID": "7"}
REWARDS = """
import os, pathlib, signal

def fails_on_rank_1(prompts, answers):
    if os.environ["RANK"] == "1":
        raise ValueError("this node has no licence")
    return [len(answer) for answer in answers]

def preempted(prompts, answers):
    with open("calls", "a") as calls:
        calls.write(".")
        if calls.tell() == 3 and "SUBMITIT_EXECUTOR" in os.environ:
            os.kill(os.getpid(), signal.SIGTERM)
    return [len(answer) for answer in answers]
"""
# The fates of ranks 0 and 1, the rank that is left to tell, and what it says.
CASES = [
    ("sums", "fails", 0, "error: rank 1: ValueError: a bug"),
    ("plans", "refuses", 0, "error: rank 1 could not start: no such file"),
    ("sums", "rank-SIGKILL", 0, "error: rank 1 was killed by signal 9"),
    ("sums", "rank-SIGSTOP", 0, "error: rank 1 has been frozen"),
    ("sums", "node-SIGKILL", 0, "error: rank 1 gave no sign of life"),
    ("sums", "node-SIGSTOP", 0, "error: rank 1 gave no sign of life"),
    ("node-SIGKILL", "sums", 1, "error: rank 0 is gone"),
    ("node-SIGSTOP", "sums", 1, "error: rank 0 gave no sign of life"),
    ("slow", "waits", 1, "rank 1: waiting for rank 0, still at work"),
]


@pytest.mark.slow
@pytest.mark.skipif("WARM_SERVERS" not in os.environ, reason="its many processes would each import torch")
def test_a_rank_ends_with_the_cause_if_its_peer_fails_dies_or_freezes_but_not_if_it_is_slow(tmp_path):
    """All cases at once, since they mostly wait."""
    path = os.pathsep.join([str(support.ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    with ExitStack() as undo:
        started = {}
        for number, (*fates, _, _) in enumerate(CASES):
            (folder := tmp_path / str(number)).mkdir()
            logs = [undo.enter_context((folder / f"{rank}.log").open("w")) for rank in (0, 1)]
            for rank, (_, more) in enumerate((slurm_tasks if number % 2 else deepspeed_ranks)(free_port())):
                start = [sys.executable, "-m", "node", str(folder), "3", fates[rank]]
                environment = support.environment(PYTHONPATH=path, **more)
                started[number, rank] = subprocess.Popen(start, env=environment, stderr=logs[rank])
                undo.callback(started[number, rank].wait)
                undo.callback(started[number, rank].kill)
        for number, (*fates, rank, expected) in enumerate(CASES):
            code, said = started[number, rank].wait(300), (tmp_path / f"{number}/{rank}.log").read_text()
            assert expected in said, fates
            assert code == expected.startswith("error"), said
            assert not re.search("Traceback|frame #", said), said


@pytest.mark.slow
@pytest.mark.parametrize("stop", [None, signal.SIGTERM])
def test_the_one_process_of_an_srun_shell_says_whom_it_waits_for_and_gives_up_or_obeys_sigterm(tmp_path, stop):
    start = [sys.executable, "-m", "overopt", f"trainer.patience={3 if stop else 0.02}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(start, cwd=tmp_path, env=support.environment(**PSEUDO_TERMINAL), **pipes) as process:
        assert "rank 0 of 4 is waiting for ranks 1, 2, 3 to join" in process.stdout.readline()
        if stop:
            process.send_signal(stop)
        ((_, said),) = finished([process], timeout=120)
    assert process.returncode == (130 if stop else 1)
    assert stop or re.search(r"(?s)error: rank 0 of 4 gave up after 0.1 s.*env -u SLURM_STEP_NUM_TASKS", said)
    assert "Traceback" not in said


@pytest.mark.slow
@two_ranks
def test_when_one_of_two_torchrun_nodes_fails_the_other_ends_with_its_error(tiny, tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    settings = [*tiny.overrides, "proxy._target_=rewards.py:fails_on_rank_1", "method=bon", "wandb.mode=disabled"]
    started = [
        subprocess.Popen([*start, *settings], cwd=tmp_path, stderr=subprocess.PIPE, text=True)
        for start, _ in torchrun_nodes(free_port())
    ]
    said = [errors.partition("Traceback")[0] for _, errors in finished(started, timeout=300)]  # torchrun adds its own
    assert [process.returncode for process in started] == [1, 1]
    assert all(re.search("error: rank .*this node has no licence", each) for each in said), said


def test_ranks_that_never_connect_give_up_and_ranks_that_have_do_not(tmp_path):
    waits = Waits(tmp_path, [0], patience=1, tick=1)
    for counts in ({0: 1, 1: 0}, {0: 7, 1: 7}):
        waits.counts = {0: counts[0]}
        for _ in range(100):
            waits.look_at_all(counts)
    waits.counts = {0: 1}
    with pytest.raises(UserError, match="NCCL_SOCKET_IFNAME"):
        for _ in range(100):
            waits.look_at_all({0: 1, 1: 1})


@pytest.mark.slow
def test_sigterm_under_submitit_saves_and_requeues(overopt, tiny, tmp_path, monkeypatch):
    (tmp_path / "rewards.py").write_text(REWARDS)
    settings = [f"proxy._target_={tmp_path}/rewards.py:preempted", "wandb.mode=disabled", "trainer=single"]
    sweep = ["-m", "hydra/launcher=slurm-local", "hydra.sweep.dir=s"]
    support.command(tmp_path, *sweep, *tiny.overrides, *settings)
    assert (tmp_path / "s/0/overopt.log").read_text().count("going on from its saved state") == 1
    monkeypatch.chdir(tmp_path)
    assert rows(tmp_path / "s/0/curve.jsonl") == rows(overopt(*settings) / "curve.jsonl")


@pytest.mark.parametrize(
    ("described", "expected"),
    [
        ("JobState=RUNNING Reason=None EndTime=900 PreemptTime=None", True),
        ("JobState=COMPLETING Reason=TimeLimit EndTime=100 PreemptTime=None", True),
        ("JobState=COMPLETING Reason=None EndTime=100 PreemptTime=100", True),
        ("JobState=COMPLETING Reason=None EndTime=100 PreemptTime=None", False),
        ("JobState=COMPLETING Reason=None EndTime=130 PreemptTime=100", False),
    ],
)
def test_a_job_that_its_user_cancelled_is_not_requeued(described, expected):
    assert may_return(f"JobId=7 JobName=overopt\n   {described}\n") == expected
