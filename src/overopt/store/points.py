"""The points of checkpoints, kept one by one, since each new checkpoint gives the stage of their curve a new key."""

import shutil
from pathlib import Path
from uuid import uuid4

from overopt.base.errors import UserError
from overopt.base.files import Row, read_json, write_json
from overopt.store.keys import digest

POINTS = "kept-points"
FORMAT = 1  # also of the files that state none


class KeptPoints:
    """For one way of measuring. A file that is damaged counts as missing, and its point is measured again."""

    def __init__(self, store: Path, key: str) -> None:
        self._folder = store / POINTS / key

    def has(self, identity: Row) -> bool:
        return self._file(identity).is_file()

    def get(self, identity: Row) -> Row | None:
        file = self._file(identity)
        try:
            value = read_json(file)
            is_newer = value.pop("format", FORMAT) > FORMAT
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, AttributeError):
            file.unlink(missing_ok=True)
            return None
        if is_newer:
            raise UserError(f"{file} was written by a newer overopt. Upgrade, or set another store=…")
        return value

    def put(self, identity: Row, value: Row) -> None:
        """In one move, since another job may be reading."""
        self._folder.mkdir(parents=True, exist_ok=True)
        draft = self._folder / f".{uuid4().hex}"
        write_json(draft, {"format": FORMAT} | value)
        draft.replace(self._file(identity))

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _file(self, identity: Row) -> Path:
        return self._folder / f"{digest([identity])[:20]}.json"
