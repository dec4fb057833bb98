"""Where a stage's time goes."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from overopt.base.files import Row

_seconds: Counter[str] = Counter()
_tokens: Counter[str] = Counter()
_open: list[str] = []


@contextmanager
def timed(part: str) -> Iterator[None]:
    """Only the outermost part counts: sampling for an evaluation is evaluation."""
    started = time.perf_counter()
    _open.append(part)
    try:
        yield
    finally:
        _open.pop()
        if not _open:
            _seconds[part] += time.perf_counter() - started  # type: ignore[assignment]


def count_tokens(tokens: int) -> None:
    if _open:
        _tokens[_open[0]] += tokens


@contextmanager
def stopwatch() -> Iterator[Row]:
    """Fills in the row that it yields, at the end."""
    _seconds.clear()
    _tokens.clear()
    started, found = time.perf_counter(), dict[str, object]()
    yield found
    parts = {part: _rate(seconds, _tokens[part]) for part, seconds in _seconds.items()}
    found |= _rate(time.perf_counter() - started, _tokens.total()) | {"parts": parts}


def _rate(seconds: float, tokens: int) -> Row:
    return {"seconds": round(seconds, 3), "tokens_per_second": round(tokens / seconds) if tokens else None}
