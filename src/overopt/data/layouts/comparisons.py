"""Two answers, and a field that says which is better."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from overopt.data.records import Record
from overopt.data.rows import Row, Unusable
from overopt.data.table import Layout, Table
from overopt.data.turns import PROMPT_FIELDS, answer_text, prompt_of

_LETTERS = {"a": 0, "model_a": 0, "b": 1, "model_b": 1}
_TIES = "ties, where neither answer is preferred"


def _read(table: Table) -> Iterator[Record]:
    first_number = table.reading.settings.preference_from
    if first_number is None and table.first.has("preference"):
        first_number = _tell_first_number(table)
    return table.each(lambda row: _records(row, first_number or 0))


def _tell_first_number(table: Table) -> int | None:
    """A 0 or a 2 anywhere settles it. Failing that, names such as output_1 and output_2 do."""
    has_ones = False
    for row in table:
        number = _number(row.get("preference"))
        has_ones |= number == 1
        if number in (0, 2):
            first_number = int(number == 2)
            break
    else:
        if not has_ones:
            return None
        ending = table.first.column("first")[-1:]
        if ending not in ("0", "1"):
            raise table.first.error(
                "every preference is 1, which is the second answer if counted from 0, or else the first. "
                "Set data.preference_from=0 or data.preference_from=1."
            )
        first_number = int(ending)
    table.reading.say(f"{table.reading.source}: preference {first_number} means the first answer.")
    return first_number


def _records(row: Row, first_number: int) -> list[Record]:
    prompt = prompt_of(row)
    if row.has("first", "second"):
        answers = [answer_text(row, field, row.need(field)) for field in ("first", "second")]
    else:
        answers = [answer_text(row, "answers", item) for item in row.items("answers", row.need("answers"))]
        if len(answers) != 2:
            raise row.error(
                f"a preference chooses between 2 answers, not {len(answers)}. "
                "To read them without it, set data.layout=candidates."
            )
    best = _preferred(row, first_number)
    return [Record("pair", prompt, (answers[best], answers[1 - best]), origin=row.origin)]


def _preferred(row: Row, first_number: int) -> int:
    if not row.has("preference") and row.has("first_score"):  # SHP and WebGPT
        first, second = (row.number(field, row.need(field)) for field in ("first_score", "second_score"))
        if first == second:
            raise Unusable(_TIES)
        return int(second > first)
    value = row.need("preference")
    word, number = str(value).strip().lower(), _number(value)
    if word in _LETTERS:
        return _LETTERS[word]
    if word.startswith("tie") or number == first_number + 0.5:
        raise Unusable(_TIES)
    if number not in (first_number, first_number + 1):
        raise row.error(
            f"the preference is {word[:40]!r}, but this file is read as counting {first_number} or "
            f"{first_number + 1} (or A, B, tie). Correct it, or set data.preference_from."
        )
    return int(number != first_number)


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        return None if isinstance(value, bool) else float(value)  # true could favour either answer
    return None


LAYOUT = Layout(
    "comparisons",
    (*PROMPT_FIELDS, "first", "second", "answers", "preference", "first_score", "second_score"),
    lambda row: row.has("first", "second") or (row.has("answers") and row.has("preference")),
    _read,
)
