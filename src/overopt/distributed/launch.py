"""Starting ranks on this machine, and seeing that they all end."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, TypeVar

import cloudpickle
import psutil

from overopt.base.errors import UserError
from overopt.base.files import Log
from overopt.base.process import STOPPED, on_sigterm
from overopt.distributed.places import cores

Result = TypeVar("Result")

# Files in the private folder through which launcher and ranks talk. Only our own pickles are ever there.
RESULT, EVENTS, RENDEZVOUS = "result.pickle", "events.jsonl", "rendezvous"
_PROGRAM = "overopt.distributed.rank"


def launch(work: Callable[[Log], Result], processes: int, log: Log) -> Result:
    """Run `work` on fresh ranks. Returns the main rank's result, and passes on what it logs meanwhile."""
    with TemporaryDirectory(prefix="overopt-") as name:
        folder = Path(name)
        packed = _packed(work)
        started: list[subprocess.Popen[bytes]] = []
        try:
            with (folder / EVENTS).open("w+b") as events, on_sigterm(partial(_pass_on_sigterm, started)):
                started.extend(_start(folder, rank, processes) for rank in range(processes))
                _hand_over(packed, started)
                while True:
                    codes = [process.poll() for process in started]
                    _forward(events, log)
                    if STOPPED in codes or -signal.SIGTERM in codes:
                        raise KeyboardInterrupt
                    if any(codes):
                        raise _failure(folder, codes)
                    if None not in codes:
                        return pickle.loads((folder / RESULT).read_bytes())
                    time.sleep(0.1)
        finally:
            for process in started:
                process.kill()
                process.communicate()


def stop_workers_ranks() -> None:
    """SIGTERM to a parallel sweep: all of its jobs' ranks save their state before it ends the workers."""
    stopping = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):  # it has ended meanwhile
            if _PROGRAM in process.cmdline():
                process.terminate()
                stopping.append(process)
    psutil.wait_procs(stopping)
    raise KeyboardInterrupt


def _packed(work: Callable[[Log], Result]) -> bytes:
    """With a notebook's own functions, and with the places from which it imports the others."""
    try:
        return pickle.dumps((sys.path, cloudpickle.dumps(work)))
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"proxy or gold can't be sent to the ranks: {error}. Set trainer=single, or put the function in a file "
            "and name it with _target_=MODULE.FUNCTION."
        ) from error


def _start(folder: Path, rank: int, processes: int) -> subprocess.Popen[bytes]:
    threads = str(max(1, cores() // processes))  # ranks that each take every core run several times slower
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": processes, "LOCAL_SIZE": processes}
    environment = {**os.environ, "OMP_NUM_THREADS": threads, "RAYON_NUM_THREADS": threads}
    return subprocess.Popen(
        [sys.executable, "-m", _PROGRAM, str(folder)],
        env=environment | {name: str(value) for name, value in place.items()},
        stdin=subprocess.PIPE,  # a rank ends when this closes, even if the launcher was killed
        start_new_session=True,  # Ctrl-C goes to the launcher alone
    )


def _hand_over(packed: bytes, started: list[subprocess.Popen[bytes]]) -> None:
    """Through a pipe, since the work may hold a function's secrets, and a killed launcher leaves its files behind."""
    for process in started:
        with suppress(BrokenPipeError):  # it has ended, and its exit code says why
            assert process.stdin
            pickle.dump(packed, process.stdin)
            process.stdin.flush()


def _pass_on_sigterm(started: list[subprocess.Popen[bytes]]) -> None:
    """The ranks save their state, and then end by themselves."""
    for process in started:
        process.terminate()


def _forward(events: BinaryIO, log: Log) -> None:
    while (line := events.readline()).endswith(b"\n"):
        entry = json.loads(line)
        log(entry["section"], entry["row"])
    events.seek(-len(line), os.SEEK_CUR)


def _failure(folder: Path, codes: list[int | None]) -> UserError:
    """The first cause. The other ranks only fail because they lost their peer."""
    for rank, code in enumerate(codes):
        if code and not (folder / f"{rank}.error").exists():
            how = f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"
            return UserError(
                f"rank {rank} {how}. If memory ran out, lower trainer.micro_batch_tokens or "
                "trainer.sampling_batch_size; dry_run=true estimates what is needed."
            )
    first = min(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
    return UserError(f"rank {first.stem}: {first.read_text(encoding='utf-8')}")
