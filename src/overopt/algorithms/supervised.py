"""The losses of training on fixed examples: fine-tuning a policy, and fitting a reward model to pairs."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.nn.functional import logsigmoid

from overopt.models.policy import Prediction
from overopt.text.encoder import Encoded
from overopt.training.learner import Loss, Objective

Pair = Sequence[Encoded]  # chosen, rejected


def _loss(forward: Callable[[list[Encoded]], Prediction], rows: list[Encoded]) -> Loss:
    return Loss(-forward(rows).logprobs.sum(), {})


OBJECTIVE = Objective(_loss, count=lambda row: sum(row.loss_mask), rows=lambda row: [row])


def bradley_terry_loss(chosen: Tensor, rejected: Tensor, score_l2: float) -> Loss:
    margins = chosen - rejected
    penalty = score_l2 * (chosen.square() + rejected.square()) / 2
    return Loss((penalty - logsigmoid(margins)).sum(), {"accuracy": (margins > 0).sum(), "margin": margins.sum()})


def objective(score_l2: float) -> Objective[Pair]:
    def loss(forward: Callable[[list[Encoded]], Tensor], pairs: list[Pair]) -> Loss:
        chosen, rejected = forward([side for pair in pairs for side in pair]).view(-1, 2).unbind(1)
        return bradley_terry_loss(chosen, rejected, score_l2)

    return Objective(loss, count=lambda _: 1, rows=lambda pair: pair)
