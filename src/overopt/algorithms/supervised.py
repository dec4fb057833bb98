"""The losses of training on fixed examples: fine-tuning, a reward model's pairs, and the direct methods."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.functional import logsigmoid

from overopt.base.errors import UserError
from overopt.losses import Pairs
from overopt.models.policy import Policy, Prediction, joined, row_sums, token_logprobs
from overopt.text.encoder import Encoded
from overopt.training.learner import Loss, Objective

Pair = Sequence[Encoded]  # chosen, rejected


def _fine_tuning_loss(forward: Callable[[list[Encoded]], Prediction], rows: list[Encoded]) -> Loss:
    return Loss(-forward(rows).logprobs.sum(), {})


FINE_TUNING = Objective(_fine_tuning_loss, count=lambda row: sum(row.loss_mask), rows=lambda row: [row])


class WeightedPair(NamedTuple):
    sides: Pair
    weight: float


def bradley_terry_loss(chosen: Tensor, rejected: Tensor, score_l2: float, weights: Tensor | float = 1) -> Loss:
    margins = chosen - rejected
    penalty = score_l2 * (chosen.square() + rejected.square()) / 2
    losses = penalty - weights * logsigmoid(margins)
    return Loss(losses.sum(), {"accuracy": (margins > 0).sum(), "margin": margins.sum()})


def bradley_terry(score_l2: float) -> Objective[WeightedPair]:
    def loss(forward: Callable[[list[Encoded]], Tensor], pairs: list[WeightedPair]) -> Loss:
        chosen, rejected = forward([side for pair in pairs for side in pair.sides]).view(-1, 2).unbind(1)
        weights = chosen.new_tensor([pair.weight for pair in pairs])
        return bradley_terry_loss(chosen, rejected, score_l2, weights)

    return Objective(loss, count=lambda _: 1, rows=lambda pair: pair.sides)


class Comparison(NamedTuple):
    sides: Pair
    reference_logprobs: np.ndarray  # [2], of the two answers


def answer_logprobs(policy: Policy, pairs: Sequence[Pair], batch_tokens: int) -> np.ndarray:
    """[pair, 2]"""
    tokens = token_logprobs(policy, [side for pair in pairs for side in pair], batch_tokens)
    return np.reshape([row.sum() for row in tokens], (-1, 2))


def direct_objective(pair_loss: Callable[[Pairs], Tensor], beta: float) -> Objective[Comparison]:
    def loss(forward: Callable[[list[Encoded]], Prediction], batch: list[Comparison]) -> Loss:
        rows = [side for item in batch for side in item.sides]
        logprobs = row_sums(forward(rows).logprobs, rows)
        reference = joined([item.reference_logprobs for item in batch])
        lengths = logprobs.new_tensor([sum(row.loss_mask) for row in rows])
        sides = [side for both in (logprobs, reference, lengths) for side in both.view(-1, 2).unbind(1)]
        pairs = Pairs(*sides, beta=beta)  # type: ignore[arg-type, misc]
        chosen, rejected = pairs.chosen_log_ratios.detach(), pairs.rejected_log_ratios.detach()
        losses = pair_loss(pairs)
        if not isinstance(losses, Tensor) or losses.shape != chosen.shape or not losses.requires_grad:
            raise UserError("method.loss must return a tensor with one loss per pair.")
        rewards = {"chosen_reward": beta * chosen.sum(), "rejected_reward": beta * rejected.sum()}
        return Loss(losses.sum(), rewards | {"accuracy": (chosen > rejected).sum()})

    return Objective(loss, count=lambda _: 1, rows=lambda item: item.sides)
