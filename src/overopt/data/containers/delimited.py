"""CSV and TSV. Every cell stays text."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from overopt.base.errors import UserError
from overopt.data import limits
from overopt.data.containers.streams import bounded_lines, open_text
from overopt.data.reading import Entry, Reading, listed

_LINES_TO_FIND_THE_HEADER = 20
_LONGEST_HEADER = 100_000


class _Header(NamedTuple):
    lines_above: int
    separator: str
    cells: list[str]


def entries(path: Path, name: str, reading: Reading) -> Iterator[Entry]:
    csv.field_size_limit(limits.ROW_SIZE)
    with open_text(path) as file:
        lines = bounded_lines(file, name)
        top: list[str] = []
        for line in islice(lines, _LINES_TO_FIND_THE_HEADER):
            top.append(line)
            if len(line) > _LONGEST_HEADER:
                break
        header = _find_header(top, "\t,;|" if ".tsv" in name.lower() else ",;\t|", reading)
        if header is None:
            if any(line.strip() for line in top):
                raise UserError(f"{name} has no header. Put the names of the columns in its first line.")
            return
        if any(line.strip() for line in top[: header.lines_above]):
            reading.say(f"{name}: the header is in line {header.lines_above + 1}; what is above it is left out.")
        columns = _columns(header, name)
        for origin, cells in _rows(chain(top[header.lines_above + 1 :], lines), header, name):
            if len(cells) < len(columns) or any(map(str.strip, cells[len(columns) :])):
                raise UserError(
                    f"{origin}: the header has {len(columns)} cells, this row {len(cells)}: {listed(cells)}. "
                    f"Give every row all its cells, and quote text that holds {header.separator!r}."
                )
            values = dict(zip(columns, cells, strict=False))
            values.pop("", None)  # such as the index that pandas writes
            yield Entry(origin, values, header.separator)


def _find_header(top: list[str], separators: str, reading: Reading) -> _Header | None:
    """The line and separator that give the most names we know, or else the first line."""
    options = [
        _Header(index, separator, next(csv.reader([line], delimiter=separator)))
        for index, line in enumerate(top)
        if line.strip(separators + " \n") and len(line) <= _LONGEST_HEADER
        for separator in separators
    ]
    if not options:
        return None

    def likeness(header: _Header) -> int:
        return reading.names.likeness(_names(header))

    best = max(options, key=likeness)
    return best if likeness(best) else max(options[: len(separators)], key=lambda header: len(header.cells))


def _names(header: _Header) -> list[str]:
    return [cell.strip().strip('"') for cell in header.cells]


def _columns(header: _Header, name: str) -> list[str]:
    columns = _names(header)
    while columns and not columns[-1]:
        columns.pop()
    seen: set[str] = set()
    for column in filter(None, columns):
        if column in seen:
            raise UserError(f"{name}, line {header.lines_above + 1}: two columns are named '{column}'. Rename one.")
        seen.add(column)
    return columns


def _rows(lines: Iterator[str], header: _Header, name: str) -> Iterator[tuple[str, list[str]]]:
    start = header.lines_above + 2
    size = blanks = 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > limits.ROW_SIZE + 1:
                raise limits.row_too_large(f"{name}, line {start}")
            yield line

    # A space after the separator is part of the text, unless the header is typed that way too.
    is_spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    reader = csv.reader(measured(), delimiter=header.separator, skipinitialspace=is_spaced, strict=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                blanks = 0
                yield f"{name}, line {start}", cells
            elif (blanks := blanks + 1) > limits.BLANK_LINES:
                raise limits.too_many_blanks(f"{name}, line {start}")
            start, size = header.lines_above + 2 + reader.line_num, 0
    except csv.Error as error:
        raise UserError(
            f"{name}, line {start}: a quote is left open or misplaced ({error}). "
            'Put quotes around the whole cell, and write those inside it twice ("").'
        ) from None
