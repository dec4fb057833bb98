"""A prompt and its answer: Alpaca, Dolly, or a question with reference answers."""

from overopt.data.choices import NO_KEY, key_field, right_letter
from overopt.data.nested import decoded
from overopt.data.records import Record
from overopt.data.rows import Row, Unusable
from overopt.data.table import Layout
from overopt.data.turns import PROMPT_FIELDS, answer_turns, continued, prompt_of, prompt_turns, reasoned, split_answer


def _records(row: Row) -> list[Record]:
    field = "response" if row.has("response") else key_field(row) or "response"
    is_choice = field == key_field(row)
    if is_choice and row.get(field) in NO_KEY:
        return [Record("prompt", prompt_of(row), origin=row.origin)]
    response = (is_choice and right_letter(row)) or row.need(field)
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
    asked = prompt_turns(row, [turns[-1].content])
    prompt, answer = split_answer(row, continued(asked, turns) if turns[0].role == "assistant" else turns)
    if answer is None:
        raise row.wrong("response", response, "an assistant's answer")
    return [Record("demonstration", prompt, (reasoned(row, answer),), origin=row.origin, references=references)]


LAYOUT = Layout(
    "demonstrations",
    (*PROMPT_FIELDS, "reasoning", "response"),
    lambda row: row.has("prompt") and (row.has("response") or key_field(row) is not None),
    lambda table: table.records(_records),
)
