"""What the RL methods share: sample, turn rewards into advantages, take clipped steps, adapt the KL penalty."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from overopt.files import Row
from overopt.methods.rollouts import Environment
from overopt.methods.settings import Online
from overopt.models.policy import Policy, token_logprobs
from overopt.models.sampling import Answer
from overopt.timing import timed
from overopt.training.loop import Diagnostics, Learner, Loss, Objective, shuffled_batches
from overopt.training.settings import Trainer

Kind = TypeVar("Kind", bound=Online)


class Rollout(NamedTuple):
    """A step's answers. Those to one prompt are neighbours."""

    answers: list[Answer]
    rewards: np.ndarray  # [answers]
    initial_logprobs: list[np.ndarray]  # per answer [tokens]: the reference's, or with no KL penalty the policy's

    @property
    def log_ratios(self) -> list[np.ndarray]:
        return [answer.logprobs - initial for answer, initial in zip(self.answers, self.initial_logprobs, strict=True)]


class Experience(NamedTuple):
    answer: Answer
    advantages: np.ndarray  # one per action: a token, or the whole answer
    targets: np.ndarray | None = None  # [tokens], what a second term of the loss pulls towards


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
    def __init__(self, policy: Policy, environment: Environment, settings: Kind, trainer: Trainer) -> None:
        self.settings, self.kl_coef = settings, settings.kl_coef
        self._environment, self._batch_tokens = environment, trainer.micro_batch_tokens
        model, groups = self._trainable(policy)
        self._learner = Learner(model, groups, settings.max_grad_norm, trainer)
        self.engine = self._learner.engine
        self._objective = Objective(self.loss, count=lambda item: len(item.advantages), rows=lambda item: [item.answer])

    @abstractmethod
    def experiences(self, rollout: Rollout) -> tuple[list[Experience], Diagnostics]: ...

    @abstractmethod
    def loss(self, forward: Callable[[list[Answer]], Any], batch: list[Experience]) -> Loss: ...

    def policy(self) -> AbstractContextManager[Policy]:
        return self._learner.engine.whole()

    def state(self) -> Row:
        """What `resume` needs beside the engine's."""
        return {"kl_coef": self.kl_coef}

    def resume(self, state: Row) -> None:
        self.kl_coef = state["kl_coef"]

    def step(self, step: int) -> Diagnostics:
        settings, rollout = self.settings, self._roll_out(step)
        experiences, diagnostics = self.experiences(rollout)
        stream = (self._environment.seed, settings.name, step)
        updates = [
            self._learner.update(self._objective, batch, settings.lr_factor(step))
            for epoch in range(settings.epochs)
            for batch in shuffled_batches(experiences, settings.batch_size, *stream, epoch)
        ]
        diagnostics |= {name: float(np.mean([update[name] for update in updates])) for name in updates[0]}
        diagnostics |= {
            "reward": float(rollout.rewards.mean()),
            "entropy": -float(np.concatenate([answer.logprobs for answer in rollout.answers]).mean()),
            "length": float(np.mean([len(answer.answer_ids) for answer in rollout.answers])),
            "unfinished": float(np.mean([not answer.finished for answer in rollout.answers])),
        }
        if self.kl_coef:
            sampled_kl = float(np.mean([ratios.sum() for ratios in rollout.log_ratios]))
            diagnostics |= {"sampled_kl": sampled_kl, "kl_coef": self.kl_coef}
        if settings.kl_target:
            self.kl_coef = adapted(self.kl_coef, diagnostics["sampled_kl"], settings.kl_target, settings.kl_adaptation)
        return diagnostics

    def _trainable(self, policy: Policy) -> tuple[Any, list[dict[str, Any]]]:
        """The module to train, and its parameter groups."""
        return policy, [{"params": list(policy.parameters()), "lr": self.settings.lr}]

    def _roll_out(self, step: int) -> Rollout:
        settings, environment = self.settings, self._environment
        each = settings.answers_per_prompt
        with self.policy() as policy:
            answers, rewards = environment.roll_out(policy, step, settings.rollouts // each, each)
            initial = [answer.logprobs for answer in answers]
            if self.kl_coef:
                with timed("reference"):
                    initial = token_logprobs(environment.reference, answers, self._batch_tokens)
        rewards = rewards - settings.unfinished_penalty * np.array([not answer.finished for answer in answers])
        return Rollout(answers, rewards, initial)
