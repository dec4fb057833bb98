"""What every scorer is."""

from collections.abc import Sequence
from typing import Protocol

from overopt.data.records import Prompt
from overopt.text.fitting import Tally


class Scorer(Protocol):
    tally: Tally  # inputs that had to be cut

    def score(self, items: Sequence[tuple[Prompt, str]]) -> list[float]: ...
