"""Direct methods: the policy learns from the labelled pairs, and β · log(policy / reference) is its reward."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from overopt.algorithms.settings import Direct
from overopt.algorithms.supervised import Pair
from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.base.seeds import cycled
from overopt.base.timing import timed
from overopt.functions import Function
from overopt.models.policy import Policy, Prediction, joined, row_sums, token_logprobs
from overopt.text.encoder import Encoded
from overopt.training.learner import Diagnostics, Learner, Loss, Objective
from overopt.training.settings import Trainer


class Comparison(NamedTuple):
    sides: Pair
    initial_logprobs: np.ndarray  # [2], of the two answers under the reference


def answer_logprobs(policy: Policy, pairs: Sequence[Pair], batch_tokens: int) -> np.ndarray:
    """[pair, 2]"""
    tokens = token_logprobs(policy, [side for pair in pairs for side in pair], batch_tokens)
    return np.reshape([row.sum() for row in tokens], (-1, 2))


def objective(function: Function, beta: float) -> Objective[Comparison]:
    pair_loss = function.caller()

    def loss(forward: Callable[[list[Encoded]], Prediction], batch: list[Comparison]) -> Loss:
        rows = [side for item in batch for side in item.sides]
        log_ratios = row_sums(forward(rows).logprobs, rows) - joined([item.initial_logprobs for item in batch])
        chosen, rejected = log_ratios.view(-1, 2).unbind(1)
        with function.blamed():
            losses = pair_loss(chosen=chosen, rejected=rejected, beta=beta)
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
        self._objective = objective(loss, settings.beta)
        groups = [{"params": list(policy.parameters()), "lr": settings.lr}]
        self._learner = Learner(policy, groups, settings.max_grad_norm, trainer)
        reference.shares_prompts &= policy.shares_prompts  # so that the two round alike
        first_pass = self._drawn(range(len(pairs)))
        self._first_steps = {index: draw // settings.batch_size + 1 for draw, index in enumerate(first_pass)}
        self._comparisons: dict[int, Comparison] = {}

    def step(self, step: int) -> Diagnostics:
        indices = self._batch(step)
        for first_step in sorted({self._first_steps[index] for index in indices if index not in self._comparisons}):
            self._compare(first_step)
        batch = [self._comparisons[index] for index in indices]
        diagnostics = self._learner.update(self._objective, batch, self._settings.lr_factor(step))
        return diagnostics | {"epoch": step * len(batch) / len(self._pairs)}

    def policy(self) -> AbstractContextManager[Policy]:
        return self._learner.engine.whole()

    def prepare(self) -> None:
        """Nothing: the reference reads a pair when training first meets it."""

    def state(self) -> Row:
        """Nothing beside the engine's files."""
        return {}

    def resume(self, state: Row) -> None:
        pass

    def save(self, folder: Path) -> None:
        self._learner.engine.save(folder)

    def load(self, folder: Path) -> None:
        self._learner.engine.load(folder)

    @timed("reference")
    def _compare(self, step: int) -> None:
        """The reference reads this step's batch as its update does, and each pair keeps its first reading."""
        indices = self._batch(step)
        pairs = [self._pairs[index] for index in indices]
        with self.policy():  # with LoRA, the reference shares its weights
            rows = self._learner.read(lambda sides: {"initial": self._reference(sides).logprobs}, pairs)
        sums = np.reshape([row["initial"].sum() for row in rows], (-1, 2))
        for index, pair, initial in zip(indices, pairs, sums, strict=True):
            if self._first_steps[index] == step:
                self._comparisons.setdefault(index, Comparison(pair, initial))

    def _batch(self, step: int) -> list[int]:
        size = self._settings.batch_size
        return self._drawn(range((step - 1) * size, step * size))

    def _drawn(self, draws: range) -> list[int]:
        return cycled(range(len(self._pairs)), draws, self._seed, "pairs")
