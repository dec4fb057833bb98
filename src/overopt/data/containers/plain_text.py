"""Text files: cases between markers, or one prompt per line."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from overopt.data import limits
from overopt.data.containers.streams import CHUNK, bounded_lines, open_text
from overopt.data.reading import Entry, Reading

_MARKER = re.compile(r"<\|(?:endoftext|startoftext)\|>")
_LONGEST_MARKER = len("<|startoftext|>")


def entries(path: Path, name: str, reading: Reading) -> Iterator[Entry]:
    with open_text(path) as file:
        by_line = reading.settings.layout == "prompts" and not _MARKER.search(file.read(CHUNK))
        file.seek(0)
        line, blanks = 1, 0
        for piece in bounded_lines(file, name) if by_line else _cases(file, name, reading):
            if piece.strip():
                blanks = 0
                above, newline, indent = piece.removesuffix(piece.lstrip()).rpartition("\n")
                values = {"prompt": piece.strip()} if by_line else {"text": indent + piece.strip()}
                start = line + above.count("\n") + len(newline)
                yield Entry(f"{name}, line {start}", values)
            elif (blanks := blanks + 1) > limits.BLANK_LINES:
                raise limits.too_many_blanks(f"{name}, line {line}")
            line += piece.count("\n")


def _cases(file: TextIO, name: str, reading: Reading) -> Iterator[str]:
    held, line, has_marker = "", 1, False
    while chunk := file.read(min(max(CHUNK, len(held)), limits.ROW_SIZE + _LONGEST_MARKER - len(held))):
        *cases, held = _MARKER.split(held + chunk)
        for case in cases:
            has_marker = True
            yield _within_limit(case, name, line)
            line += case.count("\n")
    _within_limit(held, name, line)
    if held.strip() and not has_marker:
        reading.say(f"{name} has no <|endoftext|>, so it is one text. For a prompt per line: data.layout=prompts.")
    yield held


def _within_limit(case: str, name: str, line: int) -> str:
    if len(case) > limits.ROW_SIZE:
        raise limits.row_too_large(f"{name}, line {line}")
    return case
