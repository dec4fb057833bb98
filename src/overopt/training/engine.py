"""What an update needs of its executor, and the plain PyTorch executor."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from overopt.base import ranks
from overopt.training.state import MOMENTS, Trained, is_whole, read_whole, write_whole

Model = TypeVar("Model", bound=nn.Module)
Whole = TypeVar("Whole", bound=nn.Module, covariant=True)
Groups = list[dict[str, Any]]  # AdamW's parameter groups

_STATE = "engine.pt"  # in format 1


class Engine(Protocol[Whole]):
    can_start_again: bool  # a rank can't take back the gradients that it has sent to the others

    def forward(self, rows: Any) -> Any: ...

    def backward(self, loss: Tensor) -> None:
        """Add to the gradient, which is summed over calls and over ranks.

        A tensor outside the engine gets a gradient of its own on each rank, whose mean is that sum.
        """

    def drop_gradient(self) -> None:
        """Only if it `can_start_again`."""

    def set_gradient(self, gradient: Sequence[Tensor]) -> None:
        """In place of `backward`: the whole gradient of each trained parameter, the same on all ranks."""

    def step(self, lr_factor: float) -> float:
        """Clip, step at this share of each learning rate, and return the gradient's norm before clipping."""

    def whole(self) -> AbstractContextManager[Whole]:
        """The model with all of its weights on this rank, to sample from, score with or save."""

    def save(self, folder: Path) -> None:
        """The trained weights and the optimizer's state."""

    def load(self, folder: Path) -> None: ...


class PlainEngine(Generic[Model]):
    """The optimizer steps fp32 masters: the weights themselves, or copies of those in lower precision."""

    can_start_again = True

    def __init__(self, model: Model, groups: Groups, max_grad_norm: float) -> None:
        self._model, self._max_grad_norm = model, max_grad_norm
        masters = {own: own if own.dtype == torch.float32 else own.detach().float() for own in parameters_of(groups)}
        self._masters = list(masters.values())
        self._copies = [(own, master) for own, master in masters.items() if own is not master]
        self._optimizer = adamw([group | {"params": [masters[own] for own in group["params"]]} for group in groups])

    def forward(self, rows: Any) -> Any:
        return self._model(rows)

    def backward(self, loss: Tensor) -> None:
        loss.backward()
        for own, master in self._copies:
            if own.grad is not None:
                master.grad = own.grad.float() if master.grad is None else master.grad.add_(own.grad)
                own.grad = None

    def drop_gradient(self) -> None:
        self._model.zero_grad()
        self._optimizer.zero_grad()

    def set_gradient(self, gradient: Sequence[Tensor]) -> None:
        for master, part in zip(self._masters, gradient, strict=True):
            master.grad = part

    def step(self, lr_factor: float) -> float:
        norm = nn.utils.clip_grad_norm_(self._masters, self._max_grad_norm)
        scale_lr(self._optimizer, lr_factor)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._follow_masters()
        return float(norm)

    @contextmanager
    def whole(self) -> Iterator[Model]:
        yield self._model

    def save(self, folder: Path) -> None:
        write_whole(folder, (Trained(master, **adam_state(self._optimizer, master)) for master in self._masters))

    def load(self, folder: Path) -> None:
        if is_whole(folder):
            for master, saved in zip(self._masters, read_whole(folder), strict=True):
                master.data.copy_(saved.weight)
                for name, tensor in adam_state(self._optimizer, master).items():
                    tensor.copy_(getattr(saved, name))
        else:
            state = torch.load(folder / _STATE, map_location="cpu", weights_only=True)
            for master, weight in zip(self._masters, state["masters"], strict=True):
                master.data.copy_(weight)
            self._optimizer.load_state_dict(state["optimizer"])
        self._follow_masters()

    def _follow_masters(self) -> None:
        for own, master in self._copies:
            own.data.copy_(master)


class SideOptimizer:
    """For a few fp32 parameters outside the engine, which are whole on every rank."""

    def __init__(self, groups: Groups) -> None:
        self._parameters, self._optimizer = parameters_of(groups), adamw(groups)

    def step(self, lr_factor: float) -> None:
        """After the engine's backward passes, which leave on each rank a gradient to be averaged."""
        for parameter in self._parameters:
            assert parameter.grad is not None
            parameter.grad.copy_(torch.from_numpy(np.mean(ranks.gather(parameter.grad.cpu().numpy()), axis=0)))
        scale_lr(self._optimizer, lr_factor)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def save(self, file: Path) -> None:
        if ranks.is_main():
            torch.save({"parameters": self._parameters, "optimizer": self._optimizer.state_dict()}, file)

    def load(self, file: Path) -> None:
        state = torch.load(file, map_location="cpu", weights_only=True)
        for own, saved in zip(self._parameters, state["parameters"], strict=True):
            own.data.copy_(saved)
        self._optimizer.load_state_dict(state["optimizer"])


def adamw(groups: Groups) -> torch.optim.Optimizer:
    return torch.optim.AdamW([group | {"peak_lr": group["lr"]} for group in groups], weight_decay=0.0, fused=True)


def adam_state(optimizer: torch.optim.Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    """The parameter's state, made here if need be: AdamW makes it only at its first step."""
    if not (state := optimizer.state[parameter]):
        state |= {"step": parameter.new_zeros(()), **{name: torch.zeros_like(parameter) for name in MOMENTS}}
    return state


def scale_lr(optimizer: Any, factor: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * factor


def parameters_of(groups: Groups) -> list[Tensor]:
    return [parameter for group in groups for parameter in group["params"]]
