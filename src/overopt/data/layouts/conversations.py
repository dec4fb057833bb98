"""`messages` and ShareGPT conversations."""

from overopt.data.records import Record
from overopt.data.rows import Row
from overopt.data.table import Layout
from overopt.data.turns import answer_turns, conversation, split_answer


def _records(row: Row) -> list[Record]:
    turns = conversation(row, "messages")
    if turns and turns[-1].role == "user" and (response := row.get("response")):
        turns += answer_turns(row, "response", response)
    prompt, answer = split_answer(row, turns)
    if answer is None:
        return [Record("prompt", prompt, origin=row.origin)]
    return [Record("demonstration", prompt, (answer,), origin=row.origin)]


LAYOUT = Layout(
    "conversations",
    ("system", "messages", "response"),
    lambda row: row.has("messages"),
    lambda table: table.each(_records),
)
