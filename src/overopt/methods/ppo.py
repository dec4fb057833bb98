"""Proximal policy optimization (Schulman et al., arXiv 1707.06347), with one action per answer token."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from overopt.methods.rollouts import Environment
from overopt.methods.settings import Ppo
from overopt.models.policy import Masked, Policy, Prediction, joined, per_token
from overopt.models.sampling import Answer
from overopt.training.loop import Diagnostics, Learner, Loss, Objective, shuffled_batches
from overopt.training.settings import Trainer


class ActorCritic(nn.Module):
    """The value head reads detached states, so that only the policy gradient moves the policy."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        output_layer = policy.model.get_output_embeddings()
        self.value_head = nn.Linear(output_layer.in_features, 1, device=output_layer.weight.device)
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)

    def forward(self, rows: Sequence[Masked]) -> tuple[Prediction, Tensor]:
        prediction = self.policy(rows)
        return prediction, self.values(prediction.states)

    def values(self, states: Tensor) -> Tensor:
        # The size of states differs widely between models. Normalized, one value_lr suits them all.
        return self.value_head(nn.functional.layer_norm(states.detach(), states.shape[-1:])).squeeze(-1)


class Experience(NamedTuple):
    answer: Answer
    advantages: np.ndarray  # [answer tokens]
    returns: np.ndarray  # [answer tokens]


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


def clipped_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float) -> Loss:
    """Equation 7 of the paper, negated. All tensors are [tokens]."""
    log_ratios = logprobs - old_logprobs
    ratios = log_ratios.exp()
    surrogate = torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)
    diagnostics = {
        "clip_fraction": ((ratios - 1).abs() > clip).sum(),
        "approx_kl": (ratios - 1 - log_ratios).sum(),
    }
    return Loss(-surrogate.sum(), diagnostics)


def explained_variance(values: np.ndarray, returns: np.ndarray) -> float:
    return float(1 - np.var(returns - values) / np.var(returns)) if np.var(returns) > 0 else 0.0


class PpoOptimizer:
    def __init__(self, policy: Policy, environment: Environment, settings: Ppo, trainer: Trainer) -> None:
        self._environment, self._settings = environment, settings
        self._batch_tokens = trainer.micro_batch_tokens
        model = ActorCritic(policy)
        groups = [
            {"params": list(policy.parameters()), "lr": settings.lr},
            {"params": list(model.value_head.parameters()), "lr": settings.value_lr},
        ]
        self._learner = Learner(model, groups, settings.max_grad_norm, trainer)
        self._objective = Objective(
            self._loss, count=lambda item: len(item.answer.answer_ids), size=lambda item: len(item.answer.ids)
        )

    @contextmanager
    def policy(self) -> Iterator[Policy]:
        with self._learner.engine.whole() as model:
            yield model.policy

    def step(self, step: int) -> Diagnostics:
        experiences, diagnostics = self._collect(step)
        seed, settings = self._environment.seed, self._settings
        lr_factor = min(1, step / max(1, settings.warmup_steps))
        updates = [
            self._learner.update(self._objective, batch, lr_factor)
            for epoch in range(settings.epochs)
            for batch in shuffled_batches(experiences, settings.batch_size, seed, "ppo", step, epoch)
        ]
        return diagnostics | {name: float(np.mean([update[name] for update in updates])) for name in updates[0]}

    def _collect(self, step: int) -> tuple[list[Experience], Diagnostics]:
        settings, reference = self._settings, self._environment.reference
        with self._learner.engine.whole() as model:
            answers, scores = self._environment.roll_out(model.policy, step, settings.rollouts)
            values = per_token(lambda rows: model.values(model.policy.states(rows)), answers, self._batch_tokens)
        initial = per_token(lambda rows: reference(rows).logprobs, answers, self._batch_tokens)
        log_ratios = [answer.logprobs - logprobs for answer, logprobs in zip(answers, initial, strict=True)]

        rewards = [token_rewards(*parts, settings.kl_coef) for parts in zip(scores, log_ratios, strict=True)]
        advantages = [
            generalized_advantages(*parts, settings.gamma, settings.gae_lambda)
            for parts in zip(rewards, values, strict=True)
        ]
        returns = [advantage + value for advantage, value in zip(advantages, values, strict=True)]
        pooled = np.concatenate(advantages)
        whitened = [(advantage - pooled.mean()) / (pooled.std() + 1e-8) for advantage in advantages]

        diagnostics = {
            "reward": float(scores.mean()),
            "sampled_kl": float(np.mean([ratios.sum() for ratios in log_ratios])),
            "length": len(pooled) / len(answers),
            "explained_variance": explained_variance(np.concatenate(values), np.concatenate(returns)),
        }
        return list(map(Experience, answers, whitened, returns)), diagnostics

    def _loss(self, forward: Callable[[list[Answer]], tuple[Prediction, Tensor]], batch: list[Experience]) -> Loss:
        prediction, values = forward([item.answer for item in batch])
        old_logprobs = joined([item.answer.logprobs for item in batch])
        advantages, returns = (
            joined([item.advantages for item in batch]),
            joined([item.returns for item in batch]),
        )
        policy_loss = clipped_loss(prediction.logprobs, old_logprobs, advantages, self._settings.clip)
        value_loss = (values - returns).square().sum() / 2
        distributions = prediction.distributions.detach()
        entropy = -distributions.exp().mul_(distributions).sum()
        diagnostics = {"policy_loss": policy_loss.total, "value_loss": value_loss, "entropy": entropy}
        return Loss(policy_loss.total + value_loss, diagnostics | policy_loss.diagnostics)
