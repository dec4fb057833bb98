"""task=sft: fine-tune on demonstrations or plain text."""

from functools import partial

from overopt.config import Config, Run
from overopt.reporting.terminal import print_table
from overopt.reporting.tracking import Tracker
from overopt.runs.execute import carry_out, from_planning
from overopt.runs.folder import export_model
from overopt.stages.inputs import Inputs
from overopt.stages.sft import Sft
from overopt.store.store import Builds


def run(config: Config, run: Run) -> None:
    inputs = Inputs(config, run)
    carry_out(partial(Sft, inputs), partial(_conclude, inputs, run), config, run)


def _conclude(inputs: Inputs, run: Run, builds: Builds, tracker: Tracker) -> None:
    *_, final = builds.values()
    losses = final.facts["loss"]
    tracker.conclude({"loss": losses})
    rows = [[name, f"{loss['before']:.3f}", f"{loss['after']:.3f}"] for name, loss in losses.items()]
    print_table(["loss per token", "before", "after"], rows, title=f"{final.facts['examples']:,} examples")
    export_model(builds, {"loss": losses} | from_planning(inputs), inputs.config, run)
