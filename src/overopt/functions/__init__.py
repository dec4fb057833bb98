"""Python functions that a setting names."""

import inspect
import logging
from asyncio import CancelledError
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from traceback import extract_tb
from typing import Any, Self
from uuid import uuid4

from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.functions import modules, secrets
from overopt.functions.conventions import PAIR_LOSS, REWARD, Convention, Mismatch

_FAILURES = (Exception, SystemExit, CancelledError)  # all that a user's code can raise, but for Ctrl-C


@dataclass(frozen=True)
class Function:
    setting: str  # the key to name in errors
    target: str  # module.name or file.py:name, or only a label if the function is `given`
    given: Callable[..., Any] | None = None
    once: str = field(default_factory=lambda: uuid4().hex, compare=False)  # an identity that no other run has

    @classmethod
    def of(cls, setting: str, given: Callable[..., Any]) -> Self:
        if not callable(given) or inspect.isclass(given):
            raise UserError(f"{setting} must be a function of (prompts, answers), and is {type(given).__name__}.")
        return cls(setting, modules.label(given), given)

    @property
    def identity(self) -> Row:
        """For stage keys. It covers the files that name and define the function, so an edit rebuilds its results."""
        if self._planned is None:
            return {"target": self.target, "once": self.once} | self._code
        # Keeps these results apart from stored ones for which the same function was called by position.
        call = {} if self._convention.goes_by_position(self.signature()) else {"call": "by name"}
        return {"target": modules.without_folder(self.target), "sources": self._planned[0]} | call

    def load(self) -> Callable[..., Any]:
        """A launched rank imports it anew, and must get what was planned with."""
        found = self._imported()
        if self._planned and modules.running(self.target, found) != self._planned[1]:
            raise UserError(
                f"{self.setting}: the file of {self.target} has changed since this run began, so the run stops rather "
                "than mix two functions.\nRepeat the command to use the file as it is now."
            )
        return found

    @cached_property
    def _code(self) -> Row:
        """A label of its code, by which a report tells versions apart where no file's digest does."""
        return {} if self.given is not None else {"code": modules.label(self._imported())}

    @cached_property
    def _planned(self) -> tuple[list[str], list[str | None]] | None:
        """Its files' digests for keys, and as they were imported. They are fixed at its first use."""
        if self.given is not None:
            return None
        found = self._imported()
        sources = modules.digests(self.target, found)
        return None if sources is None else (sources, modules.running(self.target, found))

    def _imported(self) -> Callable[..., Any]:
        try:
            found = self.given if self.given is not None else modules.imported(self.target)
        except UserError:
            raise
        except SystemExit:
            raise UserError(
                f"{self.setting}: importing {self.target} ended the program. "
                'Put what its file runs as a script under `if __name__ == "__main__":`.'
            ) from None
        except _FAILURES as error:  # importing runs the user's code
            raise UserError(
                f"{self.setting}: can't import {self.target}: {_first_line(error, {})}\n"
                "Write FILE.py:FUNCTION, or MODULE.FUNCTION for a module that is installed or in the working directory."
            ) from None
        if not callable(found) or inspect.isclass(found):
            raise UserError(f"{self.setting}: {self.target} is not a function. Write MODULE.FUNCTION.")
        return found

    def caller(self, arguments: Row | None = None) -> Callable[..., Any]:
        """A loss of log-ratios, as a function that takes them by name. Call it within `blamed`."""
        function, expected = self.load(), ", ".join(PAIR_LOSS.leading)
        self.check_names()
        try:
            call = PAIR_LOSS.bind(self.signature(), list(arguments or ()))
        except Mismatch as problem:
            raise UserError(
                f"{self.setting}: {self.target} must take ({expected}), but {problem}.\n"
                "Name its parameters so, and give any other a default."
            ) from None

        def called(**inputs: Any) -> Any:
            named = {parameter: inputs[name] for parameter, name in call.named.items()}
            return function(*(inputs[name] for name in call.positional), **named, **secrets.revealed(arguments or {}))

        return called

    @contextmanager
    def blamed(self, arguments: Row | None = None) -> Iterator[None]:
        """`accused` and `surroundings` together, to wrap a single call."""
        with self.accused(arguments), self.surroundings(arguments):
            yield

    @contextmanager
    def surroundings(self, arguments: Row | None = None) -> Iterator[None]:
        """Hide secrets in log records, and let the function import from beside its file.

        Both affect the whole process, so enter this once around all calls that run at the same time.
        """
        with _scrubbed_logs(arguments or {}), modules.beside_its_files(self.target):
            yield

    @contextmanager
    def accused(self, arguments: Row | None = None) -> Iterator[None]:
        """Turn whatever the function raises into a `UserError` that names its file and line."""
        try:
            yield
        except _FAILURES as error:
            frames = extract_tb(error.__traceback__)
            place = [each for each in frames if not each.filename.endswith("exit_hooks.py")][-1]  # W&B wraps sys.exit
            raise UserError(
                f"{self.setting}: {self.target} raised {type(error).__name__} at {place.filename}, "
                f"line {place.lineno}: {_first_line(error, arguments or {})}"
            ) from None  # the cause may quote a secret

    @property
    def _convention(self) -> Convention:
        return PAIR_LOSS if self.setting == "method.loss" else REWARD

    def signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self.load())
        except ValueError:
            raise UserError(
                f"{self.setting}: {self.target} doesn't tell its parameters. Name a Python function that calls it."
            ) from None

    def check_names(self) -> None:
        """Refuse a decorator that passes on *args, if the function inside wants something else first."""
        function = self.load()
        parameters, first = list(self.signature().parameters.values()), next(iter(self._convention.leading))
        if not parameters or parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
            return
        for cell in getattr(function, "__closure__", None) or ():
            with suppress(ValueError, TypeError, StopIteration):  # it holds no function with parameters
                name = next(iter(inspect.signature(cell.cell_contents).parameters))
                if self._convention.claims_other(name, first):
                    raise UserError(
                        f"{self.setting}: the decorator of {self.target} would hand the {first} to `{name}`. "
                        "Have it keep the parameters' names, with functools.wraps."
                    )


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function), type(function).__call__)))


def _first_line(error: BaseException, arguments: Row) -> str:
    """Scrubbed first, since a secret may have several lines."""
    return next(iter(secrets.scrubbed(str(error), arguments).strip().splitlines()), type(error).__name__)


@contextmanager
def _scrubbed_logs(arguments: Row) -> Iterator[None]:
    """What a function and its libraries log, such as a URL that they retry, goes into the run folder."""

    def scrub(record: logging.LogRecord) -> bool:
        record.msg = secrets.scrubbed(logging.Formatter().format(record), arguments)
        record.args = record.exc_info = record.exc_text = record.stack_info = None
        return True

    with ExitStack() as added:
        for handler in logging.getLogger().handlers:
            handler.addFilter(scrub)
            added.callback(handler.removeFilter, scrub)
        yield
