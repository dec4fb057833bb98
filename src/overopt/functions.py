"""Python functions that a setting names."""

import hashlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from traceback import extract_tb
from typing import Any, Literal

from pydantic import Field, field_serializer

from overopt.errors import UserError, first_line
from overopt.files import Row
from overopt.settings import Filled, Settings

_SECRET = re.compile(r"(key|token|secret|password|authorization|credentials)$", re.IGNORECASE)


class FunctionSettings(Settings):
    target: Filled = Field(alias="_target_")
    arguments: dict[str, Any]
    reasoning: Literal["show", "hide"] | None = None

    @property
    def title(self) -> str:
        return self.target

    @field_serializer("arguments")
    def _without_secrets(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {
            name: "(hidden)"
            if _SECRET.search(name)
            else self._without_secrets(value)
            if isinstance(value, dict)
            else value
            for name, value in arguments.items()
        }


@dataclass(frozen=True)
class Function:
    setting: str  # the key to name in errors
    target: str  # module.name

    @property
    def identity(self) -> Row:
        """With the files that name and define it, so that an edit rebuilds what it made."""
        function, parts = self.load(), self.target.replace(":", ".").split(".")
        modules = [sys.modules.get(".".join(parts[:end])) for end in range(1, len(parts))]
        named = next(filter(None, reversed(modules)), None)
        defining = inspect.getmodule(inspect.unwrap(function.func if isinstance(function, partial) else function))
        files = filter(None, (getattr(module, "__file__", None) for module in (named, defining)))
        return {
            "target": self.target,
            "sources": [hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files],
        }

    def load(self) -> Callable[..., Any]:
        if (here := str(Path.cwd())) not in sys.path:
            sys.path.append(here)  # last, so that the user's files hide no library
        try:
            found = pkgutil.resolve_name(self.target)
        except Exception as error:  # importing runs the user's code
            raise UserError(
                f"{self.setting}: can't import {self.target}: {first_line(error)}\n"
                "Write MODULE.FUNCTION, for a module that is installed or in the working directory."
            ) from error
        if not callable(found) or inspect.isclass(found):
            raise UserError(f"{self.setting}: {self.target} is not a function. Write MODULE.FUNCTION.")
        return found

    def check_call(self, expected: str, *positional: Any, **named: Any) -> None:
        try:
            inspect.signature(self.load()).bind(*positional, **named)
        except TypeError as error:
            raise UserError(f"{self.setting}: {self.target} must take {expected}, but: {error}.") from None

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Around a call: what the function raises is the user's to fix."""
        try:
            yield
        except Exception as error:
            place = extract_tb(error.__traceback__)[-1]
            raise UserError(
                f"{self.setting}: {self.target} raised {type(error).__name__} at {place.filename}, "
                f"line {place.lineno}: {first_line(error)}"
            ) from error
