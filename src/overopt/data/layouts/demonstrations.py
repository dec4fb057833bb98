"""A prompt and its answer: Alpaca, Dolly, or a question with reference answers."""

from overopt.data.records import Record
from overopt.data.rows import Row, Unusable, decoded
from overopt.data.table import Layout
from overopt.data.turns import PROMPT_FIELDS, answer_turns, prompt_turns, split_answer


def _records(row: Row) -> list[Record]:
    asked = prompt_turns(row)
    response = row.need("response")
    if row.entry.only_text and row.column("response") == "answer":
        listed = decoded(response)
        if isinstance(listed, list) and listed and all(isinstance(item, str) for item in listed):
            response = listed
    if response == []:
        raise Unusable("questions with an empty list of answers")
    references: tuple[str, ...] = ()
    if isinstance(response, list) and not isinstance(response[0], dict):
        references, response = row.references("response", response), response[0]
    turns = answer_turns(row, "response", response)
    prompt, answer = split_answer(row, asked + turns if turns[0].role == "assistant" else turns)
    if answer is None:
        raise row.wrong("response", response, "an assistant's answer")
    return [Record("demonstration", prompt, (answer,), origin=row.origin, references=references)]


LAYOUT = Layout(
    "demonstrations",
    (*PROMPT_FIELDS, "response"),
    lambda row: row.has("prompt") and row.has("response"),
    lambda table: table.each(_records),
)
