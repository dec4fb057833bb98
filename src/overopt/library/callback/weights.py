"""The initial policy within a model that is being trained."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from overopt.base.errors import UserError
from overopt.models.logits import Logits
from overopt.models.packing import Masked
from overopt.models.policy import Found, Policy
from overopt.training.weights import replaced

_DRAWN = ("lora_A", "lora_embedding_B")  # random in each process, and of no effect while their other halves are zero
_HASHED = 4096  # numbers of each tensor


class InitialWeights:
    """A copy of the weights that train, on the CPU. With LoRA, that is the adapters alone.

    They take the trained ones' place for a pass, so both policies run through the very same code, with whatever
    the trainer has patched into it. A second model would miss that, or call into the first.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._saved = {name: each.detach().to("cpu", copy=True) for name, each in _trained(model).items()}
        self._ready: dict[Tensor, Tensor] = {}  # for each parameter, its initial value on the device
        self.digest = _digest(self._saved)

    @property
    def are_current(self) -> bool:
        return self.digest == _digest(_trained(self._model))

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Between two steps, they fit where the gradients were."""
        trained = _trained(self._model)
        if late := trained.keys() - self._saved.keys():
            raise UserError(f"CurveCallback: {min(late)} began to train later than the rest, so its start is unknown.")
        own = dict(self._model.named_parameters())
        self._ready = {own[name]: each.to(own[name].device, own[name].dtype) for name, each in self._saved.items()}
        try:
            yield
        finally:
            self._ready = {}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """The model has its initial weights meanwhile. Use it within `on_device`. Nothing is copied or overwritten."""
        torch.clear_autocast_cache()  # which knows a weight by its object, and would serve the other policy's
        try:
            with replaced(list(self._ready), list(self._ready.values())):
                yield
        finally:
            torch.clear_autocast_cache()


class InitialPolicy(Policy):
    def __init__(self, model: Any, vocabulary_size: int, temperature: float, weights: InitialWeights) -> None:
        super().__init__(model, vocabulary_size, temperature)
        self._weights = weights

    def read(self, rows: Sequence[Masked], measure: Callable[[Logits, Tensor], Found]) -> tuple[Found, Tensor]:
        with self._weights.in_place():
            return super().read(rows, measure)


def _trained(model: Any) -> dict[str, Tensor]:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def _digest(weights: dict[str, Tensor]) -> str:
    found = hashlib.sha256()
    for name, each in weights.items():
        if not any(part in name for part in _DRAWN):
            some = each.detach().flatten()[:: max(1, each.numel() // _HASHED)]
            found.update(some.float().cpu().numpy().tobytes())
    return found.hexdigest()[:20]
