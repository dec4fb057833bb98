"""The store: a folder per finished stage, named by its key."""

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from filelock import FileLock

from overopt.analysis.curve import Curve
from overopt.analysis.verdict import gold_has_fallen
from overopt.base import ranks
from overopt.base.console import note, note_from_any_rank, stopwatch
from overopt.base.errors import UserError, explaining_shortages
from overopt.base.files import Log, Row, read_json, typed_path
from overopt.base.process import collect_garbage
from overopt.base.stamps import Stamps, changed, stamps
from overopt.reporting.result import POINTS_FILE
from overopt.store import claims, drafts
from overopt.store.attempt import Attempt
from overopt.store.claims import Claim
from overopt.store.drafts import DRAFTS
from overopt.store.guard import Guard
from overopt.store.kept import StoredLedger
from overopt.store.manifest import LOG, MANIFEST, Damaged, checked, circumstances, logged
from overopt.store.resume import Resume, saved_layouts
from overopt.store.stage import BEGUN, BUILT, Job, Stage
from overopt.training.settings import Sizes, Trainer

_LOCKS, JOBS = ".locks", ".jobs"

REVISION = 1  # the first release's manifests have none
VISIBLE_WITHIN = 120.0  # seconds for a rank to see a finished stage. By default, NFS caches a listing for up to 60.


@dataclass(frozen=True)
class Build:
    key: str
    folder: Path
    content: str  # a hash of its files
    facts: Row
    reused: bool
    stamps: Stamps = field(default_factory=dict, compare=False, repr=False)  # of those files, as they were checked

    def logged(self) -> Iterator[tuple[str, Row]]:
        return logged(self.folder)

    def check_unchanged(self) -> None:
        if file := changed(self.stamps, stamps(self.stamps)):
            raise UserError(f"{file} changed in the store while this run needed it. Repeat the command.")


Builds = dict[Stage[Any], Build]
Fit = Callable[[Stage[Any], Trainer], Sizes]  # the batch sizes that a stage is to use


class Store:
    def __init__(self, root: str) -> None:
        self.root = typed_path(root).resolve()
        self._uses = self.root / JOBS / f"{uuid4().hex}.uses"  # the names of the stages that this job needs
        self._whole: dict[Path, Stamps] = {}  # the stages whose content this job has checked
        self._damaged: set[Path] = set()

    def survey(self, final: Stage[Any], trainer: Trainer) -> Builds:
        """The stages that are there and whole. One whose parent is missing has no key yet. It changes nothing."""
        builds: Builds = {}
        for stage in final.lineage():
            if all(parent in builds for parent in stage.parents):
                key = self._key(stage, stage.describe(_contents(builds), trainer))
                if build := self._reusable(stage, key):
                    builds[stage] = build
        return builds

    def layouts_begun(self, final: Stage[Any], existing: Builds, trainer: Trainer) -> set[str]:
        """The trainer layouts that the half-trained stages among the next ones need in order to resume."""
        layouts: set[str] = set()
        for stage in final.lineage():
            if stage not in existing and all(parent in existing for parent in stage.parents):
                folder = self._folder(stage, self._key(stage, stage.describe(_contents(existing), trainer)))
                layouts.update(*map(saved_layouts, drafts.resumable(folder)))
        return layouts

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Meanwhile, nothing that `build` builds or reuses is pruned, and the draft of a stage that fails stays."""
        try:
            with Claim(self._uses.with_suffix(claims.SUFFIX)).held("store"):
                yield
        finally:
            self._uses.unlink(missing_ok=True)
            self._remove_abandoned()

    def used_by_running_jobs(self) -> set[str]:
        """A job on another node counts as running until `forget_dead_jobs` finds otherwise."""
        names: set[str] = set()
        claims.refresh(self.root / JOBS)
        for uses in self.root.glob(f"{JOBS}/*.uses"):
            with Claim(uses.with_suffix(claims.SUFFIX)).if_free() as was_killed, suppress(FileNotFoundError):
                if was_killed:
                    uses.unlink()
                else:
                    names.update(uses.read_text(encoding="utf-8").split())
        return names

    def forget_dead_jobs(self) -> None:
        claims.remove_dead(file for folder in (JOBS, _LOCKS) for file in self.root.glob(f"{folder}/*{claims.SUFFIX}"))

    def claim(self, name: str) -> Claim:
        """Held to build a stage, to begin using it, and to remove it."""
        return Claim(self.root / _LOCKS / f"{name}{claims.SUFFIX}")

    def lock(self, name: str) -> FileLock:
        """A plain file lock. It ends with its process, but other nodes may not see it, so no result may rely on it."""
        return FileLock(self.root / _LOCKS / name)

    def build(self, stages: list[Stage[Any]], trainer: Trainer, log: Log, fit: Fit | None = None) -> list[Build]:
        """Build what is missing, in order. Every rank takes part, and the main one keeps the files."""
        builds: Builds = {}
        for stage in stages:
            guard = Guard(stage, {file: each for own in stage.parents for file, each in builds[own].stamps.items()})
            described = stage.describe(_contents(builds), trainer)
            key, build = self._key(stage, described), None
            folder = self._folder(stage, key)
            claim = self.claim(folder.name)
            with ExitStack() as held:
                if ranks.is_main():
                    held.enter_context(claim.held(stage.name))
                    with self._uses.open("a", encoding="utf-8") as uses:
                        uses.write(f"{folder.name}\n")
                    claims.refresh(self.root)
                    build = self._reusable(stage, key)
                reused, main_key = ranks.from_main((build is not None, key))
                if key != main_key:
                    raise UserError(f"{stage.name}: its inputs differ from rank 0's. Give all nodes the same files.")
                note(f"{stage.name}: {'reused' if reused else 'building'}")
                if not reused:
                    with explaining_shortages(stage.name):
                        attempt = Attempt(stage, folder, claim, guard)
                        build = self._build_stage(attempt, described, builds, trainer, log, fit)
            builds[stage] = self._once_visible(ranks.from_main(build))
            if reused and ranks.is_main():
                os.utime(folder)  # pruning goes by the last use
                for section, row in builds[stage].logged():
                    log(stage.section(section), row)
            if ranks.is_main():
                log(BUILT, {"name": stage.name, "folder": str(folder)})
        return list(builds.values())

    def _build_stage(
        self, attempt: Attempt, described: Row, builds: Builds, trainer: Trainer, log: Log, fit: Fit | None
    ) -> Build | None:
        """Only the main rank gets the build."""
        stage, draft, build = attempt.stage, attempt.folder, None
        parents = {parent: builds[parent].folder for parent in stage.parents}
        resume = Resume(draft, trainer, attempt.check)
        sizes = resume.batch_sizes(lambda: fit(stage, trainer)) if fit and stage.needs_models else {}
        if chosen := [f"trainer.{name}={size}" for name, size in sizes.items() if trainer.is_auto(name)]:
            note(f"{stage.name}: using {' '.join(chosen)}")
        trainer = trainer.with_sizes(sizes)

        def record(section: str, row: Row) -> None:
            attempt.log(section, row)
            log(stage.section(section), row)

        with resume.listening(), closing(StoredLedger(self.root, attempt.guard)) as ledger:
            if ranks.is_main():
                (draft / LOG).touch()
                log(BEGUN, {"name": stage.name, "folder": str(draft)})
                for section, row in logged(draft):
                    log(stage.section(section), row)
                with attempt.watching(), stopwatch() as timing:
                    facts = stage.build(Job(draft, trainer, record, resume, parents, ledger, attempt.check))
                facts |= {"usage": ledger.usage} if ledger.usage else {}
                used = {"zero_stage": trainer.zero_stage, "processes": ranks.count(), "precision": trainer.precision}
                facts |= {"trainer": used | resume.sizes} if sizes else {}
                facts |= circumstances(stage.needs_models) | {"timing": timing}
                facts |= {"seconds_before": resume.seconds_before} if resume.seconds_before else {}
                manifest = {"name": stage.name, "version": stage.version, "inputs": described}
                manifest = attempt.finish(manifest | {"revision": REVISION, "facts": facts})
                self._whole[attempt.finished] = found = _stamps_in(attempt.finished)
                build = _as_build(attempt.finished, manifest, found, reused=False)
            else:
                with attempt.watching(), TemporaryDirectory() as scratch:
                    stage.build(Job(Path(scratch), trainer, lambda *_: None, resume, parents, ledger, attempt.check))
        _release_models()
        return build

    def _remove_abandoned(self) -> None:
        """Unfinished folders with nothing to go on from, once no running job needs their stage."""
        for draft in self.root.glob(f"{DRAFTS}/*"):
            with suppress(FileNotFoundError), self.claim(name := drafts.stage_of(draft)).if_free() as is_free:
                if is_free and not drafts.has_state(draft) and name not in self.used_by_running_jobs():
                    shutil.rmtree(draft, ignore_errors=True)

    def _key(self, stage: Stage[Any], described: Row) -> str:
        """An outdated build keeps its folder, for the release that made it, and the stage gets another key."""
        key = stage.key(described)
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, UserError):  # missing or damaged
            folder = self._folder(stage, key)
            if is_outdated(read_json(folder / MANIFEST), folder):
                return stage.key(described | {"revision": REVISION})
        return key

    def _folder(self, stage: Stage[Any], key: str) -> Path:
        return self.root / f"{stage.name}-{key}"

    def _reusable(self, stage: Stage[Any], key: str) -> Build | None:
        folder = self._folder(stage, key)
        if not folder.is_dir():
            return None
        try:
            found = _stamps_in(folder)
            manifest = checked(folder, by_content=ranks.is_main() and self._whole.get(folder) != found)
        except Damaged as damage:
            if folder not in self._damaged:
                note(f"warning: {folder} is damaged: {damage}. It must be built again.")
            self._damaged.add(folder)
            return None
        except OSError as error:
            raise UserError(f"{stage.name}: can't read the store: {error}. Check its permissions.") from error
        self._whole[folder] = found
        return _as_build(folder, manifest, found, reused=True)

    def _once_visible(self, build: Build | None) -> Build:
        """The main rank's build, once this rank's node shows it."""
        assert build is not None
        deadline, has_spoken = time.monotonic() + VISIBLE_WITHIN, False
        while not ranks.is_main():
            with suppress(Damaged, OSError):
                found = _stamps_in(build.folder)
                manifest = checked(build.folder, by_content=False)
                if manifest["content"] == build.content:
                    return _as_build(build.folder, manifest, found, build.reused)
            if time.monotonic() > deadline:
                raise UserError(
                    f"rank {ranks.index()} can't see {build.folder} after {VISIBLE_WITHIN:g} seconds. "
                    "All nodes must share the store."
                )
            if not has_spoken:
                has_spoken = True
                note_from_any_rank(f"waiting up to {VISIBLE_WITHIN:g} seconds to see {build.folder}")
            claims.refresh(self.root)
            time.sleep(0.2)
        return build


def _as_build(folder: Path, manifest: Row, found: Stamps, reused: bool) -> Build:
    files = [folder / name for name in (*manifest["sizes"], LOG)]
    own = {file: found[file] for file in files if file in found}
    return Build(folder.name.rpartition("-")[2], folder, manifest["content"], manifest["facts"], reused, own)


def _stamps_in(folder: Path) -> Stamps:
    return stamps(folder.rglob("*"))


def _release_models() -> None:
    """Free a stage's models before the next stage loads its own."""
    if zero := sys.modules.get("overopt.training.zero"):
        zero.release()
    collect_garbage()


def _contents(builds: Builds) -> dict[Stage[Any], str]:
    return {stage: build.content for stage, build in builds.items()}


def is_outdated(manifest: Row, folder: Path) -> bool:
    """Whether a fault of the first release, whose manifests have no `revision`, affected this build.

    That release cut role markers off long prompts, took rounding noise for a curve's unit, and went on training after
    a `degraded` fall despite `eval.stop_on_fall`.
    """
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
