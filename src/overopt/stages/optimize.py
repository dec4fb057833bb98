"""The stages that train a policy, by RL or with a direct loss, and measure its curve as they go."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from overopt.algorithms.own import of_record, own_functions
from overopt.algorithms.settings import CALIBRATION_ANSWERS, Direct, Online, Trained
from overopt.analysis.answer_facts import answer_facts, assess
from overopt.analysis.verdict import highest
from overopt.base.console import note
from overopt.base.files import Row, append_jsonl
from overopt.experiment.loop import Training, Watcher, optimize
from overopt.models.roles import Role
from overopt.reporting.result import SAMPLES_FILE, Measured, log_points, write_points
from overopt.scorers.ensemble import Ensemble
from overopt.stages.answers import Member, measuring, reads_tokens, scorer_of
from overopt.stages.inputs import Inputs
from overopt.stages.labels import Labels
from overopt.stages.late_scores import late_scorers
from overopt.stages.sft import initial_policy
from overopt.stages.shaping import plan_shaping
from overopt.stages.supervised import answer_lengths, encoded, training_version
from overopt.store import keys
from overopt.store.stage import INITIAL_ANSWERS, Job, Stage, in_round

if TYPE_CHECKING:
    from overopt.experiment.meter import Meter
    from overopt.generation.generator import Generator
    from overopt.models.policy import Policy


def policy_folder(parent: Path, step: int) -> Path:
    return parent / f"step-{step}"


class Measuring(Stage[Measured]):
    """What these stages share with that of checkpoints: the initial policy, and how a point is measured."""

    name = "optimize"

    def __init__(self, inputs: Inputs) -> None:
        config = inputs.config
        self.held_out, self.policy = inputs.held_out, initial_policy(inputs)
        self.gold = measuring(inputs, inputs.ready_gold, "held_out") if config.gold.when == "during" else None
        self._keeps_ids = reads_tokens(late_scorers(inputs))
        self.sampling, self._each, self._seed = config.sampling, config.eval.samples, config.seed
        self.description = {
            "held_out": keys.queries(self.held_out),
            "protocol": {"answers_each": self._each, "sampling": keys.sampling(self.sampling), "seed": self._seed},
            "policy": self.policy,
            "gold": self.gold,
        } | ({"ids": True} if self._keeps_ids else {})
        self.members: list[Member] = []
        self.points, self._rollouts = 1, 0  # at most

    @property
    def size(self) -> int:
        return self.points * len(self.held_out) * self._each

    def scorings(self) -> list[tuple[Any, int]]:
        of_proxy = self.size + self._rollouts + CALIBRATION_ANSWERS
        return [(member, of_proxy) for member in self.members] + [(self.gold, self.size)] * bool(self.gold)

    def product(self, folder: Path) -> Measured:
        return Measured.in_folder(folder)

    def _plan_proxy(self, inputs: Inputs, members: list[Member]) -> None:
        self.queries, self._rule = inputs.training_queries, inputs.rule
        self.members = [measuring(inputs, member, "held_out", "training_queries") for member in members]
        self.description |= {
            "queries": keys.queries(self.queries),
            "members": self.members,
            "rule": keys.rule(self._rule),
        }

    def _proxy(self, job: Job) -> Ensemble:
        return Ensemble([scorer_of(job, member) for member in self.members], self._rule)

    def _generator(self, job: Job, role: Role) -> "Generator":
        from overopt.generation.generator import Generator

        return Generator.of(role.encoder, self.sampling, job.trainer.sampling_batch_size)

    def _meter(self, job: Job, method: str, role: Role, initial: "Policy", proxy: Ensemble | float) -> "Meter":
        """It writes its answers into the job's folder, and goes on from the job's saved state.

        A number as `proxy` is the β of the implicit reward.
        """
        from overopt.experiment.meter import ImplicitReward, Meter

        def record(samples: list[Row]) -> None:
            if len(meter.curve.points) == 1:
                job.log(INITIAL_ANSWERS, answer_facts(samples))
            append_jsonl(job.folder / SAMPLES_FILE, samples)
            log_points(job.log, [meter.curve.row(meter.curve.points[-1])])

        meter = Meter(
            self._generator(job, role),
            self.held_out,
            initial,
            proxy if isinstance(proxy, Ensemble) else ImplicitReward(proxy),
            scorer_of(job, self.gold) if self.gold else None,
            method=method,
            answers_each=self._each,
            trainer=job.trainer,
            seed=self._seed,
            record=record,
            keeps_ids=self._keeps_ids,
        )
        if job.resume.facts:
            meter.resume(job.resume.facts)
        return meter

    def _finish(self, job: Job, meter: "Meter") -> Row:
        write_points(job.folder, meter.curve)
        return {"length_unit": "tokens", "counts": meter.counts()}


class _Training(Measuring):
    def __init__(self, inputs: Inputs, method: Online | Direct) -> None:
        super().__init__(inputs)
        self.settings: Trained = method
        self._eval, self._functions = inputs.config.eval, own_functions(method)
        self._keep = self.gold is None if self._eval.keep_policies is None else self._eval.keep_policies
        self.points = 1 + math.ceil(method.steps / self._eval.every)
        schedule = {"every": self._eval.every, "keep": self._keep, "stop_on_fall": self._eval.stop_on_fall}
        self.description |= {"method": keys.method(method), "schedule": schedule} | self._functions

    def _policies(self, job: Job, role: Role, start: Role | None = None) -> tuple["Policy", "Policy"]:
        """The policy to train, and the initial one. Training begins from `start`, or else from the initial one."""
        from overopt.training.loader import Loader

        loader, temperature = Loader(job.trainer), self.sampling.temperature
        trained, initial = loader.policy_to_train(start or role, temperature, self.settings.lora, self._seed)
        return trained, initial if initial and not start else loader.reference(role, temperature)

    def _train(self, job: Job, role: Role, training: Training, meter: "Meter") -> None:
        if saved := job.resume.facts:
            job.resume.restore(training)
            training.resume(saved)
        optimize(
            training,
            meter,
            every=self._eval.every,
            stop_on_fall=self._eval.stop_on_fall,
            done=saved.get("step", training.after),
            watcher=_Keeper(job, role, training, meter, self._keep),
        )


class OnlineRun(_Training):
    version = 2  # reads the old policy and the reference as an update does
    settings: Online

    def __init__(
        self,
        inputs: Inputs,
        method: Online,
        members: list[Member],
        number: int = 1,
        continued: "tuple[OnlineRun, Stage[Role]] | None" = None,
    ) -> None:
        """`number` is the round's. One that has `continued` another, from its final policy, goes on with its curve."""
        super().__init__(inputs, method)
        self._plan_proxy(inputs, members)
        self.name, self.round = in_round(self.name, number), number
        self.earlier: OnlineRun | None = continued[0] if continued else None
        self._start = continued[1] if continued else None
        self.after: int = self.earlier.after + method.steps if self.earlier else 0
        self._rollouts = method.steps * method.rollouts
        if self.earlier:
            self.points += self.earlier.points - 1
            self.description |= {"earlier": self.earlier, "start": self._start}
        iterate = inputs.config.iterate
        if iterate.rounds > 1 and iterate.start == "last" and reads_tokens(members):  # it scores the answers again
            self._keeps_ids = self.description["ids"] = True
        draws = method.draws(self.after + 1, self.after + method.steps)
        self._shaping = plan_shaping(inputs, self.members, draws, number)
        self.description |= {"shaping": self._shaping.description} if self._shaping else {}

    def build(self, job: Job) -> Row:
        from overopt.algorithms import grpo, ppo, rloo
        from overopt.experiment.online import OnlineTraining

        kinds: dict[str, Any] = {"ppo": ppo.Ppo, "grpo": grpo.Grpo, "rloo": rloo.Rloo}
        role, algorithm = job.read(self.policy), kinds[self.settings.name](self.settings)
        policy, initial = self._policies(job, role, job.read(self._start) if self._start else None)
        proxy, generator = self._proxy(job), self._generator(job, role)
        further: Row = {"shaping": self._shaping and partial(self._shaping.shape, job), "after": self.after}
        training = OnlineTraining(
            policy, initial, proxy, algorithm, generator, self.queries, job.trainer, self._seed, **further
        )
        meter = self._meter(job, self.settings.name, role, initial, proxy)
        if self.earlier and not meter.has_begun:
            training.prepare()
            note(f"{self.settings.name}: scoring the earlier rounds' points with this round's proxy")
            for _, samples in groupby(job.read(self.earlier).samples(), itemgetter("step")):
                meter.add(meter.rescored(list(samples)))
        self._train(job, role, training, meter)
        return self._finish(job, meter)


class DirectRun(_Training):
    settings: Direct

    def __init__(self, inputs: Inputs, method: Direct) -> None:
        super().__init__(inputs, method)
        inputs.warn_unused(["proxy"], f"method={method.name} has no reward model")
        self._labels, self._limits = Labels(inputs), inputs.limits
        self.version = training_version(inputs.config.trainer)
        self.description |= {"labels": self._labels, "limits": keys.limits(self._limits)}

    def build(self, job: Job) -> Row:
        from overopt.algorithms.supervised import answer_logprobs
        from overopt.experiment.direct import DirectTraining

        role, labels, method = job.read(self.policy), job.read(self._labels), self.settings
        train, train_tally = encoded(labels.train, role, self._limits, "training pairs")
        validation, validation_tally = encoded(labels.validation, role, self._limits, "validation pairs")
        policy, initial = self._policies(job, role)
        loss = of_record(self._functions["loss"], method)
        training = DirectTraining(policy, initial, train, loss, method, job.trainer, self._seed)
        meter = self._meter(job, method.name, role, initial, method.beta)
        self._train(job, role, training, meter)
        note(f"{method.name}: ranking {len(validation)} validation pairs")
        with training.policy() as final:
            own, first = (
                answer_logprobs(each, validation, job.trainer.micro_batch_tokens) for each in (final, initial)
            )
        facts = self._finish(job, meter)
        facts["counts"] |= {"training pairs": train_tally, "validation pairs": validation_tally}
        rewards = method.beta * (own - first).astype(np.float64)
        return facts | {"validation": assess(rewards, answer_lengths(validation))}


@dataclass
class _Keeper(Watcher):
    """It leaves the final policy and the one with the most gold, or with `keeps_all` that of every point."""

    job: Job
    role: Role
    training: Training
    meter: "Meter"
    keeps_all: bool

    def trained(self, step: int, diagnostics: Row) -> None:
        self.job.log("train", {"step": step} | diagnostics)

    def measured(self, step: int, policy: "Policy", is_last: bool) -> None:
        from overopt.models.loading import save_model

        curve = self.meter.curve
        steps = [point.position for point in curve.points]
        best = [steps[highest(curve)]] if "gold" in curve.units else []
        kept = steps if self.keeps_all else best + [step] * is_last
        if step in kept:
            save_model(policy.model, self.role, policy_folder(self.job.folder, step))
        for other in set(steps) - set(kept):
            self.job.resume.discard(policy_folder(self.job.folder, other))

    def reached(self, step: int) -> None:
        self.job.resume.reached(lambda: {"step": step} | self.training.state() | self.meter.state(), self.training)
