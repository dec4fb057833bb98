"""Paths as users type them, and the JSON files that overopt writes and reads back."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Log = Callable[[str, Row], None]  # takes a section, such as "curve", and one row of numbers


def typed_path(path: str | os.PathLike[str]) -> Path:
    """As in a shell, `~name` stays as it is if there is no such user. `Path.expanduser` would raise an error."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def json_line(row: Row) -> str:
    return json.dumps(row, allow_nan=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")


@contextmanager
def in_one_move(path: Path) -> Iterator[Path]:
    """Yields a temporary file that then replaces `path`, so that `path` is never half written."""
    yield (draft := path.with_name(".draft"))
    draft.replace(path)


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_jsonl(path: Path, rows: Iterable[Row]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(map(json_line, rows))


def append_jsonl(path: Path, rows: Iterable[Row]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(map(json_line, rows))


def read_jsonl(path: Path) -> Iterator[Row]:
    with path.open(encoding="utf-8") as file:
        yield from map(json.loads, file)
