"""What a run had learned when it failed or was stopped, and why it did."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import groupby, takewhile
from operator import itemgetter
from pathlib import Path
from typing import Any

from overopt.analysis.curve import Curve
from overopt.base.errors import UserError
from overopt.base.files import Log, Row, read_json
from overopt.config import Config
from overopt.functions import secrets
from overopt.reporting.result import POINTS_FILE, SAMPLES_FILE, Measured, write_measured
from overopt.scorers.settings import Calling
from overopt.stages.optimize import Measuring
from overopt.store.drafts import stage_of
from overopt.store.manifest import MANIFEST, Damaged, checked
from overopt.store.stage import BEGUN, BUILT, Stage
from overopt.store.store import Build, Builds

INTERRUPTED = "It was interrupted."
_LONGEST_CAUSE = 400


class Progress:
    """Which stages were begun and built. It learns that from their log, since after a failure no rank can be asked."""

    def __init__(self, final: Stage[Any] | None, store: Path) -> None:
        self.stages, self._store = {stage.name: stage for stage in (final.lineage() if final else ())}, store
        self._drafts: dict[str, Path] = {}
        self._built: dict[str, Path] = {}
        self.training: dict[str, dict[int, Row]] = defaultdict(dict)  # by the section of each round, and by step
        self.stage: str | None = None  # the one that is being built

    def before(self, log: Log) -> Log:
        def listening(section: str, row: Row) -> None:
            if section == BEGUN:
                self.stage, self._drafts[row["name"]] = row["name"], Path(row["folder"])
                self._built.pop(row["name"], None)  # a watched folder's stages are built again and again
            elif section == BUILT:
                self.stage, self._built[row["name"]] = None, Path(row["folder"])
            elif section.endswith("train"):
                self.training[section][row["step"]] = row
            log(section, row)

        return listening

    @contextmanager
    def explaining_damage(self) -> Iterator[None]:
        """A stored file that is damaged after it was checked makes its reader fail in any way."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            for folder in self._built.values():
                try:
                    checked(folder)
                except Damaged as damage:
                    raise UserError(f"{folder} is damaged: {damage}. Repeat the command to build it again.") from error
            raise

    def builds(self) -> Builds:
        """The finished stages."""
        builds: Builds = {}
        for name, stage in self.stages.items():
            if (folder := self.folder(name)) and folder.parent == self._store:
                manifest, key = read_json(folder / MANIFEST), folder.name.removeprefix(f"{name}-")
                builds[stage] = Build(key, folder, manifest["content"], manifest["facts"], name not in self._drafts)
        return builds

    def folder(self, name: str) -> Path | None:
        """A stage's folder, finished or not. SIGTERM can come after a draft was moved, and before that was logged."""
        if name in self._built or name not in self._drafts:
            return self._built.get(name)
        draft = self._drafts[name]
        finished = self._store / stage_of(draft)
        return next((folder for folder in (draft, finished) if folder.is_dir()), None)

    def measured(self, scratch: Path) -> tuple[Measured, Stage[Any]] | None:
        """The latest curve, which has the most scores, and its stage. A draft's whole points go into `scratch`."""
        builds = self.builds()
        for name, stage in reversed(self.stages.items()):
            if stage in builds and (builds[stage].folder / POINTS_FILE).exists():
                checked(builds[stage].folder)  # its damage may be why the run ended
                return Measured.in_folder(builds[stage].folder), stage
            if isinstance(stage, Measuring) and (draft := self.folder(name)):
                samples = list(whole_points(draft / SAMPLES_FILE, stage.size // stage.points))
                if samples:
                    return write_measured(scratch, Curve.of_samples(samples), samples), stage
        return None


def whole_points(file: Path, answers: int) -> Iterator[Row]:
    """The samples of the points that have all of their answers. A kill can cut the last one anywhere."""
    with suppress(FileNotFoundError), file.open("rb") as lines:
        rows = map(json.loads, takewhile(lambda line: line.endswith(b"\n"), lines))
        points = (list(own) for _, own in groupby(rows, itemgetter("step")))
        for point in takewhile(lambda point: len(point) == answers, points):
            yield from point


def cause_of(error: BaseException, config: Config) -> str:
    """The error in one line without secrets, to be saved in the run folder."""
    if not isinstance(error, Exception):
        return INTERRUPTED
    scorers = [*config.called.values(), config.sampling]
    text = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    private = {str(number): each.private for number, each in enumerate(scorers) if isinstance(each, Calling)}
    first = secrets.scrubbed(text, private).strip().partition("\n")[0]
    return f"{first[:_LONGEST_CAUSE]}…" if first[_LONGEST_CAUSE:] else f"{first.rstrip('.: ')}."
