"""A stage: a piece of work whose files the store keeps under a key."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar, overload

from overopt.base.files import Log, Row
from overopt.scorers.calls import Ledger
from overopt.store import keys
from overopt.store.resume import Resume
from overopt.training.settings import Trainer

Product = TypeVar("Product", covariant=True)
Input = TypeVar("Input")

# Sections of the log that the run reads, and W&B doesn't. The first two name a stage and its folder.
BEGUN, BUILT, INITIAL_ANSWERS = "begun", "built", "initial_answers"


def in_round(name: str, number: int) -> str:
    """The first round goes by the plain names, so that it reuses the stages of a plain run."""
    return name if number == 1 else f"{name}_round{number}"


def without_round(name: str) -> str:
    return re.sub(r"_round\d+$", "", name)


class Stage(ABC, Generic[Product]):
    """Its `__init__` is its plan: it checks its inputs, keeps them, and writes out their `description`.

    The key hashes the name, the version and that description, so the description must hold all that `build` reads.
    Its names are part of the store's format. Its values are JSON, parent stages, and objects with an `identity`.
    """

    name: str
    description: Row
    version = 1  # raise it with any change to the code that changes the result
    needs_models = True
    points = 0  # the most that its curve has, if it draws one
    round = 1  # of iterated RLHF
    companions: Sequence["Stage[Any]"] = ()  # they are built before it, though it reads nothing of them
    log_prefix = ""  # before its sections in the run's log, where they would mix with another stage's

    @abstractmethod
    def build(self, job: "Job") -> Row:
        """Write the stage's files, and return facts for the summary."""

    @abstractmethod
    def product(self, folder: Path) -> Product:
        """What later stages get of a finished build."""

    @property
    def size(self) -> int:
        """The most answers that its product holds."""
        return 0

    def scorings(self) -> list[tuple[Any, int]]:
        """Each scorer that it loads, with the most answers that it gives to it."""
        return []

    @property
    def parents(self) -> list["Stage[Any]"]:
        return [value for value in leaves(self.description) if isinstance(value, Stage)]

    def lineage(self) -> list["Stage[Any]"]:
        """This stage and all that it needs, each once, parents first."""
        found: dict[Stage[Any], None] = {}

        def add(stage: Stage[Any]) -> None:
            for earlier in (*stage.companions, *stage.parents):
                if earlier not in found:
                    add(earlier)
            found[stage] = None

        add(self)
        return list(found)

    def section(self, own: str) -> str:
        """The name that a section of the stage's log has in the run's log."""
        return own if own == INITIAL_ANSWERS else self.log_prefix + own

    def describe(self, contents: Mapping["Stage[Any]", str], trainer: Trainer) -> Row:
        """As plain JSON. A parent stands for the content of its build, and the trainer for its precision."""
        described = _replaced(
            self.description,
            lambda parent: {"stage": parent.name, "content": contents[parent]},
            lambda value: value.identity if hasattr(type(value), "identity") else value,
        )
        return described | ({"precision": trainer.precision} if self.needs_models else {})

    def key(self, described: Row) -> str:
        return keys.digest([[self.name, self.version, described]])[:20]


@dataclass(frozen=True)
class Job:
    """Where and how a stage is built."""

    folder: Path
    trainer: Trainer
    log: Log
    resume: Resume
    parents: Mapping[Stage[Any], Path] = field(default_factory=dict)  # only those in the description
    ledger: Ledger = field(default_factory=Ledger)
    check: Callable[[], None] = lambda: None  # all ranks call it before they keep a result outside `folder`

    @overload
    def read(self, source: Stage[Input]) -> Input: ...
    @overload
    def read(self, source: Stage[Input] | Input) -> Input: ...
    def read(self, source: Any) -> Any:
        """A parent's product. Any other input is there already."""
        return source.product(self.parents[source]) if isinstance(source, Stage) else source


def leaves(value: Any) -> Iterator[Any]:
    """The values in a description that are no dict, list or tuple."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def _replaced(value: Any, of_parent: Callable[[Stage[Any]], Any], of_other: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {name: _replaced(item, of_parent, of_other) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(item, of_parent, of_other) for item in value]
    return of_parent(value) if isinstance(value, Stage) else of_other(value)
