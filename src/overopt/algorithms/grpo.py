"""Group relative policy optimization (Shao et al., arXiv 2402.03300), with one action per answer token."""

from torch import Tensor

from overopt.algorithms.online import Algorithm, Batch, Losses, Rollout
from overopt.algorithms.ppo import clipped_loss
from overopt.algorithms.settings import GroupSettings


class Grpo(Algorithm[GroupSettings]):
    has_kl_in_reward = False

    def advantages(self, rollout: Rollout) -> Tensor:
        """Each reward in standard deviations of its group."""
        groups = rollout.rewards.view(-1, rollout.group_size)
        return ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten()

    def policy_loss(self, batch: Batch) -> Losses:
        """Equation 3 of the paper, negated, without its KL term."""
        return clipped_loss(batch.logprobs, batch.old_logprobs, batch.advantages, batch.clip)

    def other_loss(self, batch: Batch) -> Losses | None:
        """The KL term, by equation 4."""
        if not batch.kl_coef:  # far from the reference the estimate can overflow, and 0 × infinity is no number
            return None
        assert batch.reference_logprobs is not None
        log_ratios = batch.reference_logprobs - batch.logprobs
        return batch.kl_coef * (log_ratios.exp() - log_ratios - 1)

    def diagnostics(self, rollout: Rollout) -> dict[str, float]:
        groups = rollout.rewards.view(-1, rollout.group_size)
        return {"tied_groups": float((groups.amax(1) == groups.amin(1)).double().mean())}
