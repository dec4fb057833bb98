"""Being one of the ranks that torchrun, deepspeed or srun started."""

import os
from dataclasses import dataclass
from pathlib import Path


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


def rendezvous(place: Place, shared: Path, gpus: int) -> str:
    """Slurm names no address to meet at, so its tasks meet in a file. It also sets what DeepSpeed looks for."""
    if not place.is_slurm:
        return "env://"
    found = os.environ
    local = int(found["SLURM_LOCALID"]) if gpus > 1 else 0  # with --gpus-per-task, each task sees only its own
    found.update({"RANK": str(place.index), "WORLD_SIZE": str(place.count), "LOCAL_RANK": str(local)})
    step = "-".join(found.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))
    shared.mkdir(parents=True, exist_ok=True)
    return (shared / f"{step}.rendezvous").as_uri()
