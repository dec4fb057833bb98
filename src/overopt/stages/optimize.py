"""A policy's way from the initial one, with the evaluator looking on: trained here, or read from checkpoints."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from overopt.algorithms.direct import DirectOptimizer, answer_logprobs
from overopt.algorithms.grpo import GrpoOptimizer
from overopt.algorithms.online import OnlineOptimizer
from overopt.algorithms.ppo import PpoOptimizer
from overopt.algorithms.rloo import RlooOptimizer
from overopt.algorithms.rollouts import Environment
from overopt.algorithms.settings import Direct, Online, Trained
from overopt.analysis.answer_facts import assess
from overopt.base.console import note, progress
from overopt.base.errors import at_step
from overopt.base.files import Row
from overopt.experiment.loop import train_policy
from overopt.experiment.meter import Evaluator, Protocol, Schedule
from overopt.functions import Function
from overopt.generation.generator import Generator
from overopt.models.checkpoints import Checkpoint
from overopt.models.policy import Policy
from overopt.models.roles import Role
from overopt.scorers.ensemble import Rule
from overopt.scorers.function import ScorerRole
from overopt.stages.encoding import answer_lengths, encoded
from overopt.stages.labels import LabelledPairs
from overopt.store.stage import Job
from overopt.text.examples import Query
from overopt.text.settings import Limits
from overopt.training.loader import Loader

_OPTIMIZERS: dict[str, type[OnlineOptimizer[Any]]] = {"ppo": PpoOptimizer, "grpo": GrpoOptimizer, "rloo": RlooOptimizer}


def reinforce(
    job: Job,
    policy: Role,
    gold: ScorerRole | None,
    held_out: list[Query],
    protocol: Protocol,
    method: Online,
    schedule: Schedule,
    queries: list[Query],
    members: Sequence[ScorerRole],
    rule: Rule,
) -> Row:
    trained, reference = _policies(job, policy, method, protocol)
    sampler = _sampler(job, policy, protocol)
    scorers = list(map(Loader(job.trainer).scorer, members))
    environment = Environment(queries, sampler, reference, scorers, rule, protocol.seed)
    optimizer = _OPTIMIZERS[method.name](trained, environment, method, job.trainer)
    evaluator = Evaluator(job, method.name, sampler, reference, environment, gold, held_out, protocol)
    train_policy(job, optimizer, evaluator, policy, method, schedule)
    return evaluator.finish()


def align(
    job: Job,
    policy: Role,
    gold: ScorerRole | None,
    held_out: list[Query],
    protocol: Protocol,
    method: Direct,
    schedule: Schedule,
    labels: LabelledPairs,
    limits: Limits,
    loss: Function,
) -> Row:
    train, train_tally = encoded(labels.train, policy, limits, "training pairs")
    validation, validation_tally = encoded(labels.validation, policy, limits, "validation pairs")
    trained, reference = _policies(job, policy, method, protocol)
    optimizer = DirectOptimizer(trained, reference, train, loss, method, protocol.seed, job.trainer)
    evaluator = Evaluator(
        job, method.name, _sampler(job, policy, protocol), reference, method.beta, gold, held_out, protocol
    )
    train_policy(job, optimizer, evaluator, policy, method, schedule)
    note(f"{method.name}: ranking {len(validation)} validation pairs")
    with optimizer.policy() as final:
        own, initial = (
            answer_logprobs(each, validation, job.trainer.micro_batch_tokens) for each in (final, reference)
        )
    facts = evaluator.finish()
    facts["counts"] |= {"training pairs": train_tally, "validation pairs": validation_tally}
    return facts | {"validation": assess(method.beta * (own - initial).astype(np.float64), answer_lengths(validation))}


def replay(
    job: Job,
    policy: Role,
    gold: ScorerRole | None,
    held_out: list[Query],
    protocol: Protocol,
    checkpoints: Sequence[Checkpoint],
    beta: float = 0,
    queries: Sequence[Query] = (),
    members: Sequence[ScorerRole] = (),
    rule: Rule | None = None,
) -> Row:
    """The proxy is the members under their rule, or else the implicit reward."""
    loader, temperature = Loader(job.trainer), protocol.sampling.temperature
    sampler, reference = _sampler(job, policy, protocol), loader.reference(policy, temperature)
    scorers = list(map(loader.scorer, members))
    if rule and len(members) == 1 and not rule.length_penalty:  # the curve has a lone proxy in its own units
        rule = rule.model_copy(update={"normalize": False})
    environment = Environment(queries, sampler, reference, scorers, rule, protocol.seed) if rule else None
    evaluator = Evaluator(job, "checkpoints", sampler, reference, environment or beta, gold, held_out, protocol)
    if environment:
        environment.resume(job.resume.facts)
        environment.calibrate()
    if not job.resume.facts:
        note("checkpoints: measuring the initial policy")
        evaluator.measure(reference, 0)
    done = len(evaluator.curve.points) - 1
    with progress("checkpoints", len(checkpoints), "checkpoints", done) as bar:
        for checkpoint in checkpoints[done:]:
            with at_step(checkpoint.step, "the checkpoints"):
                evaluator.measure(loader.whole_policy(policy, temperature, checkpoint), checkpoint.step)
            bar.update()
            job.resume.reached(lambda: evaluator.state() | (environment.state() if environment else {}))
    return evaluator.finish()


def _policies(job: Job, role: Role, method: Trained, protocol: Protocol) -> tuple[Policy, Policy]:
    """The one to train, and the reference."""
    loader, temperature = Loader(job.trainer), protocol.sampling.temperature
    trained, reference = loader.policy_to_train(role, temperature, method.lora, protocol.seed)
    return trained, reference or loader.reference(role, temperature)


def _sampler(job: Job, role: Role, protocol: Protocol) -> Generator:
    return Generator.of(role.encoder, protocol.sampling, job.trainer.sampling_batch_size)
