"""Proximal policy optimization (Schulman et al., arXiv 1707.06347), with one action per answer token."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from overopt.algorithms.online import Experience, OnlineOptimizer, Rollout, clipped_loss
from overopt.algorithms.rollouts import Environment
from overopt.algorithms.settings import Ppo
from overopt.generation.generator import Answer
from overopt.models.loading import device
from overopt.models.policy import Policy, Prediction, joined
from overopt.training.engine import SideOptimizer
from overopt.training.learner import Diagnostics, Loss
from overopt.training.settings import Trainer

_BASE_WIDTH = 128  # the hidden size at which the critic's weights learn at `value_lr` itself
_CRITIC_FILE = "critic.pt"


class Critic(nn.Module):
    """A linear head on the policy's detached states, in fp32 and whole on every rank.

    It has an optimizer of its own, outside the engine, so its error has no part in the policy's gradient or its clip.
    """

    def __init__(self, width: int, lr: float) -> None:
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.zeros(size, device=device())) for size in (width, 1))
        # Adam moves each weight by about its rate, and so a value by the rate times the width.
        self.optimizer = SideOptimizer(
            [{"params": [self.weight], "lr": lr * _BASE_WIDTH / width}, {"params": [self.bias], "lr": lr}]
        )

    def forward(self, states: Tensor) -> Tensor:
        # The size of states differs widely between models, hence the norm.
        return nn.functional.layer_norm(states.detach().float(), states.shape[-1:]) @ self.weight + self.bias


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
    def __init__(self, policy: Policy, environment: Environment, settings: Ppo, trainer: Trainer) -> None:
        self.critic = Critic(policy.model.get_output_embeddings().in_features, settings.value_lr)
        super().__init__(policy, environment, settings, trainer)

    def experiences(self, rollout: Rollout) -> tuple[list[Experience], Diagnostics]:
        values = rollout.values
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
        return list(map(Experience, rollout.answers, whitened, rollout.initial_logprobs, returns)), diagnostics

    def method_loss(self, prediction: Prediction, old_logprobs: Tensor, batch: list[Experience]) -> Loss:
        advantages, returns = joined([item.advantages for item in batch]), joined([item.returns for item in batch])
        policy_loss = clipped_loss(prediction.logprobs, old_logprobs, advantages, self.settings.clip)
        value_loss = (self.critic(prediction.states) - returns).square().sum() / 2
        diagnostics = {"policy_loss": policy_loss.total, "value_loss": value_loss}
        return Loss(policy_loss.total + value_loss, diagnostics | policy_loss.diagnostics)

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.critic.optimizer.save(folder / _CRITIC_FILE)

    def load(self, folder: Path) -> None:
        super().load(folder)
        self.critic.optimizer.load(folder / _CRITIC_FILE)

    def _update(self, batch: list[Experience], lr_factor: float, is_first: bool) -> Diagnostics:
        diagnostics = super()._update(batch, lr_factor, is_first)
        self.critic.optimizer.step(lr_factor)
        return diagnostics

    def _measure(self, policy: Policy, needs_logprobs: bool, answers: list[Answer]) -> dict[str, Tensor]:
        if not needs_logprobs:
            return {"values": self.critic(policy.states(answers))}
        prediction = policy(answers)
        return {"values": self.critic(prediction.states), "logprobs": prediction.logprobs}
