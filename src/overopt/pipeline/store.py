"""The store: a folder per finished stage, named by its key."""

import gc
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

from overopt import ranks
from overopt.console import note
from overopt.errors import UserError
from overopt.files import Row, json_line, read_json, read_jsonl, write_json
from overopt.pipeline.stage import Job, Log, Stage
from overopt.sources import files_digest
from overopt.training.settings import Trainer

FORMAT = 1
_MANIFEST, _LOG = OWN_FILES = "stage.json", "log.jsonl"


@dataclass(frozen=True)
class Build:
    key: str
    folder: Path
    content: str  # a hash of its files
    facts: Row
    reused: bool

    def logged(self) -> Iterator[tuple[str, Row]]:
        return ((entry["section"], entry["row"]) for entry in read_jsonl(self.folder / _LOG))


Builds = dict[Stage, Build]


class Store:
    def __init__(self, root: str) -> None:
        self.root = Path(root).expanduser().resolve()

    def survey(self, final: Stage) -> Builds:
        """The stages that exist already. One whose parent is missing has no key yet, and counts as missing."""
        builds: Builds = {}
        for stage in final.lineage():
            if all(parent in builds for parent in stage.parents):
                key = stage.key(stage.describe(_contents(builds)))
                if self._folder(stage, key).is_dir():
                    builds[stage] = self._open(stage, key, reused=True)
        return builds

    def build(self, stages: list[Stage], trainer: Trainer, log: Log) -> list[Build]:
        """Build what is missing, in order. Every rank takes part, and the main one keeps the files."""
        builds: Builds = {}
        for stage in stages:
            described = stage.describe(_contents(builds))
            key = stage.key(described)
            with ExitStack() as held:
                if ranks.is_main() and not self._folder(stage, key).is_dir():
                    held.enter_context(self._locked(stage, key))
                reused = ranks.from_main(self._folder(stage, key).is_dir())
                note(f"{stage.name}: {'reused' if reused else 'building'}")
                if not reused:
                    self._make(stage, key, described, builds, trainer, log)
            ranks.gather(None)  # the others wait here until the main rank has renamed the folder
            builds[stage] = self._open(stage, key, reused)
            if reused and ranks.is_main():
                for section, row in builds[stage].logged():
                    log(section, row)
        return list(builds.values())

    def remove_abandoned(self) -> None:
        """Unfinished folders of jobs that were killed. A running job holds its folder's lock."""
        for draft in self.root.glob(".building/*"):
            with suppress(Timeout), FileLock(self.root / ".locks" / draft.name, timeout=0):
                shutil.rmtree(draft, ignore_errors=True)

    def _make(self, stage: Stage, key: str, described: Row, builds: Builds, trainer: Trainer, log: Log) -> None:
        gc.collect()  # an earlier stage's models must be gone before this one's are read
        inputs = stage.arguments({parent: build.folder for parent, build in builds.items()})
        if not ranks.is_main():
            with TemporaryDirectory() as scratch:
                stage.make(Job(Path(scratch), trainer, lambda *_: None), **inputs)
            return
        with (
            self._draft(self._folder(stage, key)) as draft,
            (draft / _LOG).open("w", encoding="utf-8") as file,
        ):

            def record(section: str, row: Row) -> None:
                file.write(json_line({"section": section, "row": row}))
                log(section, row)

            facts = stage.make(Job(draft, trainer, record), **inputs)
            manifest = {"format": FORMAT, "name": stage.name, "version": stage.version, "inputs": described}
            files = [path for path in draft.rglob("*") if path.is_file() and path != draft / _LOG]
            manifest |= {"facts": facts, "content": files_digest(draft, files)}
            sizes = {path.relative_to(draft).as_posix(): path.stat().st_size for path in files}
            write_json(draft / _MANIFEST, manifest | {"sizes": sizes})

    @contextmanager
    def _draft(self, folder: Path) -> Iterator[Path]:
        draft = self.root / ".building" / folder.name
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        try:
            yield draft
            for path in filter(Path.is_file, draft.rglob("*")):
                with path.open("rb+") as file:
                    os.fsync(file.fileno())  # or a power cut could leave a finished name on empty files
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    @contextmanager
    def _locked(self, stage: Stage, key: str) -> Iterator[None]:
        lock = FileLock(self.root / ".locks" / self._folder(stage, key).name)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            note(f"{stage.name}: waiting for another job that is building it")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _folder(self, stage: Stage, key: str) -> Path:
        return self.root / f"{stage.name}-{key}"

    def _open(self, stage: Stage, key: str, reused: bool) -> Build:
        folder = self._folder(stage, key)
        try:
            manifest = read_json(folder / _MANIFEST)
            if manifest["format"] > FORMAT:
                raise UserError(f"{folder} was written by a newer overopt. Upgrade, or set another store=…")
            if any((folder / name).stat().st_size != size for name, size in manifest["sizes"].items()):
                raise ValueError("a file has changed")
            return Build(key, folder, manifest["content"], manifest["facts"], reused)
        except (OSError, ValueError, KeyError) as error:
            raise UserError(f"{folder} is damaged. Remove that folder, and it will be built again.") from error


def _contents(builds: Builds) -> dict[Stage, str]:
    return {stage: build.content for stage, build in builds.items()}
