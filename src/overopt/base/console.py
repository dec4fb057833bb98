"""Notes, progress bars, and where a stage's time goes. Only the main rank speaks."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from overopt.base import ranks
from overopt.base.files import Row

_log = logging.getLogger("overopt")
_bars: list[tuple[str, tqdm]] = []  # the open ones, with their labels

_seconds: Counter[str] = Counter()
_tokens: Counter[str] = Counter()
_open: list[str] = []  # the parts being timed, the outermost first
_started = time.perf_counter()


def note(message: str) -> None:
    if ranks.is_main():
        with tqdm.external_write_mode():
            _log.info(message)


def note_from_any_rank(message: str) -> None:
    """A note that every rank prints, for an event that the main rank may not see."""
    note(message)
    if not ranks.is_main():
        print(f"rank {ranks.index()}: {message}", file=sys.stderr, flush=True)


@contextmanager
def progress(label: str, total: int | None, unit: str, done: int = 0) -> Iterator[tqdm]:
    """A bar, unless one is open already: sampling inside a training step is part of that step.

    Within a bar of the same label, it is that bar.
    """
    if _bars and _bars[0][0] == label:
        yield _bars[0][1]
        return
    hidden = bool(_bars) or not ranks.is_main()
    pause = 0.2 if sys.stderr.isatty() else 10  # keeps log files short
    with tqdm(desc=label, total=total, initial=done, unit=f" {unit}", disable=hidden, mininterval=pause) as bar:
        _bars.append((label, bar))
        try:
            yield bar
        finally:
            _bars.pop()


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
    """Yields an empty row, and fills it with the seconds and tokens per second when the block ends."""
    global _started
    _seconds.clear()
    _tokens.clear()
    _started = time.perf_counter()
    found: Row = {}
    yield found
    parts = {part: _rate(seconds, _tokens[part]) for part, seconds in _seconds.items()}
    found |= _rate(time.perf_counter() - _started, _tokens.total()) | {"parts": parts}


def seconds_of_work() -> float:
    """Since the stopwatch began, without evaluation."""
    return time.perf_counter() - _started - _seconds["evaluation"]


def _rate(seconds: float, tokens: int) -> Row:
    return {"seconds": round(seconds, 3), "tokens_per_second": round(tokens / seconds) if tokens else None}
