"""SQuAD v1 and v2, nested or flat: questions on a passage, with reference answers."""

from collections.abc import Iterator
from typing import Any

from overopt.data.layouts.candidates import inner_scores
from overopt.data.nested import decoded
from overopt.data.records import Prompt, Record, question
from overopt.data.rows import Row
from overopt.data.table import Layout
from overopt.data.turns import prompt_of

NO_ANSWER = "unanswerable"


def _matches(row: Row) -> bool:
    if row.has("qas") or (row.has("paragraphs") and not row.has("prompt")):
        return True
    if row.has("gold_scores", "proxy_scores") or "answers" in row.reading.names.mapped:
        return False
    answers = decoded(row.get("answers"))
    if isinstance(answers, dict):
        return "text" in answers
    # The `answers` to a `question` are references. Those to an `instruction` or a `prompt` are candidates.
    return (row.column("prompt"), row.column("answers")) == ("question", "answers") and not inner_scores(answers)


def _records(row: Row) -> Iterator[Record]:
    if row.has("qas"):
        yield from _paragraph_records(row, row.get("context"), row.need("qas"))
    elif row.has("paragraphs") and not row.has("prompt"):
        for paragraph in row.objects("paragraphs", row.need("paragraphs")):
            yield from _paragraph_records(row, paragraph.get("context"), paragraph.get("qas"))
    else:
        yield _answered(row, prompt_of(row), _right_answers(row, row.need("answers"), row.entry.values), row.origin)


def _paragraph_records(row: Row, context: Any, questions: Any) -> Iterator[Record]:
    passage = row.text("context", context)
    for item in row.objects("qas", questions):
        asked = row.text("question", item.get("question") or "")
        if not asked.strip():
            raise row.wrong("qas", item, "an object with a question")
        origin = f"{row.origin}, question {item['id']}" if "id" in item else row.origin
        if "answers" in item or item.get("is_impossible"):
            yield _answered(row, question(asked, passage), _right_answers(row, item.get("answers", []), item), origin)
        else:  # a test set
            yield Record("prompt", question(asked, passage), origin=origin)


def _answered(row: Row, prompt: Prompt, right: list[Any], origin: str) -> Record:
    answer = row.text("answers", right[0])
    return Record("demonstration", prompt, (answer,), origin=origin, references=row.references("answers", right))


def _right_answers(row: Row, answers: Any, item: dict[str, Any]) -> list[Any]:
    if str(item.get("is_impossible")).lower() == "true":
        return [NO_ANSWER]
    answers = decoded(answers)
    if isinstance(answers, dict):
        answers = answers.get("text", answers)
    if isinstance(answers, str) and not answers.lstrip().startswith(("[", "{")):
        return [row.text("answers", answers) or NO_ANSWER]
    return row.items("answers", answers) or [NO_ANSWER]


SQUAD = Layout(
    "squad",
    ("system", "paragraphs", "context", "qas", "body", "prompt", "choices", "answers"),
    _matches,
    lambda table: table.records(_records),
)
