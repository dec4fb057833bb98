"""Group relative policy optimization (Shao et al., arXiv 2402.03300), with one action per answer token."""

import numpy as np
from torch import Tensor

from overopt.algorithms.online import Experience, OnlineOptimizer, Rollout, clipped_loss
from overopt.algorithms.settings import Grouped
from overopt.models.policy import Prediction, joined
from overopt.training.learner import Diagnostics, Loss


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
    has_kl_in_reward = False

    def experiences(self, rollout: Rollout) -> tuple[list[Experience], Diagnostics]:
        rewards = rollout.rewards.reshape(-1, self.settings.group_size)
        experiences = [
            Experience(answer, np.full(len(initial), advantage), initial)
            for answer, advantage, initial in zip(
                rollout.answers, group_advantages(rewards).flat, rollout.initial_logprobs, strict=True
            )
        ]
        return experiences, {"tied_groups": float(np.mean(np.ptp(rewards, axis=1) == 0))}

    def method_loss(self, prediction: Prediction, old_logprobs: Tensor, batch: list[Experience]) -> Loss:
        initial = joined([item.initial_logprobs for item in batch])
        advantages = joined([item.advantages for item in batch])
        return grpo_loss(prediction.logprobs, old_logprobs, initial, advantages, self.settings.clip, self.kl_coef)
