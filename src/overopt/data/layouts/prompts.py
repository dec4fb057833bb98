"""Bare prompts or questions."""

from overopt.data.records import Record
from overopt.data.rows import Row
from overopt.data.table import Layout
from overopt.data.turns import PROMPT_FIELDS, is_transcript, prompt_of, prompt_turns, split_answer


def _records(row: Row) -> list[Record]:
    reading = row.reading
    if is_transcript(row.get("prompt")) and not reading.needs_prompts and reading.settings.layout is None:
        prompt, answer = split_answer(row, prompt_turns(row))  # fine-tuning takes a whole transcript as it stands
        if answer is not None:
            return [Record("demonstration", prompt, (answer,), origin=row.origin)]
    return [Record("prompt", prompt_of(row), origin=row.origin)]


LAYOUT = Layout("prompts", PROMPT_FIELDS, lambda row: row.has("prompt"), lambda table: table.records(_records))
