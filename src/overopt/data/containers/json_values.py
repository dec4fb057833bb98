"""JSON and JSONL alike: rows one after another or in an array, laid out over lines in any way."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from overopt.base.errors import UserError
from overopt.data import limits
from overopt.data.containers.streams import CHUNK, open_text
from overopt.data.reading import Entry, Reading, listed, parts_to_read

_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # pandas leaves NaN in empty cells
_NESTED = frozenset([dict, list])
_LONGEST_TOKEN = len(r"\ud83d\ude00")


def entries(path: Path, name: str, reading: Reading) -> Iterator[Entry]:
    with open_text(path) as file:
        cursor = _Cursor(file, name)
        if cursor.peek() == "[":
            yield from _array_entries(cursor)
            return
        is_first = True
        while cursor.peek():
            entry = _entry(cursor.origin, cursor.value())
            if is_first and not cursor.peek():
                yield from _unwrapped(entry, name, reading)
            else:
                yield entry
            is_first = False
            yield from cursor.plain_lines()


class _Cursor:
    """Hands the standard decoder one row at a time, which keeps memory flat and line numbers known."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file = file
        self._name = name
        self._text = ""
        self._position = 0
        self._line = 1

    @property
    def origin(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        spaces = 0
        while True:
            match = _SPACE.match(self._text, self._position)
            assert match
            spaces += match.end() - self._position
            if spaces > limits.BLANK_LINES:
                raise limits.too_many_blanks(self.origin)
            self._move_to(match.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def plain_lines(self) -> Iterator[Entry]:
        """The objects that follow, for as long as each fills one line and is far from any limit. It is only quicker."""
        text, longest = self._text, min(limits.ROW_SIZE, limits.ROW_COMMAS)
        while text.startswith("\n{", self._position):
            start = self._position + 1
            stop = text.find("\n", start)
            if not 0 < stop - start < longest:
                return
            try:
                value, end = _DECODER.raw_decode(text, start)
            except (ValueError, RecursionError):
                return
            if end != stop or (not _NESTED.isdisjoint(map(type, value.values())) and _is_too_deep(value)):
                return
            self._position, self._line = stop, self._line + 1
            yield Entry(f"{self._name}, line {self._line}", value)

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
                break
            except json.JSONDecodeError as error:
                near_end = error.pos + _LONGEST_TOKEN >= len(self._text)
                if not ((near_end or error.msg.startswith("Unterminated")) and self._read_more()):
                    raise self.invalid(error.msg.removesuffix(" at"), error.pos) from None
            except RecursionError:
                raise self._too_deep() from None
            except ValueError:
                raise self.invalid("a number of thousands of digits") from None
        self._check_size(end)
        if _is_too_deep(value):
            raise self._too_deep()
        self._move_to(end)
        return value

    def invalid(self, cause: str, position: int | None = None) -> UserError:
        position = self._position if position is None else position
        line = self._line + self._text.count("\n", self._position, position)
        found = self._text[position : position + 20]
        place = f"{found!r} in line {line}" if found.strip() else "the end of the file"
        return UserError(
            f"{self.origin}: not valid JSON: {cause} at {place}. "
            "Correct it; JSON has no comments, code fences, single quotes or trailing commas."
        )

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        self._check_size(len(self._text))
        held = len(self._text) - self._position
        # Doubling keeps the retries on a long row linear in its size.
        more = self._file.read(min(max(CHUNK, held), limits.ROW_SIZE + 1 - held))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _check_size(self, end: int) -> None:
        size = end - self._position
        if size > limits.ROW_SIZE:
            raise limits.row_too_large(self.origin)
        if size > limits.ROW_COMMAS and self._text.count(",", self._position, end) > limits.ROW_COMMAS:
            raise UserError(
                f"{self.origin}: a row has more than the limit of {limits.ROW_COMMAS:,} commas. Split it up."
            )

    def _too_deep(self) -> UserError:
        return UserError(f"{self.origin}: nested deeper than the limit of {limits.NESTING} levels. Flatten it.")


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return False
    return True


def _array_entries(cursor: _Cursor) -> Iterator[Entry]:
    number = 0
    while cursor.take("["):
        is_open = not cursor.take("]")
        while is_open:
            cursor.peek()
            number += 1
            yield _entry(f"{cursor.origin} (row {number})", cursor.value())
            is_open = not cursor.take("]")
            if is_open and not cursor.take(","):
                raise cursor.invalid("Expecting ',' or ']'")
    if cursor.peek():
        raise cursor.invalid("Expecting nothing after the array")


def _entry(origin: str, value: Any) -> Entry:
    if isinstance(value, dict):
        return Entry(origin, value)
    if isinstance(value, str):
        return Entry(origin, {"prompt": value})
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return Entry(origin, {"messages": value})
    raise UserError(f'{origin}: a row must be an object such as {{"prompt": "..."}}, not {json.dumps(value)[:40]}.')


def _unwrapped(only: Entry, name: str, reading: Reading) -> Iterator[Entry]:
    """The rows of a file that is a single object: itself, its columns, or the array that it wraps."""
    lists = {key: value for key, value in only.values.items() if isinstance(value, list) and value}
    of_objects = [key for key, value in lists.items() if isinstance(value[0], dict)]
    if reading.names.likeness(only.values) or "messages" in reading.names.place(lists):
        is_even = len(lists) == len(only.values) and len(set(map(len, lists.values()))) == 1
        if of_objects or not is_even or list(reading.names.place(lists)) == ["messages"] or list(lists) == ["turns"]:
            yield only
        else:
            for number, values in enumerate(zip(*lists.values(), strict=True), 1):
                yield Entry(f"{name}, row {number}", dict(zip(lists, values, strict=True)))
        return
    keys = of_objects or (list(lists) if len(lists) == len(only.values) else [])
    if not keys:
        yield only
        return
    if len(keys) > 1:
        keys = parts_to_read(keys, reading)
    if len(keys) > 1:
        raise UserError(f"{name} holds several lists: {listed(keys)}. Choose with data.split or data.eval_split.")
    reading.say(f"{name}: the rows are the list '{keys[0]}'.")
    for number, value in enumerate(lists[keys[0]], 1):
        yield _entry(f"{name}, row {number} of '{keys[0]}'", value)
