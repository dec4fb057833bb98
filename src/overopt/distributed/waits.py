"""What the process that started a rank can see of it: whether it is frozen, and whom it waits for."""

import logging
import os
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from overopt.base.errors import UserError

JOINING = 5  # ranks get this many times `trainer.patience` to join
_CONNECTED = 4  # the count after connecting and a first exchange, for which NCCL makes its connections
_PULSE = struct.Struct("qq")  # a rank's process id and its count


def pulse_writer(folder: Path, rank: int) -> Callable[[int], object]:
    """For `ranks.count_meetings`. A rank counts up as it enters a meeting and as it leaves it: odd means waiting."""
    file = (folder / f"{rank}.pulse").open("wb", buffering=0)

    def tell(count: int) -> None:
        file.seek(0)
        file.write(_PULSE.pack(os.getpid(), count))

    return tell


class Waits:
    """A rank that runs is alive, however long it takes. Each look counts for `tick` seconds."""

    def __init__(self, folder: Path, own: Iterable[int], patience: float, tick: float) -> None:
        self._folder, self._patience, self._tick = folder, patience, tick
        self.counts = dict.fromkeys(own, 0)
        self._frozen_for: dict[int, float] = defaultdict(float)
        self._last: Mapping[int, int] = {}
        self._waited, self._next_notice = 0.0, patience

    def look_at_own(self) -> None:
        for rank in self.counts:
            with suppress(OSError, struct.error, psutil.Error):  # it is yet to begin, or has ended
                pid, self.counts[rank] = _PULSE.unpack((self._folder / f"{rank}.pulse").read_bytes())
                is_frozen = psutil.Process(pid).status() == psutil.STATUS_STOPPED
                self._frozen_for[rank] = self._frozen_for[rank] + self._tick if is_frozen else 0
            if self._frozen_for[rank] >= self._patience:
                raise UserError(
                    f"rank {rank} has been frozen by a signal for {self._patience:g} s. To pause a rank for longer, "
                    "raise trainer.patience. The same command goes on from the last saved state."
                )

    def look_at_all(self, counts: Mapping[int, int]) -> None:
        self._waited = self._waited + self._tick if counts == self._last else 0
        self._last, furthest = dict(counts), max(counts.values())
        waiting = [rank for rank, count in self.counts.items() if count == furthest and count % 2]
        awaited = [rank for rank, count in counts.items() if count < furthest]
        if waiting and not awaited and furthest < _CONNECTED and self._waited >= JOINING * self._patience:
            raise UserError(
                f"the ranks could not connect to one another within {JOINING * self._patience:g} s. Name a network "
                "interface that links all nodes in NCCL_SOCKET_IFNAME, or without GPUs in GLOO_SOCKET_IFNAME."
            )
        if waiting and self._waited >= self._next_notice:
            whom = f"{named(awaited)}, still at work" if awaited else "the network"
            logging.getLogger("overopt").info(f"{named(waiting)}: waiting for {whom}, for {self._next_notice:g} s now")
            self._next_notice *= 2  # keeps the log short


def named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
