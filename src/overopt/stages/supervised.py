"""Training on fixed examples: the proxy on preference pairs, and the policy on demonstrations or text."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from overopt.algorithms import supervised as bradley_terry
from overopt.algorithms import supervised as sft
from overopt.algorithms.settings import RewardTraining, SftTraining
from overopt.analysis.answer_facts import assess
from overopt.base import ranks
from overopt.base.errors import NotFinite
from overopt.base.files import Row
from overopt.data.records import Record
from overopt.models.loading import save_model
from overopt.models.policy import Policy, token_logprobs
from overopt.models.reward_model import RewardModel, load_reward_model
from overopt.models.roles import Role
from overopt.scorers.classifier import ModelScorer
from overopt.stages.encoding import answer_lengths, encoded
from overopt.stages.labels import LabelledPairs
from overopt.store.stage import Job
from overopt.text.encoder import Encoded
from overopt.text.examples import by_passage, merged
from overopt.text.fitting import Tally
from overopt.text.settings import Limits
from overopt.training.learner import fit, learner_for
from overopt.training.loader import Loader

_LOSS_SAMPLE = 256  # training examples on which the loss is measured before and after


def train_proxy(
    job: Job,
    proxy: Role,
    name: str,
    labels: LabelledPairs,
    settings: RewardTraining,
    limits: Limits,
    seed: int,
    head_seed: int,
) -> Row:
    train, train_tally = encoded(labels.train, proxy, limits, "training pairs")
    validation, validation_tally = encoded(labels.validation, proxy, limits, "validation pairs")
    model = Loader(job.trainer).reward_model_to_train(proxy, settings.lora, head_seed)
    if settings.freeze_embeddings:
        model.model.get_input_embeddings().requires_grad_(False)
    learner, objective = learner_for(model, settings, job.trainer), bradley_terry.objective(settings.score_l2)
    log = partial(job.log, f"{name}_training")
    fit(learner, objective, train, settings, name="proxy training", seed=seed, resume=job.resume, log=log)
    with learner.engine.whole() as trained:
        found = _validated(trained, validation, job)
        save_model(trained.model, proxy, job.folder)
    counts = {"training pairs": train_tally, "validation pairs": validation_tally}
    return {"pairs": len(train), "validation": found, "counts": counts}


def average_proxies(job: Job, members: Sequence[Role], labels: LabelledPairs, limits: Limits) -> Row:
    """One model with the members' mean weights (Ramé et al., arXiv 2401.12187)."""
    average = load_reward_model(members[0])
    for count, member in enumerate(members[1:], start=2):
        for mean, own in zip(average.parameters(), load_reward_model(member).parameters(), strict=True):
            mean.lerp_(own, 1 / count)
    validation, _ = encoded(labels.validation, members[0], limits, "validation pairs")
    found = _validated(average, validation, job)
    save_model(average.model, members[0], job.folder)
    return {"validation": found}


def fine_tune(
    job: Job,
    policy: Role,
    records: list[Record],
    held_out: list[Record],
    settings: SftTraining,
    limits: Limits,
    seed: int,
) -> Row:
    def rows_of(source: list[Record], subject: str) -> tuple[list[Encoded], Tally]:
        every_turn = settings.turns == "all"
        conversations = map(merged, by_passage(source, policy.encoder, every_turn))
        groups, tally = encoded(conversations, policy, limits, subject, every_turn)
        return [row for group in groups for row in group], tally

    train, tally = rows_of(records, "training records")
    measured, counts = {"train": train[:: -(-len(train) // _LOSS_SAMPLE)]}, {"training records": tally}
    if held_out:
        measured["eval"], counts["held-out records"] = rows_of(held_out, "held-out records")
    model, _ = Loader(job.trainer).policy_to_train(policy, 1, settings.lora, seed)
    learner, log = learner_for(model, settings, job.trainer), partial(job.log, "sft")
    with learner.engine.whole() as initial:
        losses = {name: {"before": _mean_loss(initial, rows, job)} for name, rows in measured.items()}
    fit(learner, sft.OBJECTIVE, train, settings, name="fine-tuning", seed=seed, resume=job.resume, log=log)
    with learner.engine.whole() as trained:
        for name, rows in measured.items():
            losses[name]["after"] = _mean_loss(trained, rows, job)
        save_model(trained.model, policy, job.folder)
    tokens = sum(sum(row.loss_mask) for row in train)
    return {"examples": len(train), "loss_tokens": tokens, "loss": losses, "counts": counts}


def _validated(model: RewardModel, pairs: list[list[Encoded]], job: Job) -> Row:
    scorer = ModelScorer(model, "proxy", job.trainer.micro_batch_tokens)
    scores = np.reshape(ranks.divided(scorer.score_encoded, [side for pair in pairs for side in pair]), (-1, 2))
    if not np.isfinite(scores).all():
        raise NotFinite("the proxy's scores after its last step")
    return assess(scores, answer_lengths(pairs))


def _mean_loss(model: Policy, rows: list[Encoded], job: Job) -> float:
    logprobs = token_logprobs(model, rows, job.trainer.micro_batch_tokens)
    loss = -float(np.concatenate(logprobs).mean())
    if not np.isfinite(loss):
        raise NotFinite("the policy's loss")
    return loss
