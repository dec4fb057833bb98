"""task=curve: from prompts to proxy and gold reward against KL."""

import os
import shlex
from functools import partial

from overopt.config import Config
from overopt.files import write_jsonl
from overopt.methods.settings import Trained
from overopt.pipeline.execute import carry_out, from_planning, write_summary
from overopt.pipeline.export import POLICIES, export_policies
from overopt.pipeline.inputs import Inputs
from overopt.pipeline.measured import Measured
from overopt.pipeline.plans.curve import plan_curve
from overopt.pipeline.plans.parts import Parts
from overopt.pipeline.publish import CURVE_FILES, publish_curve
from overopt.pipeline.run import Run, key_of
from overopt.pipeline.store import Builds
from overopt.pipeline.warnings import proxy_accuracy
from overopt.reporting.terminal import print_files
from overopt.reporting.tracking import Tracker


def run(config: Config, run: Run) -> None:
    inputs = Inputs(config, run)
    carry_out(partial(plan_curve, Parts(inputs)), partial(_conclude, inputs, run), config, run)


def _conclude(inputs: Inputs, run: Run, builds: Builds, tracker: Tracker) -> None:
    config, named = inputs.config, {stage.name: build for stage, build in builds.items()}
    optimized, files = named["optimize"], [*CURVE_FILES, "summary.json"]
    measured = Measured.in_folder(named.get("gold", optimized).folder)
    validations = {name: build.facts["validation"] for name, build in named.items() if "validation" in build.facts}
    findings = publish_curve(measured, proxy_accuracy(validations), run.folder, tracker, inputs.with_fields)
    peak = findings["peak"]
    if isinstance(config.method, Trained):
        every = peak is None if config.eval.keep_policies is None else config.eval.keep_policies
        steps = [point.position for point in measured.curve.points]
        export_policies(optimized.folder, run.folder, steps, peak and peak["step"], every)
        write_jsonl(run.folder / "training.jsonl", (row for section, row in optimized.logged() if section == "train"))
        files += ["training.jsonl", f"{POLICIES}/"]
    details = {"length_unit": optimized.facts["length_unit"]} | from_planning(inputs)
    write_summary(findings | details, builds, config, run)
    print_files(run.folder, files)
    if peak is None:
        naming = set(run.typed("gold", "experiment")) - {"gold.when"}
        gold = [override for override in run.overrides if key_of(override) in naming]
        print("To add gold:", shlex.join(["overopt", "task=score", f"data.path={os.path.relpath(run.folder)}", *gold]))
