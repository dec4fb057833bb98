"""Being one of the ranks that torchrun, deepspeed or srun started."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from overopt import ranks
from overopt.errors import UserError

Result = TypeVar("Result")


@dataclass(frozen=True)
class Place:
    index: int
    count: int
    is_slurm: bool


def given_place() -> Place | None:
    """Slurm counts only within a step of several tasks: a batch script has most of its variables too."""
    found = os.environ
    if {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"} <= found.keys():
        return Place(int(found["RANK"]), int(found["WORLD_SIZE"]), is_slurm=False)
    if int(found.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return Place(int(found["SLURM_PROCID"]), int(found["SLURM_STEP_NUM_TASKS"]), is_slurm=True)
    return None


def join(place: Place, shared: Path) -> None:
    import torch

    ranks.connect(_rendezvous(place, shared, torch.cuda.device_count()))


def on_all_ranks(work: Callable[[], Result]) -> Result:
    """If it fails on one node, as when a file is missing there, the others end too and don't wait for it."""
    try:
        result = work()
    except Exception as error:
        ranks.gather(str(error))
        raise
    for rank, problem in enumerate(ranks.gather(None)):
        if problem is not None:
            raise UserError(f"rank {rank} could not start: {problem}")
    return result


def _rendezvous(place: Place, shared: Path, gpus: int) -> str:
    """Slurm names no address to meet at, so its tasks meet in a file. It also sets what DeepSpeed looks for."""
    if not place.is_slurm:
        return "env://"
    found = os.environ
    local = int(found["SLURM_LOCALID"]) if gpus > 1 else 0  # with --gpus-per-task, each task sees only its own
    found.update({"RANK": str(place.index), "WORLD_SIZE": str(place.count), "LOCAL_RANK": str(local)})
    step = "-".join(found.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))
    shared.mkdir(parents=True, exist_ok=True)
    return (shared / f"{step}.rendezvous").as_uri()
