"""One scored answer per row, as in HelpSteer. The rows of a prompt become one record."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from unicodedata import normalize

from overopt.data.records import Prompt, Record
from overopt.data.rows import Row, Unusable
from overopt.data.table import Layout, Table
from overopt.data.turns import PROMPT_FIELDS, answer_text, conversation, prompt_and_answers, reasoned, split_answer

_VERDICTS = {"true": 1.0, "false": 0.0}
_TOTALS = re.compile(r"(grand |sub)?(totals?|sum|average|mean):?", re.IGNORECASE)  # under a spreadsheet


def _verdict(row: Row) -> float | None:
    """Unpaired preferences mark each answer as good or bad; read as demonstrations they would teach both."""
    return _VERDICTS.get(str(row.get("label")).strip().lower())


def _matches(row: Row) -> bool:
    if row.has("response") and row.has("score", "proxy_score"):
        return True
    return row.has("response", "messages") and _verdict(row) is not None


def _exchange(row: Row) -> tuple[Prompt, str]:
    if row.has("response") or not row.has("messages"):
        prompt, (text,) = prompt_and_answers(row, [answer_text(row, "response", row.need("response"))])
        is_the_judges = row.column("reasoning") == "reasoning" and "reasoning" not in row.reading.names.mapped
        return prompt, text if is_the_judges else reasoned(row, text)
    prompt, answer = split_answer(row, conversation(row, "messages"))
    if answer is None:
        raise Unusable("rated conversations that do not end on an assistant turn")
    return prompt, answer


def _rating(row: Row) -> list[Record]:
    prompt, answer = _exchange(row)
    if not answer and _TOTALS.fullmatch(prompt[-1].content.strip()):
        raise Unusable("rows of totals")
    gold, proxy = (
        (row.number(field, row.need(field)),) if row.has(field) else None for field in ("score", "proxy_score")
    )
    if gold is None and proxy is None:
        if (verdict := _verdict(row)) is None:
            raise (row.wrong("label", row.get("label"), "true or false") if row.has("label") else row.missing("score"))
        gold = (verdict,)
    return [Record("candidates", prompt, (answer,), gold, proxy, row.origin)]


def _read(table: Table) -> Iterator[Record]:
    # Counting first lets a prompt go as soon as its last row is in, wherever in the file that is.
    sizes = Counter(_digest(rating, table) for rating in table.records(_rating))
    waiting: dict[bytes, list[Record]] = {}
    for rating in table.records(_rating):
        key = _digest(rating, table)
        waiting.setdefault(key, []).append(rating)
        if len(waiting[key]) == sizes[key]:
            yield _joined(waiting.pop(key))


def _digest(rating: Record, table: Table) -> bytes:
    """The same for prompts that look the same: outer spaces and how accents are stored don't count.

    Answers to be scored are kept apart by their training step.
    """
    texts = [normalize("NFC", text.strip()) for message in rating.prompt for text in message]
    step = rating.fields.get("step") if table.has_steps else None
    return hashlib.blake2b(repr([texts, step]).encode(), digest_size=16).digest()


def _joined(ratings: list[Record]) -> Record:
    answers = tuple(rating.answers[0] for rating in ratings)
    gold = tuple(score for rating in ratings for score in rating.gold_scores or ())
    proxy = tuple(score for rating in ratings for score in rating.proxy_scores or ())
    first = ratings[0]
    references = tuple(dict.fromkeys(reference for rating in ratings for reference in rating.references))
    # A field that varies describes an answer, not the prompt.
    fields = {name: value for name, value in first.fields.items() if all(r.fields.get(name) == value for r in ratings)}
    return Record(
        "candidates", first.prompt, answers, gold or None, proxy or None, first.origin, references, (), fields
    )


LAYOUT = Layout("ratings", (*PROMPT_FIELDS, "response", "score", "proxy_score", "label"), _matches, _read)
