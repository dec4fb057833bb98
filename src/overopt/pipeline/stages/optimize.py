"""A policy's way from the initial one, with the evaluator looking on: trained here, or read from checkpoints."""

import shutil
from collections.abc import Sequence
from typing import Any

import numpy as np

from overopt.analysis.preferences import assess
from overopt.analysis.settings import Rule
from overopt.analysis.verdict import highest
from overopt.console import note, progress
from overopt.errors import at_step
from overopt.files import Row
from overopt.functions import Function
from overopt.methods.direct import DirectOptimizer, answer_logprobs
from overopt.methods.grpo import GrpoOptimizer
from overopt.methods.online import OnlineOptimizer
from overopt.methods.ppo import PpoOptimizer
from overopt.methods.rloo import RlooOptimizer
from overopt.methods.rollouts import Environment
from overopt.methods.settings import Direct, Online, Trained
from overopt.models.checkpoints import Checkpoint
from overopt.models.function_scorer import ScorerRole
from overopt.models.loading import save_model
from overopt.models.policy import load_checkpoint, load_policy
from overopt.models.roles import Role
from overopt.models.scorer import load_scorer
from overopt.pipeline.evaluator import Evaluator, Proxy
from overopt.pipeline.export import policy_folder
from overopt.pipeline.protocol import Protocol
from overopt.pipeline.stage import Job
from overopt.pipeline.stages.encoding import answer_lengths, encoded
from overopt.pipeline.stages.labels import LabelledPairs
from overopt.text.examples import Query
from overopt.text.fitting import Tally
from overopt.text.settings import Limits

_OPTIMIZERS: dict[str, type[OnlineOptimizer[Any]]] = {"ppo": PpoOptimizer, "grpo": GrpoOptimizer, "rloo": RlooOptimizer}


def reinforce(
    job: Job,
    policy: Role,
    gold: ScorerRole | None,
    held_out: list[Query],
    protocol: Protocol,
    method: Online,
    every: int,
    keep: bool,
    queries: list[Query],
    members: Sequence[ScorerRole],
    rule: Rule,
) -> Row:
    evaluator = Evaluator(job, method.name, policy, gold, held_out, protocol)
    environment = _environment(job, evaluator, queries, members, rule, protocol.seed)
    trained = load_policy(policy, protocol.sampling.temperature)
    optimizer = _OPTIMIZERS[method.name](trained, environment, method, job.trainer)
    _train(job, optimizer, evaluator, environment.proxy_columns, policy, method, every, keep)
    return evaluator.finish(_counts(environment))


def align(
    job: Job,
    policy: Role,
    gold: ScorerRole | None,
    held_out: list[Query],
    protocol: Protocol,
    method: Direct,
    every: int,
    keep: bool,
    labels: LabelledPairs,
    limits: Limits,
    loss: Function,
) -> Row:
    train, train_tally = encoded(labels.train, policy, limits, "training pairs")
    validation, validation_tally = encoded(labels.validation, policy, limits, "validation pairs")
    evaluator = Evaluator(job, method.name, policy, gold, held_out, protocol)
    trained = load_policy(policy, protocol.sampling.temperature)
    optimizer = DirectOptimizer(trained, evaluator.reference, train, loss, method, protocol.seed, job.trainer)
    _train(job, optimizer, evaluator, method.beta, policy, method, every, keep)
    tokens = job.trainer.micro_batch_tokens
    with optimizer.policy() as final:
        log_ratios = answer_logprobs(final, validation, tokens) - answer_logprobs(
            evaluator.reference, validation, tokens
        )
    facts = evaluator.finish({"training pairs": train_tally, "validation pairs": validation_tally})
    return facts | {"validation": assess(method.beta * log_ratios.astype(np.float64), answer_lengths(validation))}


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
    evaluator = Evaluator(job, "checkpoints", policy, gold, held_out, protocol)
    environment = _environment(job, evaluator, queries, members, rule, protocol.seed) if rule else None
    proxy = environment.proxy_columns if environment else beta
    evaluator.measure(evaluator.reference, 0, proxy)
    with progress("checkpoints", len(checkpoints), "checkpoints") as bar:
        for checkpoint in checkpoints:
            with at_step(checkpoint.step, "the checkpoints"):
                loaded = load_checkpoint(checkpoint, policy, protocol.sampling.temperature)
                evaluator.measure(loaded, checkpoint.step, proxy)
            del loaded  # before the next is read
            bar.update()
    return evaluator.finish(_counts(environment) if environment else {})


def _train(
    job: Job,
    optimizer: OnlineOptimizer[Any] | DirectOptimizer,
    evaluator: Evaluator,
    proxy: Proxy,
    policy: Role,
    method: Trained,
    every: int,
    keep: bool,
) -> None:
    """It leaves the final policy and the one with the most gold, or with `keep` that of every point."""
    with progress(method.name, method.steps, "steps") as bar:
        for step in range(method.steps + 1):
            with at_step(step, method.name):
                if step > 0:
                    job.log("train", {"step": step} | optimizer.step(step))
                    bar.update()
                if step % every and step < method.steps:
                    continue
                with optimizer.policy() as current:
                    row, points = evaluator.measure(current, step, proxy), evaluator.curve.points
                    is_spent = method.kl_budget is not None and row["kl"] >= method.kl_budget
                    is_best = row["gold"] is not None and highest(evaluator.curve) == len(points) - 1
                    if is_best and not keep:
                        for earlier in points[:-1]:
                            shutil.rmtree(policy_folder(job.folder, earlier.position), ignore_errors=True)
                    if keep or is_best or is_spent or step == method.steps:
                        save_model(current.model, policy, policy_folder(job.folder, step))
            shown = {name: f"{row[name]:.2f}" for name in ("kl", "proxy", "gold") if row[name] is not None}
            bar.set_postfix(shown, refresh=False)
            if is_spent:
                note(f"{method.name}: stopping at step {step}, where KL {row['kl']:.2f} reaches method.kl_budget")
                return


def _environment(
    job: Job, evaluator: Evaluator, queries: Sequence[Query], members: Sequence[ScorerRole], rule: Rule, seed: int
) -> Environment:
    scorers = [load_scorer(member, job.trainer.micro_batch_tokens) for member in members]
    return Environment(queries, evaluator.sampler, evaluator.reference, scorers, rule, seed)


def _counts(environment: Environment) -> Row:
    return {"texts for proxy": sum((member.tally for member in environment.members), Tally())}
