"""The processes that torchrun, deepspeed or srun started: they meet, watch one another, and end together.

Each leaves its rank's work to a child (`launch.py`). So none of them is ever blocked in a collective, which neither a
signal nor a thread could end. They talk through torch's key-value store, which rank 0's node serves.
"""

import json
import logging
import os
import signal
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from overopt.base.errors import UserError, first_line
from overopt.base.files import read_json, write_json
from overopt.base.ranks import TIMEOUT
from overopt.distributed.places import Place
from overopt.distributed.waits import JOINING, named

_log = logging.getLogger("overopt")
_STOPPED = "was told to stop."
_AGAIN = "The same command goes on from the last saved state."
_GONE = f"If its node is well, raise trainer.patience. {_AGAIN}"

current: "Team | None" = None


def stores() -> Any:
    """The module with torch's stores. Importing it takes seconds."""
    return import_module("torch.distributed")


class Address(NamedTuple):
    """Where the key-value store is. torchrun's outlives a restart, so each attempt has its own prefix."""

    host: str
    port: int
    prefix: str = ""

    def open(self) -> Any:
        return stores().PrefixStore(self.prefix, stores().TCPStore(self.host, self.port, timeout=TIMEOUT))


class _Sign(NamedTuple):
    beat: int
    meetings: int
    has_left: bool


@contextmanager
def joined(place: Place, shared: Path, patience: float) -> Iterator[None]:
    """Whatever ends one process within this block ends the others too."""
    global current
    team = current = Team(place, shared, patience)
    before = signal.signal(signal.SIGURG, lambda *_: team.check() if team.is_starting else None)
    try:
        team.join()
        yield
    except BaseException as error:
        team.report(error)
        raise
    finally:
        team.leave()
        signal.signal(signal.SIGURG, before)
        current = None


class Team:
    """One thread talks to the store, and can hang with it. A second one times the silences. The main one only reads."""

    def __init__(self, place: Place, shared: Path, patience: float) -> None:
        self.place, self.address = place, Address("", 0)
        self.is_starting = False  # meanwhile, another rank's failure interrupts the main thread
        self._file = shared / f"{place.step}.address"
        self._patience = self._longest_silence = patience
        self._tick = min(0.5, patience / 20)
        self._meetings, self._has_left = 0, False
        self._heard: dict[int, _Sign] = {}
        self._silence: dict[int, float] = defaultdict(float)
        self._offered = self._cause = ""  # the first to be offered, by any rank, becomes the cause for all
        self._server: Any = None
        self._is_over = threading.Event()
        self._talker = threading.Thread(target=self._talk, daemon=True)

    def join(self) -> None:
        stores()  # the import is slow, and must not count as waiting
        if self.place.index == 0:
            self._serve()
        self._talker.start()
        threading.Thread(target=self._keep_time, daemon=True).start()
        own, limit = f"rank {self.place.index} of {self.place.count}", JOINING * self._patience
        variable = "SLURM_STEP_NUM_TASKS" if self.place.is_slurm else "WORLD_SIZE"
        alone = f"To run without them, as in the shell of `srun --pty`, put `env -u {variable}` before the command."

        def has_joined() -> bool:
            return len(self._heard) == self.place.count or bool(self._cause)

        if not self._wait(has_joined, first := min(5.0, self._patience / 10)):
            _log.info(f"{own} is waiting for {self._missing()} to join, for at most {limit:g} s. {alone}")
            if not self._wait(has_joined, limit - first):
                raise UserError(
                    f"{own} gave up after {limit:g} s, since {self._missing()} did not join. Start the command on "
                    "every rank, with a store that all nodes see, and read the others' logs. If they are only slow "
                    f"to start, raise trainer.patience.\n{alone}"
                )
        self.is_starting = True
        self.check()

    def meetings(self, own: int) -> dict[int, int]:
        """Tells the others how far this rank has come (see `Waits`), and returns that of all."""
        self._meetings = own
        return {rank: sign.meetings for rank, sign in self._heard.items()} | {self.place.index: own}

    def check(self) -> None:
        if self._cause:
            self._end()

    def fail(self, error: UserError, may_be_an_echo: bool) -> NoReturn:
        """Raises the first cause. A rank whose peer has died fails too, and often before that death is known."""
        if may_be_an_echo:
            self._longest_silence = min(10.0, self._patience)
            self._wait(lambda: bool(self._cause), 2 * self._longest_silence)
        self.check()
        self.report(error)
        raise error

    def report(self, error: BaseException) -> None:
        was_starting, self.is_starting = self.is_starting, False
        own = f"rank {self.place.index}"
        text = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {first_line(error)}"
        if isinstance(error, KeyboardInterrupt):
            text = f"{own} {_STOPPED}"
        elif not text.startswith("rank "):
            text = f"{own} could not start: {text}" if was_starting else f"{own}: {text}"
        self._offered = self._offered or text.partition("\nTraceback")[0]

    def leave(self) -> None:
        """Rank 0 stays to serve the store. After a failure all stay, or a launcher would kill it while it writes."""
        self.is_starting, self._has_left = False, True
        everyone = self.place.index == 0 or self._offered or self._cause

        def have_left() -> bool:
            awaited = [rank for rank, sign in self._heard.items() if not sign.has_left and rank not in self._silent()]
            return not self._talker.is_alive() or not (awaited if everyone else self.place.index in awaited)

        self._wait(have_left, self._patience / 2)
        self._is_over.set()
        if self._talker.is_alive():
            self._talker.join(2)
        if self._server and self.place.is_slurm:
            self._file.unlink(missing_ok=True)

    def _end(self) -> NoReturn:
        self.is_starting = False
        if self._cause.endswith(_STOPPED):
            _log.info(self._cause)
            raise KeyboardInterrupt
        raise UserError(self._cause)

    def _missing(self) -> str:
        if self.place.index and not self._heard:  # without its store, nothing is known of the others
            return named([0])
        return named([rank for rank in range(self.place.count) if rank not in {*self._heard, self.place.index}])

    def _wait(self, is_done: Callable[[], bool], seconds: float) -> bool:
        for _ in range(round(seconds * 20)):
            if is_done():
                break
            time.sleep(0.05)
        return is_done()

    def _serve(self) -> None:
        """Slurm names no address to meet at, so rank 0 leaves one in a file. torchrun serves a store itself."""
        serve = partial(stores().TCPStore, is_master=True)
        if self.place.is_slurm:
            is_local = os.environ.get("SLURM_STEP_NUM_NODES", "1") == "1"
            listener = socket.create_server(("127.0.0.1" if is_local else "", 0))
            host, port = "127.0.0.1" if is_local else socket.gethostname(), listener.getsockname()[1]
            self._server = serve(host, port, master_listen_fd=listener.detach())
            self._file.parent.mkdir(parents=True, exist_ok=True)
            write_json(self._file, {"format": 1, "host": host, "port": port})
        elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            host, port = self._store_address()
            try:
                self._server = serve(host, port, timeout=timedelta(seconds=self._patience))
            except RuntimeError as error:
                raise UserError(
                    f"rank 0 can't listen at {host}:{port}: {first_line(error)}\nName its node, and a free port."
                ) from None

    def _store_address(self) -> tuple[str, int]:
        """From the launcher's variables, or under Slurm from the file that rank 0 writes."""
        if not self.place.is_slurm:
            return os.environ["MASTER_ADDR"], int(os.environ.get("MASTER_PORT", 29500))
        list(self._file.parent.iterdir())  # or NFS may go on believing that the file is absent
        found = read_json(self._file)
        return found["host"], found["port"]

    def _reach(self) -> Any:
        while not self._is_over.is_set():
            with suppress(OSError, ValueError, UserError):  # rank 0 isn't there yet
                host, port = self._store_address()
                socket.create_connection((host, port), self._patience).close()  # torch's attempts can't be stopped
                prefix = f"overopt/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
                attempt = Address(host, port, prefix).open().add(str(self.place.index), 1)
                self.address = Address(host, port, f"{prefix}/{attempt}")
                return self.address.open()
            time.sleep(self._tick)
        return None

    def _talk(self) -> None:
        try:
            store, beat, everyone = self._reach(), 0, range(self.place.count)
            while not self._is_over.is_set():
                sign = _Sign(beat := beat + 1, self._meetings, self._has_left)
                cause = store.compare_set("cause", "", self._offered).decode()
                self._cause = self._cause or cause
                store.set(f"sign/{self.place.index}", json.dumps(sign))
                there = [rank for rank in everyone if rank in self._heard or store.check([f"sign/{rank}"])]
                signs = store.multi_get([f"sign/{rank}" for rank in there])
                self._heard = {rank: _Sign(*json.loads(each)) for rank, each in zip(there, signs, strict=True)}
                self._is_over.wait(self._tick)
        except RuntimeError:
            self._cause = self._cause or f"rank 0 is gone: it was killed, or its node failed. {_AGAIN}"

    def _keep_time(self) -> None:
        """It counts its own ticks, so a pause of this process, or of the whole job, is no silence of the others."""
        before: dict[int, _Sign] = {}
        while not self._is_over.wait(self._tick):
            heard = self._heard
            for rank, sign in heard.items():
                is_silent = sign == before.get(rank) and not sign.has_left
                self._silence[rank] = self._silence[rank] + self._tick if is_silent else 0
            before = heard
            if not self._cause and (silent := self._silent()):
                is_store_silent = self._silence[self.place.index] > self._longest_silence / 2
                who = named([0] if is_store_silent else silent)
                self._cause = f"{who} gave no sign of life for {self._longest_silence:g} s. {_GONE}"
                self._offered = self._offered or self._cause
            if self._cause and self.is_starting:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

    def _silent(self) -> list[int]:
        return [rank for rank in self._heard if self._silence[rank] >= self._longest_silence]
