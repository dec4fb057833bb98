"""One W&B run per job. It gets the numbers that the run folder holds, and its failures cost the job nothing."""

import math
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from overopt.analysis.curve import AXIS_NAMES, axis_of
from overopt.base.console import note
from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.reporting.result import SUMMARY_FILE
from overopt.reporting.settings import Tracking
from overopt.reporting.wandb_process import GO_ON, WandbFailure, WandbProcess

_SECONDS = 60  # for each wait
_SECONDS_IF_INTERRUPTED = 10


class Tracker:
    """W&B's own step counter only numbers the rows. Step and KL are ordinary fields, declared as axes, so rows
    that arrive at different rates are all kept.

    Only `start` and the end wait for W&B. A failure is said once, or raised if the tracker `is_needed`.
    """

    def __init__(
        self,
        settings: Tracking,
        config: Row,
        folder: Path,
        name: str | None,
        group: str | None,
        is_needed: bool = False,
    ) -> None:
        self._settings, self._folder, self._is_needed = settings, folder, is_needed
        self._identity = {"config": config, "name": name and name[:128], "group": group}
        self._process: WandbProcess | None = None
        self._run: Row = {}  # what W&B said of the run that it started
        self._is_started = self._has_failed = False
        self._why_offline: str | None = None
        self._sections: set[str] = set()
        self._on_curve: set[str] = set()  # the fields that have their axis
        self._curve_section = "before_gold" if config.get("gold", {}).get("kind") == "none" else "curve"
        self._rows_to_skip = 0  # a continued run has these already, and the store will replay them first
        self.exit_code = 0  # for W&B, if no error passes through

    @classmethod
    def silent(cls) -> Self:
        """For writing a run folder without telling W&B."""
        return cls(Tracking(mode="disabled", project="overopt", entity=None, name=None), {}, Path(), None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._process:
            seconds = min(self._end_seconds, _SECONDS_IF_INTERRUPTED if failure is KeyboardInterrupt else math.inf)
            try:
                self._process.finish(1 if failure else self.exit_code, seconds)
            except WandbFailure as error:
                self._fail(error)
            finally:
                self._close()
        if not (self._is_needed and failure):
            self._say_where()

    def start(self, earlier: str | None = None) -> str | None:
        """Returns the run's id. It continues the run `earlier`, or where that can't be done, names it."""
        mode = asked_mode(self._settings)
        if self._is_started or mode == "disabled":
            return None
        self._is_started = True
        self._start_seconds, self._end_seconds = _limit("WANDB_INIT_TIMEOUT"), _limit("WANDB_FINISH_TIMEOUT")
        tries = [(mode, earlier)]
        if mode != "offline" and not self._is_needed:
            tries += [(mode, None)] * bool(earlier) + [("offline", None)]
        failures: list[WandbFailure] = []
        for each in tries:
            try:
                self._open(*each)
                break
            except WandbFailure as error:
                failures.append(error)
            finally:
                if not self._run:
                    self._close()
        else:
            self._fail(failures[-1])
            return None
        if failures and self._run["is_offline"]:
            self._why_offline = "it could not start online"
            note(f"W&B could not start online, and records this run offline: {failures[-1]}.")
        elif failures:
            note(f"W&B could not continue its run {earlier}, and has started a new one: {failures[-1]}.")
        self._rows_to_skip = self._run["rows"]
        if earlier and self._run["id"] != earlier:
            self._send("config", {"continues": earlier})
        return self._run["id"]

    def log(self, section: str, row: Row) -> None:
        if self._process is None:
            return
        if self._rows_to_skip:
            self._rows_to_skip -= 1
            return
        if section in ("curve", self._curve_section):
            self._log_point(row)
            return
        if section not in self._sections:
            self._sections.add(section)
            self._send("axis", f"{section}/*", f"{section}/{axis_of(row)}")
        self._send("log", {f"{section}/{name}": value for name, value in _numbers(row).items()})

    def add_to_curve(self, rows: Sequence[Row]) -> None:
        """The fields that were measured only after its points were logged, such as metrics."""
        late = {name for row in rows for name in _numbers(row)} - self._on_curve
        if self._process is None or "curve" not in self._sections or not late:
            return
        for row in rows:
            numbers = {name: value for name, value in _numbers(row).items() if name in {*late, "kl", axis_of(row)}}
            self._define(numbers)
            self._send("log", numbers)

    def conclude(self, summary: Row, answers: Sequence[Row] = (), plot: Path | None = None) -> None:
        if self._process is None:
            return
        if answers:
            columns = [name for name in answers[0] if name != "messages"]
            self._send("table", "answers", columns, [[row[name] for name in columns] for row in answers])
        if plot:
            self._send("image", "curve", plot.absolute())
        if summary:
            self._send("summary", summary)

    def _log_point(self, row: Row) -> None:
        axis, numbers = axis_of(row), _numbers(row)
        copied = [name for name in ("kl", "proxy", "gold", "length") if name in numbers]  # a field has one axis
        copies = {f"by_{axis}/{name}": row[name] for name in copied}
        if "curve" not in self._sections:
            self._sections.add("curve")
            self._send("axis", f"by_{axis}/*", axis)
        self._define(numbers)
        self._send("log", numbers | copies | ({"sqrt_kl": math.sqrt(max(row["kl"], 0))} if "kl" in numbers else {}))

    def _define(self, numbers: Row) -> None:
        for name in sorted(numbers.keys() - self._on_curve - {*AXIS_NAMES, "kl"}):
            if "*" not in name:  # which W&B would take for a pattern
                self._send("axis", name, "kl" if "kl" in numbers else axis_of(numbers))
        self._on_curve.update(numbers)

    def _open(self, mode: str, earlier: str | None) -> None:
        place = {"project": self._settings.project, "entity": self._settings.entity, "dir": self._folder.absolute()}
        self._process = WandbProcess({"init": place | self._identity | {"mode": mode}, "earlier": earlier})
        patience = max(self._start_seconds, _SECONDS)  # a shorter limit is meant for the network, and not for imports
        chosen = self._process.receive(patience)
        self._why_offline = chosen["reason"]
        if self._why_offline and self._is_needed:
            raise WandbFailure(self._why_offline)
        if self._why_offline and mode == "online":
            note(f"W&B records this run offline, since {self._why_offline}.")
        self._process.send(GO_ON)
        self._run = self._process.receive(patience if chosen["mode"] == "offline" else self._start_seconds)

    def _send(self, *call: Any) -> None:
        if self._process:
            try:
                self._process.check()
                self._process.send(call)
            except WandbFailure as error:
                self._fail(error)

    def _close(self) -> None:
        if self._process:
            self._process.close()
            self._process = None

    def _fail(self, error: WandbFailure) -> None:
        self._close()
        self._has_failed = True
        if self._is_needed:
            raise UserError(
                f"W&B did not get the whole run: {error}.\nCheck `wandb login`, wandb.entity and the connection, and "
                "repeat the command. wandb.mode=offline writes a run for `wandb sync` instead."
            ) from error
        note(f"W&B failed, and gets no more of this run: {error}. The run and its files are not affected.")

    def _say_where(self) -> None:
        own = self._run and shlex.quote(os.path.relpath(Path(self._run["files"]).parent))
        if self._has_failed and (self._folder / SUMMARY_FILE).is_file():
            path = os.path.relpath(self._folder)
            value = path if shlex.quote(path) == path and not {*path} & {*",="} else f"'{path}'"  # for Hydra
            note(f"To upload this run to W&B: overopt task=upload {shlex.quote(f'data.path={value}')}")
        elif self._has_failed and own:
            note(f"To upload what W&B recorded before it failed: wandb sync {own}")
        elif own and self._run["is_offline"]:
            why = f", since {self._why_offline}" if self._why_offline else ""
            note(f"W&B ran offline{why}. To upload: wandb sync {own}")
        elif self._run.get("url"):
            note(f"W&B: {self._run['url']}")


def chosen_mode(settings: Tracking) -> Any:
    """`auto` is online for a user who is logged in."""
    import wandb

    if (mode := asked_mode(settings)) != "auto":
        return mode
    return "online" if wandb.login(prompt=False, verify=False) else "offline"


def asked_mode(settings: Tracking) -> str:
    return os.environ.get("WANDB_MODE", "auto") if settings.mode == "auto" else settings.mode


def _limit(variable: str) -> float:
    """W&B's own variables set the limits, but its 0 for none gets our default."""
    try:
        seconds = float(os.environ.get(variable) or 0)
    except ValueError:
        raise UserError(f"{variable} is no number. Set it to the seconds to wait for W&B, or unset it.") from None
    return min(seconds, 1e6) if seconds > 0 else _SECONDS


def _numbers(row: Row) -> Row:
    return {name: value for name, value in row.items() if isinstance(value, int | float)}
