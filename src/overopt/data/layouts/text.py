"""Plain text, with no prompt."""

from overopt.data.records import Record
from overopt.data.rows import Row, Unusable
from overopt.data.table import Layout


def _records(row: Row) -> list[Record]:
    text = row.text("text", row.need("text"))
    if not text.strip():
        raise Unusable("rows with an empty text")
    return [Record("text", (), (text,), origin=row.origin)]


LAYOUT = Layout("text", ("text",), lambda row: row.has("text"), lambda table: table.records(_records))
