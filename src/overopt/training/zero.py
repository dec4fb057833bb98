"""DeepSpeed ZeRO, for the model in training and for frozen ones. The only module that imports DeepSpeed."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any, Generic

import deepspeed
import torch
from deepspeed import utils as shards
from torch import Tensor, nn

from overopt.base import ranks
from overopt.base.errors import UserError, first_line
from overopt.base.files import Row
from overopt.models.loading import DTYPES, device
from overopt.training.engine import Groups, Model, adam_state, adamw, parameters_of, scale_lr
from overopt.training.settings import Trainer
from overopt.training.state import MOMENTS, Trained, is_whole, read_whole, write_whole

_TAG = "zero"
_engines: list[Any] = []


class ZeroEngine(Generic[Model]):
    can_start_again = False

    def __init__(self, model: Model, groups: Groups, max_grad_norm: float, trainer: Trainer) -> None:
        self._model = model
        self._twin = _weightless_twin(model) if trainer.zero_stage == 3 else None
        self._trained = parameters_of(groups)
        self._engine = _start(model, groups, _config(model, trainer) | {"gradient_clipping": max_grad_norm}, trainer)

    def forward(self, rows: Any) -> Any:
        return self._engine(rows)

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss * ranks.count())  # DeepSpeed averages over ranks

    def drop_gradient(self) -> None:
        raise NotImplementedError

    def set_gradient(self, gradient: Sequence[Tensor]) -> None:
        """Through a loss that has this gradient, so that DeepSpeed divides and offloads it as any other."""
        with deepspeed.zero.GatheredParameters(self._trained):
            parts = [(own * part).sum() for own, part in zip(self._trained, gradient, strict=True)]
            self._engine.backward(torch.stack(parts).sum())

    def step(self, lr_factor: float) -> float:
        scale_lr(self._engine.optimizer, lr_factor)
        self._engine.step()
        return float(self._engine.get_global_grad_norm())

    @contextmanager
    def whole(self) -> Iterator[Model]:
        if self._twin is None:
            yield self._model
            return
        # Under ZeRO-3 every forward call is a collective, which would make sampling crawl.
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

    def save(self, folder: Path) -> None:
        if getattr(self._engine.optimizer, "swap_optimizer", False):  # only DeepSpeed knows what it keeps on NVMe
            self._engine.save_checkpoint(str(folder), _TAG, save_latest=False, exclude_frozen_parameters=True)
            return
        step = self._adam_states()[0]["step"]

        def gathered(own: Tensor) -> Trained:
            moments = {name: shards.safe_get_full_optimizer_state(own, name) for name in MOMENTS}
            return Trained(shards.safe_get_full_fp32_param(own), step=step, **moments)

        write_whole(folder, map(gathered, self._trained))

    def load(self, folder: Path) -> None:
        if not is_whole(folder):
            found, _ = self._engine.load_checkpoint(str(folder), _TAG, load_module_strict=False)
            if found is None:  # DeepSpeed raises nothing
                raise UserError(f"{folder} is not there for rank {ranks.index()}. All nodes must share the store.")
            return
        states, step = self._adam_states(), 0.0
        for own, saved in zip(self._trained, read_whole(folder), strict=True):
            with deepspeed.zero.GatheredParameters([own], modifier_rank=0):
                own.data.copy_(saved.weight)
            if self._twin is None:
                shards.safe_set_full_fp32_param(own, saved.weight)
                for name in MOMENTS:
                    shards.safe_set_full_optimizer_state(own, getattr(saved, name), name)
            else:  # here those fail on a tensor that the ranks can't divide evenly
                shards.safe_set_local_fp32_param(own, _own_part(saved.weight))
                for name in MOMENTS:
                    shards.safe_set_local_optimizer_state(own, _own_part(getattr(saved, name)), name)
            step = max(step, float(saved.step))  # a plain process counts none for a parameter without a gradient
        for state in states:
            state["step"].fill_(step)

    def _adam_states(self) -> list[dict[str, Tensor]]:
        """Of this rank's flat parts. DeepSpeed itself finds the parameters in them only after a step."""
        zero, adam = self._engine.optimizer, self._engine.basic_optimizer
        parts = parameters_of(adam.param_groups) if self._twin is None else zero.fp32_partitioned_groups_flat
        states = [adam_state(adam, part) for part in parts]
        if self._twin is None:
            zero._lazy_init_hp_params_optimizer_state()
        return states


def _own_part(whole: Tensor) -> Tensor:
    padded = nn.functional.pad(whole.flatten(), (0, -whole.numel() % ranks.count()))
    return padded.view(ranks.count(), -1)[ranks.index()]


def partition_frozen(model: nn.Module, idle_pass: Callable[[], object], trainer: Trainer) -> None:
    """From now on `model` runs only within `ranks.divided`. `idle_pass` calls it on anything small."""
    config = _config(model, trainer)
    config["zero_optimization"].pop("offload_optimizer", None)
    _start(model, None, config, trainer)
    announce = ranks.in_step(torch.no_grad()(idle_pass))
    model.register_forward_pre_hook(lambda *_: announce(), prepend=True)


def release() -> None:
    """Engines hook themselves into their models, and would keep them in memory for good."""
    while _engines:
        _engines.pop().destroy()
    ranks.forget_models()


def _config(model: nn.Module, trainer: Trainer) -> Row:
    bucket = min(sum(parameter.numel() for parameter in model.parameters()), 200_000_000)  # the default is 2 GB
    zero: Row = {"stage": trainer.zero_stage, "reduce_bucket_size": bucket, "stage3_param_persistence_threshold": 0}
    if trainer.offload:
        place = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
        zero |= {"offload_optimizer": place} | ({"offload_param": place} if trainer.zero_stage == 3 else {})
    return {
        "train_micro_batch_size_per_gpu": 1,  # required, and unused: the update loop forms the batches
        "managed_gradient_accumulation": False,  # their number varies from step to step
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": trainer.precision == "bf16"},
        "data_types": {"grad_accum_dtype": "fp32"},  # or micro-batches would be added up in bf16
        **trainer.deepspeed,
        "zero_optimization": zero | trainer.deepspeed.get("zero_optimization", {}),
    }


def _start(model: nn.Module, groups: Groups | None, config: Row, trainer: Trainer) -> Any:
    if not torch.cuda.is_available():
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles a kernel first
    try:
        if trainer.zero_stage == 3:
            _partition(model, config, DTYPES[trainer.precision])
        with redirect_stdout(StringIO()):  # ZeRO-1 in bf16 prints its memory use, whatever it is told
            engine, *_ = deepspeed.initialize(model=model, optimizer=groups and adamw(groups), config=config)
    except (ValueError, AssertionError) as error:
        if not trainer.deepspeed:
            raise
        problem = " ".join(str(error).split()[:30]) or first_line(error)
        raise UserError(f"trainer.deepspeed: {problem}\nCheck it against DeepSpeed's configuration manual.") from error
    _engines.append(engine)
    return engine


def _partition(model: nn.Module, config: Row, dtype: torch.dtype) -> None:
    """A tensor at a time. Until its turn, each is only mapped from its file, so no rank holds the whole model."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(device(), dtype)
        holder = nn.ParameterList([parameter])
        deepspeed.zero.Init(module=holder, config_dict_or_path=config, dtype=dtype, mem_efficient_linear=False)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device())


def _weightless_twin(model: Model) -> Model:
    empty = {id(own): torch.nn.Parameter(own.new_empty(0), requires_grad=False) for own in model.parameters()}
    twin = copy.deepcopy(model, empty)
    return twin.to(device())
