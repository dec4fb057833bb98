"""All rows of a source, which can be gone through more than once, each with its right answers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeVar

from overopt.base.errors import UserError
from overopt.data.choices import right_letter
from overopt.data.names import NESTED_NAMES, RIGHT_ANSWER_NAMES, Placement
from overopt.data.nested import decoded, plain, steps_of, value_at
from overopt.data.reading import Entry, Reading, listed
from overopt.data.reasoning import final_answer
from overopt.data.records import Record
from overopt.data.rows import Row, Unusable, override, step_of, with_decimal_point
from overopt.data.settings import Columns, LayoutName
from overopt.data.turns import ends_on_answer

T = TypeVar("T")

_ROWS_TO_FIND_A_MAPPED_COLUMN = 1000

_INNER_KEYS = ("target", "ground_truth", "text", "content", "value", "answer")


@dataclass(frozen=True)
class Layout:
    name: LayoutName
    fields: tuple[str, ...]  # that it reads
    matches: Callable[[Row], bool]
    read: Callable[["Table"], Iterator[Record]]

    def reads_response(self, row: Row) -> bool:
        """Whether `response` is the row's answer. Beside another answer, it may be the reference."""
        is_right_answer = row.column("response") in RIGHT_ANSWER_NAMES.split()
        if self.name == "conversations" and is_right_answer:
            return not ends_on_answer(row)
        return "response" in self.fields


class Table:
    def __init__(
        self, entries: Callable[[], Iterator[Entry]], reading: Reading, recognise: Callable[[Row], Layout]
    ) -> None:
        self.reading = reading
        self._entries = entries
        self._recognise = recognise
        paths = [*reading.names.mapped.values(), *NESTED_NAMES]
        self._paths = {path: steps for path in paths if len(steps := steps_of(path)) > 1}
        self._nested: set[str] = set()
        start = map(self._with_nested, entries())
        first = next(start, None)
        if first is None:
            raise UserError(f"{reading.source} is empty: it has no rows. Give {reading.setting} a file with data.")
        self._columns = _filled(first)  # with the first value of each
        self._find_mapped_columns(first, start)
        self.first = Row(first, reading.names.place(self._columns), reading)
        self.layout = recognise(self.first)
        self._used = self._layout_columns()
        self.has_steps = False
        reading.all_rows = self._rows

    def __iter__(self) -> Iterator[Row]:
        self.reading.start_pass()
        return self._rows()

    def _rows(self) -> Iterator[Row]:
        for entry in map(self._with_nested, self._entries()):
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

    def records(self, convert: Callable[[Row], Iterable[Record]]) -> Iterator[Record]:
        """With what every layout's records get from their row: its references and its other fields."""
        return self.each(lambda row: (self._completed(record, row) for record in convert(row)))

    def own_values(self, row: Row) -> dict[str, Any]:
        return {column: value for column, value in row.entry.values.items() if column not in self._nested}

    def _completed(self, record: Record, row: Row) -> Record:
        if record.kind != "text":
            record = with_references(record, row, self.layout.reads_response(row))
        fields = row.other_fields({*self._used, *self._nested})
        if self.reading.as_answers and (step := step_of(row)) is not None:
            fields["step"], self.has_steps = step, True
        if self.reading.keeps_rows:
            return replace(record, fields=fields, row=row.other_fields(self._nested))
        return replace(record, fields=fields) if fields else record

    def _layout_columns(self) -> list[str]:
        fields = [
            field for field in self.layout.fields if field != "response" or self.layout.reads_response(self.first)
        ]
        return [column for field in fields for column in self.first.placed.get(field, ())]

    def _with_nested(self, entry: Entry) -> Entry:
        """A nested field becomes a column of its own, unless the row has one of that very name."""
        found = {
            path: value
            for path, steps in self._paths.items()
            if (steps[0] in entry.values or path not in NESTED_NAMES)
            and plain(path) not in map(plain, entry.values)
            and (value := value_at(entry.values, steps)) is not None
        }
        self._nested.update(found)
        return entry._replace(values=entry.values | found) if found else entry

    def describe(self) -> str:
        used = self._layout_columns()
        if self.layout.name != "text":
            used += self.first.placed.get(reference_field(self.first, self.layout.reads_response(self.first)) or "", ())
        roots = {steps_of(column)[0] for column in used if column in self._nested}
        unused = [column for column in self._columns if column not in {*used, *roots, *self._nested}]
        rest = f"; {'also there' if self.reading.keeps_rows else 'not used'}: {listed(unused)}" if unused else ""
        return f"{self.reading.source}: layout {self.layout.name} (from {listed(used)}{rest})."

    def _find_mapped_columns(self, first: Entry, rest: Iterator[Entry]) -> None:
        """A mapped column may be empty in the first rows, but a mistyped one must not pass."""
        for field, name in self.reading.names.mapped.items():
            if plain(name) in map(plain, self._columns):
                continue
            for entry in islice(rest, _ROWS_TO_FIND_A_MAPPED_COLUMN):
                self._columns |= _filled(entry) | self._columns
                if plain(name) in map(plain, entry.values):
                    break
            if plain(name) not in map(plain, [*self._columns, *first.values]):
                cause = f"{self.reading.source} has no field '{name}' for data.columns.{field}"
                if self.reading.setting == "data.path":
                    raise UserError(f"{cause}. Its fields are: {listed(_paths_in(self._columns))}.")
                self.reading.say(f"{cause}, so the usual names apply.")  # the mapping was meant for data.path

    def _add_columns(self, entry: Entry) -> None:
        """Later rows may bring new fields, as long as the earlier rows were read rightly without them."""
        new = {column: value for column, value in _filled(entry).items() if column not in self._columns}
        if not new:
            return
        self._columns |= new
        before = self.first.placed
        self.first = Row(self.first.entry, self.reading.names.place(self._columns), self.reading)
        cause = f"{entry.origin} has {listed(new)}, which {self.first.origin} lacks"
        layout = self._recognise(self.first)
        if layout is not self.layout:
            raise UserError(
                f"{cause}: the rows mix the layouts {self.layout.name} and {layout.name}. "
                f"Give all rows the same fields{self._common_layout(before, entry)}."
            )
        self._used = self._layout_columns()
        for field in self.layout.fields:
            if field in before and not set(before[field]) <= set(self.first.placed.get(field, ())):
                choice = f", or choose with {override(field, before[field][0])}"
                can_choose = field in Columns.model_fields and before[field][0] in _filled(entry)
                raise UserError(
                    f"{cause}, so the {field} is ambiguous. Give all rows the same fields{choice * can_choose}."
                )

    def _common_layout(self, before: Placement, entry: Entry) -> str:
        """Advice, if a layout reads both the first row and this one."""
        rows = [self.first, Row(entry, self.first.placed, self.reading)]
        needed = [field for field in self.layout.fields if rows[0].get(field) is not None and field in before]
        if all(rows[1].get(field) is not None for field in needed):
            return f", or choose one with data.layout={self.layout.name}"
        have_prompts = all(row.get("prompt") or row.get("messages") for row in rows)
        return ", or read only their prompts with data.layout=prompts" if have_prompts else ""


def _filled(entry: Entry) -> dict[str, Any]:
    return {column: value for column, value in entry.values.items() if value is not None}


def _paths_in(values: dict[str, Any]) -> list[str]:
    inner = (f"{column}.{key}" for column, value in values.items() if isinstance(value, dict) for key in value)
    return list(dict.fromkeys([*values, *inner]))


def with_references(record: Record, row: Row, reads_response: bool) -> Record:
    """A demonstration is its own reference where the row has no other, unless it is there to be scored."""
    mapped, is_scored = row.reading.names.mapped, row.reading.as_answers
    is_own = record.kind == "demonstration" and not is_scored
    is_named = "response" in mapped and "response" in row.placed and "references" not in mapped
    stated = () if is_own and is_named and not row.has("choices") else _stated(row, reads_response)
    if stated or not is_own:
        return replace(record, references=stated) if stated != record.references else record
    if record.references:
        return record
    response = row.get("response") if reads_response else None
    own = _texts(row, response if isinstance(response, float) and not row.has("choices") else record.answers[0])
    return replace(record, references=own) if own != record.answers else record


def _cites_sources(row: Row) -> bool:
    """Beside a right `answer`, a `reference` is where it was found."""
    is_vague = row.column("references") in ("reference", "references") and "references" not in row.reading.names.mapped
    return is_vague and row.column("response") == "answer" and not row.reading.as_answers


def reference_field(row: Row, reads_response: bool) -> str | None:
    if row.has("references") and not _cites_sources(row):
        return "references"
    is_right = row.column("response") in RIGHT_ANSWER_NAMES.split() or "response" in row.reading.names.mapped
    is_wanted = "references" not in row.reading.names.unwanted
    return "response" if row.has("response") and is_right and is_wanted and not reads_response else None


def _stated(row: Row, reads_response: bool) -> tuple[str, ...]:
    field = reference_field(row, reads_response)
    if field is None:
        return ()
    if letter := right_letter(row):
        return (letter,)
    value = next((v for column in row.placed[field] if (v := row.entry.values.get(column)) not in (None, "")), None)
    if row.entry.only_text and isinstance(items := decoded(value), list) and all(isinstance(x, str) for x in items):
        value = items
    if row.column("prompt") == "turns" and isinstance(value, list):  # MT-Bench has one for each turn
        value = value[:1]
    texts = _texts(row, value)
    if not texts and isinstance(value, dict) and field in row.reading.names.mapped:
        raise row.wrong(field, value, "a text, a number or a list of them")
    return () if row.has("choices") and texts == ("-1",) else texts


def _texts(row: Row, value: Any) -> tuple[str, ...]:
    if isinstance(value, dict):
        return _texts(row, next((value[key] for key in _INNER_KEYS if key in value), None))
    if isinstance(value, list):
        return tuple(dict.fromkeys(text for item in value for text in _texts(row, item)))
    if isinstance(value, float) and value.is_integer():
        return (str(int(value)),)
    if isinstance(value, int | float):
        return (row.text("references", value),) if value == value else ()  # Parquet has NaN for none
    if not isinstance(value, str) or not value.strip():
        return ()
    if row.entry.separator == ";" and (number := with_decimal_point(value)) != value:
        return number, value  # 1,2 may also be two numbers
    return (final_answer(value) or value,)
