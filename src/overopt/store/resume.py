"""Saving an unfinished stage, so that the same command goes on from there.

A stage only adds to its folder, but for `discard`. A saved state lists the sizes of the files that were there, and
going back to it cuts them to those sizes. Random numbers need no saving: each follows from the seed and its purpose.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from overopt.base import ranks
from overopt.base.console import note, seconds_of_work
from overopt.base.errors import UserError
from overopt.base.files import Row, read_json, write_json
from overopt.base.halving import forget_halvings, halved
from overopt.base.process import on_sigterm
from overopt.base.stamps import file_digest
from overopt.training.settings import Sizes, Trainer
from overopt.training.state import is_whole

FORMAT = 2  # in format 1, every engine saved files of its own
STATES, _MANIFEST, _DISCARDED = ".states", "state.json", "discarded"
_KEPT = 2  # so that a damaged state has one to fall back on


class Saveable(Protocol):
    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...


class Resume:
    """All ranks make the same calls. The main one alone decides, and touches anything but an engine's own files."""

    def __init__(self, folder: Path, trainer: Trainer, check: Callable[[], None] = lambda: None) -> None:
        self._folder, self._trainer, self._check = folder, trainer, check
        self._number, saved = ranks.from_main(self._go_back() if ranks.is_main() else (0, {}))
        self.facts: Row = saved.get("facts", {})
        self.seconds_before: float = saved.get("seconds", 0)  # of work that earlier attempts left
        self._sizes: Sizes = saved.get("batch_sizes", trainer.sizes)  # the first release fitted none
        self._saved_at, self._must_stop = time.monotonic(), False
        forget_halvings()

    @property
    def sizes(self) -> Sizes:
        """The batch sizes, after any halving for lack of memory."""
        return {name: halved(name, size) for name, size in self._sizes.items()}

    def batch_sizes(self, choose: Callable[[], Sizes]) -> Sizes:
        """A resumed stage keeps the sizes that it began with, unless the user names some: others round differently."""
        sizes = self._sizes if self._number else choose()
        self._sizes = {name: self._trainer.with_sizes(sizes).sizes[name] for name in sizes}
        return self._sizes

    def restore(self, engine: Saveable) -> None:
        if self.facts:
            engine.load(self._state(self._number))

    def reached(self, facts: Callable[[], Row], engine: Saveable | None = None) -> None:
        """The work could be resumed here from `facts` and `engine`. They are saved if that is due, or on SIGTERM."""
        is_due = ranks.is_main() and time.monotonic() - self._saved_at >= self._trainer.save_every
        due, stopping = map(any, zip(*ranks.gather((is_due, self._must_stop)), strict=True))
        if due or stopping:
            self._save(facts(), engine)
        if stopping:
            raise KeyboardInterrupt

    def discard(self, folder: Path) -> None:
        """Remove a folder of the stage. If the newest state lists it, that state keeps it for as long as it lasts."""
        if not folder.exists():
            return
        state = self._state(self._number)
        if self._number and any(name.startswith(f"{folder.name}/") for name in read_json(state / _MANIFEST)["stage"]):
            (state / _DISCARDED).mkdir(exist_ok=True)
            folder.rename(state / _DISCARDED / folder.name)
        else:
            shutil.rmtree(folder)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Within this block, SIGTERM stops the work at the next call of `reached`, or else at the block's end."""
        with on_sigterm(lambda: setattr(self, "_must_stop", True)):
            yield
            is_stopped = any(ranks.gather(self._must_stop))
        if is_stopped:
            raise KeyboardInterrupt

    def _save(self, facts: Row, engine: Saveable | None) -> None:
        state = self._state(self._number + 1)
        state.mkdir(parents=True, exist_ok=True)
        if engine:
            engine.save(state)
        self._check()  # last before the manifest, which makes the state count
        of_ranks = ranks.gather(self.sizes)
        self._number += 1
        if ranks.is_main():
            sizes = {name: min(each[name] for each in of_ranks) for name in self._sizes}
            layout = self._trainer.layout if engine and not is_whole(state) else None
            manifest: Row = {"format": FORMAT, "layout": layout, "facts": facts}
            manifest["seconds"] = round(self.seconds_before + seconds_of_work(), 3)
            manifest |= {"batch_sizes": sizes, "own": synced_sizes(state), "stage": synced_sizes(self._folder)}
            manifest["files"] = self._digest(state, manifest)
            write_json(state / _MANIFEST, manifest | {"checksum": _checksum(manifest)})
            synced_sizes(state)
            shutil.rmtree(self._state(self._number - _KEPT), ignore_errors=True)
        ranks.gather(None)
        self._saved_at = time.monotonic()

    def _go_back(self) -> tuple[int, Row]:
        """Cut the folder back to the newest whole state, or empty it. Returns that state's number and manifest."""
        states = sorted(self._folder.glob(f"{STATES}/[0-9]*"), key=lambda state: -int(state.name))
        for state in states:
            for discarded in state.glob(f"{_DISCARDED}/*"):
                discarded.rename(self._folder / discarded.name)
            if (manifest := self._whole(state)) is None:
                note(f"{state} is incomplete or damaged, so the work goes on from before it.")
                shutil.rmtree(state)
                continue
            if manifest["format"] > FORMAT:
                raise UserError(f"{self._folder} was begun by a newer overopt. Upgrade, or remove it to begin again.")
            if manifest["layout"] not in (None, self._trainer.layout):
                raise UserError(
                    f"{self._folder} was begun by {manifest['layout']}, whose own files only it can read, and this "
                    f"is {self._trainer.layout}.\nGo on with the earlier trainer, or remove that folder to begin again."
                )
            self._cut_to(manifest["stage"])
            note("going on from its saved state")
            return int(state.name), manifest
        self._cut_to({})
        return 0, {}

    def _whole(self, state: Path) -> Row | None:
        with suppress(OSError, ValueError, LookupError, TypeError):
            manifest = read_json(state / _MANIFEST)
            is_own_whole = all((state / name).stat().st_size == size for name, size in manifest["own"].items())
            is_long_enough = all((self._folder / name).stat().st_size >= n for name, n in manifest["stage"].items())
            is_unchanged = manifest["format"] != FORMAT or (  # format 1 has sizes alone
                manifest.pop("checksum") == _checksum(manifest) and manifest["files"] == self._digest(state, manifest)
            )
            if is_own_whole and is_long_enough and is_unchanged:
                return manifest
        return None

    def _digest(self, state: Path, manifest: Row) -> str:
        """A hash of the state's and the stage's files, up to the sizes that they had when it was saved."""
        found = hashlib.sha256()
        for folder, sizes in ((state, manifest["own"]), (self._folder, manifest["stage"])):
            for name, size in sizes.items():
                found.update(_beginning_digest(folder / name, size))
        return found.hexdigest()

    def _cut_to(self, sizes: dict[str, int]) -> None:
        for name, path in reversed(list(_contents(self._folder))):
            if name in sizes:
                os.truncate(path, sizes[name])
            elif path.is_file():
                path.unlink()
            elif not any(path.iterdir()):
                path.rmdir()

    def _state(self, number: int) -> Path:
        return self._folder / STATES / str(number)


def _beginning_digest(path: Path, size: int) -> bytes:
    if path.stat().st_size == size:
        return file_digest(path)  # which reads a saved policy only once
    found = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(min(size - file.tell(), 1 << 20)):
            found.update(block)
    return found.digest()


def _checksum(manifest: Row) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def saved_layouts(folder: Path) -> set[str]:
    """The layouts of the trainers that saved states in an unfinished stage which only they can read."""
    layouts = set()
    for manifest in folder.glob(f"{STATES}/*/{_MANIFEST}"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            layouts.add(read_json(manifest)["layout"])
    return layouts - {None}


def synced_sizes(folder: Path) -> dict[str, int]:
    """The sizes of a folder's files, once they are on the disk: a power cut must not leave a promise of more."""
    sizes = {}
    for name, path in _contents(folder):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
            sizes[name] = path.stat().st_size
    return sizes


def _contents(folder: Path) -> Iterator[tuple[str, Path]]:
    named = ((path.relative_to(folder).as_posix(), path) for path in sorted(folder.rglob("*")))
    return ((name, path) for name, path in named if not name.startswith(STATES))
