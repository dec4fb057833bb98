"""Dividing one machine's cores and GPUs among the jobs of a parallel sweep."""

import os
from contextlib import suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

_slot: FileLock | None = None  # kept for the life of the process: CUDA can't be pointed at other GPUs later


def cores() -> int:
    """Those that this process may use."""
    if (given := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        return max(1, int(given))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def take_share(jobs: int, folder: Path) -> None:
    """For one of `jobs` workers, which joblib has already given their part of the cores."""
    global _slot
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


def is_shared() -> bool:
    """Whether this process is a worker of a parallel sweep."""
    return _slot is not None


def share_of(gpus: list[str], slot: int, jobs: int) -> list[str]:
    """Equally many for each job. With more jobs than GPUs, they take turns at being given one."""
    each = max(1, len(gpus) // jobs)
    start = slot % jobs * each % len(gpus)
    return gpus[start : start + each]
