"""Notes and progress bars. Only the main rank speaks."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from overopt import ranks

_log = logging.getLogger("overopt")
_open_bars = 0


def note(message: str) -> None:
    if ranks.is_main():
        with tqdm.external_write_mode():
            _log.info(message)


@contextmanager
def progress(label: str, total: int | None, unit: str) -> Iterator[tqdm]:
    """A bar, unless one is open already: sampling inside a training step is part of that step."""
    global _open_bars
    hidden = _open_bars > 0 or not ranks.is_main()
    pause = 0.2 if sys.stderr.isatty() else 10  # keeps log files short
    _open_bars += 1
    try:
        with tqdm(desc=label, total=total, unit=f" {unit}", disable=hidden, mininterval=pause) as bar:
            yield bar
    finally:
        _open_bars -= 1
