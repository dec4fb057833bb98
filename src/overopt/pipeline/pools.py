"""Prompts with several answers each, and their scores: what labelling and best-of-n both start from."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from overopt.data.records import Message, Prompt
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


def write_groups(folder: Path, groups: Sequence[Group]) -> None:
    write_jsonl(folder / _ANSWERS, (group._asdict() for group in groups))


def read_groups(folder: Path) -> list[Group]:
    return [Group(as_prompt(row.pop("prompt")), **row) for row in read_jsonl(folder / _ANSWERS)]


def write_scores(folder: Path, scores: Scores) -> None:
    write_jsonl(folder / _SCORES, ({"scores": row} for row in scores))


def read_scores(folder: Path) -> Scores:
    return [row["scores"] for row in read_jsonl(folder / _SCORES)]
