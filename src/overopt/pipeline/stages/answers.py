"""Sampling answers from a fixed policy, and scoring them."""

from itertools import islice

from overopt import seeds
from overopt.data.splits import prompt_key
from overopt.files import Row
from overopt.models.function_scorer import ScorerRole
from overopt.models.policy import load_policy
from overopt.models.roles import Role
from overopt.models.sampling import Request, Sampler
from overopt.models.scorer import load_scorer
from overopt.models.settings import Sampling
from overopt.pipeline.pools import Group, Scores, write_groups, write_scores
from overopt.pipeline.stage import Job
from overopt.text.examples import Query


def request(query: Query, count: int, seed: int) -> Request:
    """The random numbers follow the prompt, so every method and point starts from the same draws."""
    return Request(query.ids, count, seeds.derive(seed, prompt_key(query.prompt).hex()))


def sample(job: Job, policy: Role, queries: list[Query], counts: list[int], sampling: Sampling, seed: int) -> Row:
    sampler = Sampler(policy.encoder, sampling.max_new_tokens, job.trainer.sampling_batch_size)
    requests = [request(query, count, seed) for query, count in zip(queries, counts, strict=True)]
    drawn = sampler.sample(load_policy(policy, sampling.temperature), requests)
    groups = [
        Group(
            query.prompt,
            [answer.text for answer in answers],
            [len(answer.answer_ids) for answer in answers],
            [answer.finished for answer in answers],
        )
        for query, answers in zip(queries, drawn, strict=True)
    ]
    write_groups(job.folder, groups)
    return {"answers": sum(counts)}


def score(job: Job, groups: list[Group], scorer: ScorerRole) -> Row:
    model = load_scorer(scorer, job.trainer.micro_batch_tokens)
    flat = iter(model.score([(group.prompt, answer) for group in groups for answer in group.answers]))
    scores: Scores = [list(islice(flat, len(group.answers))) for group in groups]
    write_scores(job.folder, scores)
    return {"counts": {f"texts for {scorer.name}": model.tally}}
