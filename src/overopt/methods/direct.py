"""Direct methods: the policy learns from the labelled pairs, and β · log(policy / reference) is its reward."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from overopt.errors import UserError
from overopt.files import Row
from overopt.functions import Function
from overopt.methods.bradley_terry import Pair
from overopt.methods.settings import Direct
from overopt.models.policy import Policy, Prediction, joined, row_sums, token_logprobs
from overopt.text.encoder import Encoded
from overopt.timing import timed
from overopt.training.loop import Diagnostics, Learner, Loss, Objective, cycled
from overopt.training.settings import Trainer


class Comparison(NamedTuple):
    sides: Pair
    initial_logprobs: np.ndarray  # [2], of the two answers under the reference


def answer_logprobs(policy: Policy, pairs: Sequence[Pair], batch_tokens: int) -> np.ndarray:
    """[pair, 2]"""
    tokens = token_logprobs(policy, [side for pair in pairs for side in pair], batch_tokens)
    return np.reshape([row.sum() for row in tokens], (-1, 2))


def objective(function: Function, beta: float) -> Objective[Comparison]:
    pair_loss = function.load()

    def loss(forward: Callable[[list[Encoded]], Prediction], batch: list[Comparison]) -> Loss:
        rows = [side for item in batch for side in item.sides]
        log_ratios = row_sums(forward(rows).logprobs, rows) - joined([item.initial_logprobs for item in batch])
        chosen, rejected = log_ratios.view(-1, 2).unbind(1)
        with function.blamed():
            losses = pair_loss(chosen, rejected, beta)
        if not isinstance(losses, Tensor) or losses.shape != chosen.shape or not losses.requires_grad:
            raise UserError(f"{function.setting}: {function.target} must return a tensor with one loss per pair.")
        rewards = {"chosen_reward": beta * chosen.sum(), "rejected_reward": beta * rejected.sum()}
        return Loss(losses.sum(), rewards | {"accuracy": (chosen > rejected).sum()})

    return Objective(loss, count=lambda _: 1, rows=lambda item: item.sides)


class DirectOptimizer:
    def __init__(
        self,
        policy: Policy,
        reference: Policy,
        pairs: Sequence[Pair],
        loss: Function,
        settings: Direct,
        seed: int,
        trainer: Trainer,
    ) -> None:
        self._reference, self._pairs, self._settings, self._seed = reference, pairs, settings, seed
        self._batch_tokens, self._objective = trainer.micro_batch_tokens, objective(loss, settings.beta)
        groups = [{"params": list(policy.parameters()), "lr": settings.lr}]
        self._learner = Learner(policy, groups, settings.max_grad_norm, trainer)
        self.engine = self._learner.engine

    def policy(self) -> AbstractContextManager[Policy]:
        return self.engine.whole()

    def state(self) -> Row:
        """Nothing beside the engine's."""
        return {}

    def resume(self, state: Row) -> None:
        pass

    def step(self, step: int) -> Diagnostics:
        size = self._settings.batch_size
        batch = [self._comparisons[index] for index in self._drawn(range((step - 1) * size, step * size))]
        diagnostics = self._learner.update(self._objective, batch, self._settings.lr_factor(step))
        return diagnostics | {"epoch": step * size / len(self._pairs)}

    @cached_property
    def _comparisons(self) -> dict[int, Comparison]:
        """The reference reads each pair that training will see, once."""
        indices = self._drawn(range(min(len(self._pairs), self._settings.steps * self._settings.batch_size)))
        pairs = [self._pairs[index] for index in indices]
        with self.policy(), timed("reference"):  # with LoRA, the reference shares its weights
            initial = answer_logprobs(self._reference, pairs, self._batch_tokens)
        return dict(zip(indices, map(Comparison, pairs, initial), strict=True))

    def _drawn(self, draws: range) -> list[int]:
        return cycled(range(len(self._pairs)), draws, self._seed, "pairs")
