"""Parquet, the Arrow files that `datasets` saves, and the hub. `datasets` 4 and later run no code from a repository."""

import gzip
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from overopt.base.errors import HubError, UserError, first_line
from overopt.data import limits
from overopt.data.containers.streams import CHUNK, is_gzipped
from overopt.data.reading import Entry, Reading, no_such_split, wanted_splits

BATCH_ROWS = 256
_BATCH_BYTES = 16 * CHUNK


def entries(path: Path, name: str, reading: Reading) -> Iterator[Entry]:
    import pyarrow.ipc

    is_parquet = name.lower().removesuffix(".gz").endswith(".parquet")
    with _seekable(path, name) as file:
        try:
            batches = _parquet_batches(file, name) if is_parquet else pyarrow.ipc.open_stream(file)
            yield from batch_entries(batches, name)
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            kind = "Parquet" if is_parquet else "Arrow"
            raise UserError(f"{name} can't be read as {kind}: {first_line(error)} Fetch or save it again.") from None


def batch_entries(batches: Iterable[Any], name: str) -> Iterator[Entry]:
    done = 0
    for batch in batches:
        step = 1 if batch.nbytes > min(_BATCH_BYTES, limits.ROW_SIZE) else BATCH_ROWS
        for start in range(0, batch.num_rows, step):
            rows = batch.slice(start, step)
            if rows.nbytes > limits.ROW_SIZE:
                raise limits.row_too_large(f"{name}, row {done + 1}")
            for values in rows.to_pylist():
                done += 1
                yield Entry(f"{name}, row {done}", values)


def _parquet_batches(file: IO[bytes], name: str) -> Iterator[Any]:
    import pyarrow.parquet

    parquet = pyarrow.parquet.ParquetFile(file, buffer_size=CHUNK, pre_buffer=False)
    done = 0
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        row_bytes = group.total_byte_size // max(group.num_rows, 1) + 1
        if row_bytes > limits.ROW_SIZE:  # known before anything is unpacked
            raise limits.row_too_large(f"{name}, row {done + 1} to {done + group.num_rows}")
        size = max(1, min(BATCH_ROWS, _BATCH_BYTES // row_bytes))
        yield from parquet.iter_batches(size, row_groups=[index], use_threads=False)
        done += group.num_rows


@contextmanager
def _seekable(path: Path, name: str) -> Iterator[IO[bytes]]:
    """Parquet is read from its end, so a gzipped one is unpacked first."""
    if not is_gzipped(path):
        with path.open("rb") as file:
            yield file
        return
    most = max(limits.ROW_SIZE, limits.PARQUET_GZIP_RATIO * path.stat().st_size)
    with gzip.open(path) as packed, tempfile.TemporaryFile() as unpacked:
        while chunk := packed.read(CHUNK):
            unpacked.write(chunk)
            if unpacked.tell() > most:
                raise UserError(
                    f"{name} unpacks to more than the limit of {limits.PARQUET_GZIP_RATIO} times its size. "
                    "If that is right, unpack it first."
                )
        unpacked.seek(0)
        yield unpacked


def from_hub(repository: str, reading: Reading) -> Callable[[], Iterator[Entry]]:
    import datasets

    name, revision = _with_revision(repository)
    pinned = {"revision": _commit(name, revision, reading)} if revision else {}
    try:
        splits = datasets.load_dataset(name, reading.settings.hub_config, **pinned)
    except Exception as error:  # the library raises many unrelated types
        raise HubError(
            f"{reading.setting}: no such file, and {name} can't be loaded from the hub: {_cause(error)} "
            f"Check the name, data.hub_config and your login, or name one file: hf://datasets/{name}/FILE."
        ) from None
    split = next((split for split in wanted_splits(reading)[1] if split in splits), None)
    if split is None:
        raise no_such_split(list(map(str, splits)), reading)
    reading.say(f"{reading.source}: reading the split {split}.")
    rows = splits[split].with_format("arrow")  # which also leaves images and audio undecoded
    return lambda: batch_entries(rows.iter(BATCH_ROWS), f"{name} ({split})")


def download(repository: str, file: str, reading: Reading) -> Path:
    import huggingface_hub

    name, revision = _with_revision(repository)
    try:
        return Path(huggingface_hub.hf_hub_download(name, file, repo_type="dataset", revision=revision))
    except Exception as error:
        raise HubError(
            f"{reading.setting}: can't fetch {file} from the hub data set {repository}: {_cause(error)} "
            "Check both names and your login."
        ) from None


def _with_revision(repository: str) -> tuple[str, str | None]:
    name, _, revision = repository.partition("@")
    return name, unquote(revision) or None


def _commit(name: str, revision: str, reading: Reading) -> str | None:
    """Without the hub, `datasets` would give whichever revision it cached last."""
    import huggingface_hub

    try:
        return huggingface_hub.dataset_info(name, revision=revision).sha
    except Exception as error:
        raise HubError(
            f"{reading.setting}: the hub gave no revision {revision} of {name}: {_cause(error)} Check both names and "
            f"your login. Without a connection, name a file that was fetched before: hf://datasets/{name}@{revision}/FILE."
        ) from None


def _cause(error: Exception) -> str:
    choices = [line for line in str(error).splitlines()[1:] if "available configs" in line]
    return " ".join([first_line(error.__cause__ or error), *choices])[:400].rstrip(".") + "."
