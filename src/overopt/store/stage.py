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

from overopt.base.files import Row
from overopt.base.settings import Settings
from overopt.data.records import Record
from overopt.store.resume import Resume
from overopt.training.settings import Trainer

Log = Callable[[str, Row], None]  # a section, such as "curve", and one row of numbers
BUILT, INITIAL_ANSWERS = "built", "initial_answers"  # sections that are read for warnings, and don't go to W&B


@dataclass(frozen=True)
class Job:
    """Where and how a stage is built."""

    folder: Path
    trainer: Trainer
    log: Log
    resume: Resume


@dataclass(frozen=True, eq=False)
class Stage:
    """`make(job, **inputs)` writes its files and returns facts for the summary.

    An input that is a stage, alone or in a tuple, arrives as its `product`, read from its folder. Raise `version`
    with any change to the code that changes the result.
    """

    name: str
    version: int
    make: Callable[..., Row]
    inputs: Mapping[str, Any]
    product: Callable[[Path], Any] = Path
    needs_models: bool = True

    @property
    def parents(self) -> list["Stage"]:
        return [
            item
            for value in self.inputs.values()
            for item in (value if type(value) is tuple else [value])
            if isinstance(item, Stage)
        ]

    def lineage(self) -> list["Stage"]:
        """This stage and all that it needs, each once, parents first."""
        return list(dict.fromkeys([*(stage for parent in self.parents for stage in parent.lineage()), self]))

    def describe(self, contents: Mapping["Stage", str], trainer: Trainer) -> Row:
        """The inputs as short JSON. A parent stands for the content of its build, and the trainer for its precision."""
        inputs = self._mapped(lambda parent: {"stage": parent.name, "content": contents[parent]}, _brief)
        return inputs | ({"precision": trainer.precision} if self.needs_models else {})

    def arguments(self, folders: Mapping["Stage", Path]) -> Row:
        return self._mapped(lambda parent: parent.product(folders[parent]), lambda value: value)

    def key(self, described: Row) -> str:
        return _digest(iter([[self.name, self.version, described]]))[:20]

    def _mapped(self, of_parent: Callable[["Stage"], Any], of_other: Callable[[Any], Any]) -> Row:
        def mapped(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(mapped, value))
            return of_parent(value) if isinstance(value, Stage) else of_other(value)

        return {name: mapped(value) for name, value in self.inputs.items()}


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
    if hasattr(type(value), "identity"):  # it stands for files, and knows their content
        return value.identity
    if isinstance(value, Settings):
        return value.model_dump(exclude_defaults=True)
    if is_dataclass(value):
        unread = ("origin", "fields") if isinstance(value, Record) else ()  # by any stage
        return {field.name: getattr(value, field.name) for field in fields(value) if field.name not in unread}
    raise TypeError(f"{type(value).__name__} can't be part of a stage's key")
