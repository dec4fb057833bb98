"""One W&B run per job. It gets the numbers that the run folder holds."""

import math
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from overopt.base.console import note
from overopt.base.errors import UserError, first_line
from overopt.base.files import Row
from overopt.reporting.settings import Tracking


class Tracker:
    """W&B's own step counter only numbers the rows. Step and KL are ordinary fields, declared as axes, so rows
    that arrive at different rates are all kept.
    """

    def __init__(self, settings: Tracking, config: Row, folder: Path, name: str | None, group: str | None) -> None:
        self._settings, self._folder = settings, folder
        self._identity = {"config": config, "name": name and name[:128], "group": group}
        self._run: Any = None
        self._sections: set[str] = set()
        self._on_curve: set[str] = set()  # the fields that have their axis
        self._curve = "before_gold" if config.get("gold", {}).get("kind") == "none" else "curve"
        self._known = 0  # rows that a continued run has already, and that the store will replay first

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._run is None:
            return
        is_offline, folder, url = self._run.offline, Path(self._run.dir).parent, self._run.url
        self._run.finish(exit_code=1 if failure else 0)
        if is_offline:
            note(f"W&B ran offline. To upload: wandb sync {shlex.quote(os.path.relpath(folder))}")
        elif url:
            note(f"W&B: {url}")

    def start(self, earlier: str | None = None) -> str | None:
        """Returns the run's id. It continues the run `earlier`, or offline, where that can't be done, names it."""
        settings = self._settings
        if self._run is not None or _asked_mode(settings) == "disabled":
            return None
        import wandb

        try:
            mode = chosen_mode(settings)
            self._run = wandb.init(
                project=settings.project,
                entity=settings.entity,
                dir=self._folder,
                mode=mode,
                reinit="create_new",
                **({"id": earlier, "resume": "allow"} if earlier and mode == "online" else {}),  # type: ignore[arg-type]
                settings=wandb.Settings(console="off"),
                **self._identity,  # type: ignore[arg-type]
            )
        except (wandb.Error, ValueError) as error:
            raise UserError(
                f"W&B did not start: {first_line(error)}\nCheck `wandb login` and wandb.*, or set wandb.mode=offline."
            ) from error
        self._known = self._run.step if self._run.resumed else 0
        if earlier and self._run.id != earlier:
            self._run.config.update({"continues": earlier})
        return self._run.id

    def log(self, section: str, row: Row) -> None:
        if self._run is None:
            return
        if self._known:
            self._known -= 1
            return
        if section in ("curve", self._curve):
            self._log_point(row)
            return
        if section not in self._sections:
            self._sections.add(section)
            self._run.define_metric(f"{section}/*", step_metric=f"{section}/{_axis(row)}")
        self._run.log({f"{section}/{name}": value for name, value in _numbers(row).items()})

    def add_to_curve(self, rows: Sequence[Row]) -> None:
        """The fields that were measured only after its points were logged, such as metrics."""
        late = {name for row in rows for name in _numbers(row)} - self._on_curve
        if self._run is None or "curve" not in self._sections or not late:
            return
        for row in rows:
            numbers = {name: value for name, value in _numbers(row).items() if name in {*late, "kl", _axis(row)}}
            self._define(numbers)
            self._run.log(numbers)

    def conclude(self, summary: Row, answers: Sequence[Row] = (), plot: Path | None = None) -> None:
        if self._run is None:
            return
        import wandb

        if answers:
            columns: list[Any] = [name for name in answers[0] if name != "messages"]
            self._run.log({"answers": wandb.Table(columns, [[row[name] for name in columns] for row in answers])})
        if plot:
            self._run.log({"curve": wandb.Image(str(plot))})
        if summary:
            self._run.summary.update(summary)

    def _log_point(self, row: Row) -> None:
        axis, numbers = _axis(row), _numbers(row)
        copied = [name for name in ("kl", "proxy", "gold", "length") if name in numbers]  # a field has one axis
        copies = {f"by_{axis}/{name}": row[name] for name in copied}
        if "curve" not in self._sections:
            self._sections.add("curve")
            self._run.define_metric(f"by_{axis}/*", step_metric=axis)
        self._define(numbers)
        self._run.log(numbers | copies | ({"sqrt_kl": math.sqrt(row["kl"])} if "kl" in numbers else {}))

    def _define(self, numbers: Row) -> None:
        for name in sorted(numbers.keys() - self._on_curve - {"step", "n", "kl"}):
            if "*" not in name:  # which W&B would take for a pattern
                self._run.define_metric(name, step_metric="kl" if "kl" in numbers else _axis(numbers))
        self._on_curve.update(numbers)


def chosen_mode(settings: Tracking) -> Any:
    """`auto` is online for a user who is logged in."""
    import wandb

    if (mode := _asked_mode(settings)) != "auto":
        return mode
    return "online" if wandb.login(prompt=False, verify=False) else "offline"


def _asked_mode(settings: Tracking) -> str:
    return os.environ.get("WANDB_MODE", "auto") if settings.mode == "auto" else settings.mode


def _axis(row: Row) -> str:
    return "n" if "n" in row else "step"


def _numbers(row: Row) -> Row:
    return {name: value for name, value in row.items() if isinstance(value, int | float)}
