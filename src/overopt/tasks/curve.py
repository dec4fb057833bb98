"""task=curve: from prompts to proxy and gold reward against KL."""

import os
import shlex
from functools import partial

from overopt.algorithms.settings import BestOfN, Direct, Online, Trained
from overopt.base.files import write_jsonl
from overopt.config import Config, Run, key_of
from overopt.reporting.result import Measured
from overopt.reporting.terminal import print_files
from overopt.reporting.tracking import Tracker
from overopt.runs.execute import carry_out, from_planning, write_summary
from overopt.runs.folder import CURVE_FILES, POLICIES, export_policies, publish_curve
from overopt.runs.warnings import proxy_accuracy
from overopt.stages.best_of_n import BestOfPool
from overopt.stages.gold import LateGold
from overopt.stages.inputs import Inputs
from overopt.stages.optimize import CheckpointsRun, DirectRun, OnlineRun
from overopt.store.stage import Stage
from overopt.store.store import Builds


def run(config: Config, run: Run) -> None:
    inputs = Inputs(config, run)
    carry_out(partial(plan, inputs), partial(_conclude, inputs, run), config, run)


def plan(inputs: Inputs) -> Stage[Measured]:
    measured: Stage[Measured]
    match inputs.config.method:
        case BestOfN() as method:
            return BestOfPool(inputs, method)
        case Online() as online:
            measured = OnlineRun(inputs, online)
        case Direct() as direct:
            measured = DirectRun(inputs, direct)
        case checkpoints:
            measured = CheckpointsRun(inputs, checkpoints)
    return LateGold(inputs, measured) if inputs.config.gold.when == "after" else measured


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
    if peak is None and "gold" in run.callables:
        print(f'To add gold: overopt.run("task=score", "data.path={os.path.relpath(run.folder)}", gold=…)')
    elif peak is None:
        naming = set(run.typed("gold", "experiment")) - {"gold.when"}
        gold = [override for override in run.overrides if key_of(override) in naming]
        print("To add gold:", shlex.join(["overopt", "task=score", f"data.path={os.path.relpath(run.folder)}", *gold]))
