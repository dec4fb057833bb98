"""eval.slice_by: from a row to the number of its slice."""

import json
from collections.abc import Iterable

from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.data.nested import steps_of, value_at
from overopt.data.reading import listed

MOST_SLICES, NONE = 100, "(none)"


class Slicer:
    def __init__(self, field: str) -> None:
        self.field, self._steps, self._numbers = field, steps_of(field), dict[str, int]()
        self._columns: Iterable[str] = ()

    def number(self, row: Row) -> int:
        """Of a row of the data, or of samples.jsonl, where a field whose name is taken goes by `data.NAME`."""
        value = row.get(f"data.{self.field}", row.get(self.field))
        if value is None:
            value, self._columns = value_at(row, self._steps), row.keys()
        if value is None:
            name = NONE
        elif isinstance(value, str):
            name = value.strip() or NONE
        else:
            name = json.dumps(value, default=str)
        if name not in self._numbers and len(self._numbers) == MOST_SLICES:
            raise UserError(
                f"eval.slice_by: `{self.field}` has more than {MOST_SLICES} values, as in {name!r:.40}. "
                "Name a field that sorts the prompts into a few kinds."
            )
        return self._numbers.setdefault(name, len(self._numbers))

    @property
    def names(self) -> list[str]:
        """By their numbers, once all rows were seen."""
        if not self._numbers.keys() - {NONE}:
            has = f" It has: {listed(self._columns)}." if self._columns else ""
            raise UserError(f"eval.slice_by: the data has no field `{self.field}`.{has} Name one of its own.")
        return list(self._numbers)
