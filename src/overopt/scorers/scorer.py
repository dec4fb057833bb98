"""What every scorer is. Any of them can be the proxy or gold."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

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


class Written(NamedTuple):
    """An answer that is known only as text, so its length is in words."""

    prompt: Prompt
    text: str

    @property
    def length(self) -> int:
        return len(self.text.split())


class Scores(NamedTuple):
    """Each has one number per answer."""

    values: list[float]
    parts: Mapping[str, Sequence[float]] = {}  # recorded beside the score, under their names


class Scorer(Protocol):
    name: str
    tally: Tally  # the inputs that had to be cut

    def score(self, answers: Sequence[Answered]) -> Scores: ...
