"""What one call of `read_records` shares with its containers and layouts, and which split it asks for."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from overopt.base import console
from overopt.base.errors import UserError
from overopt.data.names import Names
from overopt.data.settings import ReadSettings

T = TypeVar("T")

_EVALUATION = ("validation", "valid", "val", "dev", "eval", "test")


class Entry(NamedTuple):
    """A row as its container holds it."""

    origin: str
    values: dict[str, Any]
    separator: str = ""  # of a CSV file
    file: str = ""  # its name within a folder

    @property
    def only_text(self) -> bool:
        """A CSV cell has no type, so a list in it is still encoded."""
        return bool(self.separator)


class Reading:
    def __init__(
        self,
        source: str,
        settings: ReadSettings,
        setting: str,
        needs_prompts: bool = False,
        as_answers: bool = False,
        keeps_rows: bool = False,
    ) -> None:
        self.keeps_rows = keeps_rows  # for reward functions, which may ask for any column
        self.source = source
        self.settings = settings
        self.setting = setting
        self.names = Names(settings.columns, settings.layout, needs_prompts, as_answers)
        self.needs_prompts = needs_prompts
        self.as_answers = as_answers  # they are there to be scored, not to be learned from
        self.all_rows: Callable[[], Iterable[Any]] = tuple  # set by the table
        self._found: dict[Callable[..., Any], Any] = {}
        self._said: set[str] = set()
        self._left_out: Counter[str] = Counter()
        self.unusable: Counter[str] = Counter()  # the part of `_left_out` that counts whole rows
        self._first_left_out: dict[str, str] = {}

    def across_rows(self, find: Callable[[Iterable[Any]], T]) -> T:
        """`find` on all rows, for a fact of the whole file such as where its numbers start. It runs only once."""
        if find not in self._found:
            self._found[find] = find(self.all_rows())
        return self._found[find]

    def say(self, message: str) -> None:
        """Print a note only once, although some layouts go through the file twice."""
        if message not in self._said:
            self._said.add(message)
            console.note(message)

    def leave_out(self, what: str, origin: str) -> None:
        self._left_out[what] += 1
        self._first_left_out.setdefault(what, origin)

    def start_pass(self) -> None:
        self._left_out.clear()
        self.unusable.clear()

    def left_out(self) -> list[str]:
        return [
            f"Left out {what}: {count:,} (the first at {self._first_left_out[what]})."
            for what, count in self._left_out.items()
        ]


def listed(names: Iterable[str]) -> str:
    """Names for a message, which stays short however many and long they are."""
    shown = [name if len(name) <= 40 else name[:37] + "..." for name in names]
    return ", ".join(shown[:20]) + (f" and {len(shown) - 20:,} more" if len(shown) > 20 else "")


def wanted_splits(reading: Reading) -> tuple[str, tuple[str, ...]]:
    """The setting that chooses the split, and the names of the splits that it accepts, best first."""
    if reading.setting != "data.eval_path":
        return "data.split", (reading.settings.split,)
    return "data.eval_split", (reading.settings.eval_split,) if reading.settings.eval_split else _EVALUATION


def no_such_split(names: list[str], reading: Reading) -> UserError:
    key, wanted = wanted_splits(reading)
    return UserError(f"{reading.source} has no split '{wanted[0]}'. It holds: {listed(names)}. Choose with {key}.")


def parts_to_read(names: list[str], reading: Reading) -> list[str]:
    """Of the parts of a local source, those named after the wanted split, or else those named after none."""
    _, wanted = wanted_splits(reading)
    for split in wanted:
        if parts := [name for name in names if _is_named(name, split)]:
            return parts
    unnamed = [name for name in names if not any(_is_named(name, split) for split in ("train", *_EVALUATION))]
    if wanted == ("train",):
        return unnamed or names
    if wanted == _EVALUATION and unnamed == names:
        return names
    raise no_such_split(names, reading)


def _is_named(name: str, split: str) -> bool:
    return re.search(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])", name.lower()) is not None
