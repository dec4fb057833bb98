"""A stage: a function, its inputs, and the key made from them.

A stage's function receives the inputs that its key hashes, and a `Job`, and nothing else. So no setting can
affect a result without changing its key.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

from overopt.data.records import Record
from overopt.files import Row
from overopt.models.roles import Role
from overopt.settings import Settings
from overopt.training.settings import Trainer

Log = Callable[[str, Row], None]  # a section, such as "curve", and one row of numbers


@dataclass(frozen=True)
class Job:
    """Where and how a stage is built."""

    folder: Path
    trainer: Trainer
    log: Log


@dataclass(frozen=True, eq=False)
class Stage:
    """`make(job, **inputs)` writes its files and returns facts for the summary.

    An input that is a stage arrives as its `product`, read from its folder. Raise `version` with any change to
    the code that changes the result.
    """

    name: str
    version: int
    make: Callable[..., Row]
    inputs: Mapping[str, Any]
    product: Callable[[Path], Any] = Path
    needs_models: bool = True

    @property
    def parents(self) -> list["Stage"]:
        return [value for value in self.inputs.values() if isinstance(value, Stage)]

    def lineage(self) -> list["Stage"]:
        """This stage and all that it needs, each once, parents first."""
        return list(dict.fromkeys([*(stage for parent in self.parents for stage in parent.lineage()), self]))

    def describe(self, contents: Mapping["Stage", str]) -> Row:
        """The inputs as short JSON. A parent stands for the content of its build."""
        return {
            name: {"stage": value.name, "content": contents[value]} if isinstance(value, Stage) else _brief(value)
            for name, value in self.inputs.items()
        }

    def key(self, described: Row) -> str:
        return _digest(iter([[self.name, self.version, described]]))[:20]


def _brief(value: Any) -> Any:
    if isinstance(value, list):
        return {"count": len(value), "sha256": _digest(iter(value))}
    return json.loads(json.dumps(value, default=_plain))


def _digest(items: Iterator[Any]) -> str:
    digest = hashlib.sha256()
    for item in items:
        digest.update(json.dumps(item, sort_keys=True, default=_plain).encode() + b"\n")
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, Role):
        return value.identity
    if isinstance(value, Settings):
        return value.model_dump()
    if is_dataclass(value):
        place = "origin" if isinstance(value, Record) else None  # a path, which must not matter
        return {field.name: getattr(value, field.name) for field in fields(value) if field.name != place}
    raise TypeError(f"{type(value).__name__} can't be part of a stage's key")
