"""The loop that every trained method runs: step, now and then measure, and keep the policies that matter."""

from functools import partial
from pathlib import Path
from typing import Any

from overopt.algorithms.direct import DirectOptimizer
from overopt.algorithms.online import OnlineOptimizer
from overopt.algorithms.settings import Trained
from overopt.analysis.curve import Curve
from overopt.analysis.verdict import gold_has_fallen, highest
from overopt.base.console import note, progress
from overopt.base.errors import at_step
from overopt.base.files import Row
from overopt.experiment.meter import Evaluator, Schedule
from overopt.models.loading import save_model
from overopt.models.roles import Role
from overopt.store.stage import Job


def train_policy(
    job: Job,
    optimizer: OnlineOptimizer[Any] | DirectOptimizer,
    evaluator: Evaluator,
    policy: Role,
    method: Trained,
    schedule: Schedule,
) -> None:
    """It leaves the final policy and the one with the most gold, or with `schedule.keep` that of every point."""

    def facts(step: int) -> Row:
        return {"step": step} | optimizer.state() | evaluator.state()

    def evaluate(step: int) -> tuple[Row, bool]:
        """A point of the curve, and whether it is the last."""
        with optimizer.policy() as current:
            row = evaluator.measure(current, step)
            is_last = _must_stop(evaluator.curve, row, method, schedule) or step == method.steps
            if schedule.keep or is_last or _best(evaluator) == step:
                save_model(current.model, policy, policy_folder(job.folder, step))
        if not schedule.keep:
            _discard_policies(job, evaluator, but=[_best(evaluator), step if is_last else None])
        return row, is_last

    if saved := job.resume.facts:
        job.resume.restore(optimizer)
        optimizer.resume(saved)
    else:  # before the bar of steps, which would hide this work's own bars and count its time as the first step's
        with at_step(0, method.name):
            optimizer.prepare()
            note(f"{method.name}: measuring the initial policy")
            evaluate(0)
        job.resume.reached(partial(facts, 0), optimizer)
    done = saved.get("step", 0)
    with progress(method.name, method.steps, "steps", done) as bar:
        for step in range(done + 1, method.steps + 1):
            with at_step(step, method.name):
                job.log("train", {"step": step} | optimizer.step(step))
                bar.update()
                if step % schedule.every == 0 or step == method.steps:
                    row, is_last = evaluate(step)
                    if is_last:
                        return
                    shown = {name: f"{row[name]:.2f}" for name in ("kl", "proxy", "gold") if row[name] is not None}
                    bar.set_postfix(shown, refresh=False)
            job.resume.reached(partial(facts, step), optimizer)


def _must_stop(curve: Curve, row: Row, method: Trained, schedule: Schedule) -> bool:
    if method.kl_budget is not None and row["kl"] >= method.kl_budget:
        note(f"{method.name}: stopping at step {row['step']}, where KL {row['kl']:.2f} reaches method.kl_budget")
        return True
    if schedule.stop_on_fall and gold_has_fallen(curve):
        note(f"{method.name}: stopping at step {row['step']}, where gold has clearly fallen")
        return True
    return False


def _best(evaluator: Evaluator) -> int | None:
    curve = evaluator.curve
    return curve.points[highest(curve)].position if "gold" in curve.units else None


def _discard_policies(job: Job, evaluator: Evaluator, but: list[int | None]) -> None:
    for point in evaluator.curve.points:
        if point.position not in but:
            job.resume.discard(policy_folder(job.folder, point.position))


def policy_folder(parent: Path, step: int) -> Path:
    return parent / f"step-{step}"
