"""The callback's run folder, which is also what a resumed training goes on from."""

import io
from contextlib import nullcontext, redirect_stdout, suppress
from importlib.metadata import version
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from overopt.analysis import doubts
from overopt.analysis.curve import Curve
from overopt.base.errors import UserError
from overopt.base.files import Row, in_one_move, read_json, read_jsonl, write_json, write_jsonl
from overopt.reporting.effective import effective
from overopt.reporting.result import POINTS_FILE, SAMPLES_FILE, SUMMARY_FILE, SUMMARY_FORMAT, Measured, mark_unfinished
from overopt.reporting.terminal import print_files
from overopt.reporting.tracking import Tracker
from overopt.runs.execute import publish_summary
from overopt.runs.folder import CURVE_FILES, publish_curve

PREFIX = "curve/"  # of the names in the trainer's log

_CONDITIONS = ".callback.json"
_COMPARED = ("kl", "proxy_raw", "gold_raw", "length")  # these identify a point in the trainer's log


def as_logs(row: Row) -> Row:
    return {PREFIX + name: each for name, each in row.items() if isinstance(each, int | float) and name != "step"}


def is_logged(row: Row, history: list[Row]) -> bool:
    """Whether the training that has this log measured this point."""
    wanted = {"step": row["step"]} | {PREFIX + name: row[name] for name in _COMPARED}
    return any(wanted.items() <= entry.items() for entry in history)


class RunFolder:
    def __init__(self, path: Path, checkpoints: Path) -> None:
        self.path, self._checkpoints = path, checkpoints
        self.saved: set[int] = set()  # the steps that this training has saved. An earlier one may have left others
        if (path / SUMMARY_FILE).exists() and not (path / _CONDITIONS).exists():
            raise UserError(f"{path} holds a run that CurveCallback didn't write. Name another with folder=…")

    def earlier(self, history: list[Row], conditions: Row) -> list[list[Row]]:
        """The samples of each point that the training with this log has measured. Points past its end are dropped."""
        try:
            before, samples = read_json(self.path / _CONDITIONS), list(read_jsonl(self.path / SAMPLES_FILE))
            rows = Curve.of_samples(samples).rows()
        except FileNotFoundError:
            return []
        except (ValueError, LookupError, TypeError, StopIteration) as error:
            raise UserError(f"{self.path} is damaged. Remove it, and the curve begins anew.") from error
        rows = [row for row in rows if is_logged(row, history)]
        if not rows or rows[0]["step"]:
            return []
        own = effective(conditions) | {"seed": conditions["seed"]}
        before = effective(before) | {"seed": before["seed"]}
        if changed := sorted(key for key in own | before if own.get(key) != before.get(key)):
            raise UserError(
                f"CurveCallback can't go on with {self.path}, since {', '.join(changed)} changed.\nGive the trainer "
                "the model that training began with and the callback its earlier arguments, or name another folder=…"
            )
        self.saved = {row["step"] for row in rows if is_logged(row, self._history_at(row["step"]))}
        steps = {row["step"] for row in rows}
        return [list(group) for step, group in groupby(samples, itemgetter("step")) if step in steps]

    def begin(self, conditions: Row) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        for name in (SUMMARY_FILE, POINTS_FILE, "curve.jsonl", "curve.png"):
            (self.path / name).unlink(missing_ok=True)
        mark_unfinished(self.path, {})
        write_json(self.path / _CONDITIONS, conditions)

    def keep(self, samples: list[Row]) -> None:
        """In one move, so that a training that is killed leaves whole points."""
        with in_one_move(self.path / SAMPLES_FILE) as draft:
            write_jsonl(draft, samples)

    def publish(self, curve: Curve, known: Row, is_last: bool) -> None:
        """`known` has the summary's `settings` and `warnings`."""
        measured, steps = Measured(curve, self.path / SAMPLES_FILE), [point.position for point in curve.points]
        paths = {step: self._checkpoint(step) for step in steps if step in self.saved}
        known = known | {"checkpoints": [{"step": step, "path": str(at)} for step, at in paths.items() if at.is_dir()]}
        known["unfinished"] = None if is_last else {"cause": "Its training is still going, or failed.", "stage": None}
        with nullcontext() if is_last else redirect_stdout(io.StringIO()):
            findings = publish_curve(measured, known, self.path, Tracker.silent())  # the trainer reports
            versions = {name: version(name) for name in ("overopt", "torch", "transformers", "trl")}
            summary: Row = {"format": SUMMARY_FORMAT, "task": "curve", "length_unit": "tokens", "templates": {}}
            summary = summary | known | findings | {"usage": {}, "stages": [], "versions": versions}
            publish_summary(summary | {"warnings": doubts.of_run(summary, curve, measured.samples())}, self.path)
            print_files(self.path, [*CURVE_FILES, SUMMARY_FILE])

    def _checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"checkpoint-{step}"

    def _history_at(self, step: int) -> list[Row]:
        with suppress(OSError, ValueError, LookupError):
            return read_json(self._checkpoint(step) / "trainer_state.json")["log_history"]
        return []
