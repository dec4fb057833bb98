"""Python functions that a setting names."""

import ast
import inspect
import logging
from asyncio import CancelledError
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from traceback import extract_tb
from typing import Any, Literal, Self
from uuid import uuid4

from pydantic import Field, field_serializer

from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.base.settings import Filled, Settings
from overopt.functions import modules, secrets
from overopt.functions.conventions import PAIR_LOSS, REWARD, Call, Convention, Mismatch

_FAILURES = (Exception, SystemExit, CancelledError)  # all that a user's code can raise, but for Ctrl-C


class FunctionSettings(Settings):
    target: Filled = Field(alias="_target_")
    arguments: dict[str, Any] = Field(repr=False)
    reasoning: Literal["show", "hide"] | None = None

    @property
    def title(self) -> str:
        return self.target

    @field_serializer("arguments")
    def _without_secrets(self, arguments: Row) -> Row:
        return secrets.shown(arguments)


@dataclass(frozen=True)
class Function:
    setting: str  # the key to name in errors
    target: str  # module.name, or only a label if the function is `given`
    given: Callable[..., Any] | None = None
    once: str = field(default_factory=lambda: uuid4().hex, compare=False)  # an identity that no other run has

    @classmethod
    def of(cls, setting: str, given: Callable[..., Any]) -> Self:
        if not callable(given) or inspect.isclass(given):
            raise UserError(f"{setting} must be a function of (prompts, answers), and is {type(given).__name__}.")
        return cls(setting, modules.label(given), given)

    @property
    def identity(self) -> Row:
        """With the files that name and define it, so that an edit rebuilds what it made."""
        sources = None if self.given is not None else modules.digests(self.target, self.load())
        if sources is None:
            return {"target": self.target, "once": self.once}
        # A store may hold what the same function gave when it was called by position.
        call = {} if self._convention.goes_by_position(self.signature()) else {"call": "by name"}
        return {"target": self.target, "sources": sources} | call

    def load(self) -> Callable[..., Any]:
        try:
            found = self.given if self.given is not None else modules.imported(self.target)
        except SystemExit:
            raise UserError(
                f"{self.setting}: importing {self.target} ended the program. "
                'Put what its file runs as a script under `if __name__ == "__main__":`.'
            ) from None
        except _FAILURES as error:  # importing runs the user's code
            raise UserError(
                f"{self.setting}: can't import {self.target}: {_first_line(error, {})}\n"
                "Write MODULE.FUNCTION, for a module that is installed or in the working directory."
            ) from None
        if not callable(found) or inspect.isclass(found):
            raise UserError(f"{self.setting}: {self.target} is not a function. Write MODULE.FUNCTION.")
        return found

    def bind(self, arguments: Row | None = None) -> Call:
        """How to call it. One that can't be given what it asks for is refused."""
        function, convention = self.load(), self._convention
        expected = ", ".join(convention.leading)
        if any(map(_is_async, (function, type(function).__call__))):
            raise UserError(
                f"{self.setting}: {self.target} is async. Name a plain function that waits for it:\n"
                f"  def waiting({expected}): return asyncio.run({self.target.rpartition('.')[2]}(…))"
            )
        try:
            self._check_wrapped(function)
            call = convention.bind(self.signature(), list(arguments or ()))
            keywords = function.keywords if isinstance(function, partial) else ()
            convention.check_lookups(self.signature(), _source(function), [*(arguments or ()), *keywords])
            return call
        except Mismatch as problem:
            group = self.setting.partition(".")[0]
            advice = (
                f"Give a fixed value with +{group}.arguments.NAME=VALUE. No column of the data is passed but the right "
                "answers: a parameter `references` gets a list of texts for each answer. For a function in another "
                f"trainer's form, name a small one of ({expected}, references) that calls it."
                if convention is REWARD
                else "Name its parameters so, and give any other a default."
            )
            raise UserError(f"{self.setting}: {self.target} must take ({expected}), but {problem}.\n{advice}") from None

    def caller(self, arguments: Row | None = None) -> Callable[..., Any]:
        """The function, as one that takes its convention's inputs by name. Call it within `blamed`."""
        function, call = self.load(), self.bind(arguments)

        def called(**inputs: Any) -> Any:
            named = {parameter: inputs[name] for parameter, name in call.named.items()}
            return function(*(inputs[name] for name in call.positional), **named, **secrets.revealed(arguments or {}))

        return called

    @contextmanager
    def blamed(self, arguments: Row | None = None) -> Iterator[None]:
        """Around a call: what the function raises is the user's to fix."""
        try:
            with _scrubbed_logs(arguments or {}), modules.working_directory_on_path():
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

    def _check_wrapped(self, function: Callable[..., Any]) -> None:
        """A decorator that passes on *args hides the names of the function inside it."""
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


def _source(function: Callable[..., Any]) -> str:
    """Without comments, and with every text in single quotes. Empty where Python doesn't have it."""
    function = function.func if isinstance(function, partial) else function
    try:
        source = inspect.getsource(function if inspect.isroutine(function) else type(function).__call__)
        return ast.unparse(ast.parse(f"if 1:\n{source}" if source[:1].isspace() else source))
    except (OSError, TypeError, SyntaxError):
        return ""


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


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
