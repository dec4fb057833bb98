"""Two answers: a chosen and a rejected one, or two with a field that says which is better."""

import re
from collections.abc import Iterable
from os.path import commonprefix
from typing import NamedTuple

from overopt.data.names import SIGNED_PREFERENCES
from overopt.data.nested import decoded
from overopt.data.reading import listed
from overopt.data.records import Message, Record, TwoSided
from overopt.data.rows import TRUTH_VALUES, Row, Unusable
from overopt.data.table import Layout
from overopt.data.turns import (
    PROMPT_FIELDS,
    answer_text,
    answer_turns,
    continued,
    is_transcript,
    prompt_and_answers,
    prompt_turns,
    split_answer,
    transcript_turns,
)

_SIDES = ("chosen", "rejected")
_UP_TO_LAST_SPACE = re.compile(r"(.*\S)\s", re.DOTALL)

_LETTERS = {"a": 0, "model_a": 0, "a>b": 0, "b": 1, "model_b": 1, "b>a": 1}
_TIES = "ties, where neither answer is preferred"
_STRONGEST = 3  # of a signed preference
_A_CHANCE = 0.25  # `_scale` rounds every fraction to this, except a half, which is a tie
_SAY_WHICH = "Say which number means the first answer: data.preference_from=0 or data.preference_from=1."


def _records(row: Row) -> list[Record]:
    if lists := _lists_of_answers(row):
        prompt, answers = prompt_and_answers(row, [*lists[0], *lists[1]])
        scores = (1.0,) * len(lists[0]) + (0.0,) * len(lists[1])
        return [TwoSided("candidates", prompt, answers, scores, origin=row.origin)]
    chosen_turns, rejected_turns = _conversations(row)
    prompt, chosen = split_answer(row, chosen_turns)
    other_prompt, rejected = split_answer(row, rejected_turns)
    if chosen is None or rejected is None:
        raise Unusable("pairs with a side that does not end on an assistant turn")
    if prompt != other_prompt:
        raise Unusable("pairs whose two sides have different prompts")
    return [Record("pair", prompt, (chosen, rejected), origin=row.origin)]


def _lists_of_answers(row: Row) -> list[list[str]]:
    """Several answers on a side, as in RM-Bench. Lists that begin with the prompt are turns instead."""
    values = [decoded(row.need(side)) if row.entry.only_text else row.need(side) for side in _SIDES]
    lists = [value if isinstance(value, list) else [value] for value in values]
    if max(map(len, lists)) < 2 or not (row.columns_for("prompt") or row.has("messages")):
        return []
    if not all(isinstance(item, str) for items in lists for item in items) or row.get("prompt") in lists[0][:1]:
        return []
    if row.entry.only_text and not all(isinstance(value, list) for value in values):
        return []  # an answer that happens to be a list
    if not all(lists):
        raise Unusable("pairs with no answer on one side")
    return [[row.text(side, item) for item in items] for side, items in zip(_SIDES, lists, strict=True)]


def _conversations(row: Row) -> list[list[Message]]:
    values = {side: row.need(side) for side in _SIDES}
    if (delimiter := row.reading.settings.response_delimiter) is not None:
        return [_split_at(row, side, value, delimiter) for side, value in values.items()]
    if all(map(is_transcript, values.values())):
        return [transcript_turns(row, side, value) for side, value in values.items()]
    sides = [answer_turns(row, side, value) for side, value in values.items()]
    whole = [turns for turns in sides if any(turn.role == "user" for turn in turns)]
    if len(whole) == 2:
        return sides
    if row.has("prompt", "messages"):
        asked = prompt_turns(row, [turns[-1].content for turns in sides])
    elif whole:
        asked = whole[0][:-1]
    else:
        return _split_shared_start(row, [turns[-1].content for turns in sides])
    return [turns if turns in whole else continued(asked, turns) for turns in sides]


def _split_at(row: Row, side: str, text: object, delimiter: str) -> list[Message]:
    if not isinstance(text, str) or delimiter not in text:
        raise row.error(f"{side} is not a text that holds {delimiter!r}. Correct or remove data.response_delimiter.")
    before, _, answer = text.rpartition(delimiter)
    return [Message("user", before + delimiter), Message("assistant", answer)]


def _split_shared_start(row: Row, texts: list[str]) -> list[list[Message]]:
    is_wanted = row.reading.settings.columns.prompt == ""
    if not is_wanted and (other := row.reading.across_rows(_row_with_a_prompt)):
        raise row.error(f"no prompt, though {other} has one. Fill it in, or remove the row.")
    shared = _UP_TO_LAST_SPACE.match(commonprefix(texts))  # noqa: RUF071 (texts, not paths)
    # With other fields about, the prompt is likelier in one of them than in a few words that happen to agree.
    has_other_text = sum(isinstance(value, str) for value in row.entry.values.values()) > 2
    if not shared or (has_other_text and not is_wanted):
        raise row.error(
            f"no prompt among the fields {listed(row.entry.values)}. Name it with data.columns.prompt=NAME"
            + (", or set data.columns.prompt= if it is the start that both sides share." if shared else ".")
        )
    return [[Message("user", shared[1]), Message("assistant", text[shared.end() :])] for text in texts]


def _row_with_a_prompt(rows: Iterable[Row]) -> str | None:
    return next((row.origin for row in rows if row.get("prompt") or row.get("messages")), None)


PAIRS = Layout("pairs", (*PROMPT_FIELDS, *_SIDES), lambda row: row.has(*_SIDES), lambda table: table.records(_records))


class _Scale(NamedTuple):
    """The numbers that mean each answer. One between them favours the nearer."""

    first: int
    second: int


def _scale(rows: Iterable[Row]) -> _Scale:
    """Which numbers mean each answer in this file. If all are 1, column names such as output_1 decide."""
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


def _compared(row: Row) -> list[Record]:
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
    is_truth = str(value).strip().lower() in TRUTH_VALUES  # which could favour either answer
    return None if is_truth else row.optional_number("preference", value)


COMPARISONS = Layout(
    "comparisons",
    (*PROMPT_FIELDS, "first", "second", "answers", "preference", "first_score", "second_score"),
    lambda row: row.has("first", "second") or (row.has("answers") and row.has("preference")),
    lambda table: table.records(_compared),
)
