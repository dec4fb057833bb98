"""Which files of a trainer's folder are its log, and their rows, less one that is still being written."""

import glob
import json
import re
import shlex
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from overopt.base.errors import UserError
from overopt.base.files import typed_path
from overopt.data.containers import entries_of, format_of, natural_order
from overopt.data.containers.streams import CHUNK
from overopt.data.logs.traces import flattened, is_episode
from overopt.data.reading import Entry, Reading

_NO_LOG = re.compile(r"(^|/)(\.|__|~\$|wandb/|overopt/|checkpoint-\d+/|global_step_?\d+(_hf)?/(actor|critic)/)")
_NUMBER = re.compile(r"\d+")
_WANDB_TABLE = ".table.json"
_WANDB_HASH = re.compile(r"(?<=_)[0-9a-f]+(?=\.table\.json$)")
_UNFINISHED = "is unfinished, so it is left for a later audit"


def log_files(reading: Reading) -> dict[str, Path]:
    """The log's files by name. In a folder, the names may differ only in numbers, to keep validation files out."""
    source = typed_path(reading.source)
    if source.is_file():
        if format_of(source.name) in (None, ".txt"):
            raise UserError(f"data.path: {source.name} is no table. Name JSONL, JSON, CSV or Parquet, or a folder.")
        return {source.name: source}
    if not source.is_dir():
        paths = [Path(each) for each in glob.glob(str(source)) if format_of(each)]  # noqa: PTH207 (it may be absolute)
        if not paths:
            raise UserError(f"data.path: no such file or folder: {source.absolute()}. Check the path.")
        return {each.as_posix(): each for each in sorted(paths, key=lambda each: natural_order(each.as_posix()))}
    kinds = defaultdict(list)
    for name in sorted((each.relative_to(source).as_posix() for each in source.rglob("*.*")), key=natural_order):
        if format_of(name) not in (None, ".txt") and not _NO_LOG.search(name):
            kinds[_NUMBER.sub("*", _WANDB_HASH.sub("*", name))].append(name)
    is_of_trl = any(source.glob("checkpoint-*")) or (source / "training_args.bin").exists()
    numbered = [kind for kind in kinds if "*" in kind and not kind.endswith(".index.json")]
    chosen = [kind for kind in numbered if "completions_*" in kind] or ([] if is_of_trl else numbered or list(kinds))
    if not chosen:
        raise UserError(
            f"data.path: {source} has no logged rollouts. TRL writes them with log_completions=True, and verl with "
            "trainer.rollout_data_dir. To measure checkpoints instead, use method=checkpoints without task=audit."
        )
    if len(chosen) > 1:
        ways = "".join(f"\n  {shlex.quote(f'data.path={source / kind}')}" for kind in chosen[:10])
        raise UserError(f"data.path: {source} holds several kinds of file. Choose one:{ways}")
    names = kinds[chosen[0]]
    runs = {re.sub(r"step_?\d+", "", str(Path(name).parent)) for name in names}
    if len(runs) > 1 and not all(run.isdigit() for run in runs):
        raise UserError(f"data.path: {source} seems to hold several runs. Name one, as {(source / names[0]).parent}.")
    if chosen[0].endswith("completions_*.parquet"):
        names = _of_one_kind(names, (source / names[0]).absolute().parents[1], reading)
    reading.say(f"{source}: reading {len(names):,} file{'s' * (len(names) > 1)} like {chosen[0]}.")
    return {name: source / name for name in names}


def _of_one_kind(names: list[str], output: Path, reading: Reading) -> list[str]:
    """The files of TRL's training or those of its evaluation, whichever are more.

    An evaluation overwrites its step's file, with other prompts. The newest checkpoint lists those steps.
    """
    states = sorted(output.glob("checkpoint-*/trainer_state.json"), key=lambda each: natural_order(str(each)))
    try:
        state = json.loads(states[-1].read_bytes())
        steps = {row["step"] for row in state["log_history"] if "eval_runtime" in row}
        saved, every = state["global_step"], state["eval_steps"]
        is_regular = steps and every and not any(step % every for step in steps)
    except (OSError, ValueError, LookupError, TypeError):  # there is none, or it is being written
        return names
    kinds: dict[str, list[str]] = {"training": [], "evaluation": []}
    for name in names:
        step = int(_NUMBER.findall(name)[-1])
        is_evaluation = step in steps or (is_regular and step > saved and not step % every)
        kinds["evaluation" if is_evaluation else "training"].append(name)
    kept, other = sorted(kinds, key=lambda kind: -len(kinds[kind]))
    if kinds["evaluation"]:
        left_out = f" Left out those of the {other}: {len(kinds[other]):,}, such as {min(kinds[other], default='')}."
        reading.say(f"Reading the files of TRL's {kept}." + left_out * bool(kinds[other]))
    return kinds[kept]


def entries(files: dict[str, Path], reading: Reading) -> Iterator[Entry]:
    for number, (name, path) in enumerate(files.items(), start=1):
        with TemporaryDirectory() as scratch:
            if (whole := _whole_part(path, name, number == len(files), Path(scratch), reading)) is None:
                continue
            for origin, values, separator, _ in _rows(whole, name, reading):
                if not is_episode(values):
                    yield Entry(origin, values, separator, name)
                elif (flat := flattened(values, origin)) is None:
                    reading.leave_out("episodes that failed", origin)
                else:
                    yield Entry(origin, flat, separator, name)


def _whole_part(path: Path, name: str, is_newest: bool, scratch: Path, reading: Reading) -> Path | None:
    """The file, or a copy without its unfinished line, which may end inside a character."""
    kind = path.suffix.lower()
    with path.open("rb") as file:
        size = file.seek(0, 2)
        file.seek(max(0, size - 16 * CHUNK))
        end = file.read(size - file.tell())
    if kind == ".parquet" and is_newest and not end.endswith(b"PAR1") and "completions_" in name:
        reading.say(f"{name} {_UNFINISHED}.")
        return None
    last = end[max(end.rfind(b"\n"), end.rfind(b"\r")) + 1 :]
    if kind not in (".jsonl", ".ndjson") or not last.lstrip().startswith(b"{"):
        return path
    with suppress(ValueError, RecursionError):
        json.loads(last)
        return path
    reading.say(f"{name}: its last line {_UNFINISHED}.")
    with Path(shutil.copyfile(path, scratch / path.name)).open("r+b") as copy:
        copy.truncate(size - len(last))
    return scratch / path.name


def _rows(path: Path, name: str, reading: Reading) -> Iterator[Entry]:
    """The file's rows. An error in a last line that has no newline yet only leaves that line out.

    `_whole_part` can't see such a line in a CSV file, nor one that the trainer begins while the file is read.
    """
    if name.endswith(_WANDB_TABLE):
        yield from _wandb_rows(path, name)
        return
    try:
        yield from entries_of(path, name, reading)
    except UserError as error:
        if path.suffix.lower() not in (".jsonl", ".ndjson", ".csv", ".tsv"):
            raise
        with path.open(encoding="utf-8", errors="replace") as file:
            open_lines = [number for number, line in enumerate(file, start=1) if not line.endswith("\n")]
        if not (open_lines and open_lines[0] > 1 and str(error).startswith(f"{name}, line {open_lines[0]}:")):
            raise
        reading.say(f"{name}: its last line {_UNFINISHED}.")


def _wandb_rows(path: Path, name: str) -> list[Entry]:
    try:
        table = json.loads(path.read_bytes())
        rows = [dict(zip(table["columns"], cells, strict=True)) for cells in table["data"]]
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{name} is no whole W&B table, with `columns` and `data`. Download it again.") from None
    return [Entry(f"{name}, row {number}", values) for number, values in enumerate(rows, start=1)]
