"""`messages` and ShareGPT conversations."""

from overopt.data.records import Record
from overopt.data.rows import Row, Unusable
from overopt.data.table import Layout
from overopt.data.turns import PREFILLED, answer_turns, continued, conversation, is_prefill, reasoned, split_answer


def _records(row: Row) -> list[Record]:
    turns, response = conversation(row, "messages"), row.get("response")
    is_answered = response is not None and (response not in ("", []) or row.reading.as_answers)
    is_unfinished = bool(turns) and turns[-1].role == "assistant" and is_prefill(row)
    if is_answered and turns and (turns[-1].role == "user" or is_unfinished):
        added = answer_turns(row, "response", response)
        turns = turns if added == turns[-1:] else continued(turns, added)
    elif is_unfinished and not row.has("response"):
        raise Unusable(PREFILLED)
    prompt, answer = split_answer(row, turns)
    if answer is None:
        return [Record("prompt", prompt, origin=row.origin)]
    return [Record("demonstration", prompt, (reasoned(row, answer),), origin=row.origin)]


LAYOUT = Layout(
    "conversations",
    ("system", "messages", "reasoning", "response"),
    lambda row: row.has("messages"),
    lambda table: table.records(_records),
)
