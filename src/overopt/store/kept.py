"""The results of functions, judges and servers, kept as they arrive: an SQLite file for each scorer and node.

SQLite relies on file locks, which may be local to a node. So a node writes only its own file, and reads those of the
others without locks. It may then meet a half-written page, which each result's checksum shows.
"""

import json
import re
import socket
import sqlite3
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.base.sources import Source
from overopt.scorers.calls import Ledger
from overopt.store.guard import Guard
from overopt.store.keys import digest
from overopt.text.examples import chunks

FORMAT = 2  # format 1 had one file for all nodes, and no checksums
SCORES = "kept-scores"

_WAIT = 600  # seconds for another job's write
# Seconds of work, and seconds between syncs. Without a sync, a write survives a kill but not a power cut.
_WORTH_A_SYNC, _BETWEEN_SYNCS = 0.02, 1


class StoredLedger(Ledger):
    def __init__(self, store: Path, guard: Guard | None = None) -> None:
        super().__init__()
        self._folder, self._guard, self._opened = store / SCORES, guard, list[KeptScores]()

    def kept(self, identity: Row) -> "KeptScores":
        node = re.sub(r"[^\w.-]", "_", socket.gethostname())
        file = self._folder / f"{digest([identity])[:20]}.{node}.sqlite"
        self._opened.append(KeptScores(file, self._guard.behind(identity) if self._guard else ()))
        return self._opened[-1]

    def close(self) -> None:
        while self._opened:
            self._opened.pop().close()


class KeptScores:
    """It uses a rollback journal, since SQLite's write-ahead log doesn't work on a network file system."""

    def __init__(self, file: Path, sources: Sequence[Source] = ()) -> None:
        """`file` is this node's. `sources` are the folders of the scorer's model."""
        self._file, self._sources, self._next_sync = file.absolute(), sources, 0.0
        self._scorer = file.name.partition(".")[0]
        file.parent.mkdir(parents=True, exist_ok=True)
        with self._explained():
            self._connection = sqlite3.connect(file, timeout=_WAIT)
            _format(self._connection, file)
            self._connection.executescript(
                f"PRAGMA synchronous = OFF; BEGIN IMMEDIATE; PRAGMA user_version = {FORMAT}; CREATE TABLE IF NOT "
                "EXISTS results (key BLOB PRIMARY KEY, result TEXT, checksum INTEGER) WITHOUT ROWID; COMMIT"
            )

    def get(self, keys: Sequence[bytes]) -> dict[bytes, Any]:
        with self._explained():
            found = dict(_results(self._connection, keys, FORMAT))
        for file in sorted(set(self._file.parent.glob(f"{self._scorer}.*sqlite")) - {self._file}):
            if missing := [key for key in keys if key not in found]:
                found |= _of_other_node(file, missing)
        return found

    def put(self, results: Mapping[bytes, Any], seconds: float) -> None:
        """`seconds` is what they took to get."""
        for source in self._sources:
            source.check_unchanged()
        texts = {key: json.dumps(result) for key, result in results.items()}
        rows = [(key, text, _checksum(key, text)) for key, text in texts.items()]
        if is_synced := seconds > _WORTH_A_SYNC and time.monotonic() > self._next_sync:
            self._next_sync = time.monotonic() + _BETWEEN_SYNCS
        with self._explained():
            self._connection.execute(f"PRAGMA synchronous = {'NORMAL' if is_synced else 'OFF'}")
            with self._connection:
                self._connection.executemany("INSERT OR REPLACE INTO results VALUES (?, ?, ?)", rows)

    def claimed(self, keys: Sequence[bytes]) -> FileLock:
        """Jobs of a sweep often need the same scores at the same moment. Then one asks, and the others wait.

        Where locks are local, two nodes may both ask.
        """
        name = digest([self._scorer, *(key.hex() for key in keys)])[:3]
        return FileLock(self._file.parent / ".locks" / name)

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise UserError(
                f"{self._file}: {error}.\nCheck the store's permissions and its free disk space."
            ) from error
        except (sqlite3.DatabaseError, ValueError) as error:
            raise UserError(f"{self._file} is damaged. Remove it, and its scores will be asked for again.") from error


def _of_other_node(file: Path, keys: Sequence[bytes]) -> dict[bytes, Any]:
    """What can't be read now is asked for again. As `immutable`, SQLite leaves a running writer's journal alone."""
    with (
        suppress(sqlite3.Error, ValueError, TypeError),
        closing(sqlite3.connect(f"{file.as_uri()}?mode=ro&immutable=1", uri=True)) as connection,
    ):
        return dict(_results(connection, keys, _format(connection, file)))
    return {}


def _format(connection: sqlite3.Connection, file: Path) -> int:
    if (found := connection.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
        raise UserError(f"{file} was written by a newer overopt. Upgrade, or set another store=…")
    return found


def _results(connection: sqlite3.Connection, keys: Sequence[bytes], stated: int) -> Iterator[tuple[bytes, Any]]:
    for some in chunks(keys, 500):
        query = f"SELECT * FROM results WHERE key IN ({','.join('?' * len(some))})"
        for key, text, *checksum in connection.execute(query, some):
            if stated == 1 or checksum == [_checksum(key, text)]:
                yield key, json.loads(text)


def _checksum(key: bytes, text: str) -> int:
    return zlib.crc32(key + str(text).encode())
