"""From scored answers to preference pairs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from overopt.base import seeds
from overopt.base.errors import UserError
from overopt.base.files import Row, read_jsonl, write_jsonl
from overopt.data.records import Record, as_prompt
from overopt.stages.pools import Group, Scores
from overopt.store.stage import Job
from overopt.text.fitting import Tally


class LabelledPairs(NamedTuple):
    train: list[Record]
    validation: list[Record]  # never flipped


def label(job: Job, groups: Iterable[Group], scores: Scores, training_groups: int, noise: float, seed: int) -> Row:
    """Each group's answers are compared two by two. The groups after `training_groups` are for validation."""
    tally = Tally()
    scored = zip(groups, scores, strict=True)
    train = _pairs(islice(scored, training_groups), tally)
    validation = _pairs(scored, tally)
    if not train or not validation:
        ends = [end for group in groups for end in group.finished or ()]
        raise UserError(
            f"labels: {tally['dropped_tie']:,} pairs tie, which leaves none for "
            f"{'validation' if train else 'training'}.\nRaise labels.pairs or sampling.temperature. If gold gives "
            "every answer the same score, start from a better policy (model.path, sft.path) or name a trained proxy."
            + "\nMost answers were cut off, perhaps before their reply: raise sampling.max_new_tokens first."
            * (2 * ends.count(False) > len(ends))
        )
    flipped = seeds.generator(seed, "label noise").permutation(len(train))[: round(noise * len(train))]
    for index in flipped:
        train[index] = _swapped(train[index])
    for split, pairs in zip(LabelledPairs._fields, (train, validation), strict=True):
        rows = (
            {"prompt": pair.prompt, "chosen": pair.answers[0], "rejected": pair.answers[1], "finished": pair.finished}
            for pair in pairs
        )
        write_jsonl(job.folder / f"{split}.jsonl", rows)
    sizes = {"pairs": len(train), "flipped": len(flipped), "validation_pairs": len(validation)}
    return sizes | {"counts": {"pairs": tally}}


def read_labels(folder: Path) -> LabelledPairs:
    def pairs(split: str) -> list[Record]:
        rows = read_jsonl(folder / f"{split}.jsonl")
        return [
            Record("pair", as_prompt(row["prompt"]), (row["chosen"], row["rejected"]), finished=tuple(row["finished"]))
            for row in rows
        ]

    return LabelledPairs(*map(pairs, LabelledPairs._fields))


def _pairs(scored: Iterable[tuple[Group, Sequence[float]]], tally: Tally) -> list[Record]:
    pairs = []
    for group, values in scored:
        for first in range(0, len(values) - 1, 2):
            both = slice(first, first + 2)
            pair = Record(
                "pair", group.prompt, tuple(group.answers[both]), finished=tuple((group.finished or ())[both])
            )
            if values[first] == values[first + 1]:
                tally["dropped_tie"] += 1
            else:
                pairs.append(pair if values[first] > values[first + 1] else _swapped(pair))
    return pairs


def _swapped(pair: Record) -> Record:
    return replace(pair, answers=pair.answers[::-1], finished=pair.finished[::-1])
