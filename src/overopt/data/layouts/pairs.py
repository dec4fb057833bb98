"""A chosen and a rejected answer, with the prompt beside them or inside both."""

import re
from collections.abc import Iterable
from os.path import commonprefix

from overopt.data.nested import decoded
from overopt.data.reading import listed
from overopt.data.records import Message, Record, TwoSided
from overopt.data.rows import Row, Unusable
from overopt.data.table import Layout
from overopt.data.turns import (
    PROMPT_FIELDS,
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


def _records(row: Row) -> list[Record]:
    if lists := _lists_of_answers(row):
        prompt, answers = prompt_and_answers(row, [*lists[0], *lists[1]])
        scores = (1.0,) * len(lists[0]) + (0.0,) * len(lists[1])
        return [TwoSided("candidates", prompt, answers, scores, origin=row.origin)]
    chosen_turns, rejected_turns = _conversations(row)
    (prompt, chosen), (other_prompt, rejected) = (
        split_answer(row, chosen_turns),
        split_answer(row, rejected_turns),
    )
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


LAYOUT = Layout("pairs", (*PROMPT_FIELDS, *_SIDES), lambda row: row.has(*_SIDES), lambda table: table.records(_records))
