"""All rows of a source, which can be gone through more than once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from overopt.data.names import plain
from overopt.data.reading import Entry, Reading, listed
from overopt.data.records import Record
from overopt.data.rows import Row, Unusable, override
from overopt.data.settings import LayoutName
from overopt.errors import UserError

T = TypeVar("T")

_ROWS_TO_FIND_A_MAPPED_COLUMN = 1000


@dataclass(frozen=True)
class Layout:
    name: LayoutName
    fields: tuple[str, ...]  # that it reads
    matches: Callable[[Row], bool]
    read: Callable[["Table"], Iterator[Record]]


class Table:
    def __init__(
        self, entries: Callable[[], Iterator[Entry]], reading: Reading, recognise: Callable[[Row], Layout]
    ) -> None:
        self.reading = reading
        self._entries = entries
        self._recognise = recognise
        start = entries()
        first = next(start, None)
        if first is None:
            raise UserError(f"{reading.source} is empty: it has no rows. Give {reading.setting} a file with data.")
        self._columns = dict.fromkeys(_filled(first))
        self._find_mapped_columns(first, start)
        self.first = Row(first, reading.names.place(self._columns), reading)
        self.layout = recognise(self.first)

    def __iter__(self) -> Iterator[Row]:
        self.reading.start_pass()
        for entry in self._entries():
            if not entry.values.keys() <= self._columns.keys():
                self._add_columns(entry)
            yield Row(entry, self.first.placed, self.reading)

    def each(self, convert: Callable[[Row], Iterable[T]]) -> Iterator[T]:
        for row in self:
            try:
                yield from convert(row)
            except Unusable as reason:
                self.reading.leave_out(str(reason), row.origin)
                self.reading.unusable[str(reason)] += 1

    def describe(self) -> str:
        used = [column for field in self.layout.fields for column in self.first.placed.get(field, ())]
        unused = [column for column in self._columns if column not in used]
        rest = f"; not used: {listed(unused)}" if unused else ""
        return f"{self.reading.source}: layout {self.layout.name} (from {listed(used)}{rest})."

    def _find_mapped_columns(self, first: Entry, rest: Iterator[Entry]) -> None:
        """A mapped column may be empty in the first rows, but a mistyped one must not pass."""
        for field, name in self.reading.names.mapped.items():
            if plain(name) in map(plain, self._columns):
                continue
            for entry in islice(rest, _ROWS_TO_FIND_A_MAPPED_COLUMN):
                self._columns.update(dict.fromkeys(_filled(entry)))
                if plain(name) in map(plain, entry.values):
                    break
            if plain(name) not in map(plain, [*self._columns, *first.values]):
                cause = f"{self.reading.source} has no field '{name}' for data.columns.{field}"
                if self.reading.setting == "data.path":
                    raise UserError(f"{cause}. Its fields are: {listed(self._columns)}.")
                self.reading.say(f"{cause}, so the usual names apply.")  # the mapping was meant for data.path

    def _add_columns(self, entry: Entry) -> None:
        """Later rows may bring new fields, as long as the earlier rows were read rightly without them."""
        new = [column for column in _filled(entry) if column not in self._columns]
        if not new:
            return
        self._columns.update(dict.fromkeys(new))
        before = self.first.placed
        self.first = Row(self.first.entry, self.reading.names.place(self._columns), self.reading)
        cause = f"{entry.origin} has {listed(new)}, which {self.first.origin} lacks"
        layout = self._recognise(self.first)
        if layout is not self.layout:
            raise UserError(
                f"{cause}: the rows mix the layouts {self.layout.name} and {layout.name}. "
                f"Give all rows the same fields, or choose one with data.layout={self.layout.name}."
            )
        for field in self.layout.fields:
            if field in before and not set(before[field]) <= set(self.first.placed.get(field, ())):
                raise UserError(
                    f"{cause}, so the {field} is ambiguous. "
                    f"Give all rows the same fields, or choose with {override(field, before[field][0])}."
                )


def _filled(entry: Entry) -> list[str]:
    return [column for column, value in entry.values.items() if value is not None]
