"""REINFORCE with a leave-one-out baseline (Ahmadian et al., arXiv 2402.14740): a whole answer is one action."""

from torch import Tensor

from overopt.algorithms.online import Algorithm, Batch, Losses, Rollout
from overopt.algorithms.ppo import clipped_loss
from overopt.algorithms.settings import GroupSettings
from overopt.base.errors import UserError


class Rloo(Algorithm[GroupSettings]):
    def advantages(self, rollout: Rollout) -> Tensor:
        """Each reward less the mean of the others in its group."""
        groups = rollout.rewards.view(-1, rollout.group_size)
        return (groups - (groups.sum(1, keepdim=True) - groups) / (rollout.group_size - 1)).flatten()

    def policy_loss(self, batch: Batch) -> Losses:
        """On the policy that sampled, every ratio is 1 and this has REINFORCE's gradient."""
        advantages = batch.advantages[:, 0]
        if (batch.advantages != advantages[:, None])[batch.mask].any():
            raise UserError(
                "method.advantages: RLOO's loss takes one advantage per answer, and these differ from token to token. "
                "Return a tensor of [answers], or choose method=grpo."
            )
        return clipped_loss(batch.logprobs.sum(1), batch.old_logprobs.sum(1), advantages, batch.clip)
