"""task=lengths: how many tokens the records take, and how many the limits would touch."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from overopt.base.console import progress
from overopt.base.files import Row, write_json
from overopt.config import Config, Run
from overopt.data.records import Message, Prompt, Record, question
from overopt.reporting.plots import plot_lengths
from overopt.reporting.terminal import print_files, print_table
from overopt.stages.inputs import Inputs
from overopt.text.encoder import Encoder
from overopt.text.examples import by_passage, chunks, merged, prompt_room
from overopt.text.settings import Limits

FORMAT = 1

_ANSWER_ROWS = {
    "demonstration": ("chosen_tokens",),
    "pair": ("chosen_tokens", "rejected_tokens"),
    "text": ("text_tokens",),
}


def run(config: Config, run: Run) -> None:
    inputs, data = Inputs(config, run), config.data
    sources = {}
    if data.path or not data.eval_path:
        sources["train"] = inputs.read(data.path, "data.path")
    if data.eval_path:
        sources["dev"] = inputs.read(data.eval_path, "data.eval_path")
    encoder = inputs.policy.encoder
    splits = {name: Lengths(encoder, inputs.limits, config.sampling.max_new_tokens) for name in sources}
    for name, records in sources.items():
        with progress(name, None, "records") as bar:
            for done in splits[name].add(map(merged, by_passage(records, encoder, config.sft.turns == "all"))):
                bar.update(done)
    tables = {name: lengths.table() for name, lengths in splits.items()}
    write_json(run.folder / "lengths.json", {"format": FORMAT} | tables)
    limit = min(data.max_length, encoder.context)
    plot_lengths({name: np.array(split.longest) for name, split in splits.items()}, limit, run.folder / "lengths.png")
    for name, table in tables.items():
        _show(name, table, config)
    print_files(run.folder, ["lengths.json", "lengths.png"])


def _show(split: str, table: Row, config: Config) -> None:
    rows = [[name, *values.values()] for name, values in table.items() if isinstance(values, dict)]
    print_table(["", "min", "mean", "p50", "p95", "max"], rows, title=f"{split}: {table['count']:,} records")
    print(
        f"{table['share_too_long']:.1%} are too long for the current limits (data.overlong={config.data.overlong}), "
        f"and {table['share_too_short']:.1%} too short.\n"
    )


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
