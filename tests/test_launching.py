"""Other launchers' ranks, parallel sweeps, and the studies."""

import re
import socket
import subprocess
import sys
import time

import psutil
import pytest
import support
import torch
import yaml
from support import ROOT, command, document, reused, rows

from overopt import cli
from overopt.distributed.places import share_of
from overopt.store.drafts import DRAFTS
from overopt.store.resume import STATES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs, or none"),
]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
FATES = """
import os, pathlib

def reward(prompts, answers, fate):
    if fate == "killed":
        os.kill(os.getpid(), 9)
    pathlib.Path(f"{os.getpid()}.pid").touch()
    return [len(answer) for answer in answers]
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def finished(started, timeout):
    """Each process's output and errors. None is left running."""
    try:
        return [process.communicate(timeout=timeout) for process in started]
    finally:
        for process in started:
            process.kill()


def torchrun_nodes(port):
    meeting = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [([*TORCHRUN, *meeting, f"--node-rank={node}", "-m", "overopt"], {}) for node in (0, 1)]


def deepspeed_ranks(port):
    """As its launcher starts each: it counts devices, and finds only one where there is no GPU."""
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return [
        ([sys.executable, "-m", "overopt", f"--local_rank={rank}"], shared | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]


def slurm_tasks(_):
    shared = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
    return [([sys.executable, "-m", "overopt"], shared | {"SLURM_PROCID": n, "SLURM_LOCALID": n}) for n in "01"]


@pytest.mark.parametrize("launcher", [torchrun_nodes, deepspeed_ranks, slurm_tasks])
def test_joined_ranks_draw_the_plain_curve_into_one_folder_and_one_wandb_run(overopt, tiny, tmp_path, launcher):
    plain, work = overopt(), tmp_path / "work"
    work.mkdir()
    started = [
        subprocess.Popen(
            [*start, *tiny.overrides], cwd=work, env=support.environment(**more), stdout=subprocess.PIPE, text=True
        )
        for start, more in launcher(free_port())
    ]
    said = [output for output, _ in finished(started, timeout=600)]
    assert [process.returncode for process in started] == [0, 0]
    assert "ZeRO-2, ranks: 2" in said[0]
    assert "Verdict" not in said[1]
    (run,) = work.glob("outputs/2*/*")
    assert "optimize: building" in (run / "overopt.log").read_text()
    assert len(list(work.rglob("offline-run-*"))) == 1
    assert rows(run / "curve.jsonl") == [pytest.approx(row, abs=1e-3) for row in rows(plain / "curve.jsonl")]


def test_a_file_that_one_node_lacks_ends_both_with_that_error(tiny, tmp_path):
    nodes = [tmp_path / name for name in "ab"]
    for folder in nodes:
        folder.mkdir()
    support.write_rows(nodes[0] / "asked.jsonl", [{"question": f"{n}?"} for n in range(30)])
    settings = [*tiny.overrides, "data.path=asked.jsonl", f"store={tmp_path / 'store'}"]
    started = [
        subprocess.Popen(
            [*start, *settings], cwd=folder, env=support.environment(**more), stderr=subprocess.PIPE, text=True
        )
        for folder, (start, more) in zip(nodes, deepspeed_ranks(free_port()), strict=True)
    ]
    said = [errors for _, errors in finished(started, timeout=300)]
    assert [process.returncode for process in started] == [1, 1]
    assert re.search("rank 1 could not start: .*asked.jsonl", said[0])
    assert "Traceback" not in "".join(said)


def test_a_parallel_sweep_outlives_a_killed_job_and_saves_on_sigterm(tiny, tmp_path):
    (tmp_path / "fates.py").write_text(FATES)
    sweep = ["-m", "hydra/launcher=parallel", "+proxy.arguments.fate=killed,slow,long", "proxy._target_=fates.reward"]
    settings = [*tiny.overrides, "method.steps=10000", "wandb.mode=disabled"]
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen([sys.executable, "-m", "overopt", *sweep, *settings], cwd=tmp_path, stderr=log)
    try:
        while process.poll() is None and len(list(tmp_path.glob("*.pid"))) < 2:
            time.sleep(0.1)
        process.terminate()
        assert process.wait(timeout=120) == 130
    finally:
        process.kill()
    assert "error in job 0: rank 0 was killed by signal 9" in (tmp_path / "log").read_text()
    assert len({path.parent.parent for path in tmp_path.glob(f"outputs/store/{DRAFTS}/*/{STATES}/*/*.json")}) == 2
    assert not any(psutil.pid_exists(int(path.stem)) for path in tmp_path.glob("*.pid"))


def test_a_parallel_sweep_trains_its_proxy_once_and_outlives_a_failed_job(tiny, tmp_path):
    sweep = ["-m", "hydra/launcher=parallel", "method.kl_coef=0,0.01,-1,0.02", "hydra.sweep.dir=s"]
    done = command(tmp_path, *sweep, *tiny.overrides, "wandb.mode=disabled", check=False)
    assert done.returncode == 1
    assert "kl_coef=-1" in done.stderr
    assert "Traceback" not in done.stderr
    jobs = [path.parent for path in tmp_path.glob("s/*/summary.json")]
    assert sorted(reused(job)["proxy"] for job in jobs) == [False] + [True] * 2
    assert len({document(job / "summary.json")["stages"][-1]["key"] for job in jobs}) == 3


def test_the_slurm_preset_runs_in_local_mode(tiny, tmp_path):
    command(tmp_path, "-m", "hydra/launcher=slurm-local", *tiny.overrides, "hydra.sweep.dir=s")
    assert [row["step"] for row in rows(tmp_path / "s/0/curve.jsonl")] == [0, 2, 4]
    shown = command(tmp_path, "hydra/launcher=slurm", "--cfg", "hydra", "--package", "hydra.launcher").stdout
    assert yaml.safe_load(shown)["_target_"].endswith("SlurmLauncher")


def test_parallel_jobs_divide_the_gpus():
    assert [share_of(list("abcde"), slot, 2) for slot in range(2)] == [["a", "b"], ["c", "d"]]
    assert [share_of(list("ab"), slot, 3) for slot in range(3)] == [["a"], ["b"], ["a"]]


@pytest.mark.parametrize("file", sorted(ROOT.glob("sweeps/study/*.yaml")), ids=lambda file: file.stem)
def test_every_value_of_a_study_gives_other_valid_settings(file):
    swept = yaml.safe_load(file.read_text())["hydra"]["sweeper"]["params"]
    assert len(set(swept.pop("seed").split(","))) >= 3
    fixed = [f"{key}={values}" for key, values in swept.items() if "," not in str(values)]
    fixed += [f"hydra.searchpath=[{file.parents[1]}]"] * ("+mitigation" in swept)
    choices = [f"{key}={value}" for key, values in swept.items() if "," in str(values) for value in values.split(",")]
    configs = [cli.typed(support.compose(*fixed, choice)).model_dump_json(exclude={"report"}) for choice in choices]
    assert len(set(configs)) == len(configs) > 2


@pytest.mark.slow
def test_the_study_of_mitigations_ends_with_its_report(tiny, tmp_path):
    chosen = ["+mitigation=pessimism,ppo", "seed=0", "wandb.mode=disabled", "hydra.sweep.dir=sweep"]
    done = command(tmp_path, "--config-dir", str(ROOT / "sweeps"), "+study=mitigations", *tiny.overrides, *chosen)
    fits = support.document(tmp_path / "sweep/report/fits.json")
    assert [each["name"] for each in fits["variants"]] == ["PPO", "χ² pessimism"]
    assert [each["cost"]["gold_labels"] for each in fits["variants"]] == [47] * 2 and fits["at_kl"] == [2, 5, 10, 20]
    assert "Wrote report.html" in done.stdout and (tmp_path / "sweep/report/figures/ranking.pdf").exists()
    assert "Glyph" not in done.stdout + done.stderr  # the font library's notes on writing a PDF


def test_a_study_is_one_line(tmp_path):
    done = command(
        tmp_path,
        "--config-dir",
        str(ROOT / "sweeps"),
        "+study=kl_coef",
        "seed=0",
        "dry_run=true",
        HF_HOME=str(tmp_path),
    )
    assert done.stdout.count("optimize") == 4
