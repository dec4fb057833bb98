"""Losses of the direct methods. Each takes the log(policy / reference) of the two answers, and gives one per pair."""

from torch import Tensor
from torch.nn.functional import logsigmoid


def dpo(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Rafailov et al., arXiv 2305.18290."""
    return -logsigmoid(beta * (chosen - rejected))


def ipo(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Azar et al., arXiv 2310.12036."""
    return (chosen - rejected - 1 / (2 * beta)).square()


def slic(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """The hinge of Zhao et al., arXiv 2305.10425, on log-ratios."""
    return (1 - beta * (chosen - rejected)).relu()
