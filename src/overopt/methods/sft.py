"""Supervised fine-tuning: cross-entropy on the tokens that the loss mask covers."""

from collections.abc import Callable

from overopt.models.policy import Prediction
from overopt.text.encoder import Encoded
from overopt.training.loop import Loss, Objective


def _loss(forward: Callable[[list[Encoded]], Prediction], rows: list[Encoded]) -> Loss:
    return Loss(-forward(rows).logprobs.sum(), {})


OBJECTIVE = Objective(_loss, count=lambda row: sum(row.loss_mask), rows=lambda row: [row])
