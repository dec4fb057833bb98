"""Swapping a model's weights temporarily, and the gradient penalty, which takes a gradient at shifted weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor
from torch.nn.utils import get_total_norm

MOST_NORM = 10.0  # of each gradient, as in the authors' code
# The step's length, as a share of the matrices' norm. fp32 can still hold it, and it suits a sharp loss.
SHARE = 1e-6


@contextmanager
def replaced(parameters: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
    """The parameters point to `values` meanwhile. Then each has its own memory again, as DeepSpeed and graphs need."""
    own = [parameter.data for parameter in parameters]
    try:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.data = value
        yield
    finally:
        for parameter, data in zip(parameters, own, strict=True):
            parameter.data = data


def penalize(
    first: list[Tensor],
    gradient: Callable[[], list[Tensor]],
    parameters: Sequence[Tensor],
    is_penalized: Sequence[bool],
    strength: float,
    share: float = SHARE,
) -> float:
    """Turns `first`, the gradient of a loss L, into that of L + strength / 2 · ‖∇L‖² (arXiv 2602.18037).

    That adds strength · H∇L, which is how `gradient` changes after a short step along itself. Both gradients are first
    clipped. Returns the norm of `first` as it was given.
    """
    chosen = [index for index, is_so in enumerate(is_penalized) if is_so]
    norm = _clip(first)
    matrices = [parameters[index].detach() for index in chosen if parameters[index].ndim > 1]  # biases can be huge
    lengths = [float(get_total_norm(each)) for each in (matrices, [first[index] for index in chosen])]
    shift = share * lengths[0] / lengths[1] if all(lengths) else 1
    shifted = [parameters[index].detach() + shift * first[index] for index in chosen]
    with replaced([parameters[index] for index in chosen], shifted):
        _clip(second := gradient())
    for index in chosen:
        first[index].add_(second[index] - first[index], alpha=strength / shift)
    return norm


def _clip(gradient: list[Tensor]) -> float:
    norm = float(get_total_norm(gradient))
    if norm > MOST_NORM:
        for part in gradient:
            part.mul_(MOST_NORM / norm)
    return norm
