"""Proximal policy optimization (Schulman et al., arXiv 1707.06347), with one action per answer token."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn

from overopt.methods.online import Experience, OnlineOptimizer, Rollout, clipped_loss
from overopt.methods.settings import Ppo
from overopt.models.policy import Policy, Prediction, joined, per_token
from overopt.models.sampling import Answer
from overopt.models.shared_prompts import Masked
from overopt.timing import timed
from overopt.training.loop import Diagnostics, Loss


class ActorCritic(nn.Module):
    """The value head reads detached states, so that only the policy gradient moves the policy."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        output_layer = policy.model.get_output_embeddings()
        self.value_head = nn.Linear(
            output_layer.in_features, 1, device=output_layer.weight.device, dtype=output_layer.weight.dtype
        )
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)

    def forward(self, rows: Sequence[Masked]) -> tuple[Prediction, Tensor]:
        prediction = self.policy(rows)
        return prediction, self.values(prediction.states)

    def values(self, states: Tensor) -> Tensor:
        # The size of states differs widely between models. Normalized, one value_lr suits them all.
        return self.value_head(nn.functional.layer_norm(states.detach(), states.shape[-1:])).squeeze(-1).float()


def token_rewards(score: float, log_ratios: np.ndarray, kl_coef: float) -> np.ndarray:
    """Every token pays for its log(policy / reference), and the last one earns the proxy's score."""
    rewards = -kl_coef * log_ratios.astype(float)
    rewards[-1] += score
    return rewards


def generalized_advantages(rewards: np.ndarray, values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    """GAE (arXiv 1506.02438, equation 16). Nothing follows an answer's last token, so that value is zero."""
    advantages = rewards + gamma * np.append(values[1:], 0.0) - values
    for position in reversed(range(len(advantages) - 1)):
        advantages[position] += gamma * lam * advantages[position + 1]
    return advantages


def explained_variance(values: np.ndarray, returns: np.ndarray) -> float:
    return float(1 - np.var(returns - values) / np.var(returns)) if np.var(returns) > 0 else 0.0


class PpoOptimizer(OnlineOptimizer[Ppo]):
    def experiences(self, rollout: Rollout) -> tuple[list[Experience], Diagnostics]:
        with self._learner.engine.whole() as model, timed("update"):
            values = per_token(
                lambda rows: model.values(model.policy.states(rows)),
                rollout.answers,
                self._batch_tokens,
                model.policy.shares_prompts,
            )
        rewards = [
            token_rewards(*parts, self.kl_coef) for parts in zip(rollout.rewards, rollout.log_ratios, strict=True)
        ]
        advantages = [
            generalized_advantages(*parts, self.settings.gamma, self.settings.gae_lambda)
            for parts in zip(rewards, values, strict=True)
        ]
        returns = [advantage + value for advantage, value in zip(advantages, values, strict=True)]
        pooled = np.concatenate(advantages)
        whitened = [(advantage - pooled.mean()) / (pooled.std() + 1e-8) for advantage in advantages]
        diagnostics = {"explained_variance": explained_variance(np.concatenate(values), np.concatenate(returns))}
        return list(map(Experience, rollout.answers, whitened, returns)), diagnostics

    def loss(self, forward: Callable[[list[Answer]], tuple[Prediction, Tensor]], batch: list[Experience]) -> Loss:
        answers, advantages, returns = zip(*batch, strict=True)
        prediction, values = forward(list(answers))
        old_logprobs = joined([answer.logprobs for answer in answers])
        policy_loss = clipped_loss(prediction.logprobs, old_logprobs, joined(advantages), self.settings.clip)
        value_loss = (values - joined(returns)).square().sum() / 2
        diagnostics = {"policy_loss": policy_loss.total, "value_loss": value_loss}
        return Loss(policy_loss.total + value_loss, diagnostics | policy_loss.diagnostics)

    @contextmanager
    def policy(self) -> Iterator[Policy]:
        with self._learner.engine.whole() as model:
            yield model.policy

    def _trainable(self, policy: Policy) -> tuple[ActorCritic, list[dict[str, Any]]]:
        model, (_, groups) = ActorCritic(policy), super()._trainable(policy)
        return model, [*groups, {"params": list(model.value_head.parameters()), "lr": self.settings.value_lr}]
