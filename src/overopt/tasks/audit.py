"""task=audit: the curve of another trainer's run, from the rollouts that it logged."""

import re
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from overopt.analysis import budget
from overopt.base.errors import UserError
from overopt.base.files import Row, typed_path
from overopt.config import Config, Run, part
from overopt.data.containers.streams import CHUNK
from overopt.data.logs import Log
from overopt.data.reading import Reading
from overopt.data.settings import ReadSettings
from overopt.data.slicing import Slicer
from overopt.models.saving import stamp
from overopt.reporting.result import SAMPLES_FILE, Measured, log_points
from overopt.reporting.terminal import print_files
from overopt.reporting.tracking import Tracker
from overopt.runs.execute import carry_out, from_planning, write_summary
from overopt.runs.folder import CURVE_FILES, labelled_by_models, publish_curve, with_repetition
from overopt.runs.identities import identified
from overopt.runs.sheet import offer_sheet
from overopt.stages.inputs import Inputs
from overopt.stages.late_scores import with_late_scores
from overopt.store.stage import Stage
from overopt.store.store import Builds

_TIME_TO_COPY = 120  # seconds; a copied folder gets new times, in any order
_CHECKPOINT = re.compile(r"(?:checkpoint|(?:global_)?step)[-_]?(\d+)(?:_hf)?")


def run(config: Config, run: Run) -> None:
    with TemporaryDirectory(prefix=".", dir=run.folder) as scratch:
        audit = _Audit(Inputs(config, run), run, Path(scratch))
        carry_out(identified(audit.inputs, audit.plan), audit.conclude, config, run)


@dataclass
class _Audit:
    inputs: Inputs
    run: Run
    scratch: Path

    def plan(self) -> Stage[Measured] | None:
        """None if the log has all scores. Logs grow, so they are read anew each time, and kept in no stage."""
        inputs, config = self.inputs, self.inputs.config
        if config.data.path is None:
            raise UserError("data.path is not set. Name the trainer's output folder, or a table of its rollouts.")
        inputs.warn_unused(
            ["method", "proxy.model", "proxy._target_", "proxy.members"], "the log has the proxy's scores"
        )
        if config.audit.gold:
            scorers = [key for key in self.run.typed("gold") if key not in ("gold.budget", "gold.on_missing")]
            inputs.warn_unused(scorers, "audit.gold names a logged column")
        inputs.warn_unused(["gold.when"], "an audit scores the log at once")
        self._checkpoints = _checkpoints(config.audit.checkpoints, typed_path(config.data.path))
        reading = Reading(config.data.path, part(config.data, ReadSettings), "data.path", True, True, inputs.keeps_rows)
        skips = {name for name in ("proxy", "gold") if getattr(getattr(config, name), "on_missing", "") == "skip"}
        slicer = Slicer(config.eval.slice_by) if config.eval.slice_by else None
        audit = config.audit.model_copy(update={"gold": ""}) if inputs.has_gold else config.audit
        with TemporaryFile(buffering=CHUNK, dir=self.scratch) as texts:
            log = Log(reading, audit, skips, slicer, texts)
            if config.gold.budget:  # one that is too small is refused before anything is scored or written
                budget.check(config.gold.budget, len(log.answers), len(log.answers.positions), is_pool=False)
            self._measured = Measured(log.answers.curve(), self.scratch / SAMPLES_FILE)
            self._known = (log.answers, slicer.names if slicer else [])
            log.write_samples(self._measured.samples_file, self._measured.curve)
        self._columns = {"proxy": log.columns.proxy, "gold": log.columns.gold, "kl": log.columns.kl}
        if stale := _left_over([*log.files.values(), *(Path(each["path"]) for each in self._checkpoints)]):
            inputs.warn(
                "other_training",
                f"{stale} is older than the log's first step, so it may be left from an earlier training in the same "
                "folder. If so, remove that training's files.",
            )
        if back := log.restart():
            inputs.warn(
                "other_training",
                f"The log goes back from step {back[0]:,} to step {back[1]:,}, and rollouts of the same step are "
                "pooled. If the training was restarted there, remove the rows of the attempt that was given up.",
            )
        inputs.hand_to_scorers(log.columns.prompts)
        if not (inputs.has_gold or config.metrics or (log.columns.gold and config.gold.budget)):
            return None
        return with_late_scores(inputs, self._measured, inputs.has_gold, has_logged_gold=bool(log.columns.gold))

    def conclude(self, builds: Builds, tracker: Tracker) -> None:
        config, folder = self.inputs.config, self.run.folder
        measured = Measured.in_folder(list(builds.values())[-1].folder) if builds else self._measured
        if "gold" not in measured.curve.units:
            measured = with_repetition(measured, folder, dict)
        elif not builds:
            measured = Measured(measured.curve, measured.samples_file.replace(folder / SAMPLES_FILE))
        if not any(stage.name == "gold" for stage in builds):
            log_points(tracker.log, measured.curve.rows())
        known = labelled_by_models(config) | {"checkpoints": self._checkpoints}
        read = None if builds else self._known
        findings = publish_curve(measured, known, folder, tracker, slice_by=config.eval.slice_by, read=read)
        details = {"length_unit": "words", "audit": self._columns | {"rollouts": len(self._known[0])}}
        write_summary(findings | details | from_planning(self.inputs), builds, config, self.run)
        print_files(folder, [*CURVE_FILES, "summary.json"])
        if not findings["verdict"] and not offer_sheet(measured, config, folder):
            print("To add gold, name its column with audit.gold=NAME, or a scorer, as in gold=math or gold=judge.")


def _left_over(paths: list[Path]) -> Path | None:
    """A path that is older than the first, which begins the log. A new training overwrites only as far as it gets."""
    begun = paths[0].stat().st_mtime - _TIME_TO_COPY
    newest = {path: max((time for *_, time in stamp([path, *path.glob("*")])), default=None) for path in paths[1:]}
    return next((path for path, time in newest.items() if time and time < begun * 1e9), None)


def _checkpoints(named: str | None, logs: Path) -> list[Row]:
    """The checkpoints in the folder that the user names, or else in or beside the logs, as TRL has them."""
    places = [typed_path(named)] if named else [logs, *[logs.absolute().parent] * (logs.name == "completions")]
    found = [
        {"step": int(number[1]), "path": str(folder.absolute())}
        for place in places
        for folder in (place.iterdir() if place.is_dir() else ())
        if (number := _CHECKPOINT.fullmatch(folder.name)) and (named or any(folder.glob("*config.json")))
    ]
    if named and not found:
        raise UserError(
            f"audit.checkpoints: {named} has no folders like checkpoint-10 or global_step_10. Name another."
        )
    return sorted(found, key=lambda each: each["step"])
