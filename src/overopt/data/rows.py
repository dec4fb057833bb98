"""A row under our field names, and its values as text, numbers and lists."""

import json
import math
import re
import reprlib
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, time
from typing import Any

from overopt.base.errors import UserError
from overopt.data.names import Placement
from overopt.data.nested import decoded, plain
from overopt.data.reading import Entry, Reading, listed
from overopt.data.settings import Columns

_TEXT_KEYS = ("text", "content", "value", "response", "answer", "output", "full_text", "completion")
_OPTIONAL = ("context", "system", "gold_scores", "proxy_scores", "choices", "reasoning")
_NUMERIC = ("score", "proxy_score", "first_score", "second_score", "preference")
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}([. \xa0\u202f]\d{3})+),\d+([eE][-+]?\d+)?")
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
TRUTH_VALUES = {"true": 1.0, "false": 0.0}

Step = int | str  # a checkpoint may have a name and no number

_WORDS = "step|iteration|iter|checkpoint|ckpt|epoch"
_IN_A_VALUE = re.compile(rf"(?:.*(?:{_WORDS})[_ =-]?)?(\d{{1,15}})(?:[.,]0+|_hf)?/?", re.IGNORECASE)
_IN_A_NAME = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?<![a-z])(?:{_WORDS})s?[_ =-]?(\d+)",
        r"(?:^|/|(?<![a-z])(?:eval|val|validation|rollouts?|completions|generations)[_-]?)(\d+)[./]",
    )
]


NOT_STEPS = "If these are no steps of a training run, ignore them with data.columns.step="


class Unusable(Exception):
    """A sound row that no record can express, such as a tie. Its message names such rows, in the plural."""


@dataclass(slots=True)
class Row:
    entry: Entry
    placed: Placement
    reading: Reading

    @property
    def origin(self) -> str:
        return self.entry.origin

    def has(self, *fields: str) -> bool:
        """Whether the file has a column for any of them."""
        return not self.placed.keys().isdisjoint(fields)

    def column(self, field: str) -> str:
        return plain(self.placed[field][0]) if field in self.placed else ""

    def get(self, field: str) -> Any:
        if field not in self.placed:
            return None
        columns, values = self.placed[field], self.entry.values
        if len(columns) == 1:
            return values.get(columns[0])
        present = [values[column] for column in columns if values.get(column) is not None]
        filled = [value for value in present if value != ""] or present
        if any(value != filled[0] for value in filled):
            raise self.error(
                f"more than one field could be the {field}: {listed(columns)} (of {listed(values)}). "
                f"Choose with {' or '.join(override(field, column) for column in columns[:3])}."
            )
        return filled[0] if filled else None

    def need(self, field: str) -> Any:
        value = self.get(field)
        if value is None:
            raise self.missing(field)
        return value

    def error(self, message: str) -> UserError:
        return UserError(f"{self.origin}: {message}")

    def columns_for(self, field: str) -> tuple[str, ...]:
        """The field's columns, including one that has been null in every row so far."""
        return self.placed.get(field) or self.reading.names.place(self.entry.values).get(field, ())

    def missing(self, field: str) -> UserError:
        if columns := self.columns_for(field):
            cause = f"the field '{columns[0]}' is missing or empty. Fill it in, or remove the row."
            return self.error(f"no {field}: {cause}")
        advice = f" Name it with {override(field)}." if field in Columns.model_fields else ""
        return self.error(f"no field for '{field}' among: {listed(self.entry.values)}.{advice}")

    def wrong(self, field: str, value: Any, expected: str) -> UserError:
        name = self.placed.get(field, (field,))[0]
        advice = f", or name another field with {override(field)}" if field in Columns.model_fields else ""
        if field in _OPTIONAL:
            advice += f", or ignore it with data.columns.{field}= "
        found = "null or NaN" if value is None else reprlib.repr(value)
        return self.error(f"'{name}' holds {found}, not {expected}. Correct it{advice}.".removesuffix(" ."))

    def text(self, field: str, value: Any) -> str:
        if isinstance(value, dict):
            value = next((value[key] for key in _TEXT_KEYS if value.get(key) is not None), value)
        if isinstance(value, str):
            if not value.isascii():
                try:
                    value.encode()
                except UnicodeEncodeError as error:  # tokenizers would fail on it much later
                    raise self.wrong(field, value[error.start], "a whole character (a cut emoji?)") from None
            return value
        if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            return json.dumps(value)
        raise self.wrong(field, value, "text")

    def optional_text(self, field: str) -> str:
        value = self.get(field)
        if value is None:
            return ""
        text = "\n\n".join(self.text(field, part) for part in (value if isinstance(value, list) else [value]))
        return text if text.strip() else ""

    def number(self, field: str, value: Any) -> float:
        if (number := self.optional_number(field, value)) is None:
            raise self.wrong(field, value, "a finite number written like -1234.5")
        return number

    def optional_number(self, field: str, value: Any) -> float | None:
        if isinstance(value, str):
            value = TRUTH_VALUES.get(value.strip().lower(), self._spreadsheet_number(field, value.strip()))
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(number := float(value)):
                return number
        return None

    def other_fields(self, used: Container[str]) -> dict[str, Any]:
        return {column: _as_json(value) for column, value in self.entry.values.items() if column not in used}

    def _spreadsheet_number(self, field: str, cell: str) -> str:
        """Spreadsheets in much of the world write 4,5 and 1.234,5, and therefore separate cells by semicolons."""
        if self.entry.separator in ("", ","):
            return cell
        if not _EITHER_WAY.fullmatch(cell):
            return with_decimal_point(cell)
        sign = self.reading.across_rows(_decimal_sign)
        if (sign or ".") not in cell:
            raise self.error(
                f"'{self.placed[field][0]}' holds {cell}, which may be a decimal or a number of thousands. "
                f"Write it as {cell}0 or as {re.sub('[.,]', '', cell)}."
            )
        return cell.replace(",", ".")

    def references(self, field: str, answers: list[Any]) -> tuple[str, ...]:
        """The distinct right answers. Empty if there is only one, since that is the record's answer."""
        texts = tuple(dict.fromkeys(self.text(field, answer) for answer in answers))
        return texts if len(texts) > 1 else ()

    def items(self, field: str, value: Any) -> list[Any]:
        items = decoded(value)
        if not isinstance(items, list):
            raise self.wrong(field, value, "a list (in a table cell, write it as JSON)")
        return items

    def objects(self, field: str, value: Any) -> list[dict[str, Any]]:
        items = self.items(field, value)
        if not all(isinstance(item, dict) for item in items):
            raise self.wrong(field, value, "a list of objects")
        return items


def with_decimal_point(cell: str) -> str:
    """1.234,5 as 1234.5. Anything that is not plainly such a number stays as it is."""
    is_plain = _DECIMAL_COMMA.fullmatch(cell) and not _EITHER_WAY.fullmatch(cell)
    return re.sub(r"[.\s]", "", cell).replace(",", ".") if is_plain else cell


def _decimal_sign(rows: Iterable[Row]) -> str | None:
    """The file's decimal sign, from the first number that can be read in only one way."""
    for row in rows:
        for cell in (row.entry.values.get(column) for field in _NUMERIC for column in row.placed.get(field, ())):
            if isinstance(cell, str) and not _EITHER_WAY.fullmatch(cell := cell.strip()):
                if _DECIMAL_COMMA.fullmatch(cell):
                    return ","
                if re.fullmatch(r"[-+]?\d*\.\d+", cell):
                    return "."
    return None


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value)):
        return None
    if value is None or isinstance(value, str | int | float):
        return value
    return value.isoformat() if isinstance(value, date | time) else str(value)


def override(field: str, column: str = "") -> str:
    """The override that maps this field to this column, quoted for a shell where needed."""
    if re.fullmatch(r"[\w.]*", name := plain(column), re.ASCII):
        return f"data.columns.{field}={column if column.isidentifier() and column.isascii() else name or 'NAME'}"
    return f"\"data.columns.{field}='{column}'\""


def step_of(row: Row) -> Step | None:
    if "step" in row.reading.names.unwanted:
        return None
    if row.has("step") and (value := row.get("step")) not in (None, ""):
        number = _IN_A_VALUE.fullmatch(str(value).strip())
        return int(number[1]) if number else str(value)
    return next((int(found[1]) for pattern in _IN_A_NAME if (found := pattern.search(row.entry.file))), None)


def step_source(row: Row) -> str:
    return f"the column '{row.placed['step'][0]}'" if row.has("step") else "the files' names"
