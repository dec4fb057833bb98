"""The one update step. It alone knows of micro-batches and ranks, and neither changes the gradient."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from overopt.base import ranks
from overopt.base.console import count_tokens, timed
from overopt.base.errors import NotFinite
from overopt.base.halving import TOKENS, halved, in_passes, within_memory
from overopt.models.batches import in_batches
from overopt.models.packing import Masked, plan_batches
from overopt.models.policy import Policy
from overopt.models.reward_model import RewardModel
from overopt.training.engine import Engine, Groups, Model, PlainEngine, parameters_of
from overopt.training.settings import Supervised, Trainer
from overopt.training.weights import penalize

Example = TypeVar("Example")
Diagnostics = dict[str, float]


class Loss(NamedTuple):
    """Sums, not means: only the whole batch knows what to divide by."""

    total: Tensor
    diagnostics: dict[str, Tensor]

    def sums(self, weight: float = 1) -> Diagnostics:
        return {name: weight * value.item() for name, value in ({"loss": self.total} | self.diagnostics).items()}


@dataclass(frozen=True)
class Objective(Generic[Example]):
    loss: Callable[[Callable[[Any], Any], list[Example]], Loss]  # given the model's forward and some examples
    count: Callable[[Example], int]  # an example's part in the divisor: its answer tokens, or 1
    rows: Callable[[Example], Sequence[Masked]]  # what the model reads of it, all to one prompt
    outside: Sequence[Tensor] = ()  # parameters of the loss that aren't the model's


class Learner(Generic[Model]):
    def __init__(
        self, model: Model, groups: Groups, max_grad_norm: float, trainer: Trainer, gradient_penalty: float = 0
    ) -> None:
        """Of the parameters in `groups`, those that require a gradient are trained."""
        groups = [group | {"params": [own for own in group["params"] if own.requires_grad]} for group in groups]
        self._tokens, self._gradient_penalty = trainer.micro_batch_tokens, gradient_penalty
        names: dict[Tensor, str] = {own: name for name, own in model.named_parameters()}
        self._trained_names = [names[own] for own in parameters_of(groups)]
        self._readers = [part.model for part in model.modules() if isinstance(part, Policy | RewardModel)]
        self.engine: Engine[Model]
        if isinstance(trainer.zero_stage, int):
            from overopt.training.zero import ZeroEngine

            self.engine = ZeroEngine(model, groups, max_grad_norm, trainer)
        else:
            self.engine = PlainEngine(model, groups, max_grad_norm)

    @timed("update")
    def update(self, objective: Objective[Example], batch: Sequence[Example], lr_factor: float = 1) -> Diagnostics:
        """One optimizer step on the mean loss of a global batch, which every rank passes in whole."""
        count = sum(map(objective.count, batch))
        count_tokens(sum(len(row.ids) for example in batch for row in objective.rows(example)))
        if self._gradient_penalty:
            sums, norm = self._penalized_backward(objective, batch, count)
        else:
            sums, norm = self._backward(objective, batch, count), None
        parts = ranks.gather(sums)
        diagnostics = {name: sum(part[name] for part in parts) / count for name in max(parts, key=len)}
        if not all(map(math.isfinite, diagnostics.values())):
            raise NotFinite("the loss")
        diagnostics["grad_norm"] = self.engine.step(lr_factor)
        if not 0 <= diagnostics["grad_norm"] < math.inf:  # DeepSpeed reports an overflow as -1
            raise NotFinite("the gradient")
        if norm is not None:
            diagnostics |= {"grad_norm": norm, "penalized_grad_norm": diagnostics["grad_norm"]}
        return diagnostics

    def trained(self, whole: Model) -> list[Tensor]:
        """The parameters that are trained, as the engine's `whole` model has them."""
        return list(map(whole.get_parameter, self._trained_names))

    def read(
        self, measure: Callable[[list[Any]], dict[str, Tensor]], batch: Sequence[Sequence[Masked]]
    ) -> list[dict[str, np.ndarray]]:
        """For each row of each example, its part of whatever `measure` gives per answer token. No gradients.

        The micro-batches are those of an update on this batch. In bf16 a row's log-probabilities depend on the shape
        of its pass, so only then do equal weights give numbers equal to the update's.
        """

        @torch.no_grad()
        def measured(examples: list[Sequence[Masked]]) -> list[list[dict[str, np.ndarray]]]:
            rows = [row for example in examples for row in example]
            ends = np.cumsum([sum(row.loss_mask) for row in rows])[:-1]
            parts = {name: np.split(values.float().cpu().numpy(), ends) for name, values in measure(rows).items()}
            by_row = ({name: values[index] for name, values in parts.items()} for index in range(len(rows)))
            return [list(islice(by_row, len(example))) for example in examples]

        def of_share(share: Sequence[Sequence[Masked]]) -> list[list[dict[str, np.ndarray]]]:
            return in_passes(self._tokens, lambda tokens: in_batches(measured, share, self._plan(share, tokens)))

        found = ranks.divided(of_share, batch)
        return [row for example in found for row in example]

    def _backward(self, objective: Objective[Example], batch: Sequence[Example], count: int) -> Counter[str]:
        """Returns this rank's sums."""

        def add_up(tokens: int) -> Counter[str]:
            sums: Counter[str] = Counter()
            for examples, weight in self._micro_batches(objective, batch, tokens):
                loss = objective.loss(self.engine.forward, examples)
                self.engine.backward(loss.total * (weight / count))
                sums.update(loss.sums(weight))
            return sums

        def afresh(tokens: int) -> Counter[str]:
            self.engine.drop_gradient()
            for parameter in objective.outside:
                parameter.grad = None
            return add_up(tokens)

        if self.engine.can_start_again:
            return within_memory(TOKENS, self._tokens, afresh)
        return add_up(min(ranks.gather(halved(TOKENS, self._tokens))))

    def _penalized_backward(
        self, objective: Objective[Example], batch: Sequence[Example], count: int
    ) -> tuple[Counter[str], float]:
        """Also returns the plain norm. The penalty needs whole gradients, so the engine gets only its result."""
        share = ranks.shares(batch)[ranks.index()]

        def of_share(parameters: list[Tensor], tokens: int) -> tuple[list[Tensor], Counter[str]]:
            gradient, sums = list(map(torch.zeros_like, parameters)), Counter[str]()
            for indices in self._plan(list(map(objective.rows, share)), tokens):
                loss = objective.loss(model, [share[index] for index in indices])
                parts = torch.autograd.grad(loss.total / count, parameters, materialize_grads=True)
                for total, part in zip(gradient, parts, strict=True):
                    total += part
                sums.update(loss.sums())
            return gradient, sums

        def of_batch(parameters: list[Tensor]) -> tuple[list[Tensor], Counter[str]]:
            found = within_memory(TOKENS, self._tokens, partial(of_share, parameters))
            ranks.add_up(found[0])
            return found

        with self.engine.whole() as model:
            trained = [own.requires_grad_() for own in self.trained(model)]
            gradient, sums = of_batch([*trained, *objective.outside])
            for own in reversed(objective.outside):
                own.grad = gradient.pop()
            exempt = _vocabulary_parameters(model)
            is_penalized = [own not in exempt for own in trained]
            norm = penalize(gradient, lambda: of_batch(trained)[0], trained, is_penalized, self._gradient_penalty)
        self.engine.set_gradient(gradient)
        return sums, norm

    def _plan(self, examples: Sequence[Sequence[Masked]], tokens: int) -> list[list[int]]:
        return plan_batches([[row.ids for row in rows] for rows in examples], tokens, *self._readers)

    def _micro_batches(
        self, objective: Objective[Example], batch: Sequence[Example], tokens: int
    ) -> Iterator[tuple[list[Example], float]]:
        """This rank's part, topped up with weightless passes: ZeRO needs as many on every rank."""
        shares = ranks.shares(batch)
        plans = [self._plan(list(map(objective.rows, share)), tokens) for share in shares]
        share, plan = shares[ranks.index()], plans[ranks.index()]
        for indices in plan:
            yield [share[index] for index in indices], 1.0
        for _ in range(max(map(len, plans)) - len(plan)):
            yield [batch[0]], 0.0


def _vocabulary_parameters(whole: Any) -> set[Tensor]:
    """The parameters of the embeddings and of the output layer, which the gradient penalty leaves out."""
    layers = (whole.model.get_input_embeddings(), whole.model.get_output_embeddings())
    return {own for layer in layers if layer is not None for own in layer.parameters()}


def learner_for(model: Model, settings: Supervised, trainer: Trainer) -> Learner[Model]:
    group = {"params": list(model.parameters()), "lr": settings.lr, "weight_decay": settings.weight_decay}
    return Learner(model, [group], settings.max_grad_norm, trainer)
