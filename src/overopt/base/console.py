"""Notes and progress bars. Only the main rank speaks."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from overopt.base import ranks

_log = logging.getLogger("overopt")
_bars: list[tuple[str, tqdm]] = []  # the open ones, with their labels


def note(message: str) -> None:
    if ranks.is_main():
        with tqdm.external_write_mode():
            _log.info(message)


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
