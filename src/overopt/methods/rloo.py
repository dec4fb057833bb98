"""REINFORCE with a leave-one-out baseline (Ahmadian et al., arXiv 2402.14740): a whole answer is one action."""

from collections.abc import Callable

import numpy as np

from overopt.methods.online import Experience, OnlineOptimizer, Rollout, clipped_loss
from overopt.methods.settings import Grouped
from overopt.models.policy import Prediction, joined, row_sums
from overopt.models.sampling import Answer
from overopt.training.loop import Diagnostics, Loss


def leave_one_out_advantages(rewards: np.ndarray) -> np.ndarray:
    """[prompt, answer]: each reward less the mean of the others in its group."""
    return rewards - (rewards.sum(axis=1, keepdims=True) - rewards) / (rewards.shape[1] - 1)


class RlooOptimizer(OnlineOptimizer[Grouped]):
    def experiences(self, rollout: Rollout) -> tuple[list[Experience], Diagnostics]:
        rewards = rollout.rewards - self.kl_coef * np.array([ratios.sum() for ratios in rollout.log_ratios])
        advantages = leave_one_out_advantages(rewards.reshape(-1, self.settings.group_size))
        return list(map(Experience, rollout.answers, advantages.reshape(-1, 1))), {}

    def loss(self, forward: Callable[[list[Answer]], Prediction], batch: list[Experience]) -> Loss:
        """On the policy that sampled, every ratio is 1 and this has REINFORCE's gradient."""
        answers = [item.answer for item in batch]
        logprobs = row_sums(forward(answers).logprobs, answers)
        old_logprobs = row_sums(joined([answer.logprobs for answer in answers]), answers)
        return clipped_loss(logprobs, old_logprobs, joined([item.advantages for item in batch]), self.settings.clip)
