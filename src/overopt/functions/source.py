"""What a function's source shows of how it wants to be called. Nothing here runs it."""

import ast
import inspect
import re
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

_OF_MESSAGES = re.compile(r"[lL]ist\[[lL]ist\[[dD]ict")
_DEEPEST_HELPER = 3
_TYPE_TEST = re.compile(r"isinstance\([^()]*, \(?(list|str|dict)\b|type\([^()]*\) (is|==) (list|str)")


class Source:
    """A function's source as `ast.unparse` writes it: no comments, single quotes. Empty if Python doesn't have it."""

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
    def needs_messages(self) -> bool:
        """It looks inside the prompts or completions as only a message allows, and has no branch for a text."""
        own = ast.unparse(self._own)
        if _OF_MESSAGES.search(own):
            return not _TYPE_TEST.search(own)
        return _opens_messages(self._code, {"prompts", "completions"}, _DEEPEST_HELPER)

    @property
    def returns_a_function(self) -> bool:
        """Whether it returns a lambda, a partial or a function defined inside it."""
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


def _opens_messages(code: Any, given: set[str], depth: int) -> bool:
    """Whether it reads `content` or `role` from a part of these parameters, itself or through a helper."""
    tree = _parsed(code)
    if _TYPE_TEST.search(ast.unparse(tree)):
        return False
    nodes, parts = list(ast.walk(tree)), set(given)
    bindings = [(each.target, each.iter) for each in nodes if isinstance(each, ast.For | ast.comprehension)]
    bindings += [(each.targets[0], each.value) for each in nodes if isinstance(each, ast.Assign)]
    for target, value in bindings * _DEEPEST_HELPER:
        if _is_part(value, parts):
            parts |= {each.id for each in ast.walk(target) if isinstance(each, ast.Name)}
    for node in nodes:
        match node:
            case ast.Subscript(value, key) | ast.Call(ast.Attribute(value, "get"), [key, *_]):
                if isinstance(key, ast.Constant) and key.value in ("content", "role") and _is_part(value, parts):
                    return True
            case ast.Call(ast.Name(name), arguments) if depth and inspect.isfunction(helper := _global(code, name)):
                passed = zip(inspect.signature(helper).parameters, arguments, strict=False)
                own = {each for each, value in passed if _is_part(value, parts)}
                if own and _opens_messages(helper, own, depth - 1):
                    return True
    return False


def _is_part(value: ast.expr, names: set[str]) -> bool:
    match value:
        case ast.Name(name):
            return name in names
        case ast.Subscript(whole) | ast.ListComp(whole):
            return _is_part(whole, names)
        case ast.Call(ast.Name("zip" | "enumerate" | "reversed" | "list"), arguments):
            return any(_is_part(each, names) for each in arguments)
    return False


def _global(code: Any, name: str) -> Any:
    return getattr(code, "__globals__", {}).get(name)


def _parsed(code: Any) -> ast.Module:
    try:
        source = inspect.getsource(code)
        return ast.parse(f"if 1:\n{source}" if source[:1] in " \t" else source)
    except (OSError, TypeError, SyntaxError):
        return ast.parse("")
