"""Where rows come from: a file of any format, a folder of them, or the hub."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath

from overopt.base.errors import UserError, first_line
from overopt.base.files import typed_path
from overopt.data.containers import arrow, delimited, json_values, plain_text
from overopt.data.containers.streams import first_undecodable_line
from overopt.data.reading import Entry, Reading, listed, parts_to_read

_HUB_PREFIX = "hf://datasets/"
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(@.+)?", re.ASCII)
_FILE_ENDING = re.compile(r"\.[A-Za-z]{2,7}$")

FORMATS: dict[str, Callable[[Path, str, Reading], Iterator[Entry]]] = {
    ".jsonl": json_values.entries,
    ".ndjson": json_values.entries,
    ".json": json_values.entries,
    ".csv": delimited.entries,
    ".tsv": delimited.entries,
    ".parquet": arrow.entries,
    ".arrow": arrow.entries,
    ".txt": plain_text.entries,
}

_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|changelog|citation)(\.|$)|(dataset_infos?|dataset_dict|state)\.json$|~\$",
    re.IGNORECASE,
)


def locate(reading: Reading) -> Callable[[], Iterator[Entry]]:
    """A function that goes through the source's rows from the start."""
    source = reading.source
    if source.startswith(_HUB_PREFIX):
        owner, name, file = [*source.removeprefix(_HUB_PREFIX).split("/", 2), "", ""][:3]
        if not file:
            return arrow.from_hub(f"{owner}/{name}", reading)
        files = {file: arrow.download(f"{owner}/{name}", file, reading)}
    else:
        try:
            path = typed_path(source)
            if source and path.is_dir():
                files = data_files(path, reading)
            elif path.is_file():
                files = {path.name: path}
            elif (hub := _HUB_ID.fullmatch(source)) and not _FILE_ENDING.search(hub[1]) and not path.parent.is_dir():
                return arrow.from_hub(source, reading)
            else:
                raise UserError(
                    f"{reading.setting}: no such file or folder: {path.absolute()}. "
                    "Check the path; a hub data set is named owner/name."
                )
        except OSError as error:
            raise UserError(f"{reading.setting}: can't open {source}: {error}") from None
    for name in files:
        if format_of(name) is None:
            raise UserError(
                f"{reading.setting}: can't tell the format of {name} from its name. "
                f"Save it as one of {', '.join(FORMATS)}, with or without .gz."
            )
    return lambda: (
        entry._replace(file=name) for name, path in files.items() for entry in entries_of(path, name, reading)
    )


def format_of(name: str) -> str | None:
    suffix = PurePath(name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in FORMATS else None


def entries_of(path: Path, name: str, reading: Reading) -> Iterator[Entry]:
    try:
        yield from FORMATS[str(format_of(name))](path, name, reading)
    except UnicodeDecodeError:
        raise UserError(
            f"{name}, line {first_undecodable_line(path)}: not UTF-8 text. "
            "Save the file as UTF-8 (in a spreadsheet: CSV UTF-8)."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(
            f"{name} is not a whole gzip file ({first_line(error)}). "
            "Fetch it again, or drop .gz from its name if it is unpacked."
        ) from None
    except OSError as error:
        raise UserError(f"{reading.setting}: can't read {name}: {first_line(error)}") from None


def data_files(folder: Path, reading: Reading) -> dict[str, Path]:
    """By their names within the folder, with part-2 before part-10."""
    paths = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    visible = [path for path in paths if not any(part.startswith((".", "__")) for part in path.parts)]
    names = sorted((path.as_posix() for path in visible), key=natural_order)
    data = [name for name in names if format_of(name) and not _NOT_DATA.match(Path(name).name)]
    data = [name for name in data if format_of(name) != ".txt"] or data  # beside tables, text files are notes
    if not data:
        raise UserError(f"{reading.setting}: the folder {folder} has no data file ({', '.join(FORMATS)}).")
    files = {name: folder / name for name in parts_to_read(data, reading)}
    rest = [name for name in names if name not in files]
    reading.say(f"{reading.source}: reading {listed(files)}" + (f"; left out: {listed(rest)}." if rest else "."))
    return files


def natural_order(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]
