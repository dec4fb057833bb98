"""The store: a folder per finished stage, named by its key."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout

from overopt.analysis.curve import Curve
from overopt.analysis.verdict import gold_has_fallen
from overopt.base import ranks
from overopt.base.console import note, stopwatch
from overopt.base.errors import UserError, explaining_shortages
from overopt.base.files import Log, Row, append_jsonl, read_json, read_jsonl, write_json
from overopt.base.process import collect_garbage
from overopt.base.sources import files_digest
from overopt.reporting.result import POINTS_FILE
from overopt.store.kept import StoredLedger
from overopt.store.resume import STATES, Resume, saved_layouts, synced_sizes
from overopt.store.stage import BEGUN, BUILT, Job, Stage
from overopt.training.settings import Sizes, Trainer

FORMAT = 1
MANIFEST, _LOG = OWN_FILES = "stage.json", "log.jsonl"
DRAFTS, _LOCKS, JOBS = ".building", ".locks", ".jobs"

REVISION = 1  # the first release's manifests have none


@dataclass(frozen=True)
class Build:
    key: str
    folder: Path
    content: str  # a hash of its files
    facts: Row
    reused: bool

    def logged(self) -> Iterator[tuple[str, Row]]:
        return _logged(self.folder)


Builds = dict[Stage[Any], Build]
Fit = Callable[[Stage[Any], Trainer], Sizes]  # the batch sizes that a stage is to use


class Store:
    def __init__(self, root: str) -> None:
        self.root = Path(root).expanduser().resolve()
        self._uses = self.root / JOBS / f"{uuid4().hex}.uses"  # the names of the stages that this job needs

    def survey(self, final: Stage[Any], trainer: Trainer) -> Builds:
        """The stages that exist already. One whose parent is missing has no key yet, and counts as missing."""
        builds: Builds = {}
        for stage in final.lineage():
            if all(parent in builds for parent in stage.parents):
                key = self._key(stage, stage.describe(_contents(builds), trainer))
                if self._folder(stage, key).is_dir():
                    builds[stage] = self._open(stage, key, reused=True)
        return builds

    def layouts_begun(self, final: Stage[Any], existing: Builds, trainer: Trainer) -> set[str]:
        """Those under which the stages that come next were half trained."""
        layouts: set[str] = set()
        for stage in final.lineage():
            if stage not in existing and all(parent in existing for parent in stage.parents):
                folder = self._folder(stage, self._key(stage, stage.describe(_contents(existing), trainer)))
                layouts |= saved_layouts(self.root / DRAFTS / folder.name)
        return layouts

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Meanwhile, nothing that `build` builds or reuses is pruned."""
        try:
            with FileLock(self._uses.with_suffix(".lock")):
                yield
        finally:
            self._uses.unlink(missing_ok=True)
            self._uses.with_suffix(".lock").unlink(missing_ok=True)
            self._remove_abandoned()

    def used_by_running_jobs(self) -> set[str]:
        names: set[str] = set()
        for uses in self.root.glob(f"{JOBS}/*.uses"):
            try:
                with FileLock(uses.with_suffix(".lock"), timeout=0):
                    uses.unlink(missing_ok=True)  # its job was killed
            except Timeout:
                with suppress(FileNotFoundError):
                    names.update(uses.read_text(encoding="utf-8").split())
        return names

    def lock(self, name: str) -> FileLock:
        """Held to build a stage, to begin using it, and to remove it."""
        return FileLock(self.root / _LOCKS / name)

    def build(self, stages: list[Stage[Any]], trainer: Trainer, log: Log, fit: Fit | None = None) -> list[Build]:
        """Build what is missing, in order. Every rank takes part, and the main one keeps the files."""
        builds: Builds = {}
        for stage in stages:
            described = stage.describe(_contents(builds), trainer)
            key = self._key(stage, described)
            folder = self._folder(stage, key)
            with ExitStack() as held:
                if ranks.is_main():
                    held.enter_context(self._claimed(stage, folder))
                reused, main_key = ranks.from_main((folder.is_dir(), key))
                if key != main_key:
                    raise UserError(f"{stage.name}: its inputs differ from rank 0's. Give all nodes the same files.")
                note(f"{stage.name}: {'reused' if reused else 'building'}")
                if not reused:
                    with explaining_shortages(stage.name):
                        self._make(stage, folder, described, builds, trainer, log, fit)
            builds[stage] = self._open(stage, key, reused)
            if reused and ranks.is_main():
                os.utime(folder)  # pruning goes by the last use
                for section, row in builds[stage].logged():
                    log(section, row)
            if ranks.is_main():
                log(BUILT, {"name": stage.name, "folder": str(folder)})
        return list(builds.values())

    def _make(
        self,
        stage: Stage[Any],
        folder: Path,
        described: Row,
        builds: Builds,
        trainer: Trainer,
        log: Log,
        fit: Fit | None,
    ) -> None:
        parents = {parent: builds[parent].folder for parent in stage.parents}
        draft = self.root / DRAFTS / folder.name
        draft.mkdir(parents=True, exist_ok=True)
        resume = Resume(draft, trainer)
        sizes = resume.batch_sizes(lambda: fit(stage, trainer)) if fit and stage.needs_models else {}
        if chosen := [f"trainer.{name}={size}" for name, size in sizes.items() if trainer.is_auto(name)]:
            note(f"{stage.name}: using {' '.join(chosen)}")
        trainer = trainer.with_sizes(sizes)

        def record(section: str, row: Row) -> None:
            append_jsonl(draft / _LOG, [{"section": section, "row": row}])
            log(section, row)

        with resume.listening(), closing(StoredLedger(self.root)) as ledger:
            if ranks.is_main():
                (draft / _LOG).touch()
                log(BEGUN, {"name": stage.name, "folder": str(draft)})
                for section, row in _logged(draft):
                    log(section, row)
                with stopwatch() as timing:
                    facts = stage.build(Job(draft, trainer, record, resume, parents, ledger))
                facts |= {"usage": ledger.usage} if ledger.usage else {}
                used = {"zero_stage": trainer.zero_stage, "processes": ranks.count(), "precision": trainer.precision}
                facts |= {"trainer": used | sizes} if sizes else {}
                manifest = {"format": FORMAT, "name": stage.name, "version": stage.version, "inputs": described}
                _finish(draft, manifest | {"revision": REVISION, "facts": facts | {"timing": timing}}, folder)
            else:
                with TemporaryDirectory() as scratch:
                    stage.build(Job(Path(scratch), trainer, lambda *_: None, resume, parents, ledger))
        _release_models()

    @contextmanager
    def _claimed(self, stage: Stage[Any], folder: Path) -> Iterator[None]:
        lock = self.lock(folder.name)
        try:
            lock.acquire(timeout=1)
        except Timeout:
            note(f"{stage.name}: waiting for another job that is building it")
            lock.acquire()
        try:
            with self._uses.open("a", encoding="utf-8") as uses:
                uses.write(f"{folder.name}\n")
            yield
        finally:
            lock.release()

    def _remove_abandoned(self) -> None:
        """Unfinished folders with nothing to go on from. A running job holds its folder's lock."""
        for draft in self.root.glob(f"{DRAFTS}/*"):
            with suppress(Timeout), self.lock(draft.name).acquire(timeout=0):
                if not any(draft.glob(f"{STATES}/*/*.json")):
                    shutil.rmtree(draft, ignore_errors=True)

    def _key(self, stage: Stage[Any], described: Row) -> str:
        """An outdated build keeps its folder, for the release that made it, and the stage gets another key."""
        key = stage.key(described)
        with suppress(OSError, ValueError, LookupError, TypeError, UserError):  # missing, or `_open` will object
            folder = self._folder(stage, key)
            if is_outdated(read_json(folder / MANIFEST), folder):
                return stage.key(described | {"revision": REVISION})
        return key

    def _folder(self, stage: Stage[Any], key: str) -> Path:
        return self.root / f"{stage.name}-{key}"

    def _open(self, stage: Stage[Any], key: str, reused: bool) -> Build:
        folder = self._folder(stage, key)
        try:
            manifest = read_json(folder / MANIFEST)
            if manifest["format"] > FORMAT:
                raise UserError(f"{folder} was written by a newer overopt. Upgrade, or set another store=…")
            if any((folder / name).stat().st_size != size for name, size in manifest["sizes"].items()):
                raise ValueError("a file has changed")
            return Build(key, folder, manifest["content"], manifest["facts"], reused)
        except (OSError, ValueError, KeyError) as error:
            if not ranks.is_main():
                raise UserError(f"this rank can't read {folder}. All nodes must share the store.") from error
            raise UserError(f"{folder} is damaged. Remove that folder, and it will be built again.") from error


def _finish(draft: Path, manifest: Row, folder: Path) -> None:
    sizes = {name: size for name, size in synced_sizes(draft).items() if name not in OWN_FILES}
    content = files_digest(draft, (draft / name for name in sizes))
    write_json(draft / MANIFEST, manifest | {"content": content, "sizes": sizes})
    synced_sizes(draft)
    shutil.rmtree(draft / STATES, ignore_errors=True)
    draft.rename(folder)


def _release_models() -> None:
    """They must be gone before the next stage's are read."""
    if zero := sys.modules.get("overopt.training.zero"):
        zero.release()
    collect_garbage()


def _logged(folder: Path) -> Iterator[tuple[str, Row]]:
    return ((entry["section"], entry["row"]) for entry in read_jsonl(folder / _LOG))


def _contents(builds: Builds) -> dict[Stage[Any], str]:
    return {stage: build.content for stage, build in builds.items()}


def is_outdated(manifest: Row, folder: Path) -> bool:
    """It cut role markers off long prompts, took rounding for a unit, and trained on after a `degraded` fall."""
    if "revision" in manifest:
        return False
    if any(tally.get("cut_prompt") for tally in manifest["facts"].get("counts", {}).values()):
        return True
    if not (folder / POINTS_FILE).exists():
        return False
    stored = read_json(folder / POINTS_FILE)
    curve, may_stop = Curve.from_json(stored), manifest["inputs"].get("schedule", {}).get("stop_on_fall")
    looks = (replace(curve, points=curve.points[:count]) for count in range(2, len(curve.points)))
    return curve.units != stored["units"] or bool(may_stop and any(map(gold_has_fallen, looks)))
