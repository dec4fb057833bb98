"""From a file, a folder or a hub data set to records."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from overopt.base.errors import UserError
from overopt.data.containers import locate
from overopt.data.layouts import recognise
from overopt.data.reading import Reading
from overopt.data.records import Record
from overopt.data.rows import NOT_STEPS, Step, step_source
from overopt.data.settings import ReadSettings
from overopt.data.table import Table


def read_records(
    source: str,
    settings: ReadSettings,
    setting: str = "data.path",
    tally: Counter[str] | None = None,
    needs_prompts: bool = False,
    keeps_rows: bool = False,
) -> Iterator[Record]:
    """Stream the records in `source`. `setting` is the key that named it: errors quote it, and
    `data.eval_path` takes the evaluation split where there are several. `tally` receives the rows that gave no record.
    With `needs_prompts`, a field named `text` is the prompt in rows that show it to be a question.
    """
    is_pool = setting == "method.samples"
    reading = Reading(source, settings, setting, needs_prompts, as_answers=is_pool, keeps_rows=keeps_rows)
    table = Table(locate(reading), reading, recognise)
    records = _records(table, tally)
    yield from _of_one_step(records, table) if is_pool else records


class Answers(NamedTuple):
    """Answers to be scored."""

    records: list[Record]
    steps: list[Step | None]  # one for each record; empty if all are of the same step
    step_source: str
    rows: dict[str, dict[str, Any]]  # as they stand, by their record's origin; none where a row is not one record


def read_answers(
    source: str, settings: ReadSettings, setting: str, tally: Counter[str], keeps_rows: bool = False
) -> Answers:
    reading = Reading(source, settings, setting, needs_prompts=True, as_answers=True, keeps_rows=keeps_rows)
    table = Table(locate(reading), reading, recognise)
    records = list(_records(table, tally))
    steps = [record.fields.get("step") for record in records] if table.has_steps else []
    are_records = table.layout.name not in ("ratings", "squad", "instances")
    rows = {row.origin: table.own_values(row) for row in table} if are_records else {}
    return Answers(records, steps if len(set(steps)) > 1 else [], step_source(table.first), rows)


def _records(table: Table, tally: Counter[str] | None) -> Iterator[Record]:
    reading = table.reading
    records = table.layout.read(table)
    first = next(records, None)
    if first is None:
        raise UserError(" ".join([f"{reading.source} has no row that can be used.", *reading.left_out()]))
    reading.say(table.describe())
    try:
        yield first
        yield from records
    finally:  # also for a caller that wants only the first few
        for message in reading.left_out():
            reading.say(message)
        if tally is not None:
            tally.update({f"dropped_{what}": count for what, count in reading.unusable.items()})


def _of_one_step(records: Iterator[Record], table: Table) -> Iterator[Record]:
    """Refuse records of several training steps: best-of-n and its KL assume answers from one policy."""
    first = next(records)
    yield first
    for record in records:
        if table.has_steps and (step := record.fields.get("step")) != first.fields.get("step"):
            raise UserError(
                f"method.samples: by {step_source(table.first)}, {first.origin} is of step {first.fields.get('step')} "
                f"and {record.origin} of step {step}. Best-of-n needs the answers of one policy.\n"
                f"Bring one step's, or get a curve over the steps with task=score. {NOT_STEPS}"
            )
        yield record
