"""Another trainer's logged rollouts. One pass keeps their numbers in memory, and their texts in a file."""

import json
import mmap
from array import array
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np
from pydantic_core import to_json

from overopt.analysis.answers import SLICE, Answers, windows
from overopt.analysis.curve import AUDIT, Curve
from overopt.base.console import progress
from overopt.base.errors import UserError
from overopt.data.logs.columns import LogColumns
from overopt.data.logs.files import entries, log_files
from overopt.data.reading import Entry, Reading
from overopt.data.records import Prompt, prompt_fields
from overopt.data.settings import Audit
from overopt.data.slicing import Slicer
from overopt.data.splits import prompt_key

_ROWS_TO_FIND_THE_COLUMNS = 1000
_MOST_RESTARTS = 10
_ROWS_PER_WRITE = 4000
_ROWS_PER_UPDATE = 100  # of the progress bar
_RECENT_PROMPTS = 4096
_dumped = json.JSONEncoder(allow_nan=False, check_circular=False).encode


class Log:
    def __init__(
        self, reading: Reading, audit: Audit, skips: set[str], slicer: Slicer | None, texts: IO[bytes]
    ) -> None:
        """`skips` names the rewards that a row may lack. `texts` is an empty scratch file."""
        self._reading, self._audit, self._slicer, self._texts = reading, audit, slicer, texts
        self.files = files = log_files(reading)
        rest = entries(files, reading)
        if not (first := list(islice(rest, _ROWS_TO_FIND_THE_COLUMNS))):
            raise UserError(" ".join([f"data.path: {reading.source} has no rollouts yet.", *reading.left_out()]))
        self.columns = LogColumns(first, reading, audit, skips, lambda: entries(files, reading))
        self._steps = array("q")
        self._keys = bytearray()  # the first 8 bytes of each row's prompt key
        self._numbers = array("d")  # row after row
        self._ends = array("q", [0])  # where each row's texts end in `texts`
        self._read(chain(first, rest))
        for message in reading.left_out():
            reading.say(message)

    def _read(self, rows: Iterator[Entry]) -> None:
        columns, key_and_json = self.columns, lru_cache(_RECENT_PROMPTS)(_key_and_json)
        with progress("reading the logs", None, "rollouts") as bar:
            for count, entry in enumerate(rows, start=1):
                step, prompt, answer, numbers = columns.read(entry)
                key, asked = key_and_json(prompt)
                if self._reading.keeps_rows:
                    columns.prompts.add(key, prompt, entry)
                self._steps.append(step)
                self._keys += key[:8]
                self._numbers.extend(numbers)
                if self._slicer:
                    self._numbers.append(self._slicer.number(entry.values))
                try:  # pydantic writes JSON several times faster than the standard library
                    rest = to_json(
                        {"answer": answer, "finished": None} | columns.others(entry),
                        ensure_ascii=True,
                        inf_nan_mode="null",
                    )
                except ValueError:  # such as bytes, or half of a surrogate pair
                    rest = _dumped({"answer": answer, "finished": None} | columns.others(entry, as_json=True)).encode()
                self._ends.append(self._ends[-1] + self._texts.write(b"%s, %s\n" % (asked, rest[1:])))
                if not count % _ROWS_PER_UPDATE:
                    bar.update(_ROWS_PER_UPDATE)
            bar.update(len(self._steps) % _ROWS_PER_UPDATE)
        self._texts.flush()

    @cached_property
    def answers(self) -> Answers:
        """In the order of their windows and prompts. A prompt's number follows from its text alone."""
        steps, prompts = np.asarray(self._steps), np.unique(np.frombuffer(self._keys, ">u8"), return_inverse=True)[1]
        if not prompts.any():
            raise UserError(
                "data.path: all rollouts have the same prompt, and an interval needs several. If another column tells "
                "them apart, name it with data.columns.prompt=NAME."
            )
        middles = windows(steps, prompts, self._audit.window)
        if not np.ptp(middles):
            way = f"Lower audit.window={self._audit.window}" if np.ptp(steps) else "Wait for more, or name more files"
            raise UserError(
                f"data.path: steps {steps.min():,} to {steps.max():,} give one point, and a curve needs two. {way}."
            )
        self._order = np.lexsort((steps, prompts, middles))
        names = [*self.columns.numbers, SLICE] if self._slicer else self.columns.numbers
        numbers = dict(zip(names, np.asarray(self._numbers).reshape(len(steps), -1).T, strict=True))
        columns = {"step": middles, "prompt_index": prompts, "logged_step": steps} | numbers
        answers = Answers(AUDIT, np.unique(middles).tolist(), columns).where(self._order)
        for position, cell in zip(answers.positions, answers.cells(), strict=True):
            if not np.ptp(answers.columns["prompt_index"][cell.rows]):
                raise UserError(
                    f"data.path: the point at step {position:,} has one prompt, which gives no interval. "
                    "Pool more steps with audit.window=N."
                )
        return answers

    def restart(self) -> tuple[int, int] | None:
        """The steps before and after the log's first jump back to an earlier step of its own.

        None if there is no such jump, or if there are so many that the rows aren't in the order of their steps.
        """
        steps = np.asarray(self._steps)
        ends = np.flatnonzero(np.diff(steps) < 0)
        if len(ends) > min(_MOST_RESTARTS, len(np.unique(steps)) // 4):
            return None
        return next(((int(steps[end]), int(steps[end + 1])) for end in ends if steps[end + 1] in steps[:end]), None)

    def write_samples(self, path: Path, curve: Curve) -> None:
        """Each line joins a rollout's numbers to its texts, which are JSON already."""
        columns = {name: values for name, values in self.answers.columns.items() if name != SLICE}
        columns |= {name: scale.apply(columns[f"{name}_raw"]) for name, scale in curve.scales.items()}
        no_gold = "" if "gold" in columns else '"gold_raw": null, "gold": null, '
        names = "".join(f"{json.dumps(name).replace('%', '%%')}: %s, " for name in columns)
        line, ends = f'{{"method": "{AUDIT}", {names}{no_gold}', np.asarray(self._ends)
        with path.open("wb") as file, progress("writing the samples", len(self._order), "rollouts") as bar:
            for start in range(0, len(self._order), _ROWS_PER_WRITE):
                chunk = slice(start, start + _ROWS_PER_WRITE)
                rows = self._order[chunk]
                cells = zip(*(_cells(name, each[chunk]) for name, each in columns.items()), strict=True)
                places = zip(cells, ends[rows].tolist(), ends[rows + 1].tolist(), strict=True)
                with mmap.mmap(self._texts.fileno(), 0, access=mmap.ACCESS_READ) as texts:  # anew, to free its pages
                    file.write(
                        b"".join([(line % numbers).encode() + texts[begin:end] for numbers, begin, end in places])
                    )
                bar.update(len(rows))


def _key_and_json(prompt: Prompt) -> tuple[bytes, bytes]:
    return prompt_key(prompt), _dumped(prompt_fields(prompt))[1:-1].encode()


def _cells(name: str, values: np.ndarray) -> list[object]:
    cells = (values.astype(int) if name == "length" else values).tolist()
    return ["null" if each != each else each for each in cells] if np.isnan(values).any() else cells
