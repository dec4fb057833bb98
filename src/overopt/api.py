"""The Python entry points: `run`, `load` and `analyze`. They leave the caller's process as they found it."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from overopt.analysis.answers import curve_of
from overopt.base.errors import UserError
from overopt.base.files import typed_path
from overopt.base.process import import_as_guest, is_deepspeed_error
from overopt.data.scored_rows import as_samples
from overopt.reporting.result import SUMMARY_FILE, Result, marked_cause

Reward = Callable[..., Iterable[float]]  # of (prompts, answers), with one number for each answer


class DataFrame(Protocol):
    @property
    def columns(self) -> Any: ...


def run(*overrides: str, proxy: Reward | None = None, gold: Reward | None = None) -> Result:
    """Do what the `overopt` command does with these overrides, such as `run("method=bon", "seed=1")`.

    `proxy` and `gold` may be functions of two lists of texts, `(prompts, answers)`, that return one number for each
    answer. Nothing tells whether such a function is the same as last time, so every stage that calls it runs again.
    The other stages are reused. Bad input raises `UserError`.
    """
    import_as_guest("rich.style")
    from overopt import cli
    from overopt.config import key_of
    from overopt.functions import Function

    if odd := [each for each in overrides if not isinstance(each, str) or each.startswith("-")]:
        raise UserError(f'{odd[0]!r} is no override. Give each as a text of its own: run("method=bon", "seed=1").')
    given = {role: function for role, function in (("proxy", proxy), ("gold", gold)) if function is not None}
    for role, function in given.items():
        if {role, f"{role}._target_"} & set(map(key_of, overrides)):
            raise UserError(f"{role} is given twice: as a function, and in an override. Remove one of them.")
        overrides += (f"{role}._target_='{Function.of(role, function).target}'",)
    config, job = cli.prepare(overrides, given)
    job.folder.mkdir(parents=True, exist_ok=True)
    with _notes_shown(job.folder):
        cli.run_task(config, replace(job, has_hydra_files=False))
    return Result.in_folder(job.folder) if config.builds_stages else Result(None, list, {}, job.folder)


def load(folder: str | os.PathLike[str]) -> Result:
    """The result of a run, from its folder. `unfinished` tells if it ended early. This doesn't import torch."""
    path = typed_path(folder).absolute()
    if not path.is_dir():
        raise UserError(f"{folder} is not a folder. Name the run folder, which holds {SUMMARY_FILE}.")
    if not (path / SUMMARY_FILE).is_file():
        below = next((found for depth in ("*", "*/*") for found in sorted(path.glob(f"{depth}/{SUMMARY_FILE}"))), None)
        way = f"Load one of the runs below it, such as {below.parent}." if below else "Its run failed or isn't done."
        if cause := marked_cause(path):
            way = f"Its run ended without a curve: {cause}"
        raise UserError(f"{folder} has no {SUMMARY_FILE}. {way}")
    return Result.in_folder(path)


def analyze(rows: Iterable[Mapping[str, Any]] | DataFrame) -> Result:
    """The result of answers that you scored yourself: a list of dicts or a data frame, with one row per answer.

    Each row has `step`, `prompt`, `proxy` and `gold`, and may have `kl` and `answer`. The lowest step is taken as
    the initial policy. If the steps differ in their prompts, they are pooled as in task=audit.
    This doesn't import torch, and writes no files.
    """
    samples = as_samples(rows)
    curve = curve_of(samples)
    return Result.of(curve, list(map(curve.on_axes, samples)).copy)


@contextmanager
def _notes_shown(folder: Path) -> Iterator[None]:
    """Print the run's notes and save them in `overopt.log`, as the command does."""
    ours, deepspeed = logging.getLogger("overopt"), logging.getLogger("DeepSpeed")
    with ExitStack() as undo:
        saved = undo.enter_context(closing(logging.FileHandler(folder / "overopt.log", encoding="utf-8")))
        for handler in (logging.StreamHandler(sys.stdout), saved):
            ours.addHandler(handler)
            undo.callback(ours.removeHandler, handler)
        undo.callback(setattr, ours, "propagate", ours.propagate)
        undo.callback(ours.setLevel, ours.level)
        ours.propagate = False
        ours.setLevel(ours.level or logging.INFO)
        deepspeed.addFilter(is_deepspeed_error)
        undo.callback(deepspeed.removeFilter, is_deepspeed_error)
        yield
