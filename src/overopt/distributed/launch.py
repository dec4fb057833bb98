"""Starting ranks on this machine, and seeing that they all end."""

import json
import logging
import os
import pickle
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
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
from overopt.distributed import team as teams
from overopt.distributed.places import cores
from overopt.distributed.waits import Waits

Result = TypeVar("Result")

# Files in the private folder through which launcher and ranks talk. Only our own pickles are ever there.
RESULT, EVENTS, RENDEZVOUS = "result.pickle", "events.jsonl", "rendezvous"
ADDRESS = "OVEROPT_ADDRESS"  # the variable that tells a rank where to meet those of other launchers
_PROGRAM = "overopt.distributed.rank"
_LOCAL_SCHEDULER, _LOCAL_JOB = "submitit.local._local", "submitit.core._submit"
_TICK = 0.1
_LOST_PEER = "gloo|NCCL|by peer|signal 6"  # NCCL aborts its process


def launch(work: Callable[[Log], Result], processes: int, log: Log, patience: float = 60.0) -> Result:
    """Run `work` on fresh ranks. Returns its result, and passes on what the main rank logs meanwhile.

    Under another launcher, each of its processes starts one of the ranks.
    """
    if team := teams.current:
        team.is_starting = False
        team.check()
    with TemporaryDirectory(prefix="overopt-") as name:
        folder = Path(name)
        packed = _packed(work)
        started: dict[int, subprocess.Popen[bytes]] = {}
        try:
            with (folder / EVENTS).open("w+b") as events, on_sigterm(partial(_pass_on_sigterm, started)):
                for rank, variables in _own_ranks(processes).items():
                    started[rank] = _start(folder, variables)
                _hand_over(packed, started.values())
                _watch(started, folder, patience, partial(_forward, events, log))
                return pickle.loads((folder / RESULT).read_bytes())
        except BaseException as error:
            if team:  # at once, since rank 0 may take long to close its run
                team.report(error)
            raise
        finally:
            for process in started.values():
                process.kill()
                process.communicate()


def _watch(
    started: dict[int, subprocess.Popen[bytes]], folder: Path, patience: float, forward: Callable[[], None]
) -> None:
    team, waits = teams.current, Waits(folder, started, patience, _TICK)
    while True:
        codes = {rank: process.poll() for rank, process in started.items()}
        forward()
        if {STOPPED, -signal.SIGTERM} & set(codes.values()):
            with suppress(subprocess.TimeoutExpired):
                started[min(started)].wait(5)  # the main rank gives its stage back to the store
            raise KeyboardInterrupt
        if any(codes.values()):
            failure = _failure(folder, codes)
            if team:
                team.fail(failure, may_be_an_echo=bool(re.search(_LOST_PEER, str(failure))))
            raise failure
        if None not in codes.values():
            return
        if team:
            team.check()
        waits.look_at_own()
        waits.look_at_all(team.meetings(waits.counts[team.place.index]) if team else waits.counts)
        time.sleep(_TICK)


def stop_workers_ranks() -> None:
    """SIGTERM to a sweep on this machine: all of its jobs save their state before it ends the workers."""
    stopping = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):  # it has ended meanwhile
            if _LOCAL_SCHEDULER in process.cmdline():
                process.kill()  # or it would start its job again
            elif {_PROGRAM, _LOCAL_JOB} & set(process.cmdline()):
                process.terminate()
                stopping.append(process)
    while stopping := list(filter(_is_running, stopping)):
        time.sleep(_TICK)
    raise KeyboardInterrupt


def _is_running(process: psutil.Process) -> bool:
    """A zombie counts as ended, since in a container nothing may ever reap it."""
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _packed(work: Callable[[Log], Result]) -> bytes:
    """The work, with `sys.path` and this run's log files. cloudpickle can also send a notebook's functions."""
    handlers = [*logging.root.handlers, *logging.getLogger("overopt").handlers]
    logs = [(each.baseFilename, each.formatter) for each in handlers if type(each) is logging.FileHandler]
    try:
        return pickle.dumps((sys.path, logs, cloudpickle.dumps(work)))
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"proxy or gold can't be sent to the ranks: {error}. Set trainer=single, or put the function in a file "
            "and name it with _target_=MODULE.FUNCTION."
        ) from error


def _own_ranks(processes: int) -> dict[int, Mapping[str, object]]:
    """The ranks that this process starts, with their environment variables."""
    if team := teams.current:
        return {team.place.index: {**team.place.variables(), ADDRESS: json.dumps(team.address)}}
    threads = max(1, cores() // processes)  # ranks that each take every core run several times slower
    shared = dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), threads)
    shared |= {"WORLD_SIZE": processes, "LOCAL_SIZE": processes}
    return {rank: shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(processes)}


def _start(folder: Path, variables: Mapping[str, object]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-m", _PROGRAM, str(folder)],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdin=subprocess.PIPE,  # a rank ends when this closes, even if the launcher was killed
        start_new_session=True,  # Ctrl-C goes to the launcher alone
    )


def _hand_over(packed: bytes, started: Iterable[subprocess.Popen[bytes]]) -> None:
    """Through a pipe, since the work may hold a function's secrets, and a killed launcher leaves its files behind."""
    for process in started:
        with suppress(BrokenPipeError):  # it has ended, and its exit code says why
            assert process.stdin
            pickle.dump(packed, process.stdin)
            process.stdin.flush()


def _pass_on_sigterm(started: dict[int, subprocess.Popen[bytes]]) -> None:
    """The ranks save their state, and then end by themselves."""
    for process in started.values():
        process.terminate()


def _forward(events: BinaryIO, log: Log) -> None:
    while (line := events.readline()).endswith(b"\n"):
        entry = json.loads(line)
        log(entry["section"], entry["row"])
    events.seek(-len(line), os.SEEK_CUR)


def _failure(folder: Path, codes: dict[int, int | None]) -> UserError:
    """The first cause. The other ranks only fail because they lost their peer."""
    for rank, code in codes.items():
        if code and not (folder / f"{rank}.error").exists():
            how = f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"
            return UserError(
                f"rank {rank} {how}. If memory ran out, lower trainer.micro_batch_tokens or "
                "trainer.sampling_batch_size; dry_run=true estimates what is needed."
            )
    first = min(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
    return UserError(f"rank {first.stem}: {first.read_text(encoding='utf-8')}")
