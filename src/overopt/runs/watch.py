"""Following a folder of checkpoints that changes while it is measured."""

import io
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import replace
from typing import Any

from overopt.algorithms.settings import Checkpoints
from overopt.base.console import note
from overopt.base.errors import UserError, release_frames
from overopt.base.files import Log, Row, read_json
from overopt.config import Config, Run
from overopt.reporting.conclusions import as_columns
from overopt.reporting.result import SUMMARY_FILE
from overopt.reporting.tracking import Tracker
from overopt.stages.checkpoints import CheckpointsRun
from overopt.store.stage import Stage
from overopt.store.store import Builds

_WATCHING = {"cause": "It is still watching for checkpoints, or was killed.", "stage": None}


class Follower:
    """It builds the curve anew whenever the checkpoints change. That measures only the new ones."""

    _stage: CheckpointsRun

    def __init__(self, config: Config, run: Run, conclude: Callable[[Builds, Tracker, Row], None]) -> None:
        assert isinstance(config.method, Checkpoints)
        self._method, self._folder, self._conclude = config.method, run.folder, conclude
        self._logged: list[tuple[str, Row]] = []
        self._builds: Builds = {}
        self._built: list[Row] = []  # the checkpoints of those builds

    def __call__(self, final: Stage[Any], build_all: Callable[[Log], Builds], tracker: Tracker) -> Builds:
        self._stage = next(stage for stage in final.lineage() if isinstance(stage, CheckpointsRun))
        self._build_all, self._tracker = build_all, tracker
        with closing(self._stage), _each_note_once():
            if not self._method.watch:
                self._build()
                return self._builds
            try:
                note(f"Watching {self._method.path}. Ctrl-C ends it, with the points that are measured by then.")
                note(f"Watching ends: {self._watch()}.")
            except KeyboardInterrupt:
                self._stage.keep_to_measured(self._built)
                if not self._stage.checkpoints:
                    raise
                note("Watching ends: interrupted. Finishing the run folder.")
                self._build()
        if not self._builds:
            raise UserError(
                f"method.path: no whole checkpoint arrived in {self._method.path}. Check the path, raise "
                "method.idle_minutes, or run without method.watch to see what is wrong with those that are there."
            )
        return self._builds

    def _watch(self) -> str:
        """Returns why it ended."""
        stage, idle, arrived_at = self._stage, self._method.idle_minutes, time.monotonic()
        while True:
            if self._build():
                arrived_at = time.monotonic()
                if not stage.trail.has_ended:
                    self._publish()
            if stage.trail.has_ended:
                return "the trainer has saved its last checkpoint"
            if idle and time.monotonic() - arrived_at > 60 * idle:
                return f"no checkpoint arrived in method.idle_minutes={idle:g}"
            time.sleep(self._method.poll_seconds)
            stage.look()

    def _build(self) -> bool:
        """Returns whether there was anything to build."""
        while self._stage.checkpoints not in ([], self._built):
            try:
                builds = self._build_all(self._log)
            except Exception as error:  # a file that vanishes under a library makes it fail in any way
                if not self._stage.look():
                    raise
                release_frames(error)
                note("method.path: its checkpoints changed while they were read. Going on with those that are there.")
                continue
            fresh = {stage for stage, build in self._builds.items() if not build.reused}
            self._builds = {
                stage: replace(own, reused=own.reused and stage not in fresh) for stage, own in builds.items()
            }
            self._built = self._stage.checkpoints
            return True
        return False

    def _publish(self) -> None:
        """The table, the warnings and W&B's files are left for the end."""
        with redirect_stdout(io.StringIO()):
            self._conclude(self._builds, Tracker.silent(), _WATCHING)
        summary = read_json(self._folder / SUMMARY_FILE)
        self._tracker.conclude(as_columns(summary))
        verdict = f", with the verdict {summary['verdict']}" if summary["verdict"] else ""
        note(f"The run folder is at step {self._built[-1]['step']}{verdict}. Waiting for the next checkpoint.")

    def _log(self, section: str, row: Row) -> None:
        """Every build logs all of its points, and W&B is to get each once."""
        if (section, row) not in self._logged:
            self._logged.append((section, row))
            self._tracker.log(section, row)


@contextmanager
def _each_note_once() -> Iterator[None]:
    """Drop repeated notes, since every build says the same warnings."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        before = len(said)
        said.add(record.getMessage())
        return len(said) > before

    logging.getLogger("overopt").addFilter(is_new)
    try:
        yield
    finally:
        logging.getLogger("overopt").removeFilter(is_new)
