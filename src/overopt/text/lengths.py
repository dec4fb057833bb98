"""Token counts of a stream of records."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from overopt.base.files import Row
from overopt.data.records import Message, Prompt, Record, question
from overopt.text.encoder import Encoder
from overopt.text.examples import chunks, prompt_room
from overopt.text.settings import Limits

_ANSWER_ROWS = {
    "demonstration": ("chosen_tokens",),
    "pair": ("chosen_tokens", "rejected_tokens"),
    "text": ("text_tokens",),
}


class Lengths:
    """Keeps a few bytes per record, and no text."""

    def __init__(self, encoder: Encoder, limits: Limits, new_tokens: int) -> None:
        self._encoder, self._limits, self._new_tokens = encoder, limits, new_tokens
        self._rows: dict[str, array[int]] = defaultdict(lambda: array("i"))
        self.longest = array("i")  # of each record
        self._too_long = self._too_short = 0
        self._limit = min(limits.max_length, encoder.context)
        self._uncounted = {
            "prompt": encoder.uncounted(question("Why?"), None),
            "text": encoder.uncounted((), "Because."),
            "answered": encoder.uncounted(question("Why?"), "Because."),
        }

    def add(self, records: Iterable[Record]) -> Iterator[int]:
        """Yields the number of records done, a chunk at a time."""
        for chunk in chunks(records):
            counts = iter(self._encoder.lengths([text for record in chunk for text in _conversations(record)]))
            for record in chunk:
                prompt = [next(counts)] if record.prompt else []
                self._add(record, prompt, [next(counts) for _ in record.answers])
            yield len(chunk)

    def table(self) -> Row:
        count = len(self.longest)
        shares = {"share_too_long": self._too_long / count, "share_too_short": self._too_short / count}
        return {"count": count} | {name: _statistics(values) for name, values in self._rows.items()} | shares

    def _add(self, record: Record, prompt: list[int], answered: list[int]) -> None:
        if prompt:
            self._rows["prompt_tokens"].extend(prompt)
        names = _ANSWER_ROWS.get(record.kind) or ("candidate_tokens",) * len(answered)
        for name, length in zip(names, answered, strict=True):
            self._rows[name].append(length)
        if record.kind == "pair":
            self._rows["max_pair_tokens"].append(max(answered))
        read = answered or prompt
        self.longest.append(max(read))
        extra = self._uncounted.get(record.kind, self._uncounted["answered"])
        limit = self._limit
        if not answered:
            limit = min(self._limits.max_prompt_length, prompt_room(self._encoder, self._limits, self._new_tokens))
        self._too_long += max(read) + extra > limit
        self._too_short += min(read) + extra < self._limits.min_length


def _conversations(record: Record) -> list[Prompt]:
    answered = [(*record.prompt, Message("assistant", answer)) for answer in record.answers]
    return [record.prompt, *answered] if record.prompt else answered


def _statistics(values: "array[int]") -> Row:
    ordered, count = np.sort(values), len(values)
    p50, p95 = (int(ordered[min(count - 1, int(count * share))]) for share in (0.5, 0.95))
    mean = round(int(ordered.sum(dtype=np.int64)) / count, 1)
    return {"min": int(ordered[0]), "mean": mean, "p50": p50, "p95": p95, "max": int(ordered[-1])}
