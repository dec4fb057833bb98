"""Fields inside fields, named as `a.b`, `a.0.b` or `a[0].b`."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

_INDEX = re.compile(r"-?\d+")


def plain(name: str) -> str:
    """A name without what people vary: letter case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def steps_of(path: str) -> list[str]:
    return re.sub(r"\[(-?\d+)\]", r".\1", path).split(".")


def field_of(values: dict[str, Any], name: str) -> Any:
    """The field of that very name, or else what the name leads to as a path."""
    return values[name] if name in values else value_at(values, steps_of(name))


def value_at(value: Any, steps: list[str]) -> Any:
    """None where there is none. A name after a list takes that field of every item."""
    if not steps:
        return value
    value, (step, *rest) = decoded(value), steps
    if isinstance(value, dict):
        key = step if step in value else next((key for key in value if plain(str(key)) == plain(step)), None)
        return value_at(value.get(key), rest)
    if not isinstance(value, list):
        return None
    if _INDEX.fullmatch(step):
        return value_at(value[int(step)], rest) if -len(value) <= int(step) < len(value) else None
    items = [value_at(item, steps) for item in value]
    return items if any(item is not None for item in items) else None


def decoded(value: Any) -> Any:
    """The list or object that a text spells as JSON, or as pandas writes it. Anything else as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        literal = ast.literal_eval(value)
        if repr(literal) == value.strip():  # NumPy's ['a' 'b'] would otherwise pass as ['ab']
            return literal
    return value
