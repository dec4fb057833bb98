"""Prompts with several answers each. They are sampled and scored a part at a time, so that a pool of any size fits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, repeat
from operator import itemgetter
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from overopt.base import ranks, seeds
from overopt.base.console import progress
from overopt.base.files import Row, append_jsonl, read_jsonl
from overopt.data.records import Prompt, as_prompt, prompt_fields
from overopt.models.roles import Role
from overopt.scorers.ensemble import Blend
from overopt.scorers.function import FunctionRole, FunctionScorer, ScorerRole
from overopt.scorers.scorer import Scorer, Written
from overopt.stages.inputs import Inputs
from overopt.stages.sft import initial_policy
from overopt.store import keys
from overopt.store.stage import Job, Stage
from overopt.text.examples import Query
from overopt.text.fitting import Tally
from overopt.training.settings import Trainer

Item = TypeVar("Item")
GroupScores = Iterable[Sequence[float]]  # per group, one for each answer

ANSWERS_FILE, SCORES_FILE = "answers.jsonl", "scores.jsonl"


class Group(NamedTuple):
    prompt: Prompt
    answers: Sequence[str]
    lengths: Sequence[int] | None = None  # in the policy's tokens; unknown for answers made elsewhere
    finished: Sequence[bool | str] | None = None  # as in a record


def described(source: Stage[Any] | Iterable[Group] | GroupScores | None) -> Any:
    """For a key. Groups and scores come from a stage or from a user's file."""
    if source is None or isinstance(source, Stage):
        return source
    return keys.listed(
        [
            [keys.prompt(each.prompt), each.answers, each.lengths, each.finished] if isinstance(each, Group) else each
            for each in source
        ]
    )


def pool_samples(
    groups: Iterable[Group], members: Sequence[GroupScores], gold: GroupScores | None, blend: Blend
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


def read_scores(folder: Path) -> GroupScores:
    return _Stored(folder / SCORES_FILE, itemgetter("scores"))


Groups = Stage[Iterable[Group]] | Iterable[Group]  # to be sampled, or from a file
Member = ScorerRole | Stage[Role]  # ready, or to be trained

_PART = 4096  # answers between two places to go on from


class Sampled(Stage[Iterable[Group]]):
    def __init__(self, name: str, inputs: Inputs, queries: list[Query], counts: list[int], stream: str) -> None:
        self.name, self.policy, self.queries, self._counts = name, initial_policy(inputs), queries, counts
        self.sampling, self._seed = inputs.config.sampling, seeds.derive(inputs.config.seed, stream)
        self.description = {
            "policy": self.policy,
            "queries": keys.queries(queries),
            "counts": keys.listed(counts),
            "sampling": keys.sampling(self.sampling),
            "seed": self._seed,
        }

    def build(self, job: Job) -> Row:
        from overopt.generation.generator import Generator, Request
        from overopt.training.loader import Loader

        role, counts, done = job.read(self.policy), self._counts, job.resume.facts.get("prompts", 0)
        generator = Generator.of(role.encoder, self.sampling, job.trainer.sampling_batch_size)
        policy = Loader(job.trainer).whole_policy(role, self.sampling.temperature)
        with progress("sampling", sum(counts), "answers", sum(counts[:done])):
            for part in in_parts(zip(self.queries[done:], counts[done:], strict=True), lambda asked: asked[1]):
                drawn = generator.sample(policy, [Request.of(query, count, self._seed) for query, count in part])
                groups = (
                    Group(
                        query.prompt,
                        [answer.text for answer in answers],
                        [answer.length for answer in answers],
                        [answer.stop_text or answer.finished for answer in answers],
                    )
                    for (query, _), answers in zip(part, drawn, strict=True)
                )
                append_jsonl(job.folder / ANSWERS_FILE, (group._asdict() for group in groups))
                done += len(part)
                job.resume.reached({"prompts": done}.copy)
        return {"answers": sum(counts)}

    def product(self, folder: Path) -> Iterable[Group]:
        return read_groups(folder)


class Scored(Stage[GroupScores]):
    def __init__(self, name: str, groups: Groups, scorer: Member) -> None:
        self.name, self._groups, self.scorer = name, groups, scorer
        self.description = {"scorer": scorer, "groups": described(groups)}

    def build(self, job: Job) -> Row:
        groups = job.read(self._groups)
        total = sum(len(group.answers) for group in groups)
        parts = in_parts(groups, lambda group: len(group.answers))
        return score_parts(job, parts, total, read_member(job, self.scorer))

    def product(self, folder: Path) -> GroupScores:
        return read_scores(folder)


def read_member(job: Job, member: Member) -> ScorerRole:
    return job.read(member) if isinstance(member, Stage) else member


def load_scorer(role: ScorerRole, trainer: Trainer) -> Scorer:
    if isinstance(role, FunctionRole):
        return FunctionScorer(role)
    from overopt.scorers.classifier import ModelScorer
    from overopt.training.loader import Loader

    return ModelScorer(Loader(trainer).reward_model(role), role.name, trainer.micro_batch_tokens)


def score_parts(job: Job, parts: Iterable[list[Group]], total: int, role: ScorerRole) -> Row:
    """Writes a row of scores for each group, and returns the stage's facts."""
    scorer, saved = load_scorer(role, job.trainer), job.resume.facts
    scorer.tally, scored = Tally(saved.get("tally", {})), saved.get("answers", 0)
    with progress(f"scoring with {role.name}", total, "answers", scored):
        for done, part in islice(enumerate(parts, start=1), saved.get("parts", 0), None):
            texts = [Written(group.prompt, answer) for group in part for answer in group.answers]
            scores, scored = iter(scorer.score(texts).values), scored + len(texts)
            append_jsonl(job.folder / SCORES_FILE, ({"scores": list(islice(scores, len(g.answers)))} for g in part))
            job.resume.reached({"parts": done, "answers": scored, "tally": scorer.tally}.copy)
    return {"counts": {f"texts for {role.name}": scorer.tally}}


def in_parts(items: Iterable[Item], answers: Callable[[Item], int]) -> Iterator[list[Item]]:
    """With a prompt for every rank at least, however large the pools."""
    part, size = [], 0
    for item in items:
        part.append(item)
        size += answers(item)
        if size >= _PART and len(part) >= ranks.count():
            yield part
            part, size = [], 0
    if part:
        yield part
