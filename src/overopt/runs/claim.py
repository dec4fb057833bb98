"""Taking a run folder for one run. What an earlier run wrote there goes first, and nothing else ever does."""

import glob
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from overopt.base.console import note
from overopt.base.errors import UserError
from overopt.base.files import Row, in_one_move, read_json, typed_path, write_json
from overopt.config import Config, Run
from overopt.functions import secrets
from overopt.models.roles import MEMORY_FILE
from overopt.reporting.result import SUMMARY_FILE, mark_unfinished, read_up_to
from overopt.runs.folder import CURVE_FILES, MODEL, POLICIES, TRAINING_FILE
from overopt.runs.saved_settings import hydra_file
from overopt.runs.sheet import KEY_FILE, SHEET_FILE
from overopt.runs.unfinished import cause_of
from overopt.stages.probe import PROBE_FILE, PROBED_FILE

# It lists the run's `files`. While the run lasts, and after a kill, so are all that match its `patterns`.
RECORD_FILE, FORMAT = ".written.json", 1

_POLICIES = tuple(f"{POLICIES}/{name}" for name in ("final", "best", "step-*"))
_OF_TASK = {
    "curve": CURVE_FILES,
    "audit": CURVE_FILES,
    "score": (*CURVE_FILES, "scores.jsonl"),
    "sft": (MODEL, TRAINING_FILE),
    "reward": (MODEL, TRAINING_FILE),
    "probe": (PROBE_FILE, PROBED_FILE),
}
_ALL = [SUMMARY_FILE, *dict.fromkeys(name for own in _OF_TASK.values() for name in own), *_POLICIES, KEY_FILE]
_READ_WHOLE = ("data.path", "data.eval_path", "sft.path", "method.samples")  # any file of such a folder may be read
_TIME_TO_COPY = 120  # seconds; a copied folder gets new times, in any order
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError)
_ANOTHER = "set another hydra.run.dir"


@contextmanager
def claimed(config: Config, run: Run) -> Iterator[Run]:
    """Around a task that has stages. A refusal leaves the folder as it was, and so does a failed plan for training."""
    folder, patterns = run.folder, _patterns(config.model_dump(mode="json"))
    removed, kept = _earlier(folder, patterns, config)
    has_curve = config.task in ("curve", "score", "audit")  # a report takes any marked folder for a failed run
    is_taken = False

    def take() -> None:
        nonlocal is_taken
        if not is_taken:
            is_taken = True
            _remove(folder, removed, kept)
            if not run.has_hydra_files:
                _remove_hydra_files(folder)
            _record(folder, kept, patterns)
            mark_unfinished(folder, {} if has_curve else None)

    # These two search the folder in data.path as they plan. If this one lies within it, its old files must be gone.
    if not removed or config.task in ("score", "audit"):
        take()
    try:
        yield replace(run, take_folder=take)
    except BaseException as error:
        if is_taken and has_curve and not (folder / SUMMARY_FILE).exists():
            with suppress(OSError):  # the disk may be full, and the run's own error says so
                mark_unfinished(folder, {"cause": cause_of(error, config)})
        raise
    finally:
        if is_taken:
            with suppress(OSError):
                _record(folder, [*kept, *_files(folder, patterns)])


@contextmanager
def adding_best_policy(folder: Path) -> Iterator[None]:
    """Around copying `policy/best` into a run that has ended. It adds those files to the run's record."""
    yield
    if (folder / RECORD_FILE).is_file():
        _record(folder, [*_written(folder), *_files(folder, [f"{POLICIES}/best"])])


def _earlier(folder: Path, patterns: Sequence[str], config: Config) -> tuple[list[Path], list[Path]]:
    """The files that must go, and those that stay: a trained model that this run reads can't pass for its result."""
    if (folder / SHEET_FILE).exists() and (folder / KEY_FILE).exists():
        raise UserError(
            f"{folder / SHEET_FILE} may hold people's scores of an earlier run's answers. Remove it, or {_ANOTHER}."
        )
    earlier, in_the_way = _written(folder), _files(folder, patterns)
    read = _read_by(config, folder, [*earlier, *in_the_way])
    kept = _files(folder, [MODEL]) if MODEL not in patterns else []
    kept = [file for file in earlier if file in kept] if read.keys() & kept else []
    if clash := next((file for file in read if file not in kept), None):
        raise UserError(f"{read[clash]} reads {clash}, which this run would replace or remove. Copy it, or {_ANOTHER}.")
    if foreign := next((file for file in in_the_way if file not in earlier), None):
        raise UserError(f"{foreign} exists, and no earlier run of the command wrote it. Move it, or {_ANOTHER}.")
    return [file for file in earlier if file not in kept], kept


def _remove(folder: Path, removed: list[Path], kept: list[Path]) -> None:
    if removed:
        _record(folder, removed + kept)  # a released run's summary goes first, and alone told what is its own
        names = dict.fromkeys(file.relative_to(folder).parts[0] for file in removed)
        note(f"Removing an earlier run's {', '.join(names)} from {folder}")
    for file in removed:
        file.unlink(missing_ok=True)
        for parent in file.relative_to(folder).parents[:-1]:
            with suppress(OSError):  # it holds more
                (folder / parent).rmdir()


def _patterns(settings: Row) -> list[str]:
    """What a run with these settings may write."""
    is_trained = settings["task"] == "curve" and "steps" in settings["method"]
    sheet = [KEY_FILE] if settings["gold"].get("budget") else []
    return [SUMMARY_FILE, *_OF_TASK[settings["task"]], *(TRAINING_FILE, *_POLICIES) * is_trained, *sheet]


def _files(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """A link counts as a file, and is not followed."""
    found = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    below = (each for path in found for each in ([path] if path.is_symlink() else [path, *sorted(path.rglob("*"))]))
    return [path for path in below if path.is_symlink() or path.is_file()]


def _written(folder: Path) -> list[Path]:
    """An earlier run's files. The summary is first, so that a folder that is half cleared passes for no run."""
    with suppress(*_UNREADABLE):
        record = read_up_to(FORMAT, folder / RECORD_FILE)
        own = {*(folder / name for name in record["files"]), *_files(folder, set(_ALL) & set(record["patterns"]))}
        return [file for file in _files(folder, _ALL) if file in own]
    with suppress(*_UNREADABLE):
        return _told_by_summary(folder)
    return []


def _told_by_summary(folder: Path) -> list[Path]:
    """A released run has no record. What came into a model's folder after its summary is someone else's."""
    summary, ended = read_json(folder / SUMMARY_FILE), (folder / SUMMARY_FILE).stat().st_mtime + _TIME_TO_COPY
    if not summary["format"]:
        return []
    patterns = _patterns(summary["settings"])
    plain = _files(folder, [name for name in patterns if name not in (MODEL, *_POLICIES)])
    models = [each for name in (*_POLICIES, *{MODEL} & {*patterns}) for each in folder.glob(f"{name}/{MEMORY_FILE}")]
    saved = _files(folder, [each.parent.relative_to(folder).as_posix() for each in models])
    return [file for file in (*plain, *saved) if not file.is_symlink() and (file in plain or _time(file) <= ended)]


def _time(file: Path) -> float:
    return file.stat().st_mtime


def _record(folder: Path, files: Iterable[Path], patterns: Sequence[str] = ()) -> None:
    names = sorted({file.relative_to(folder).as_posix() for file in files})
    with in_one_move(folder / RECORD_FILE) as draft:
        write_json(draft, {"format": FORMAT, "files": names, "patterns": patterns})


def _read_by(config: Config, folder: Path, files: Sequence[Path]) -> dict[Path, str]:
    """The `files` that a setting names, each with its key. Any text may be a path, even a function's argument."""
    if not files:
        return {}
    arguments = {key: secrets.revealed(scorer.private) for key, scorer in config.called.items()}
    read, root, real = dict[Path, str](), folder.resolve(), {file: file.resolve() for file in files}
    for key, text in [*_texts(config.model_dump(mode="json")), *_texts(arguments)]:
        with suppress(OSError, ValueError, RuntimeError):  # it is no path
            named = str(typed_path(text))
            for path in (Path(each).resolve() for each in (named, *glob.glob(named)) if text):  # noqa: PTH207
                if not root.is_relative_to(path) or (path == root and key in _READ_WHOLE):
                    read |= {file: key for file in files if real[file].is_relative_to(path)}
    return read


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _texts(each, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each, key)
    elif isinstance(value, str):
        yield key, value


def _remove_hydra_files(folder: Path) -> None:
    """Remove an earlier command's, which a report would show as this run's. Those of a caller's own job stay."""
    with suppress(*_UNREADABLE):
        if hydra_file(folder, "hydra.yaml")["hydra"]["job"]["name"] == "overopt":
            for name in ("overrides.yaml", "config.yaml", "hydra.yaml"):
                (folder / ".hydra" / name).unlink(missing_ok=True)
            (folder / ".hydra").rmdir()
