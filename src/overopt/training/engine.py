"""What an update needs of its executor, and the plain PyTorch executor."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)
Whole = TypeVar("Whole", bound=nn.Module, covariant=True)


class Engine(Protocol[Whole]):
    def forward(self, rows: Any) -> Any: ...

    def backward(self, loss: Tensor) -> None:
        """Add to the gradient, which is summed over calls and over ranks."""

    def step(self, lr_factor: float) -> float:
        """Clip, step at this share of each learning rate, and return the gradient's norm before clipping."""

    def whole(self) -> AbstractContextManager[Whole]:
        """The model with all of its weights on this rank, to sample from, score with or save."""


class PlainEngine(Generic[Model]):
    def __init__(self, model: Model, optimizer: torch.optim.Optimizer, max_grad_norm: float) -> None:
        self._model, self._optimizer, self._max_grad_norm = model, optimizer, max_grad_norm

    def forward(self, rows: Any) -> Any:
        return self._model(rows)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, lr_factor: float) -> float:
        norm = nn.utils.clip_grad_norm_(self._model.parameters(), self._max_grad_norm)
        scale_lr(self._optimizer, lr_factor)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return float(norm)

    @contextmanager
    def whole(self) -> Iterator[Model]:
        yield self._model


def scale_lr(optimizer: Any, factor: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("peak_lr", group["lr"]) * factor
