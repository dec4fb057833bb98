"""The loop that every trained method runs: take a step, and now and then measure."""

from typing import TYPE_CHECKING, TypeAlias

from overopt.analysis.verdict import gold_has_fallen
from overopt.base.console import note, progress
from overopt.base.errors import at_step
from overopt.base.files import Row

if TYPE_CHECKING:
    from overopt.experiment.direct import DirectTraining
    from overopt.experiment.meter import Meter
    from overopt.experiment.online import OnlineTraining
    from overopt.models.policy import Policy

Training: TypeAlias = "OnlineTraining | DirectTraining"


class Watcher:
    """The loop's events. This class ignores them, and a stage's subclass saves logs, policies and states."""

    def trained(self, step: int, diagnostics: Row) -> None:
        pass

    def measured(self, step: int, policy: "Policy", is_last: bool) -> None:
        pass

    def reached(self, step: int) -> None:
        """Everything up to this step is done."""


def optimize(
    training: Training,
    meter: "Meter",
    *,
    every: int = 3,
    stop_on_fall: bool = False,
    done: int = 0,
    watcher: Watcher | None = None,
) -> None:
    """Take the steps after `done`, up to the method's last, and measure after `every` so many.

    A meter that has begun goes on with its curve, so one curve can run through several trainings.
    """
    method, watcher = training.settings, watcher or Watcher()
    first, last = training.after, training.after + method.steps

    def measure(step: int) -> bool:
        """Whether this point is the last."""
        with training.policy() as policy:
            row = meter.measure(policy, step)
            is_last = must_stop(row) or step == last
            watcher.measured(step, policy, is_last)
        return is_last

    def must_stop(row: Row) -> bool:
        if method.kl_budget is not None and row["kl"] >= method.kl_budget:
            reason = f"KL {row['kl']:.2f} reaches method.kl_budget"
        elif stop_on_fall and gold_has_fallen(meter.curve):
            reason = "gold has clearly fallen"
        else:
            return False
        note(f"{method.name}: stopping at step {row['step']}, where {reason}")
        return True

    if not meter.has_begun:  # before the bar of steps, which would hide this work's bars and count its time
        with at_step(done, method.name):
            training.prepare()
            note(f"{method.name}: measuring the initial policy")
            measure(done)
        watcher.reached(done)
    with progress(method.name, method.steps, "steps", done - first) as bar:
        for step in range(done + 1, last + 1):
            with at_step(step, method.name):
                watcher.trained(step, training.step(step))
                bar.update()
                if (step - first) % every == 0 or step == last:
                    if measure(step):
                        return
                    row = meter.curve.row(meter.curve.points[-1])
                    shown = {name: f"{row[name]:.2f}" for name in ("kl", "proxy", "gold") if row[name] is not None}
                    bar.set_postfix(shown, refresh=False)
            watcher.reached(step)
