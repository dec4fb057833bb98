"""Group relative policy optimization (Shao et al., arXiv 2402.03300), with one action per answer token."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from overopt.methods.online import Experience, OnlineOptimizer, Rollout, clipped_loss
from overopt.methods.settings import Grouped
from overopt.models.policy import Prediction, joined
from overopt.models.sampling import Answer
from overopt.training.loop import Diagnostics, Loss


def group_advantages(rewards: np.ndarray) -> np.ndarray:
    """[prompt, answer]: each reward in standard deviations of its group."""
    return (rewards - rewards.mean(axis=1, keepdims=True)) / (rewards.std(axis=1, ddof=1, keepdims=True) + 1e-4)


def grpo_loss(
    logprobs: Tensor, old_logprobs: Tensor, initial_logprobs: Tensor, advantages: Tensor, clip: float, kl_coef: float
) -> Loss:
    """Equations 3 and 4 of the paper, negated. All tensors are [tokens]."""
    clipped = clipped_loss(logprobs, old_logprobs, advantages, clip)
    if not kl_coef:  # far from the reference the estimate can overflow, and 0 × infinity is no number
        return clipped
    log_ratios = initial_logprobs - logprobs
    return Loss(clipped.total + kl_coef * (log_ratios.exp() - log_ratios - 1).sum(), clipped.diagnostics)


class GrpoOptimizer(OnlineOptimizer[Grouped]):
    def experiences(self, rollout: Rollout) -> tuple[list[Experience], Diagnostics]:
        rewards = rollout.rewards.reshape(-1, self.settings.group_size)
        experiences = [
            Experience(answer, np.full(len(initial), advantage), initial)
            for answer, advantage, initial in zip(
                rollout.answers, group_advantages(rewards).flat, rollout.initial_logprobs, strict=True
            )
        ]
        return experiences, {"tied_groups": float(np.mean(np.ptp(rewards, axis=1) == 0))}

    def loss(self, forward: Callable[[list[Answer]], Prediction], batch: list[Experience]) -> Loss:
        answers, advantages, initial = zip(*batch, strict=True)
        prediction = forward(list(answers))
        old = joined([answer.logprobs for answer in answers])
        return grpo_loss(
            prediction.logprobs, old, joined(initial), joined(advantages), self.settings.clip, self.kl_coef
        )
