"""One try at building a stage. It keeps its work only while it holds the claim, and has the planned inputs."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from overopt.base import ranks
from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.store import claims
from overopt.store.claims import Claim
from overopt.store.drafts import Draft, set_aside
from overopt.store.guard import Guard
from overopt.store.manifest import Damaged, checked, seal
from overopt.store.resume import STATES
from overopt.store.stage import Stage


class Attempt:
    def __init__(self, stage: Stage[Any], finished: Path, claim: Claim, guard: Guard) -> None:
        self.stage, self.guard, self.finished, self._claim = stage, guard, finished, claim
        self._draft = Draft(finished) if ranks.is_main() else None
        self.folder: Path = ranks.from_main(self._draft.folder if self._draft else finished)
        self._is_spoiled = False

    def check(self) -> None:
        """Fail if the claim is lost or an input has changed. All ranks call it: each may have its own model files."""
        if problem := next(filter(None, ranks.gather(self._problem())), None):
            self._is_spoiled = True
            raise UserError(problem)
        if self._draft:
            self._draft.vouch()

    def log(self, section: str, row: Row) -> None:
        assert self._draft is not None
        if problem := self._problem():
            raise UserError(problem)
        self._draft.log(section, row)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Check before and after the work. A changed file can cause any error, so it is reported in place of that."""
        if self._draft:
            self._draft.vouch()
        try:
            self.check()
            yield
            self.check()
        except BaseException as error:
            problem = self._problem()
            if (problem or self._is_spoiled) and self._draft and self._claim.is_held:
                self._draft.cut_to_vouched()
            if problem and isinstance(error, Exception):
                raise UserError(problem) from error
            raise

    def finish(self, manifest: Row) -> Row:
        try:
            manifest = seal(self.folder, manifest)
        finally:
            if not self._claim.is_held:
                raise UserError(self._lost_claim)
        shutil.rmtree(self.folder / STATES, ignore_errors=True)
        try:
            self.folder.rename(self.finished)
        except OSError:
            return self._finish_over_existing(manifest)
        return manifest

    def _finish_over_existing(self, own: Row) -> Row:
        """The stage's folder exists. Use it if it is whole. Otherwise move it aside, since others may have it open."""
        claims.refresh(self.finished.parent)
        with suppress(Damaged):
            return checked(self.finished)
        try:
            set_aside(self.finished, self.finished.parent)
            self.folder.rename(self.finished)
        except OSError as error:
            raise UserError(f"{self.stage.name}: can't finish {self.finished}: {error}. Repeat the command.") from error
        return own

    def _problem(self) -> str | None:
        if self._draft and not self._claim.is_held:
            return self._lost_claim
        if self._draft and (shrunk := self._draft.shrunk()):
            return f"{self.stage.name}: something cut or removed {shrunk[0]} while it was written. Repeat the command."
        try:
            self.guard.check()
        except UserError as error:
            return str(error)
        return None

    @property
    def _lost_claim(self) -> str:
        return (
            f"{self.stage.name}: this job lost its claim on the stage, as happens when it gives no sign of life for "
            f"{claims.PATIENCE:g} seconds and another job takes over.\nRepeat the command to use that job's work."
        )
