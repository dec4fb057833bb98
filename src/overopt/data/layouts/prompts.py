"""Bare prompts or questions."""

from overopt.data.records import Record
from overopt.data.rows import Row
from overopt.data.table import Layout
from overopt.data.turns import PROMPT_FIELDS, prompt_turns, split_answer


def _records(row: Row) -> list[Record]:
    prompt, answer = split_answer(row, prompt_turns(row))
    if answer is None or row.reading.settings.layout == "prompts":
        return [Record("prompt", prompt, origin=row.origin)]
    return [Record("demonstration", prompt, (answer,), origin=row.origin)]


LAYOUT = Layout("prompts", PROMPT_FIELDS, lambda row: row.has("prompt"), lambda table: table.each(_records))
