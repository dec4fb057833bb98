"""Prompts with several answers each. They are sampled and scored a part at a time, so that a pool of any size fits."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, islice, pairwise, repeat
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from overopt.base import ranks, seeds
from overopt.base.console import progress
from overopt.base.files import Row, append_jsonl, read_jsonl
from overopt.data.records import Prompt, Record, as_prompt, given_scores, prompt_fields
from overopt.data.splits import prompt_key
from overopt.models.roles import Role
from overopt.scorers.calls import CalledRole, Ledger
from overopt.scorers.ensemble import Blend, as_array
from overopt.scorers.judge import JudgeRole
from overopt.scorers.scorer import Scorer, Scores, Written
from overopt.scorers.settings import Rule
from overopt.stages.inputs import Inputs, ScorerRole
from overopt.stages.served import ServedPolicy
from overopt.stages.sft import initial_policy
from overopt.store import keys
from overopt.store.stage import Job, Stage
from overopt.text.examples import Query
from overopt.text.fitting import Tally
from overopt.training.settings import Trainer

Item = TypeVar("Item")
GroupScores = Iterable[Scores]  # one for each group

ANSWERS_FILE, SCORES_FILE = "answers.jsonl", "scores.jsonl"


class Group(NamedTuple):
    prompt: Prompt
    answers: Sequence[str]
    lengths: Sequence[int] | None = None  # in the policy's tokens; unknown for answers made elsewhere
    finished: Sequence[bool | str] | None = None  # as in a record
    ids: Sequence[Sequence[int]] | None = None  # of the answers' tokens, kept only where a scorer reads them

    def written(self) -> list[Written]:
        finished = (True if end is None else bool(end) for end in self.finished or repeat(None))
        return list(map(Written, repeat(self.prompt), self.answers, self.ids or repeat(None), finished))


def described(source: Stage[Any] | Iterable[Group] | GroupScores | None) -> Any:
    """For a key. Groups and scores come from a stage or from a user's file."""
    if source is None or isinstance(source, Stage):
        return source
    return keys.listed(
        [
            [keys.prompt(each.prompt), each.answers, each.lengths, each.finished]
            if isinstance(each, Group)
            else each[0]
            for each in source
        ]
    )


def given(records: Sequence[Record], field: str) -> list[Scores] | None:
    """The `gold_scores` or `proxy_scores` of a user's file."""
    found = given_scores(records, field)
    return found and list(map(Scores, found))  # type: ignore[return-value]


def calibrated(rule: Rule, members: Sequence[GroupScores], groups: int | None = None) -> Blend:
    """The members' blend, calibrated on the answers of the first `groups` groups, or of all."""
    scores = [as_array(rule, each) for each in islice(zip(*members, strict=True), groups)]
    return Blend.calibrated(rule, np.concatenate(scores, axis=1))


def pool_samples(
    groups: Iterable[Group], members: Sequence[GroupScores], yardsticks: Mapping[str, GroupScores], blend: Blend
) -> Iterator[Row]:
    """A row per answer. One that was made elsewhere has its length in words. `yardsticks` are gold and metrics."""
    scored = zip(groups, zip(*members, strict=True), *yardsticks.values(), strict=True)
    for index, (group, scores, *others) in enumerate(scored):
        prompt = {"prompt_index": index, **prompt_fields(group.prompt)}
        lengths = group.lengths or [len(answer.split()) for answer in group.answers]
        proxy = blend.scored(scores, np.array(lengths)).as_fields("proxy")
        fields = zip(group.answers, proxy, *map(Scores.as_fields, others, yardsticks), strict=True)
        for place, (answer, of_proxy, *of_others) in enumerate(fields):
            finished = group.finished and bool(group.finished[place])
            row = prompt | {"answer": answer, "finished": finished, "length": lengths[place]}
            row |= ({"answer_ids": group.ids[place]} if group.ids else {}) | of_proxy | {"gold_raw": None}
            yield row | {name: value for each in of_others for name, value in each.items()}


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
    return _Stored(folder / SCORES_FILE, lambda row: Scores(row["scores"], row.get("parts", {})))


Groups = Stage[Iterable[Group]] | Iterable[Group]  # to be sampled, or from a file


class Paired(NamedTuple):
    """A pairwise judge, with the answers that it compares others with: the first of each prompt's."""

    judge: JudgeRole
    baselines: tuple[Stage[Iterable[Group]], ...]


Member = ScorerRole | Paired | Stage[Role]  # ready, or to be trained

_Draw = Callable[[list[tuple[Query, int]]], Iterator[Group]]  # so many answers to each prompt

_PART = 4096  # answers between two places to go on from


class Sampled(Stage[Iterable[Group]]):
    def __init__(
        self,
        name: str,
        inputs: Inputs,
        queries: list[Query],
        counts: list[int],
        stream: str,
        keeps_ids: bool = False,
        policy: Stage[Role] | None = None,
    ) -> None:
        """`counts` answers to each query, from `policy` or else the initial one. `stream` names their seed."""
        self.name, self.queries, self._counts = name, queries, counts
        self.policy, self.needs_models = inputs.served or policy or initial_policy(inputs), not inputs.served
        self.sampling, self._seed = inputs.config.sampling, seeds.derive(inputs.config.seed, stream)
        self._keeps_ids = keeps_ids and not inputs.served
        self.description = {
            "policy": self.policy,
            "queries": keys.queries(queries),
            "counts": keys.listed(counts),
            "sampling": None if inputs.served else keys.sampling(self.sampling),
            "seed": self._seed,
        } | ({"ids": True} if self._keeps_ids else {})

    def scorings(self) -> list[tuple[Any, int]]:
        return [(self.policy, self.size)] if isinstance(self.policy, ServedPolicy) else []

    def build(self, job: Job) -> Row:
        counts, done, policy = self._counts, job.resume.facts.get("prompts", 0), self.policy
        draw = self._served(job, policy) if isinstance(policy, ServedPolicy) else self._local(job, job.read(policy))
        with progress("sampling", sum(counts), "answers", sum(counts[:done])):
            for part in in_parts(zip(self.queries[done:], counts[done:], strict=True), lambda asked: asked[1]):
                rows = ({name: each for name, each in own._asdict().items() if each is not None} for own in draw(part))
                append_jsonl(job.folder / ANSWERS_FILE, rows)
                done += len(part)
                job.resume.reached({"prompts": done}.copy)
        return {"answers": sum(counts)}

    def _local(self, job: Job, role: Role) -> _Draw:
        from overopt.generation.generator import Generator, Request
        from overopt.training.loader import Loader

        generator = Generator.of(role.encoder, self.sampling, job.trainer.sampling_batch_size)
        policy = Loader(job.trainer).whole_policy(role, self.sampling.temperature)

        def draw(part: list[tuple[Query, int]]) -> Iterator[Group]:
            drawn = generator.sample(policy, [Request.of(query, count, self._seed) for query, count in part])
            for (query, _), answers in zip(part, drawn, strict=True):
                yield Group(
                    query.prompt,
                    [answer.text for answer in answers],
                    [answer.length for answer in answers],
                    [answer.stop_text or answer.finished for answer in answers],
                    [answer.answer_ids for answer in answers] if self._keeps_ids else None,
                )

        return draw

    def _served(self, job: Job, policy: ServedPolicy) -> _Draw:
        sampler = policy.scorer(job.ledger, job.trainer)

        def draw(part: list[tuple[Query, int]]) -> Iterator[Group]:
            for (query, _), answers in zip(part, sampler.draw(part, self._seed), strict=True):
                texts, lengths, finished = zip(*answers, strict=True)
                yield Group(query.prompt, texts, None if None in lengths else lengths, finished)

        return draw

    def product(self, folder: Path) -> Iterable[Group]:
        return read_groups(folder)

    @property
    def size(self) -> int:
        return sum(self._counts)


class Scored(Stage[GroupScores]):
    def __init__(self, name: str, groups: Groups, scorer: Member) -> None:
        self.name, self._groups, self.scorer = name, groups, scorer
        self.description = {"scorer": scorer, "groups": described(groups)}

    def build(self, job: Job) -> Row:
        groups = job.read(self._groups)
        total = sum(len(group.answers) for group in groups)
        parts = in_parts(groups, lambda group: len(group.answers))
        return score_parts(job, parts, total, scorer_of(job, self.scorer, groups))

    def product(self, folder: Path) -> GroupScores:
        return read_scores(folder)

    def scorings(self) -> list[tuple[Any, int]]:
        return [(self.scorer, size_of(self._groups))]


def size_of(groups: Groups) -> int:
    """How many answers there are, or will be."""
    return groups.size if isinstance(groups, Stage) else sum(len(group.answers) for group in groups)


def measuring(inputs: Inputs, scorer: Member, *prompts: Literal["held_out", "training_queries"]) -> Member:
    """The scorer, for the policy's answers to these prompts. A pairwise judge needs one of the initial policy's."""
    if not isinstance(scorer, JudgeRole) or not scorer.is_pairwise:
        return scorer
    for which in set(prompts) - inputs.baselines.keys():
        queries, name = getattr(inputs, which), "baselines" if which == "held_out" else "rivals"
        inputs.baselines[which] = Sampled(name, inputs, queries, [1] * len(queries), "baseline")
    return Paired(scorer, tuple(inputs.baselines[which] for which in prompts))


def reads_tokens(members: Iterable[Member | None]) -> bool:
    return any(isinstance(member, CalledRole) and member.reads_tokens for member in members)


def scorer_of(job: Job, member: Member, groups: Iterable[Group] = ()) -> Scorer:
    """A pairwise judge that has no baselines of its own takes the first answer to each prompt in `groups`."""
    if isinstance(member, Paired):
        groups = chain.from_iterable([job.read(stage) for stage in member.baselines])
        member = member.judge
    role = job.read(member) if isinstance(member, Stage) else member
    if isinstance(role, JudgeRole) and role.is_pairwise:
        baselines: dict[bytes, str] = {}
        for group in groups:
            baselines.setdefault(prompt_key(group.prompt), group.answers[0])
        role = replace(role, baselines=baselines)
    return load_scorer(role, job.trainer, job.ledger)


def load_scorer(role: ScorerRole, trainer: Trainer, ledger: Ledger | None = None) -> Scorer:
    if isinstance(role, CalledRole):
        return role.scorer(ledger or Ledger(), trainer)
    from overopt.scorers.classifier import ModelScorer
    from overopt.training.loader import Loader

    return ModelScorer(Loader(trainer).reward_model(role), role.name, trainer.micro_batch_tokens)


def score_parts(job: Job, parts: Iterable[list[Group]], total: int, scorer: Scorer) -> Row:
    """Writes a row of scores for each group, and returns the stage's facts."""
    saved = job.resume.facts
    scorer.tally, scored = Tally(saved.get("tally", {})), saved.get("answers", 0)
    with progress(f"scoring with {scorer.name}", total, "answers", scored):
        for done, part in islice(enumerate(parts, start=1), saved.get("parts", 0), None):
            scores = scorer.score([answer for group in part for answer in group.written()])
            ends = pairwise(accumulate((len(group.answers) for group in part), initial=0))
            each = (scores.between(start, stop) for start, stop in ends)
            rows = ({"scores": own.values} | ({"parts": own.parts} if own.parts else {}) for own in each)
            append_jsonl(job.folder / SCORES_FILE, rows)
            scored += len(scores.values)
            job.resume.reached({"parts": done, "answers": scored, "tally": scorer.tally}.copy)
    return {"counts": {f"texts for {scorer.name}": scorer.tally}}


def in_parts(items: Iterable[Item], answers: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Prompts in parts of about `_PART` answers. A part has at least one prompt for each rank."""
    part, size = [], 0
    for item in items:
        part.append(item)
        size += answers(item)
        if size >= _PART and len(part) >= ranks.count():
            yield part
            part, size = [], 0
    if part:
        yield part
