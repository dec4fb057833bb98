"""The results of functions, judges and servers, kept as they arrive: one SQLite file for each scorer."""

import json
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.scorers.calls import Ledger
from overopt.store.keys import digest
from overopt.text.examples import chunks

FORMAT = 1
SCORES = "kept-scores"

_WAIT = 600  # seconds for another job's write
# Seconds of work, and seconds between syncs. Without a sync, a write survives a kill but not a power cut.
_WORTH_A_SYNC, _BETWEEN_SYNCS = 0.02, 1


class StoredLedger(Ledger):
    def __init__(self, store: Path) -> None:
        super().__init__()
        self._folder, self._opened = store / SCORES, list[KeptScores]()

    def kept(self, identity: Row) -> "KeptScores":
        self._opened.append(KeptScores(self._folder / f"{digest([identity])[:20]}.sqlite"))
        return self._opened[-1]

    def close(self) -> None:
        while self._opened:
            self._opened.pop().close()


class KeptScores:
    """It uses a rollback journal, since SQLite's write-ahead log can't be shared between machines."""

    def __init__(self, file: Path) -> None:
        self._file, self._next_sync = file, 0.0
        file.parent.mkdir(parents=True, exist_ok=True)
        with self._explained():
            self._connection = sqlite3.connect(file, timeout=_WAIT)
            if self._connection.execute("PRAGMA user_version").fetchone()[0] > FORMAT:
                raise UserError(f"{file} was written by a newer overopt. Upgrade, or set another store=…")
            self._connection.executescript(
                f"PRAGMA synchronous = OFF; BEGIN IMMEDIATE; PRAGMA user_version = {FORMAT};"
                "CREATE TABLE IF NOT EXISTS results (key BLOB PRIMARY KEY, result TEXT) WITHOUT ROWID; COMMIT"
            )

    def get(self, keys: Sequence[bytes]) -> dict[bytes, Any]:
        found: dict[bytes, Any] = {}
        with self._explained():
            for some in chunks(keys, 500):
                query = f"SELECT key, result FROM results WHERE key IN ({','.join('?' * len(some))})"
                found |= {key: json.loads(result) for key, result in self._connection.execute(query, some)}
        return found

    def put(self, results: Mapping[bytes, Any], seconds: float) -> None:
        """`seconds` is what they took to get."""
        rows = [(key, json.dumps(result)) for key, result in results.items()]
        if is_synced := seconds > _WORTH_A_SYNC and time.monotonic() > self._next_sync:
            self._next_sync = time.monotonic() + _BETWEEN_SYNCS
        with self._explained():
            self._connection.execute(f"PRAGMA synchronous = {'NORMAL' if is_synced else 'OFF'}")
            with self._connection:
                self._connection.executemany("INSERT OR REPLACE INTO results VALUES (?, ?)", rows)

    def claimed(self, keys: Sequence[bytes]) -> FileLock:
        """Jobs of a sweep often need the same scores at the same moment. Then one asks, and the others wait."""
        name = digest([self._file.name, *(key.hex() for key in keys)])[:3]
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
