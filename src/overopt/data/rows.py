"""A row under our field names, and its values as text, numbers and lists."""

import ast
import json
import math
import reprlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from overopt.data.names import Placement, plain
from overopt.data.reading import Entry, Reading, listed
from overopt.data.settings import Columns
from overopt.errors import UserError

_TEXT_KEYS = ("text", "content", "value", "response", "answer", "output", "full_text")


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
                f"Choose with {override(field, columns[0])}."
            )
        return filled[0] if filled else None

    def need(self, field: str) -> Any:
        value = self.get(field)
        if value is None:
            raise self.missing(field)
        return value

    def error(self, message: str) -> UserError:
        return UserError(f"{self.origin}: {message}")

    def missing(self, field: str) -> UserError:
        if field in self.placed:
            cause = f"the field '{self.placed[field][0]}' is missing or empty. Fill it in, or remove the row."
            return self.error(f"no {field}: {cause}")
        advice = f" Name it with {override(field)}." if field in Columns.model_fields else ""
        return self.error(f"no field for '{field}' among: {listed(self.entry.values)}.{advice}")

    def wrong(self, field: str, value: Any, expected: str) -> UserError:
        name = self.placed.get(field, (field,))[0]
        advice = f", or name another field with {override(field)}" if field in Columns.model_fields else ""
        found = "null or NaN" if value is None else reprlib.repr(value)
        return self.error(f"'{name}' holds {found}, not {expected}. Correct it{advice}.")

    def text(self, field: str, value: Any) -> str:
        if isinstance(value, dict):
            value = next((value[key] for key in _TEXT_KEYS if key in value), value)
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
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(number := float(value)):
                return number
        raise self.wrong(field, value, "a finite number written like -1234.5")

    def references(self, field: str, answers: list[Any]) -> tuple[str, ...]:
        """Nothing where there is only one right answer."""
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


def decoded(value: Any) -> Any:
    """The list or object that a text spells as JSON, or as pandas writes it. Anything else as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        literal = ast.literal_eval(value)
        if repr(literal) == value.strip():  # NumPy's ['a' 'b'] would otherwise pass as ['ab']
            return literal
    return value


def override(field: str, column: str = "") -> str:
    return f"data.columns.{field}={plain(column) or 'NAME'}"
