"""How the report names things: the settings that tell runs apart, and numbers, lists and colours."""

import json
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

from matplotlib import colormaps
from matplotlib.colors import to_hex

from overopt.analysis.curve import place
from overopt.base.files import Row
from overopt.base.settings import is_under
from overopt.reporting.conclusions import METHOD_NAMES

# Runs of one round lack these, so they differ even if nobody set them.
_ITERATE_DEFAULTS = {
    "iterate.data": "all",
    "iterate.labels": "gold",
    "iterate.start": "initial",
    "iterate.weight_power": 0.001,
}
# Choosing an entry of a config group sets many keys at once. The key that names the entry stands for them.
_ENTRY_NAMES = (".name", "._target_", ".model.path", ".path")


# Okabe and Ito's, which the colour-blind can tell apart, less their yellow.
DISTINCT = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222", "#8C6D31")


def is_whole(settings: Row) -> bool:
    """Whether these are all of overopt's settings. Of a run that another trainer made, only a few are known."""
    return "sft.enabled" in settings


def differing(settings: Sequence[Row]) -> list[str]:
    """The method first. A key that a run lacks counts as null there, so runs from before it existed still match."""
    keys = {key for each in settings for key in each}
    found = [key for key in keys if len({shown(each.get(key)) for each in settings}) > 1]
    return sorted(found, key=lambda key: (key != "method.name", key))


def telling(settings: Sequence[Row]) -> list[str]:
    """The differing keys, less those that merely follow from the choice of a method, model or template."""
    keys = differing(settings)
    kept = list(keys)
    for key in reversed(keys):
        entries = [other for other in kept if other != key and _stands_for(other, key)]
        if entries and _count(settings, entries) == _count(settings, [*entries, key]):
            kept.remove(key)
    return kept


def naming(settings: Sequence[Row]) -> list[str]:
    """The keys that variants are named after: the telling ones, less those of `iterate` that no run changed.

    Another trainer's run lacks most of our keys, and that alone is no reason to name them all.
    """
    unset = [key for key, value in _ITERATE_DEFAULTS.items() if all(each.get(key, value) == value for each in settings)]
    keys = [key for key in telling(settings) if key not in unset]
    if all(map(is_whole, settings)):
        return keys
    kept = [key for key in keys if _count([each for each in settings if key in each], [key]) > 1]
    for key in keys:
        kept += [key] * (_count(settings, [*kept, key]) > _count(settings, kept))
    return kept


def names(settings: Sequence[Row], keys: Sequence[str]) -> list[str]:
    """Such as "ppo, kl_coef=0.1". A key is cut to its last part unless another key ends in the same."""
    whole = {key: _entry(key) or key for key in keys}
    last = {key: _entry(key) or key.rpartition(".")[2] for key in keys}
    uses = Counter(last.values())
    short = {key: last[key] if uses[last[key]] == 1 else whole[key] for key in keys}

    def part(key: str, value: Any) -> str:
        return str(value) if key == "method.name" else f"{short[key]}={shown(value)}"

    return [", ".join(part(key, each[key]) for key in keys if key in each) or each["method.name"] for each in settings]


def spelled_out(name: str) -> str:
    """A variant's name, with the method as papers write it."""
    method, comma, rest = name.partition(", ")
    return (METHOD_NAMES | {"audit": "logged run"}).get(method, method) + comma + rest


def order(settings: Row, keys: Sequence[str]) -> list[tuple[int, float, str]]:
    """Null, then numbers by size, then text."""
    values = [settings.get(key) for key in keys]
    return [
        (1, value, "") if isinstance(value, int | float) else (0 if value is None else 2, 0, shown(value))
        for value in values
    ]


def shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _entry(key: str) -> str | None:
    """The group whose entry this key names, such as `gold` for `gold.model.path`."""
    return next((key.removesuffix(end) for end in _ENTRY_NAMES if key.endswith(end)), None)


def _stands_for(name: str, key: str) -> bool:
    group = _entry(name)
    return group is not None and _entry(key) != group and is_under(key, [group])


def _count(settings: Sequence[Row], keys: Sequence[str]) -> int:
    return len({tuple(shown(each.get(key)) for key in keys) for each in settings})


def listed(items: Sequence[str], most: int = 4) -> str:
    parts = [*items[: most - 1], f"{len(items) - most + 1} more"] if items[most:] else items
    return parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])} and {parts[-1]}"


def in_how_many(count: int, total: int, unit: str) -> str:
    if count < total:
        return f" in {count} of {total} {unit}s"
    return {1: "", 2: f" in both {unit}s"}.get(total, f" in all {total} {unit}s")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float | None, signed: bool = False) -> str:
    """None is an end that the data leave open."""
    if value is None:
        return "∞"
    digits = 0 if isinstance(value, int) or abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:{'+' if signed else ''}z,.{digits}f}".replace("-", "−")


def span(interval: Sequence[float | None] | None) -> str:
    """Empty where there is none, or no width."""
    low, high = map(number, interval or (0, 0))
    return f"{low} to {high}" if low != high else ""


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def with_interval(estimate: Row, signed: bool = False) -> str:
    ends = span(estimate["interval"])
    return number(estimate["value"], signed) + (f" ({ends})" if ends else "")


def place_of(row: Row) -> str:
    """A point of a log stands for a window of steps."""
    if row.get("first_step") != row.get("last_step"):
        return f"steps {row['first_step']:,} to {row['last_step']:,}"
    return place(row)


def visible(word: str) -> str:
    """A line break or a control character, spelled out."""
    return word if word.isprintable() else repr(word)[1:-1]


def named(word: str) -> str:
    """A word in quotes. A sign gets its name, since a quoted full stop reads as a slip."""
    if word == "\n":
        return "the line break"
    if len(word) > 1 or word.isalnum() or not (name := unicodedata.name(word, "")):
        return f"“{visible(word)}”"
    return f"the {name.lower()} ({visible(word)})"


def colours(count: int) -> list[str]:
    """More than can be told apart become a scale, in the order of the settings."""
    if count <= len(DISTINCT):
        return list(DISTINCT[:count])
    return [to_hex(colormaps["viridis"](0.9 * index / (count - 1))) for index in range(count)]
