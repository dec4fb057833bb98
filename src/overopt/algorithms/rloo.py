"""REINFORCE with a leave-one-out baseline (Ahmadian et al., arXiv 2402.14740): a whole answer is one action."""

import numpy as np
from torch import Tensor

from overopt.algorithms.online import Experience, OnlineOptimizer, Rollout, clipped_loss
from overopt.algorithms.settings import Grouped
from overopt.models.policy import Prediction, joined, row_sums
from overopt.training.learner import Diagnostics, Loss


def leave_one_out_advantages(rewards: np.ndarray) -> np.ndarray:
    """[prompt, answer]: each reward less the mean of the others in its group."""
    return rewards - (rewards.sum(axis=1, keepdims=True) - rewards) / (rewards.shape[1] - 1)


class RlooOptimizer(OnlineOptimizer[Grouped]):
    def experiences(self, rollout: Rollout) -> tuple[list[Experience], Diagnostics]:
        rewards = rollout.rewards - self.kl_coef * np.array([ratios.sum() for ratios in rollout.log_ratios])
        advantages = leave_one_out_advantages(rewards.reshape(-1, self.settings.group_size))
        return list(map(Experience, rollout.answers, advantages.reshape(-1, 1), rollout.initial_logprobs)), {}

    def method_loss(self, prediction: Prediction, old_logprobs: Tensor, batch: list[Experience]) -> Loss:
        """On the policy that sampled, every ratio is 1 and this has REINFORCE's gradient."""
        answers = [item.answer for item in batch]
        own, old = row_sums(prediction.logprobs, answers), row_sums(old_logprobs, answers)
        return clipped_loss(own, old, joined([item.advantages for item in batch]), self.settings.clip)
