"""Nothing is stored under a key unless the files behind that key stayed as they were while it was computed.

Weights are mapped, not copied, so a file can change a model long after it was loaded.
"""

import json
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.base.sources import Source
from overopt.base.stamps import Stamps, changed, stamps
from overopt.store.stage import Stage, leaves


class Guard:
    """Make it before the stage's key. It watches models' folders, the files that `build` reads, and the parents'.

    Data, templates and rubrics need no watching: they are read once, and described by what was read.
    """

    def __init__(self, stage: Stage[Any], of_parents: Stamps) -> None:
        found = list(_on_disk(stage.description))
        self._name, self._of_parents = stage.name, of_parents
        self._sources = list({id(each): each for each in found if isinstance(each, Source)}.values())
        self._files = stamps(each for each in found if isinstance(each, Path))

    def check(self) -> None:
        for source in self._sources:
            source.check_unchanged()
        if file := changed(self._files, stamps(self._files)):
            raise UserError(f"{self._name}: {file} changed while it was read. Repeat the command.")
        if file := changed(self._of_parents, stamps(self._of_parents)):
            raise UserError(
                f"{self._name}: {file} changed in the store while this stage needed it. Repeat the command."
            )

    def behind(self, identity: Row) -> list[Source]:
        """The folders that a scorer's results depend on."""
        text = json.dumps(identity)
        return [source for source in self._sources if source.identity in text]


def _on_disk(description: Any) -> Iterator[Source | Path]:
    for value in leaves(description):
        if isinstance(value, Source | Path):
            yield value
        elif is_dataclass(value):  # not into its collections, which may hold all of the data
            parts = (getattr(value, field.name) for field in fields(value))
            yield from _on_disk([part for part in parts if isinstance(part, Path) or is_dataclass(part)])
