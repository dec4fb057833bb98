"""What a function's source shows of how it wants to be called. Nothing here runs it."""

import ast
import inspect
import re
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

# Of a message that it was given, and not of an API's reply.
_MESSAGE_KEY = re.compile(r"(?<!\['message'\])(?<!\['delta'\])(\[|\.get\()'(content|role)'|[lL]ist\[[lL]ist\[[dD]ict")
_TYPE_TEST = re.compile(r"isinstance\([^()]*, \(?(list|str|dict)\b|type\([^()]*\) (is|==) (list|str)")


class Source:
    """Without comments, and with every text in single quotes. It is empty where Python doesn't have it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        function = inspect.unwrap(function.func if isinstance(function, partial) else function)
        self._code = function if inspect.isroutine(function) else type(function).__call__

    def uses(self, parameter: str) -> bool:
        """Whether its body names it. Without the source, it may."""
        names = {node.id for node in ast.walk(self._own) if isinstance(node, ast.Name)}
        return not self._own.body or parameter in names or "locals" in names

    def keys_looked_up(self, mapping: str) -> list[str]:
        """As in kwargs['solution'] or kwargs.get('solution')."""
        return re.findall(rf"\b{mapping}(?:\[|\.get\(|\.pop\()'(\w+)'", ast.unparse(self._own))

    def file_quotes(self, text: str) -> bool:
        return f"'{text}'" in self._file

    @property
    def may_read_messages(self) -> bool:
        """It or a helper in its file looks inside a message, or asks whether it was given one."""
        return bool(_MESSAGE_KEY.search(self._file) or _TYPE_TEST.search(ast.unparse(self._own)))

    @property
    def needs_messages(self) -> bool:
        own = ast.unparse(self._own)
        return bool(_MESSAGE_KEY.search(own)) and not _TYPE_TEST.search(own)

    @property
    def returns_a_function(self) -> bool:
        """One that it defines."""
        defined = [
            node.name for node in ast.walk(self._own) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        ]
        returned = [
            ast.unparse(node.value) for node in ast.walk(self._own) if isinstance(node, ast.Return) and node.value
        ]
        return any(each in defined[1:] or each.startswith(("lambda", "partial(")) for each in returned)

    @cached_property
    def _own(self) -> ast.Module:
        return _parsed(self._code)

    @cached_property
    def _file(self) -> str:
        return ast.unparse(_parsed(inspect.getmodule(self._code))) or ast.unparse(self._own)


def _parsed(code: Any) -> ast.Module:
    try:
        source = inspect.getsource(code)
        return ast.parse(f"if 1:\n{source}" if source[:1] in " \t" else source)
    except (OSError, TypeError, SyntaxError):
        return ast.parse("")
