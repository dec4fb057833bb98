"""The DeepSpeed ZeRO engine. The only module that imports DeepSpeed."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic

import deepspeed
import torch
from torch import Tensor

from overopt import ranks
from overopt.training.engine import Model, scale_lr


class ZeroEngine(Generic[Model]):
    def __init__(self, model: Model, optimizer: torch.optim.Optimizer, max_grad_norm: float, stage: int) -> None:
        if not torch.cuda.is_available():
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles a kernel first
        self._model = model
        self._twin = _weightless_twin(model) if stage == 3 else None
        bucket = min(sum(parameter.numel() for parameter in model.parameters()), 200_000_000)  # the default is 2 GB
        config = {
            "train_micro_batch_size_per_gpu": 1,  # required, and unused: the update loop forms the batches
            "managed_gradient_accumulation": False,  # their number varies from step to step
            "gradient_clipping": max_grad_norm,
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": {
                "stage": stage,
                "reduce_bucket_size": bucket,
                "stage3_param_persistence_threshold": 0,
            },
        }
        self._engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def forward(self, rows: Any) -> Any:
        return self._engine(rows)

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss * ranks.count())  # DeepSpeed averages over ranks

    def step(self, lr_factor: float) -> float:
        scale_lr(self._engine.optimizer, lr_factor)
        self._engine.step()
        return float(self._engine.get_global_grad_norm())

    @contextmanager
    def whole(self) -> Iterator[Model]:
        if self._twin is None:
            yield self._model
            return
        # Under ZeRO-3 every forward call is a collective, so ranks whose answers differ in length would hang.
        # The twin has no such hooks, and borrows the gathered weights.
        pairs = list(zip(self._twin.parameters(), self._model.parameters(), strict=True))
        with deepspeed.zero.GatheredParameters([own for _, own in pairs]):
            for borrowed, own in pairs:
                borrowed.data = own.data
            try:
                yield self._twin
            finally:
                for borrowed, _ in pairs:
                    borrowed.data = borrowed.new_empty(0)


def _weightless_twin(model: Model) -> Model:
    empty = {id(own): torch.nn.Parameter(own.new_empty(0), requires_grad=False) for own in model.parameters()}
    return copy.deepcopy(model, empty)
