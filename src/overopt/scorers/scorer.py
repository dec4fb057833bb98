"""What every scorer is. Any of them can be the proxy, gold or a metric."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from overopt.base.files import Row
from overopt.data.records import Prompt
from overopt.text.fitting import Tally


class Answered(Protocol):
    """An answer as a scorer gets it: one that a `Generator` drew, or one that is `Written`."""

    @property
    def prompt(self) -> Prompt: ...
    @property
    def text(self) -> str: ...
    @property
    def length(self) -> int: ...
    @property
    def answer_ids(self) -> Sequence[int] | None: ...
    @property
    def finished(self) -> bool: ...


class Written(NamedTuple):
    """An answer from a file, whose length is in words."""

    prompt: Prompt
    text: str
    answer_ids: Sequence[int] | None = None
    finished: bool = True

    @property
    def length(self) -> int:
        return len(self.text.split())


class Scores(NamedTuple):
    """Each has one entry per answer, and None where there is none."""

    values: Sequence[float | None]
    parts: Mapping[str, Sequence[Any]] = {}  # recorded beside the score, under their names in samples.jsonl

    def between(self, start: int, stop: int) -> "Scores":
        parts = {name: part[start:stop] for name, part in self.parts.items()}
        filled = {name: part for name, part in parts.items() if any(each is not None for each in part)}
        return Scores(self.values[start:stop], filled)

    def every(self, step: int) -> "Scores":
        return Scores(self.values[::step], {name: part[::step] for name, part in self.parts.items()})

    def as_fields(self, column: str) -> Iterator[Row]:
        """What each answer's row of samples.jsonl gets."""
        for index, value in enumerate(self.values):
            known = {name: part[index] for name, part in self.parts.items() if part[index] is not None}
            yield {f"{column}_raw": value} | known


class Scorer(Protocol):
    name: str
    tally: Tally  # the inputs that had to be cut

    def score(self, answers: Sequence[Answered]) -> Scores: ...


def column_of(name: str) -> str:
    """From a scorer's key in the settings to its name on the curve."""
    return name.replace("metrics.", "metric_")
