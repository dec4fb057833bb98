"""Sampling answers from a fixed policy, and scoring them: a part at a time, so that a pool of any size fits."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from overopt.base import ranks, seeds
from overopt.base.console import progress
from overopt.base.files import Row, append_jsonl
from overopt.data.splits import prompt_key
from overopt.generation.generator import Generator, Request
from overopt.models.roles import Role
from overopt.models.settings import Sampling
from overopt.scorers.function import ScorerRole
from overopt.stages.pools import ANSWERS_FILE, SCORES_FILE, Group
from overopt.store.stage import Job
from overopt.text.examples import Query
from overopt.text.fitting import Tally
from overopt.training.loader import Loader

Item = TypeVar("Item")

_PART = 4096  # answers between two places to go on from


def request(query: Query, count: int, seed: int) -> Request:
    """The random numbers follow the prompt, so every method and point starts from the same draws."""
    return Request(query.ids, count, seeds.derive(seed, prompt_key(query.prompt).hex()))


def sample(job: Job, policy: Role, queries: list[Query], counts: list[int], sampling: Sampling, seed: int) -> Row:
    sampler = Generator.of(policy.encoder, sampling, job.trainer.sampling_batch_size)
    model, done = Loader(job.trainer).whole_policy(policy, sampling.temperature), job.resume.facts.get("prompts", 0)
    with progress("sampling", sum(counts), "answers", sum(counts[:done])):
        for part in in_parts(zip(queries[done:], counts[done:], strict=True), lambda asked: asked[1]):
            drawn = sampler.sample(model, [request(query, count, seed) for query, count in part])
            groups = (
                Group(
                    query.prompt,
                    [answer.text for answer in answers],
                    [len(answer.answer_ids) for answer in answers],
                    [answer.stop_text or answer.finished for answer in answers],
                )
                for (query, _), answers in zip(part, drawn, strict=True)
            )
            append_jsonl(job.folder / ANSWERS_FILE, (group._asdict() for group in groups))
            done += len(part)
            job.resume.reached({"prompts": done}.copy)
    return {"answers": sum(counts)}


def score(job: Job, groups: Iterable[Group], scorer: ScorerRole) -> Row:
    total = sum(len(group.answers) for group in groups)
    return score_parts(job, in_parts(groups, lambda group: len(group.answers)), total, scorer)


def score_parts(job: Job, parts: Iterable[list[Group]], total: int, role: ScorerRole) -> Row:
    """Writes a row of scores for each group, and returns the stage's facts."""
    scorer, saved = Loader(job.trainer).scorer(role), job.resume.facts
    scorer.tally, scored = Tally(saved.get("tally", {})), saved.get("answers", 0)
    with progress(f"scoring with {role.name}", total, "answers", scored):
        for done, part in islice(enumerate(parts, start=1), saved.get("parts", 0), None):
            texts = [(group.prompt, answer) for group in part for answer in group.answers]
            scores, scored = iter(scorer.score(texts)), scored + len(texts)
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
