"""This process's place on its machines: among the ranks of torchrun, deepspeed or srun, or in a parallel sweep."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

_slot: FileLock | None = None  # kept for the life of the process: CUDA can't be pointed at other GPUs later
_jobs_per_device = 1


@dataclass(frozen=True)
class Place:
    index: int
    count: int
    is_slurm: bool

    @property
    def step(self) -> str:
        """What Slurm's tasks have in common, and no other job's."""
        return "-".join(os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))

    def variables(self) -> dict[str, int]:
        """The environment variables that DeepSpeed needs and Slurm doesn't set."""
        if not self.is_slurm:
            return {}
        import torch

        sees_all = torch.cuda.device_count() > 1  # with --gpus-per-task, each task sees only its own
        local = int(os.environ["SLURM_LOCALID"]) if sees_all else 0
        return {"RANK": self.index, "WORLD_SIZE": self.count, "LOCAL_RANK": local}


def given_place() -> Place | None:
    """Slurm counts only within a step of several tasks: a batch script has most of its variables too."""
    found = os.environ
    if {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"} <= found.keys():
        return Place(int(found["RANK"]), int(found["WORLD_SIZE"]), is_slurm=False)
    if int(found.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return Place(int(found["SLURM_PROCID"]), int(found["SLURM_STEP_NUM_TASKS"]), is_slurm=True)
    return None


def cores() -> int:
    """How many cores this process may use."""
    if (given := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        return max(1, int(given))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def take_share(jobs: int, folder: Path) -> None:
    """Give this process its share of the GPUs, as one of `jobs` workers. joblib has divided the cores already."""
    global _slot, _jobs_per_device
    if _slot is not None:
        return
    for number in count():
        with suppress(Timeout):
            _slot = FileLock(folder / ".slots" / str(number), thread_local=False)
            _slot.acquire(timeout=0)
            break
    os.environ.setdefault("RAYON_NUM_THREADS", str(cores()))  # the tokenizer's
    import torch

    if gpus := torch.cuda.device_count():  # which doesn't start CUDA
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(share_of(visible, number, jobs))
    _jobs_per_device = math.ceil(jobs / max(gpus, 1))


def jobs_per_device() -> int:
    """How many jobs of a parallel sweep may use this one's GPU, or without GPUs this machine's memory."""
    return _jobs_per_device


def is_shared() -> bool:
    """Whether this process is a worker of a parallel sweep."""
    return _slot is not None


def share_of(gpus: list[str], slot: int, jobs: int) -> list[str]:
    """Equally many GPUs for each job. With more jobs than GPUs, several jobs get the same one."""
    each = max(1, len(gpus) // jobs)
    start = slot % jobs * each % len(gpus)
    return gpus[start : start + each]
