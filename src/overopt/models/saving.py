"""What a checkpoint's files tell of the trainer's progress. Any of them may vanish at any moment."""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import is_zipfile

from overopt.base.files import read_json

Stamp = frozenset[tuple[str, int, int]]  # each file's path, size and time

_STATE = "trainer_state.json"  # transformers' Trainer, and so TRL, writes it last
_LONGEST_HEADER = 100_000_000  # as the safetensors format limits it
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError)


class Progress(NamedTuple):
    """What the trainer had logged when it saved. Other trainers than transformers' don't say."""

    history: tuple[str, ...] = ()  # for each entry of its log, a hash of the log up to there
    is_final: bool = False
    saved_at: int = 0


def listed(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except FileNotFoundError:
        return []


def model_files(folder: Path) -> set[Path]:
    """Not the optimizer's state and the like, which is large and may be deleted."""
    return {path for pattern in ("*config.json", "*model*", "*.py") for path in listed(folder, pattern)}


def weight_files(folder: Path) -> list[Path]:
    return listed(folder, "*.safetensors") or listed(folder, "*model*.bin")


def stamp(files: Iterable[Path]) -> Stamp:
    found = set()
    for file in filter(Path.is_file, files):
        with suppress(FileNotFoundError):
            status = file.stat()
            found.add((str(file.resolve()), status.st_size, status.st_mtime_ns))
    return frozenset(found)


def is_whole(folder: Path) -> bool:
    """Whether every file of the weights is there, at its full length."""
    weights = weight_files(folder)
    with suppress(*_UNREADABLE):
        if weights and all(re.search(r"-\d+-of-\d+\.", file.name) for file in weights):
            index = listed(folder, f"*{weights[0].suffix}.index.json")[0]
            weights = [folder / name for name in set(read_json(index)["weight_map"].values())]
        return bool(weights) and all(map(_has_full_length, weights))
    return False


def is_marked_done(folder: Path) -> bool:
    """A state that is older than the weights was left by an earlier training, whose checkpoint is being replaced."""
    saved_at = progress_of(folder).saved_at
    return bool(saved_at) and all(time <= saved_at for *_, time in stamp(model_files(folder)))


def progress_of(folder: Path) -> Progress:
    with suppress(*_UNREADABLE):
        saved_at, state = (folder / _STATE).stat().st_mtime_ns, read_json(folder / _STATE)
        running, history = hashlib.sha256(), []
        for entry in state["log_history"]:
            running.update(json.dumps(entry, sort_keys=True).encode())
            history.append(running.hexdigest()[:12])
        control = (state.get("stateful_callbacks") or {}).get("TrainerControl", {}).get("args", {})
        is_final = 0 < state["max_steps"] <= state["global_step"] or bool(control.get("should_training_stop"))
        return Progress(tuple(history), is_final, saved_at)
    return Progress()


def _has_full_length(file: Path) -> bool:
    with file.open("rb") as opened:
        start = opened.read(8)
        if file.suffix == ".bin":  # a zip file ends in its index. torch's older format doesn't tell
            return is_zipfile(file) if start.startswith(b"PK") else bool(start)
        length = int.from_bytes(start, "little")
        header = json.loads(opened.read(min(length, _LONGEST_HEADER)))
    ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
    return file.stat().st_size >= 8 + length + max(ends, default=0)
