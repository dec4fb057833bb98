"""Claims that hold between nodes, also where a file system's locks don't.

A claim is a file that its holder keeps touching. Whoever sees it untouched for `PATIENCE`, by their own clock, may
take it. The holder may then still be alive, so it asks `is_held` before it writes.
"""

import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import psutil
from filelock import FileLock, SoftFileLease, Timeout

from overopt.base.console import note
from overopt.base.stamps import stamps

SUFFIX = ".claim"
PATIENCE = 60.0  # seconds. It is part of the store's format: all jobs must agree on it.
_BEATS = 12  # within that time
_POLL = 0.1


class Claim:
    def __init__(self, file: Path) -> None:
        self.file = file
        self._lease = SoftFileLease(
            file, lease_duration=PATIENCE, heartbeat_interval=PATIENCE / _BEATS, thread_local=False
        )

    @contextmanager
    def held(self, subject: str) -> Iterator[None]:
        """Take the claim, waiting for as long as another holder lives."""
        quiet_until, awaited = time.monotonic() + 1, None
        while not self._take():
            if time.monotonic() > quiet_until and (holder := self.holder) not in (None, awaited):
                awaited = holder
                note(
                    f"{subject}: waiting for {holder}, which is building it. If that gives no sign of life for "
                    f"{PATIENCE:g} seconds, this job takes over."
                )
            time.sleep(_POLL)
        try:
            yield
        finally:
            self._lease.release()

    @contextmanager
    def if_free(self) -> Iterator[bool]:
        is_taken = self._take()
        try:
            yield is_taken
        finally:
            if is_taken:
                self._lease.release()

    @property
    def holder(self) -> str | None:
        owner = self._lease.owner
        return owner and f"process {owner.pid} on {_host(owner.hostname)}"

    @property
    def is_held(self) -> bool:
        """Whether this object holds it. The file can be unreadable for a moment, while another job looks at it."""
        for _ in range(3):
            if (owner := self._lease.owner) and owner.token == self._lease.token:
                return self._lease.compromise is None
            time.sleep(_POLL)
        return False

    def local_status(self) -> str | None:
        """The holder's process status, if it runs on this machine."""
        if (owner := self._lease.owner) and _host(owner.hostname) == socket.gethostname():
            with suppress(psutil.Error):
                return psutil.Process(owner.pid).status()
        return None

    def _take(self) -> bool:
        if self.local_status() == psutil.STATUS_ZOMBIE:  # killed, in a container where nothing collects the dead
            with FileLock(self.file.with_name("zombies.lock")):
                if self.local_status() == psutil.STATUS_ZOMBIE:
                    self._lease.force_break()
        for _ in range(2):  # on some file systems, the first try only removes a dead holder's file
            with suppress(Timeout):
                self._lease.acquire(timeout=0)
                return True
        return False


def remove_dead(files: Iterable[Path]) -> None:
    """Watches other nodes' claims until each is touched or has run out."""
    watched = {claim: stamps([claim.file]) for claim in map(Claim, files) if claim.local_status() is None}
    has_spoken, deadline = False, time.monotonic() + 2 * PATIENCE
    while watched and time.monotonic() < deadline:
        for claim, first in list(watched.items()):
            with claim.if_free() as is_free:
                if is_free or stamps([claim.file]) != first:
                    del watched[claim]
        if watched and not has_spoken:
            has_spoken, holders = True, ", ".join(sorted({str(claim.holder) for claim in watched}))
            note(f"Waiting up to {PATIENCE:g} seconds for a sign of life from {holders}.")
        time.sleep(_POLL if watched else 0)


def refresh(folder: Path) -> None:
    """NFS remembers for up to a minute what a folder held and lacked, unless this node changes it."""
    with suppress(OSError):
        (probe := folder / f".{uuid4().hex}").touch()
        probe.unlink()


def _host(recorded: str) -> str:
    return recorded.partition("?pidns")[0]
