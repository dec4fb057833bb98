"""A file as text, gzipped or not."""

import gzip
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from overopt.data import limits

CHUNK = 1 << 20


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def open_text(path: Path, errors: str = "strict") -> TextIO:
    if is_gzipped(path):
        return gzip.open(path, "rt", encoding="utf-8-sig", errors=errors)
    return path.open(encoding="utf-8-sig", errors=errors)


def bounded_lines(file: TextIO, name: str) -> Iterator[str]:
    number = 0
    while line := file.readline(limits.ROW_SIZE + 2):
        number += 1
        if len(line) - line.endswith("\n") > limits.ROW_SIZE:
            raise limits.row_too_large(f"{name}, line {number}")
        yield line


def first_undecodable_line(path: Path) -> int:
    line = 1
    with suppress(OSError, EOFError), open_text(path, errors="surrogateescape") as file:
        while chunk := file.read(CHUNK):
            if fault := re.search("[\udc80-\udcff]", chunk):
                return line + chunk.count("\n", 0, fault.start())
            line += chunk.count("\n")
    return line
