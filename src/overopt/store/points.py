"""The points of checkpoints, kept one by one: a stage holds a whole curve, and a new checkpoint makes that another."""

import shutil
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from overopt.base.files import Row, read_json, write_json
from overopt.store.keys import digest

POINTS = "kept-points"


class KeptPoints:
    """For one way of measuring. A file that is damaged counts as missing, and its point is measured again."""

    def __init__(self, store: Path, key: str) -> None:
        self._folder = store / POINTS / key

    def has(self, identity: Row) -> bool:
        return self._file(identity).is_file()

    def get(self, identity: Row) -> Row | None:
        with suppress(FileNotFoundError):
            try:
                return read_json(self._file(identity))
            except ValueError:
                self._file(identity).unlink()
        return None

    def put(self, identity: Row, value: Row) -> None:
        """In one move, since another job may be reading."""
        self._folder.mkdir(parents=True, exist_ok=True)
        draft = self._folder / f".{uuid4().hex}"
        write_json(draft, value)
        draft.replace(self._file(identity))

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _file(self, identity: Row) -> Path:
        return self._folder / f"{digest([identity])[:20]}.json"
