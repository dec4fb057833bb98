"""From a file, a folder or a hub data set to records."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from overopt.data.containers import locate
from overopt.data.layouts import recognise
from overopt.data.reading import Reading
from overopt.data.records import Record
from overopt.data.settings import ReadSettings
from overopt.data.table import Table
from overopt.errors import UserError


def read_records(
    source: str,
    settings: ReadSettings,
    setting: str = "data.path",
    tally: Counter[str] | None = None,
    needs_prompts: bool = False,
) -> Iterator[Record]:
    """Stream the records in `source`. `setting` is the key that named it: errors quote it, and
    `data.eval_path` takes the evaluation split where there are several. `tally` receives the rows that gave no record.
    """
    reading = Reading(source, settings, setting)
    table = Table(locate(reading), reading, recognise)
    records = table.layout.read(table)
    first = next(records, None)
    if first is None:
        raise UserError(" ".join([f"{source} has no row that can be used.", *reading.left_out()]))
    reading.say(table.describe())
    try:
        yield first
        yield from records
    finally:  # also for a caller that wants only the first few
        for message in reading.left_out():
            reading.say(message)
        if tally is not None:
            tally.update({f"dropped_{what}": count for what, count in reading.unusable.items()})


def read_rows(source: str, settings: ReadSettings, setting: str) -> dict[str, dict[str, Any]]:
    """The rows as they stand, by the origin of their record. None in layouts where a row is not one record."""
    reading = Reading(source, settings, setting)
    table = Table(locate(reading), reading, recognise)
    if table.layout.name in ("ratings", "squad", "instances"):
        return {}
    return {row.origin: dict(row.entry.values) for row in table}
