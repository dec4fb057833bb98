"""The curve of another trainer's checkpoints. Each is measured once, however often the folder changes."""

import json
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from overopt.algorithms.settings import Checkpoints
from overopt.base import ranks
from overopt.base.console import note, progress
from overopt.base.errors import UserError, at_step
from overopt.base.files import Row, read_json, typed_path
from overopt.models.checkpoints import CheckpointFolder
from overopt.scorers.ensemble import Ensemble
from overopt.stages.inputs import Inputs
from overopt.stages.optimize import Measuring
from overopt.stages.proxy import needs_training, plan_members
from overopt.stages.trail import Trail
from overopt.store.manifest import MANIFEST
from overopt.store.points import KeptPoints
from overopt.store.stage import Job, Stage

if TYPE_CHECKING:
    from overopt.experiment.meter import Meter

_START = {"step": 0}


class CheckpointsRun(Measuring):
    """Unlike other stages' plans, this one changes: each `look` describes the folder as it is then."""

    def __init__(self, inputs: Inputs, method: Checkpoints) -> None:
        super().__init__(inputs)
        config = inputs.config
        if method.path is None:
            raise UserError("method.path is not set. Name the folder that holds the checkpoints: method.path=DIR")
        if isinstance(self.policy, Stage):
            raise UserError(
                "sft: the checkpoints' step 0 must be the model they started from. Name that with model.path=…"
            )
        if method.watch and ranks.count() > 1:
            raise UserError("method.watch doesn't work under torchrun, deepspeed or srun. Set trainer.processes.")
        self._beta = None
        if not config.proxy.is_asked_for and needs_training(inputs, inputs.proxies[0]):
            note(
                f"proxy: the implicit reward, with β = {method.beta}. For a reward model, name a trained one with "
                "proxy.model.path=…, or set proxy.train=true."
            )
            self.description["beta"] = self._beta = method.beta
        else:
            self._plan_proxy(inputs, plan_members(inputs))
            if len(self.members) == 1 and not self._rule.length_penalty:  # the curve has a lone proxy in its own units
                self._rule = self._rule.model_copy(update={"normalize": False})
        stages = self.lineage()
        way = [[each.name, each.version, each.describe(dict.fromkeys(stages, ""), config.trainer)] for each in stages]
        self._kept = KeptPoints(typed_path(config.store).resolve(), self.key({"way": way}))
        self._is_once, self._is_dry = '"once":' in json.dumps(way), config.dry_run
        folder = CheckpointFolder(method.path, inputs.policy, config.trainer.precision, method.watch)
        self.trail, self.checkpoints = Trail(folder, self._kept), list[Row]()
        self.look()
        if steps := ", ".join(str(each["step"]) for each in self.checkpoints):
            note(f"Step 0 is {inputs.policy.model.path}. The checkpoints are steps {steps}.")

    def look(self) -> bool:
        """Returns whether the curve's checkpoints are other ones than before."""
        before = self.checkpoints
        self._plan(self.trail.look())
        if self.checkpoints != before and ranks.is_main() and not self._is_dry:
            self.trail.remember()
        return self.checkpoints != before

    def keep_to_measured(self, built: list[Row]) -> None:
        self._plan([each for each in self.checkpoints if each in built or self._kept.has(each)])
        steps = {each["step"] for each in self.checkpoints}
        self.trail.present = {step: each for step, each in self.trail.present.items() if step in steps}

    def close(self) -> None:
        """Remove points that depend on a Python callable. No later run could tell that it has the same one."""
        if self._is_once:
            self._kept.clear()

    def build(self, job: Job) -> Row:
        from overopt.experiment.online import calibrate
        from overopt.training.loader import Loader

        role, loader, temperature = job.read(self.policy), Loader(job.trainer), self.sampling.temperature
        initial, proxy = loader.reference(role, temperature), self._beta or self._proxy(job)
        meter, scales = self._meter(job, "checkpoints", role, initial, proxy), Row()
        parents = [read_json(folder / MANIFEST)["content"] for folder in job.parents.values()]
        start = ranks.from_main(self._kept_start(parents) if ranks.is_main() else Row())
        if isinstance(proxy, Ensemble):
            proxy.resume(start | job.resume.facts)
            if proxy.blend is None:
                calibrate(proxy, self._generator(job, role), initial, self.queries, self._seed)
            scales = proxy.state()

        def sampled(step: int) -> list[Row]:
            if not step:
                note("checkpoints: measuring the initial policy")
                return meter.sampled(initial, 0)
            if (checkpoint := self.trail.present.get(step)) is None:
                raise UserError(f"method.path: step {step} is gone, and so is its point. Repeat the command.")
            note(f"checkpoints: measuring step {step}")
            samples = meter.sampled(loader.whole_policy(role, temperature, checkpoint), step)
            if checkpoint.was_rewritten:
                raise UserError(f"method.path: {checkpoint.source.path} changed as it was read. Repeat the command.")
            return samples

        if not meter.has_begun:
            self._add(job, meter, _START, partial(sampled, 0), scales | {"parents": parents})
        done = len(meter.curve.points) - 1
        with progress("checkpoints", len(self.checkpoints), "checkpoints", done) as bar:
            for identity in self.checkpoints[done:]:
                with at_step(identity["step"], "the checkpoints"):
                    self._add(job, meter, identity, partial(sampled, identity["step"]), {})
                bar.update()
                job.resume.reached(lambda: meter.state() | scales)
        return self._finish(job, meter)

    def _plan(self, checkpoints: list[Row]) -> None:
        self.description["checkpoints"] = self.checkpoints = checkpoints
        self.points = 1 + len(checkpoints)

    def _kept_start(self, parents: list[str]) -> Row:
        """A proxy that was trained again may have come out differently, and then no kept point holds."""
        start = self._kept.get(_START)
        if start and start["parents"] != parents:
            self._kept.clear()
            self.trail.remember()
            return {}
        return start or {}

    def _add(self, job: Job, meter: "Meter", identity: Row, sampled: Callable[[], list[Row]], more: Row) -> None:
        if point := ranks.from_main(self._kept.get(identity) if ranks.is_main() else None):
            for name, tally in meter.counts().items():
                tally.update(point["counts"][name])
        else:
            before = {name: tally.copy() for name, tally in meter.counts().items()}
            point = {"samples": sampled()} | more
            point["counts"] = {name: tally - before[name] for name, tally in meter.counts().items()}
            job.check()
            if ranks.is_main():
                self._kept.put(identity, point)
        meter.add(point["samples"])
