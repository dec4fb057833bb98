"""The folder in which a stage is built.

Each attempt gives it a new name. So a job that was taken for dead, and wakes up, can't reach it any more.
"""

import os
import shutil
from pathlib import Path
from uuid import uuid4

from overopt.base.files import Row, append_jsonl
from overopt.store.claims import refresh
from overopt.store.manifest import LOG
from overopt.store.resume import STATES

DRAFTS = ".building"
_ATTEMPT = "@"  # the first release's drafts have only their stage's name


class Draft:
    """It takes over an earlier draft that has a saved state. Only the holder of the stage's claim may make one."""

    def __init__(self, finished: Path) -> None:
        self.folder, self._vouched_sizes = _new_name(finished), dict[Path, int]()
        refresh(self.folder.parent)
        if earlier := resumable(finished):
            earlier[0].rename(self.folder)
            for file in self._growing():  # an earlier holder may have it open
                Path(shutil.copy(file, self.folder / ".copy")).replace(file)
        self.folder.mkdir(exist_ok=True)

    def log(self, section: str, row: Row) -> None:
        append_jsonl(self.folder / LOG, [{"section": section, "row": row}])
        self.vouch()

    def vouch(self) -> None:
        """Record the files' sizes. Call it when all that they hold is known to come from the planned inputs."""
        self._vouched_sizes = {file: file.stat().st_size for file in self._growing()}

    def shrunk(self) -> list[Path]:
        """The files that are shorter than at the last `vouch`. A stage only appends, so something else cut them."""
        return [file for file, size in self._vouched_sizes.items() if not file.is_file() or file.stat().st_size < size]

    def cut_to_vouched(self) -> None:
        """Drop what was written since the last `vouch`, so that it is neither shown as a curve nor resumed from."""
        shrunk = self.shrunk()
        for file in self._growing():
            os.truncate(file, 0 if file in shrunk else self._vouched_sizes.get(file, 0))

    def _growing(self) -> list[Path]:
        return list(self.folder.glob("*.jsonl"))


def stage_of(folder: Path) -> str:
    """The name of the finished folder."""
    return folder.name.partition(_ATTEMPT)[0]


def has_state(draft: Path) -> bool:
    return any(draft.glob(f"{STATES}/*/*.json"))


def resumable(finished: Path) -> list[Path]:
    drafts = sorted(finished.parent.glob(f"{DRAFTS}/*"))
    return [draft for draft in drafts if stage_of(draft) == finished.name and has_state(draft)]


def set_aside(folder: Path, root: Path) -> Path:
    """Move a folder among the drafts, to be deleted there. That is one move, so no job finds it half deleted."""
    return folder.rename(_new_name(root / stage_of(folder)))


def _new_name(finished: Path) -> Path:
    (finished.parent / DRAFTS).mkdir(exist_ok=True)
    return finished.parent / DRAFTS / f"{finished.name}{_ATTEMPT}{uuid4().hex[:8]}"
