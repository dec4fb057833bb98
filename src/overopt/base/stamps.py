"""Hashing files, and telling from their sizes and times whether they have changed."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

Stamp = tuple[int, int, int]  # a file's size, when it was written, and when it last changed in any way
Stamps = dict[Path, Stamp]

_LARGE = 16 << 20  # bytes. A smaller file can be written twice within one tick of a file system's clock.
_hashed: dict[Path, tuple[Stamp, bytes]] = {}


def stamps(paths: Iterable[Path]) -> Stamps:
    """The stamp of each path that is a file. Each is opened, since NFS otherwise answers from its cache."""
    found = {}
    for path in filter(Path.is_file, paths):
        with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
            found[path] = _stamp(file.fileno())
    return found


def changed(before: Stamps, now: Stamps) -> Path | None:
    return next((path for path in sorted(before | now) if before.get(path) != now.get(path)), None)


def files_digest(folder: Path, paths: Iterable[Path]) -> str:
    """A hash of the contents of these files, and of their names within the folder."""
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, paths)):
        digest.update(path.relative_to(folder).as_posix().encode() + file_digest(path))
    return digest.hexdigest()


def file_digest(path: Path) -> bytes:
    """A process reads a large file only once, unless it changes."""
    with path.open("rb") as file:
        stamp = _stamp(file.fileno())
        if path in _hashed and _hashed[path][0] == stamp:
            return _hashed[path][1]
        digest = hashlib.file_digest(file, "sha256").digest()
    if stamp[0] >= _LARGE:
        _hashed[path] = stamp, digest
    return digest


def _stamp(descriptor: int) -> Stamp:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
