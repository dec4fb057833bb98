"""A step of a direct method: an update on labelled pairs. There is no reward model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from torch import Tensor

from overopt.algorithms.settings import Direct
from overopt.algorithms.supervised import Comparison, Pair, direct_objective
from overopt.base.console import timed
from overopt.base.files import Row
from overopt.base.seeds import cycled
from overopt.losses import Pairs
from overopt.models.policy import Policy
from overopt.training.learner import Diagnostics, Learner
from overopt.training.settings import Trainer


class DirectTraining:
    after = 0  # the step that it begins after

    def __init__(
        self,
        policy: Policy,
        reference: Policy,
        pairs: Sequence[Pair],
        loss: Callable[[Pairs], Tensor],
        settings: Direct,
        trainer: Trainer | None = None,
        seed: int = 0,
    ) -> None:
        self.settings, self._reference, self._pairs, self._seed = settings, reference, pairs, seed
        self._objective = direct_objective(loss, settings.beta)
        groups = [{"params": list(policy.parameters()), "lr": settings.lr}]
        self._learner = Learner(policy, groups, settings.max_grad_norm, trainer or Trainer())
        first_pass = self._drawn(range(len(pairs)))
        self._first_steps = {index: draw // settings.batch_size + 1 for draw, index in enumerate(first_pass)}
        self._comparisons: dict[int, Comparison] = {}

    def step(self, step: int) -> Diagnostics:
        indices = self._batch(step)
        for first_step in sorted({self._first_steps[index] for index in indices if index not in self._comparisons}):
            self._read_reference(first_step)
        batch = [self._comparisons[index] for index in indices]
        diagnostics = self._learner.update(self._objective, batch, self.settings.lr_factor(step))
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
    def _read_reference(self, step: int) -> None:
        """Keep the reference's log-probabilities of the pairs that this step is the first to meet.

        The reference reads the step's whole batch, as its update does, so that the two round alike.
        """
        indices = self._batch(step)
        pairs = [self._pairs[index] for index in indices]
        with self.policy():  # with LoRA, the reference shares its weights
            rows = self._learner.read(lambda sides: {"initial": self._reference(sides).logprobs}, pairs)
        sums = np.reshape([row["initial"].sum() for row in rows], (-1, 2))
        for index, pair, initial in zip(indices, pairs, sums, strict=True):
            if self._first_steps[index] == step:
                self._comparisons.setdefault(index, Comparison(pair, initial))

    def _batch(self, step: int) -> list[int]:
        size = self.settings.batch_size
        return self._drawn(range((step - 1) * size, step * size))

    def _drawn(self, draws: range) -> list[int]:
        return cycled(range(len(self._pairs)), draws, self._seed, "pairs")
