"""Numbers, lists and colours, the same in the report's sentences, tables and figures."""

from collections.abc import Sequence

from matplotlib import colormaps
from matplotlib.colors import to_hex

from overopt.base.files import Row

# Okabe and Ito's, which the colour-blind can tell apart, less their yellow.
DISTINCT = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222", "#8C6D31")


def listed(items: Sequence[str], most: int = 4) -> str:
    parts = [*items[: most - 1], f"{len(items) - most + 1} more"] if items[most:] else items
    return parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])} and {parts[-1]}"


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


def with_interval(estimate: Row, signed: bool = False) -> str:
    ends = span(estimate["interval"])
    return number(estimate["value"], signed) + (f" ({ends})" if ends else "")


def visible(word: str) -> str:
    """A line break or a control character, spelled out."""
    return word if word.isprintable() else repr(word)[1:-1]


def colours(count: int) -> list[str]:
    """More than can be told apart become a scale, in the order of the settings."""
    if count <= len(DISTINCT):
        return list(DISTINCT[:count])
    return [to_hex(colormaps["viridis"](0.9 * index / (count - 1))) for index in range(count)]
