"""Proximal policy optimization (Schulman et al., arXiv 1707.06347), with one action per answer token.

In the order of a step: the critic's values, a reward per token, advantages, the clipped loss and the critic's loss.
`online.py` describes the two records that come in, and `experiment/online.py` is the step that fills them.
"""

import torch
from torch import Tensor, nn

from overopt.algorithms.online import Algorithm, Batch, Losses, Rollout
from overopt.algorithms.settings import PpoSettings

_BASE_WIDTH = 128  # the hidden size at which the critic's weights learn at `value_lr` itself


class Critic(nn.Module):
    """A linear head on the policy's detached states, so its error has no part in the policy's gradient or its clip."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(1))

    def forward(self, states: Tensor) -> Tensor:
        # The size of states differs widely between models, hence the norm.
        return nn.functional.layer_norm(states.detach().float(), states.shape[-1:]) @ self.weight + self.bias


def token_rewards(rollout: Rollout) -> Tensor:
    """Every token pays for its log(policy / reference), and the last one earns the proxy's score."""
    rewards = -rollout.kl_penalties
    rewards[torch.arange(len(rewards)), rollout.mask.sum(1) - 1] += rollout.scores
    return rewards


def generalized_advantages(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """GAE (arXiv 1506.02438, equation 16). Past an answer's last token, rewards and values are zero."""
    next_values = nn.functional.pad(values[:, 1:], (0, 1))
    advantages = rewards + gamma * next_values - values
    for position in reversed(range(advantages.shape[1] - 1)):
        advantages[:, position] += gamma * lam * advantages[:, position + 1]
    return advantages


def clipped_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float) -> Losses:
    """Equation 7 of the paper, negated, for each action."""
    log_ratios = logprobs - old_logprobs
    ratios = log_ratios.exp()
    surrogate = torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)
    return -surrogate, {"clip_fraction": (ratios - 1).abs() > clip, "approx_kl": ratios - 1 - log_ratios}


def explained_variance(values: Tensor, returns: Tensor) -> float:
    spread = returns.var(correction=0)
    return float(1 - (returns - values).var(correction=0) / spread) if spread > 0 else 0.0


class Ppo(Algorithm[PpoSettings]):
    def critic(self, width: int) -> tuple[nn.Module, list[dict[str, object]]]:
        critic, lr = Critic(width), self.settings.value_lr
        # Adam moves each weight by about its rate, and so a value by the rate times the width.
        weights = {"params": [critic.weight], "lr": lr * _BASE_WIDTH / width}
        return critic, [weights, {"params": [critic.bias], "lr": lr}]

    def advantages(self, rollout: Rollout) -> Tensor:
        """Whitened over all of the step's tokens."""
        advantages = self._estimated(rollout)
        pooled = advantages[rollout.mask]
        return (advantages - pooled.mean()) / (pooled.std(correction=0) + 1e-8)

    def returns(self, rollout: Rollout) -> Tensor:
        assert rollout.values is not None
        return self._estimated(rollout) + rollout.values

    def policy_loss(self, batch: Batch) -> Losses:
        return clipped_loss(batch.logprobs, batch.old_logprobs, batch.advantages, batch.clip)

    def other_loss(self, batch: Batch) -> Losses:
        assert batch.values is not None and batch.returns is not None
        errors = (batch.values - batch.returns).square() / 2
        return errors, {"value_loss": errors}

    def diagnostics(self, rollout: Rollout) -> dict[str, float]:
        assert rollout.values is not None
        values, returns = rollout.values[rollout.mask], self.returns(rollout)[rollout.mask]
        return {"explained_variance": explained_variance(values, returns)}

    def _estimated(self, rollout: Rollout) -> Tensor:
        assert rollout.values is not None
        gamma, lam = self.settings.gamma, self.settings.gae_lambda
        return generalized_advantages(token_rewards(rollout), rollout.values, gamma, lam)
