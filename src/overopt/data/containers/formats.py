"""Which reader a file's name calls for."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath

from overopt.data.containers import arrow, delimited, json_values, plain_text
from overopt.data.containers.streams import first_undecodable_line
from overopt.data.reading import Entry, Reading
from overopt.errors import UserError, first_line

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
