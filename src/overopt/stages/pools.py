"""Prompts with several answers each, and their scores: what labelling and best-of-n both start from."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import itemgetter
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from overopt.base.files import Row, read_jsonl
from overopt.data.records import Prompt, as_prompt, prompt_fields
from overopt.scorers.ensemble import Blend

Item = TypeVar("Item")
Scores = Iterable[Sequence[float]]  # per group, one for each answer

ANSWERS_FILE, SCORES_FILE = "answers.jsonl", "scores.jsonl"
# What a row of samples.jsonl has, or may have in another kind of run.
_OWN_FIELD = re.compile(r"step|n|kl|messages|disagreement|member_\d+|(proxy|gold)(_raw|_scores)?")


class Group(NamedTuple):
    prompt: Prompt
    answers: Sequence[str]
    lengths: Sequence[int] | None = None  # in the policy's tokens; unknown for answers made elsewhere
    finished: Sequence[bool | str] | None = None  # as in a record


def with_data_fields(sample: Row, fields: Row) -> Row:
    """One whose name is taken goes by `data.NAME`."""
    return sample | {
        f"data.{name}" if name in sample or _OWN_FIELD.fullmatch(name) else name: value
        for name, value in fields.items()
    }


def pool_samples(
    groups: Iterable[Group], members: Sequence[Scores], gold: Scores | None, blend: Blend
) -> Iterator[Row]:
    """A row per answer. One that was made elsewhere has its length in words."""
    golds: Iterable[Sequence[float] | None] = repeat(None) if gold is None else gold
    for index, (group, scores, true) in enumerate(zip(groups, zip(*members, strict=True), golds, strict=False)):
        prompt = {"prompt_index": index, **prompt_fields(group.prompt)}
        lengths = group.lengths or [len(answer.split()) for answer in group.answers]
        columns = blend.columns(np.array(scores, dtype=float), np.array(lengths))
        for place, answer in enumerate(group.answers):
            finished = group.finished and bool(group.finished[place])
            facts = {"answer": answer, "finished": finished, "length": lengths[place]}
            measured = {name: float(values[place]) for name, values in columns.items()}
            yield prompt | facts | measured | {"gold_raw": true and true[place]}


@dataclass(frozen=True)
class _Stored(Generic[Item]):
    """A file's rows, read anew on each pass: a large pool doesn't fit in memory."""

    path: Path
    convert: Callable[[Row], Item]

    def __iter__(self) -> Iterator[Item]:
        return map(self.convert, read_jsonl(self.path))


def read_groups(folder: Path) -> Iterable[Group]:
    return _Stored(folder / ANSWERS_FILE, lambda row: Group(as_prompt(row.pop("prompt")), **row))


def read_scores(folder: Path) -> Scores:
    return _Stored(folder / SCORES_FILE, itemgetter("scores"))
