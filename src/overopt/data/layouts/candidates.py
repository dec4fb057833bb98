"""A prompt with several answers: a list in one row, or one scored answer per row, as in HelpSteer."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unicodedata import normalize

from overopt.data.names import FALLBACK_NAMES, USUAL_NAMES
from overopt.data.records import Prompt, Record
from overopt.data.rows import TRUTH_VALUES, Row, Unusable
from overopt.data.table import Layout, Table
from overopt.data.turns import PROMPT_FIELDS, answer_text, conversation, prompt_and_answers, reasoned, split_answer

_SCORE_KEYS = f"{USUAL_NAMES['score']} {FALLBACK_NAMES['score']}".split()

_TOTALS = re.compile(r"(grand |sub)?(totals?|sum|average|mean):?", re.IGNORECASE)  # under a spreadsheet


def inner_scores(answers: Any) -> list[Any]:
    """The scores that answers carry themselves, as in UltraFeedback."""
    if not isinstance(answers, list) or not answers or not all(isinstance(item, dict) for item in answers):
        return []
    key = next((key for key in _SCORE_KEYS if key in answers[0]), None)
    return [answer.get(key) for answer in answers] if key else []


def _records(row: Row) -> list[Record]:
    items = row.items("answers", row.need("answers"))
    if not items:
        raise Unusable("prompts with an empty list of answers")
    prompt, answers = prompt_and_answers(row, [answer_text(row, "answers", item) for item in items])
    gold, proxy = (_scores(row, field, len(answers)) for field in ("gold_scores", "proxy_scores"))
    if gold is None and "gold_scores" not in row.reading.names.unwanted:
        gold = tuple(row.number("answers", score) for score in inner_scores(items)) or _from_ranks(row, items)
    return [Record("candidates", prompt, answers, gold, proxy, row.origin)]


def _from_ranks(row: Row, answers: list[Any]) -> tuple[float, ...] | None:
    """The lowest rank is the best, as in NeMo-RL and Nectar."""
    if not all(isinstance(answer, dict) and "rank" in answer for answer in answers):
        return None
    return tuple(0.0 - row.number("answers", answer["rank"]) for answer in answers)


def _scores(row: Row, field: str, count: int) -> tuple[float, ...] | None:
    value = row.get(field)
    if value is None or value == "":
        return None
    scores = row.items(field, value)
    if len(scores) != count:
        raise row.error(f"{count:,} answers but {len(scores):,} {row.column(field)}. Give one score per answer.")
    # A reward model's logits come as [[0.1], [0.2]].
    return tuple(row.number(field, s[0] if isinstance(s, list) and len(s) == 1 else s) for s in scores)


CANDIDATES = Layout(
    "candidates",
    (*PROMPT_FIELDS, "answers", "gold_scores", "proxy_scores"),
    lambda row: row.has("answers"),
    lambda table: table.records(_records),
)


def _verdict(row: Row) -> float | None:
    """Unpaired preferences mark each answer as good or bad; read as demonstrations they would teach both."""
    return TRUTH_VALUES.get(str(row.get("label")).strip().lower())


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
    return replace(
        first,
        answers=answers,
        gold_scores=gold or None,
        proxy_scores=proxy or None,
        references=references,
        fields=fields,
        further_rows=tuple(rating.row for rating in ratings[1:] if rating.row),
    )


RATINGS = Layout("ratings", (*PROMPT_FIELDS, "response", "score", "proxy_score", "label"), _matches, _read)
