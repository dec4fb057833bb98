"""Finding the folders of runs that made a curve, or set out to."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from overopt.errors import UserError
from overopt.pipeline.measured import POINTS_FILE
from overopt.tasks.saved_settings import hydra_file

SUMMARY_FILE = "summary.json"


def find_runs(paths: Sequence[str]) -> dict[str, Path]:
    """By name: the path from the folder that they all share. A run that is reached twice counts once."""
    if not paths:
        raise UserError(
            "task=report needs report.runs=PATH: a run folder, a sweep's, or several as 'report.runs=[A,B]'."
        )
    found: dict[Path, Path] = {}
    for path in paths:
        root = Path(os.path.normpath(Path(path).expanduser().absolute()))
        if not root.is_dir():
            raise UserError(f"report.runs: {path} is not a folder. Name a run's folder, or one with runs below it.")
        runs = [folder for folder in _folders_under(root, set()) if _is_run(folder)]
        if not runs:
            raise UserError(f"report.runs: {path} holds no run of task=curve or task=score with a curve. Name another.")
        found = {folder.resolve(): folder for folder in runs} | found
    shared = os.path.commonpath([folder.parent for folder in found.values()])
    named = {folder.relative_to(shared).as_posix(): folder for folder in found.values()}
    return dict(sorted(named.items(), key=lambda item: re.sub(r"\d+", lambda digits: digits[0].zfill(20), item[0])))


def _folders_under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Links are followed, since a study is often gathered with them."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    yield folder
    for child in sorted(folder.iterdir()):
        if child.is_dir() and not child.name.startswith(".") and child.name != "wandb":
            yield from _folders_under(child, seen)


def _is_run(folder: Path) -> bool:
    """The store's stages have points and no summary. Other tasks' folders, this report's too, are no failed runs."""
    has_summary = (folder / SUMMARY_FILE).is_file()
    if has_summary and any((folder / name).is_file() for name in (POINTS_FILE, "curve.jsonl")):
        return True
    if has_summary or not (folder / ".hydra").is_dir():
        return False
    settings = hydra_file(folder, "config.yaml")
    if not isinstance(settings, dict):
        return True
    return settings.get("task") in ("curve", "score") and not settings.get("dry_run")
