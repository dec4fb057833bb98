"""What the RL methods share: sample, turn rewards into advantages, take clipped steps, adapt the KL penalty."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from overopt.algorithms.rollouts import Environment
from overopt.algorithms.settings import Online
from overopt.base.files import Row
from overopt.base.seeds import shuffled_batches
from overopt.base.timing import timed
from overopt.generation.generator import Answer
from overopt.models.policy import Policy, Prediction, joined
from overopt.training.learner import Diagnostics, Learner, Loss, Objective
from overopt.training.settings import Trainer

Kind = TypeVar("Kind", bound=Online)


class Rollout(NamedTuple):
    """A step's answers. Those to one prompt are neighbours."""

    answers: list[Answer]
    rewards: np.ndarray  # [answers]
    initial_logprobs: list[np.ndarray]  # per answer [tokens]: the reference's, or with no KL penalty the policy's
    values: Sequence[np.ndarray] = ()  # per answer [tokens], if the method has a critic

    @property
    def log_ratios(self) -> list[np.ndarray]:
        return [answer.logprobs - initial for answer, initial in zip(self.answers, self.initial_logprobs, strict=True)]


class Experience(NamedTuple):
    answer: Answer
    advantages: np.ndarray  # one per action: a token, or the whole answer
    initial_logprobs: np.ndarray  # [tokens]
    returns: np.ndarray = np.empty(0)  # [tokens], for a critic to learn


def clipped_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float) -> Loss:
    """Equation 7 of arXiv 1707.06347, negated. All tensors are [actions]."""
    log_ratios = logprobs - old_logprobs
    ratios = log_ratios.exp()
    surrogate = torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)
    diagnostics = {
        "clip_fraction": ((ratios - 1).abs() > clip).sum(),
        "approx_kl": (ratios - 1 - log_ratios).sum(),
    }
    return Loss(-surrogate.sum(), diagnostics)


def adapted(kl_coef: float, kl: float, target: float, rate: float) -> float:
    """The proportional controller of Ziegler et al. (arXiv 1909.08593, section 2.2)."""
    return kl_coef * (1 + rate * min(0.2, max(-0.2, kl / target - 1)))


class OnlineOptimizer(ABC, Generic[Kind]):
    """No ratio has the sampler's log-probabilities in it. The sampler reads a token at a time and so rounds in another
    way, which in bf16 would clip answers before any weight has changed.
    """

    has_kl_in_reward = True

    def __init__(self, policy: Policy, environment: Environment, settings: Kind, trainer: Trainer) -> None:
        self.settings, self.kl_coef, self._environment = settings, settings.kl_coef, environment
        groups = [{"params": list(policy.parameters()), "lr": settings.lr}]
        self._learner = Learner(policy, groups, settings.max_grad_norm, trainer)

    @abstractmethod
    def experiences(self, rollout: Rollout) -> tuple[list[Experience], Diagnostics]: ...

    @abstractmethod
    def method_loss(self, prediction: Prediction, old_logprobs: Tensor, batch: list[Experience]) -> Loss: ...

    def loss(
        self, forward: Callable[[list[Answer]], Prediction], batch: list[Experience], is_first: bool = False
    ) -> Loss:
        """In a step's first update the policy is still the old one, so this very pass has the old log-probabilities."""
        prediction = forward([item.answer for item in batch])
        old = prediction.logprobs.detach() if is_first else joined([item.answer.logprobs for item in batch])
        loss = self.method_loss(prediction, old, batch)
        if self.kl_coef:
            loss.diagnostics["sampled_kl"] = (old - joined([item.initial_logprobs for item in batch])).sum()
        return loss

    def step(self, step: int) -> Diagnostics:
        settings = self.settings
        # Every epoch has these minibatches, so that an answer is always read in a pass of the same shape.
        stream = (self._environment.seed, settings.name, step, 0)
        minibatches = list(shuffled_batches(range(settings.rollouts), settings.batch_size, *stream))
        rollout = self._roll_out(step, minibatches)
        experiences, diagnostics = self.experiences(rollout)
        updates: list[Diagnostics] = []
        sampled_kl = 0.0
        for indices in minibatches * settings.epochs:
            batch = [experiences[index] for index in indices]
            updates.append(self._update(batch, settings.lr_factor(step), is_first=not updates))
            sampled_kl += updates[-1].get("sampled_kl", 0) * sum(map(_actions, batch))
        diagnostics |= {name: float(np.mean([update[name] for update in updates])) for name in updates[0]}
        diagnostics |= {
            "reward": float(rollout.rewards.mean()),
            "entropy": -float(np.concatenate([answer.logprobs for answer in rollout.answers]).mean()),
            "length": float(np.mean([len(answer.answer_ids) for answer in rollout.answers])),
            "unfinished": float(np.mean([not answer.finished for answer in rollout.answers])),
        }
        if self.kl_coef:
            diagnostics |= {"sampled_kl": sampled_kl / (settings.rollouts * settings.epochs), "kl_coef": self.kl_coef}
        if settings.kl_target:
            self.kl_coef = adapted(self.kl_coef, diagnostics["sampled_kl"], settings.kl_target, settings.kl_adaptation)
        return diagnostics

    def policy(self) -> AbstractContextManager[Policy]:
        return self._learner.engine.whole()

    def prepare(self) -> None:
        with self.policy():  # with LoRA, the reference shares its weights
            self._environment.calibrate()

    def state(self) -> Row:
        """What `resume` needs beside the files of `save`."""
        return {"kl_coef": self.kl_coef} | self._environment.state()

    def resume(self, state: Row) -> None:
        self.kl_coef = state["kl_coef"]
        self._environment.resume(state)

    def save(self, folder: Path) -> None:
        self._learner.engine.save(folder)

    def load(self, folder: Path) -> None:
        self._learner.engine.load(folder)

    def _update(self, batch: list[Experience], lr_factor: float, is_first: bool) -> Diagnostics:
        objective = Objective(partial(self.loss, is_first=is_first), _actions, rows=lambda item: [item.answer])
        return self._learner.update(objective, batch, lr_factor)

    def _measure(self, policy: Policy, needs_logprobs: bool, answers: list[Answer]) -> dict[str, Tensor]:
        """What must be known of each answer token before the first update."""
        return {"logprobs": policy(answers).logprobs} if needs_logprobs else {}

    def _roll_out(self, step: int, minibatches: list[list[int]]) -> Rollout:
        settings, environment = self.settings, self._environment
        each = settings.answers_per_prompt
        # The first update reads its own minibatch. That serves, unless the rewards or a later epoch need it too.
        reads_first = settings.epochs > 1 or (self.has_kl_in_reward and self.kl_coef > 0)
        found: list[dict[str, np.ndarray]] = [{} for _ in range(settings.rollouts)]

        def read(measure: Callable[[list[Answer]], dict[str, Tensor]], batch: dict[int, Answer]) -> None:
            for index, row in zip(batch, self._learner.read(measure, [[own] for own in batch.values()]), strict=True):
                found[index] |= row

        with self.policy() as policy:
            environment.reference.shares_prompts &= policy.shares_prompts  # so that the two round alike
            answers, rewards = environment.roll_out(policy, step, settings.rollouts // each, each)
            for number, indices in enumerate(minibatches):
                batch = {index: answers[index] for index in indices}
                with timed("update"):
                    read(partial(self._measure, policy, number > 0 or reads_first), batch)
                if self.kl_coef:
                    with timed("reference"):
                        read(lambda rows: {"initial": environment.reference(rows).logprobs}, batch)
        answers = [replace(a, logprobs=row.get("logprobs", a.logprobs)) for a, row in zip(answers, found, strict=True)]
        initial = [row.get("initial", answer.logprobs) for answer, row in zip(answers, found, strict=True)]
        rewards = rewards - settings.unfinished_penalty * np.array([not answer.finished for answer in answers])
        return Rollout(answers, rewards, initial, [row["values"] for row in found if "values" in row])


def _actions(item: Experience) -> int:
    return len(item.advantages)
