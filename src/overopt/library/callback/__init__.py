"""The curve of a TRL run, drawn while it trains."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from overopt.analysis import doubts
from overopt.analysis.verdict import gold_has_fallen
from overopt.base import ranks, seeds
from overopt.base.console import progress
from overopt.base.errors import UserError, at_step
from overopt.base.files import Row, typed_path
from overopt.experiment.meter import Meter
from overopt.generation.generator import Generator
from overopt.library.callback import trl_trainer
from overopt.library.callback.folder import RunFolder, as_logs
from overopt.library.callback.prompts import HeldOut
from overopt.library.callback.scorers import Gold, plan_gold, plan_proxy
from overopt.library.callback.weights import InitialPolicy, InitialWeights
from overopt.library.sampler import without_dropout
from overopt.models.policy import Policy
from overopt.reporting.result import Result
from overopt.store import keys

_POINTS = 10  # of a whole training, unless `every` says otherwise


class CurveCallback(TrainerCallback):  # type: ignore[misc]
    """Measures KL, proxy and gold on held-out prompts while TRL trains: `trainer.add_callback(CurveCallback(…))`.

    Args:
        trainer: A `GRPOTrainer` or an `RLOOTrainer` that hasn't trained yet. Its model is the initial policy.
        prompts: Held-out texts, lists of messages, or rows with a `prompt` and the columns that the rewards read.
        gold: A reward function, a reward model's folder or hub id, or a list of the command's `gold…` overrides.
        proxy: A reward function. By default, the weighted sum of the trainer's own.
        every: Steps between two points. By default, each tenth of the training and each checkpoint gets one.
        samples: Answers to each prompt at each point.
        stop_on_fall: End the training once gold has clearly fallen.
        folder: The run folder. By default, `curve` in the trainer's `output_dir`.
        batch_size: The most answers that are sampled at once. By default, as many as the trainer samples.
    """

    def __init__(
        self,
        trainer: Any,
        prompts: Iterable[Any],
        gold: Gold,
        *,
        proxy: Callable[..., Any] | None = None,
        every: int | None = None,
        samples: int = 1,
        stop_on_fall: bool = False,
        folder: str | os.PathLike[str] | None = None,
        batch_size: int | None = None,
    ) -> None:
        trl_trainer.check(trainer)
        for name, value in {"every": every, "samples": samples, "batch_size": batch_size}.items():
            if (value is not None or name == "samples") and (not isinstance(value, int) or value < 1):
                raise UserError(f"{name} must be a whole number above 0, and is {value!r}.")
        self._trainer, self._every, self._each, self._may_stop = trainer, every, samples, stop_on_fall
        self._model, args = trl_trainer.language_model(trainer), trainer.args
        self._batch_size = batch_size or trl_trainer.answers_at_once(trainer)
        self._warnings: list[Row] = []
        self._samples: list[Row] = []
        output = Path(args.output_dir).resolve()
        self._folder = RunFolder(typed_path(folder).resolve() if folder else output / "curve", output)
        with seeds.keeping_random_state():
            self._held_out = HeldOut(prompts, self._warn)
            self._held_out.compare_with(trainer.train_dataset)
            self._held_out.encoder = trl_trainer.TrainersEncoder(trainer, self._held_out)
            self._sampling = trl_trainer.sampling_of(trainer, self._warn)
            self._proxy = plan_proxy(proxy, trainer, self._held_out)
            self._gold = plan_gold(gold, trainer, self._held_out)
        self._weights = InitialWeights(self._model)  # now, since resuming loads a checkpoint before any event
        if self._model.config.model_type == "gpt_neox" and (args.bf16 or self._model.dtype == torch.bfloat16):
            self._warn("precision", "Small Pythia models round so much in bf16 that KL comes out too high. Use fp32.")

    @property
    def result(self) -> Result:
        """The curve so far. On the main process, it is that of the run folder."""
        if not self._samples:
            raise UserError("There is no curve yet. Add the callback with trainer.add_callback(…), and train.")
        if self._trainer.is_world_process_zero() and len(self._meter.curve.points) > 1:
            return Result.in_folder(self._folder.path)
        return Result.of(self._meter.curve, self._samples.copy, self._known)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trl_trainer.check_device(self._model)
        if not state.global_step:  # the weights may have changed since the callback was made
            self._weights = InitialWeights(self._model)
        with self._as_guest():
            self._samples, self._folder.saved = [], set()
            self._meter, conditions = self._new_meter(), self._conditions
            earlier = self._folder.earlier(state.log_history, conditions) if ranks.is_main() else []
            for samples in ranks.from_main(earlier):
                self._meter.add(samples)
            if state.global_step and not self._samples and self._weights.are_current:
                raise UserError(
                    "CurveCallback: the trainer was given the checkpoint as its model, so the initial policy is "
                    "unknown.\nGive it the model that training began with, and resume from the checkpoint."
                )
            if ranks.is_main():
                self._folder.begin(conditions)
        if not self._samples:
            self._measure(0)
        if self._last_step != state.global_step:
            self._measure(state.global_step)
        self._publish()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        every = self._every or math.ceil(state.max_steps / _POINTS)
        self._measure_if_due(state, control, is_due=state.global_step % every == 0)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """If another callback has stopped the training, measure its last weights before the best ones are loaded."""
        self._measure_if_due(state, control, is_due=False)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._folder.saved.add(state.global_step)
        self._publish()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._publish(is_last=True)

    def _measure_if_due(self, state: Any, control: Any, is_due: bool) -> None:
        is_due = is_due or control.should_training_stop or (control.should_save and not self._every)
        if not is_due or state.global_step == self._last_step:
            return
        self._measure(state.global_step)
        if self._may_stop and gold_has_fallen(self._meter.curve):
            control.should_training_stop = True
            self._say(f"stopping at step {state.global_step}, where gold has clearly fallen")
        if not control.should_save:  # or else `on_save` does
            self._publish()

    def _measure(self, step: int) -> None:
        policy = Policy(self._model, self._held_out.encoder.vocabulary.size, self._sampling.temperature)
        with self._as_guest(), self._weights.on_device(), at_step(step, "the training"):
            with progress(f"curve at step {step}", 1, "points") as bar:
                with nullcontext() if step else self._weights.in_place():
                    samples = self._meter.sampled(policy, step)
                bar.update()
            row = self._meter.add(list(map(self._held_out.with_fields, samples)))
            if ranks.is_main():
                self._folder.keep(self._samples)
            self._log(row)

    def _log(self, row: Row) -> None:
        """TRL's own `log` would use up its running means, and write its completions once more."""
        trainer = self._trainer
        was_due, step = trainer.control.should_log, trainer.state.global_step
        if row["step"] == step:
            Trainer.log(trainer, as_logs(row))
            trainer.control.should_log = was_due
        else:  # the start, measured on resuming. The integrations would file it under today's step
            trainer.state.log_history.append(as_logs(row) | {"step": row["step"]})

    def _publish(self, is_last: bool = False) -> None:
        if self._trainer.is_world_process_zero():
            with seeds.keeping_random_state():
                self._folder.keep(self._samples)
                if len(self._meter.curve.points) > 1:
                    self._folder.publish(self._meter.curve, self._known, is_last)

    def _new_meter(self) -> Meter:
        encoder = self._held_out.encoder
        return Meter(
            Generator.of(encoder, self._sampling, self._batch_size),
            encoder.queries,
            InitialPolicy(self._model, encoder.vocabulary.size, self._sampling.temperature, self._weights),
            self._proxy.load(),
            self._gold.load(),
            method=trl_trainer.method_name(self._trainer),
            answers_each=self._each,
            seed=self._trainer.args.seed,
            record=self._samples.extend,
        )

    @contextmanager
    def _as_guest(self) -> Iterator[None]:
        """Training must go on as if nothing had happened. The trainer's ranks share the work meanwhile."""
        place, args = (ranks.index(), ranks.count()), self._trainer.args
        ranks.take_place(args.process_index, args.world_size)
        try:
            with seeds.keeping_random_state(), without_dropout(self._model), torch.no_grad():
                yield
        finally:
            ranks.take_place(*place)

    @property
    def _last_step(self) -> int:
        return self._meter.curve.points[-1].position

    @property
    def _meter_settings(self) -> Row:
        return {
            "seed": self._trainer.args.seed,
            "proxy": self._proxy.settings,
            "gold": self._gold.settings,
            "sampling": self._sampling.model_dump(mode="json"),
            "eval": {"prompts": len(self._held_out.rows), "samples": self._each},
        }

    @property
    def _conditions(self) -> Row:
        """What all points of one curve must share."""
        prompts = keys.queries(self._held_out.encoder.queries)["sha256"]
        return self._meter_settings | {"the initial model": self._weights.digest, "the prompts": prompts}

    @property
    def _known(self) -> Row:
        """What the summary holds beside the curve. The settings are those by which a report tells runs apart."""
        method = trl_trainer.method_settings(self._trainer)
        settings = {"task": doubts.NO_TASK, "method": method, "model": {"path": self._model.config.name_or_path}}
        labelled = {"model_labelled": ["gold"]} if self._gold.is_judge else {}
        return {"settings": settings | self._meter_settings, "warnings": self._warnings} | labelled

    def _warn(self, code: str, message: str) -> None:
        if (warning := {"code": code, "message": message}) not in self._warnings:
            self._warnings.append(warning)
            self._say(f"warning: {message}")

    def _say(self, message: str) -> None:
        if self._trainer.is_world_process_zero():
            print(f"CurveCallback: {message}")
