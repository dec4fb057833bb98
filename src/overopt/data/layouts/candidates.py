"""A prompt with a list of answers, scored or not."""

from typing import Any

from overopt.data.names import FALLBACK_NAMES, USUAL_NAMES
from overopt.data.records import Record
from overopt.data.rows import Row, Unusable
from overopt.data.table import Layout
from overopt.data.turns import PROMPT_FIELDS, answer_text, prompt_and_answers

_SCORE_KEYS = f"{USUAL_NAMES['score']} {FALLBACK_NAMES['score']}".split()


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


LAYOUT = Layout(
    "candidates",
    (*PROMPT_FIELDS, "answers", "gold_scores", "proxy_scores"),
    lambda row: row.has("answers"),
    lambda table: table.records(_records),
)
