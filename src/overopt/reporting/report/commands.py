"""The command that repeats a run. Hydra saved its overrides as they were typed, secrets and all."""

import re
import shlex
from typing import Any

from overopt.functions import secrets

_REFERENCE = re.compile(r"\$\{[^{}]*\}")


def command(overrides: Any) -> str | None:
    """From the contents of .hydra/overrides.yaml, which a run that was started from Python doesn't have."""
    if not isinstance(overrides, list):
        return None
    return shlex.join(["overopt", *(_without_secret(str(each)) for each in overrides)])


def _without_secret(override: str) -> str:
    key, equals, typed = override.partition("=")
    if not equals:
        return override
    name, bare = key.lstrip("+~"), _REFERENCE.sub("", typed)
    # Only Hydra can take a dict or a list apart, so one that could hold a secret is hidden whole.
    is_structured = "{" in bare or ("[" in bare and "arguments" in name)
    if is_structured and (secrets.may_be_secret(name) or re.match(r"gold|proxy|metrics|trainer", name)):
        return f"{key}={secrets.HIDDEN}"
    value: Any = int(typed) if typed.isdecimal() else typed.strip("'\"")
    safe = secrets.shown_as_typed(name, value)
    return override if safe == value else f"{key}={re.sub(r' #[0-9a-f]{8}$', '', safe)}"
