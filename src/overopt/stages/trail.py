"""Which checkpoints make one training's curve, in a folder that loses old ones and may be trained into again.

The trainer's log tells: that of an earlier checkpoint is the beginning of a later one's. Where there is no log, we go
by what was seen in the folder together.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from overopt.base.console import note
from overopt.base.files import Row
from overopt.models.checkpoints import Checkpoint, CheckpointFolder
from overopt.models.saving import Progress, progress_of
from overopt.store.points import KeptPoints


class Seen(NamedTuple):
    identity: Row
    entries: int  # in the trainer's log
    log: str  # their hash
    is_outlived: bool = False  # an earlier step was replaced after it was seen, and no log tells more

    @property
    def step(self) -> int:
        return self.identity["step"]

    def begins(self, history: Sequence[str]) -> bool:
        return 0 < self.entries <= len(history) and history[self.entries - 1] == self.log


class Trail:
    def __init__(self, folder: CheckpointFolder, kept: KeptPoints) -> None:
        self._folder, self._kept, self._name = folder, kept, {"folder": str(folder.root.resolve())}
        stored = kept.get(self._name) or {"seen": [], "history": []}
        self._seen, self._history = [Seen(*each) for each in stored["seen"]], tuple(stored["history"])
        self._has_looked = False
        self.present: dict[int, Checkpoint] = {}  # by step
        self.warnings: list[Row] = []
        self.has_ended = False

    def look(self) -> list[Row]:
        """The identities of the curve's checkpoints: those that are there, and those that were measured and left."""
        found = {each.step: each for each in self._folder.look()}
        logs = {step: progress_of(Path(each.source.path)) for step, each in found.items()}
        newest = max(
            (each for each in logs.values() if each.history), key=lambda each: each.saved_at, default=Progress()
        )
        if newest.history:
            histories = [*(each.history for each in logs.values()), self._history]
            self._history = max((each for each in histories if _agree(each, newest.history)), key=len)
        now = [Seen(found[step].identity, len(log.history), "".join(log.history[-1:])) for step, log in logs.items()]
        strays = [each for each in now if each.entries and not each.begins(self._history)]
        self._warn(strays, "Left out, since an earlier training wrote them into this folder")
        now = self._marked([each for each in now if each not in strays])
        self._warn((each for each in now if each.is_outlived), "On the curve, but older than a step before them")
        gone = self._gone(now, has_log=bool(newest.history))
        self._seen, self._has_looked = sorted([*gone, *now], key=lambda each: each.step), True
        self.present = {each.step: found[each.step] for each in now}
        self.has_ended = any(logs[step].is_final for step in list(self.present)[-1:])
        self.has_ended &= not self._folder.is_being_written
        return [each.identity for each in self._seen]

    def remember(self) -> None:
        self._kept.put(self._name, {"seen": self._seen, "history": self._history})

    def existing(self) -> list[Row]:
        paths = {step: Path(each.source.path) for step, each in self.present.items() if not each.was_rewritten}
        return [{"step": step, "path": str(path)} for step, path in paths.items() if path.is_dir()]

    def _marked(self, now: list[Seen]) -> list[Seen]:
        replaced, before = self._replaced(now), {each.step: each for each in self._seen}

        def is_outlived(own: Seen) -> bool:
            if (was := before.get(own.step)) is None or was.identity != own.identity:
                return False
            return was.is_outlived or any(
                each.step < own.step and not (each.entries and own.entries) for each in replaced
            )

        return [each._replace(is_outlived=is_outlived(each)) for each in now]

    def _replaced(self, now: list[Seen]) -> list[Seen]:
        before = {each.step: each.identity for each in self._seen}
        return [each for each in now if before.get(each.step, each.identity) != each.identity]

    def _gone(self, now: list[Seen], has_log: bool) -> list[Seen]:
        """Those that were measured before they left, as far as they surely belong with those that are there `now`."""
        present = {each.step: each.identity for each in now}
        left = [each for each in self._seen if present.get(each.step) != each.identity]
        logged = [each.begins(self._history) for each in self._seen if each.entries and has_log]
        goes_on = self._has_looked and all(step > each.step for step in present for each in self._seen)
        is_linked = len(left) < len(self._seen) or any(logged) or goes_on
        is_linked &= all(logged) and not self._replaced(now)

        def belongs(own: Seen) -> bool:
            is_same = own.begins(self._history) if own.entries and has_log else is_linked and not own.is_outlived
            return is_same and own.step not in present

        measured = [each for each in left if self._kept.has(each.identity)]
        self._warn(
            (each for each in measured if not belongs(each)),
            "Measured earlier and now left out, since nothing shows that they are of the training in this folder",
        )
        for each in left:
            if each not in measured and each.step not in present:
                note(f"method.path: step {each.step} was removed before it could be measured")
        return list(filter(belongs, measured))

    def _warn(self, checkpoints: Iterable[Seen], what: str) -> None:
        steps = ", ".join(str(each.step) for each in checkpoints)
        message = f"Checkpoints of another training? {what}: steps {steps}. Give each training a folder of its own."
        if steps and (warning := {"code": "other_training", "message": message}) not in self.warnings:
            self.warnings = [*(each for each in self.warnings if what not in each["message"]), warning]
            note(f"warning: {message}")


def _agree(one: Sequence[str], other: Sequence[str]) -> bool:
    shared = min(len(one), len(other))
    return bool(shared) and one[shared - 1] == other[shared - 1]
