"""task=sft: fine-tune on demonstrations or plain text."""

from overopt.config import Config
from overopt.pipeline.execute import executed, show_plan
from overopt.pipeline.export import export_model
from overopt.pipeline.inputs import Inputs
from overopt.pipeline.plan import Planner
from overopt.pipeline.run import Run
from overopt.reporting.terminal import print_table


def run(config: Config, run: Run) -> None:
    inputs = Inputs(config, run)
    plan = Planner(inputs).fine_tuned
    if config.dry_run:
        show_plan(plan(), config)
        return
    with executed(plan, config, run) as (builds, tracker):
        *_, final = builds.values()
        losses = final.facts["loss"]
        tracker.conclude({"loss": losses})
        rows = [[name, f"{loss['before']:.3f}", f"{loss['after']:.3f}"] for name, loss in losses.items()]
        print_table(["loss per token", "before", "after"], rows, title=f"{final.facts['examples']:,} examples")
        export_model(builds, {"loss": losses, "counts": inputs.counts}, config, run)
