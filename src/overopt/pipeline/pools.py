"""Prompts with several answers each, and their scores: what labelling and best-of-n both start from."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from overopt.analysis.blend import Blend
from overopt.data.records import Message, Prompt, question
from overopt.files import Row, read_jsonl, write_jsonl

Scores = list[Sequence[float]]  # per group, one for each answer

_ANSWERS, _SCORES = "answers.jsonl", "scores.jsonl"


class Group(NamedTuple):
    prompt: Prompt
    answers: Sequence[str]
    lengths: Sequence[int] | None = None  # in the policy's tokens; unknown for answers made elsewhere
    finished: Sequence[bool] | None = None


def as_prompt(stored: Sequence[Sequence[str]]) -> Prompt:
    return tuple(map(Message._make, stored))


def prompt_fields(prompt: Prompt) -> Row:
    """A prompt in the files that users read: its last turn, and all turns where there are more."""
    fields: Row = {"instruction": prompt[-1].content, "input": prompt[-1].context}
    return fields | {"messages": [message._asdict() for message in prompt]} if len(prompt) > 1 else fields


def prompt_of_fields(row: Row) -> Prompt:
    if row.get("messages"):
        return tuple(Message(**message) for message in row["messages"])
    return question(row["instruction"], row["input"])


def pool_samples(
    groups: Sequence[Group], members: Sequence[Scores], gold: Scores | None, blend: Blend
) -> Iterator[Row]:
    """A row per answer. One that was made elsewhere has its length in words."""
    for index, group in enumerate(groups):
        prompt = {"prompt_index": index, **prompt_fields(group.prompt)}
        lengths = group.lengths or [len(answer.split()) for answer in group.answers]
        columns = blend.columns(np.array([member[index] for member in members], dtype=float), np.array(lengths))
        for place, answer in enumerate(group.answers):
            facts = {"answer": answer, "finished": group.finished and group.finished[place], "length": lengths[place]}
            scores = {name: float(values[place]) for name, values in columns.items()}
            yield prompt | facts | scores | {"gold_raw": gold and gold[index][place]}


def write_groups(folder: Path, groups: Sequence[Group]) -> None:
    write_jsonl(folder / _ANSWERS, (group._asdict() for group in groups))


def read_groups(folder: Path) -> list[Group]:
    return [Group(as_prompt(row.pop("prompt")), **row) for row in read_jsonl(folder / _ANSWERS)]


def write_scores(folder: Path, scores: Scores) -> None:
    write_jsonl(folder / _SCORES, ({"scores": row} for row in scores))


def read_scores(folder: Path) -> Scores:
    return [row["scores"] for row in read_jsonl(folder / _SCORES)]
