"""Two answers, and a field that says which is better."""

from collections.abc import Iterable
from typing import NamedTuple

from overopt.data.names import SIGNED_PREFERENCES
from overopt.data.records import Record
from overopt.data.rows import Row, Unusable
from overopt.data.table import Layout
from overopt.data.turns import PROMPT_FIELDS, answer_text, prompt_and_answers

_LETTERS = {"a": 0, "model_a": 0, "a>b": 0, "b": 1, "model_b": 1, "b>a": 1}
_TIES = "ties, where neither answer is preferred"
_STRONGEST = 3  # of a signed preference
_A_CHANCE = 0.25  # stands for all fractions but a half, which is a tie
_SAY_WHICH = "Say which number means the first answer: data.preference_from=0 or data.preference_from=1."


class _Scale(NamedTuple):
    """The numbers that mean each answer. One between them favours the nearer."""

    first: int
    second: int


def _scale(rows: Iterable[Row]) -> _Scale:
    """From the numbers of the whole file. Where all are 1, names such as output_1 and output_2 tell."""
    found: dict[float, Row] = {}  # the first row with each kind of number
    for row in rows:
        if (number := _number(row)) is not None and 0 <= number <= 2:
            found.setdefault(number if (2 * number).is_integer() else int(number) + _A_CHANCE, row)
    first = row.reading.settings.preference_from
    is_above_one = max(found, default=0) > 1
    if first is None:
        first = _tell_first(found, row)
        row.reading.say(f"{row.reading.source}: preference {first} means the first answer.")
    return _Scale(first, 2 if first and is_above_one else 1 - first)


def _tell_first(found: dict[float, Row], row: Row) -> int:
    ending = row.column("first")[-1:]
    if min(found, default=0) < 1 < max(found, default=0):
        low, high = found[min(found)], found[max(found)]
        raise high.error(
            f"the preference is '{high.get('preference')}', but {low.get('preference')} in {low.origin}. Correct one "
            "of them. If 1 and 2 mean the answers and 0 a tie, set data.preference_from=1."
        )
    if max(found, default=0) > 1:
        return 1
    if set(found) == {1}:
        if ending not in ("0", "1"):
            raise found[1].error(f"every preference is 1, which is the second answer if counted from 0. {_SAY_WHICH}")
        return int(ending)
    if _A_CHANCE in found or (found and row.column("preference") == "label" and ending != "0"):
        unclear = found.get(_A_CHANCE) or found[min(found)]
        raise unclear.error(f"'{row.placed['preference'][0]}' runs from 0 to 1, which can favour either. {_SAY_WHICH}")
    return 0


def _records(row: Row) -> list[Record]:
    if row.has("first", "second"):
        answers = [answer_text(row, field, row.need(field)) for field in ("first", "second")]
    else:
        answers = [answer_text(row, "answers", item) for item in row.items("answers", row.need("answers"))]
        if len(answers) != 2:
            raise row.error(
                f"a preference chooses between 2 answers, not {len(answers)}. "
                "To read them without it, set data.layout=candidates."
            )
    best = _preferred(row)
    return [Record("pair", *prompt_and_answers(row, [answers[best], answers[1 - best]]), origin=row.origin)]


def _preferred(row: Row) -> int:
    if not row.has("preference") and row.has("first_score"):  # SHP and WebGPT
        first, second = (row.number(field, row.need(field)) for field in ("first_score", "second_score"))
        if first == second:
            raise Unusable(_TIES)
        return int(second > first)
    word, number = str(row.need("preference")).strip().lower(), _number(row)
    if word in _LETTERS:
        return _LETTERS[word]
    if word.startswith("tie"):
        raise Unusable(_TIES)
    is_signed = row.column("preference") in SIGNED_PREFERENCES.split() and row.reading.settings.preference_from is None
    first, second = (-_STRONGEST, _STRONGEST) if is_signed else row.reading.across_rows(_scale)
    if number == (first + second) / 2 or (number, second) == (0, 2):
        raise Unusable(_TIES)
    if number is None or not min(first, second) <= number <= max(first, second):
        raise row.error(
            f"the preference is {word[:40]!r}, but in this file {first} means the first answer and {second} the "
            "second. Correct it; A, B and tie will do too."
        )
    return int(abs(number - second) < abs(number - first))


def _number(row: Row) -> float | None:
    value = row.get("preference")
    is_truth = str(value).strip().lower() in ("true", "false")  # which could favour either answer
    return None if is_truth else row.optional_number("preference", value)


LAYOUT = Layout(
    "comparisons",
    (*PROMPT_FIELDS, "first", "second", "answers", "preference", "first_score", "second_score"),
    lambda row: row.has("first", "second") or (row.has("answers") and row.has("preference")),
    lambda table: table.records(_records),
)
