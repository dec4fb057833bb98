"""task=curve: from prompts to proxy and gold reward against KL."""

import os
import shlex
from functools import partial
from pathlib import Path

from overopt.algorithms.settings import BestOfN, Checkpoints, Direct, Online, Trained
from overopt.analysis.verdict import highest
from overopt.base.files import write_jsonl
from overopt.config import Config, Run, key_of
from overopt.data.splits import BUILT_IN
from overopt.reporting.result import Measured
from overopt.reporting.terminal import print_files
from overopt.reporting.tracking import Tracker
from overopt.runs.execute import carry_out, from_planning, write_summary
from overopt.runs.folder import (
    CURVE_FILES,
    POLICIES,
    export_policies,
    labelled_by_models,
    publish_curve,
    with_repetition,
)
from overopt.runs.sheet import offer_sheet
from overopt.runs.warnings import proxy_accuracy
from overopt.runs.watch import Follower
from overopt.scorers.settings import Calling
from overopt.stages.best_of_n import BestOfPool
from overopt.stages.checkpoints import CheckpointsRun
from overopt.stages.inputs import Inputs
from overopt.stages.late_scores import with_late_scores
from overopt.stages.optimize import DirectRun, OnlineRun, policy_folder
from overopt.store.stage import Stage
from overopt.store.store import Builds


def run(config: Config, run: Run) -> None:
    inputs = Inputs(config, run)
    conclude = partial(_conclude, inputs, run)
    follow = Follower(config, run, conclude) if isinstance(config.method, Checkpoints) else None
    carry_out(partial(plan, inputs), conclude, config, run, follow)


def plan(inputs: Inputs) -> Stage[Measured]:
    measured: Stage[Measured]
    inputs.check_slices()
    match inputs.config.method:
        case BestOfN() as method:
            return with_late_scores(inputs, BestOfPool(inputs, method), with_gold=False)
        case Online() as online:
            measured = OnlineRun(inputs, online)
        case Direct() as direct:
            measured = DirectRun(inputs, direct)
        case checkpoints:
            measured = CheckpointsRun(inputs, checkpoints)
    return with_late_scores(inputs, measured, with_gold=inputs.config.gold.when == "after")


def _conclude(inputs: Inputs, run: Run, builds: Builds, tracker: Tracker) -> None:
    config, named = inputs.config, {stage.name: build for stage, build in builds.items()}
    optimized, files = named["optimize"], [*CURVE_FILES, "summary.json"]
    measured = Measured.in_folder(list(builds.values())[-1].folder)
    if not inputs.has_gold and "gold" not in measured.curve.units:
        measured = with_repetition(measured, run.folder, inputs.with_fields)
    validations = {name: build.facts["validation"] for name, build in named.items() if "validation" in build.facts}
    known = proxy_accuracy(validations) | labelled_by_models(config)
    trail = next((stage.trail for stage in builds if isinstance(stage, CheckpointsRun)), None)
    known |= {"checkpoints": trail.existing()} if trail else {}
    if isinstance(config.method, Trained) and "gold" in measured.curve.units:
        best = measured.curve.points[highest(measured.curve)].position
        known |= (
            {"best_policy": str(run.folder / POLICIES / "best")}
            if policy_folder(optimized.folder, best).is_dir()
            else {}
        )
    findings = publish_curve(measured, known, run.folder, tracker, inputs.with_fields, config.eval.slice_by)
    peak = findings["peak"]
    if isinstance(config.method, Trained):
        every = peak is None if config.eval.keep_policies is None else config.eval.keep_policies
        steps = [point.position for point in measured.curve.points]
        export_policies(optimized.folder, run.folder, steps, peak and peak["step"], every)
        write_jsonl(run.folder / "training.jsonl", (row for section, row in optimized.logged() if section == "train"))
        files += ["training.jsonl", f"{POLICIES}/"]
    details = {"length_unit": optimized.facts["length_unit"]} | from_planning(inputs)
    if trail:
        details |= {"checkpoints": known["checkpoints"], "warnings": [*details["warnings"], *trail.warnings]}
    write_summary(findings | details, builds, config, run)
    print_files(run.folder, files)
    if peak is None and not offer_sheet(measured, config, run.folder):
        print("To add gold:", _adding_gold(inputs, run))


def _adding_gold(inputs: Inputs, run: Run) -> str:
    folder = f"data.path={os.path.relpath(run.folder)}"
    if "gold" in run.callables:
        return f'overopt.run("task=score", "{folder}", gold=…)'
    if not inputs.has_gold:
        questions = inputs.config.data.eval_path or inputs.config.data.path
        command = shlex.join(["overopt", "task=score", folder, *[f"data.eval_path={questions}"] * bool(questions)])
        return f"{command}, with gold.model.path=…, gold._target_=… or gold=judge"
    config, groups = inputs.config, ["gold", "experiment"]
    reads_data = isinstance(config.gold, Calling)
    groups += ["model", "tokenizer", "template", "data.columns"] * reads_data
    naming = set(run.typed(*groups)) - {"gold.when"}
    overrides = [override for override in run.overrides if key_of(override) in naming]
    if reads_data and (questions := config.data.eval_path or config.data.path):
        overrides += [f"data.eval_path={questions}"] + [f"data.eval_split={config.data.split}"] * _is_split(config)
    return shlex.join(["overopt", "task=score", folder, *overrides])


def _is_split(config: Config) -> bool:
    """Whether the held-out prompts came from the training split of a folder or a hub data set."""
    path = config.data.path
    return not config.data.eval_path and path not in BUILT_IN and not Path(str(path)).expanduser().is_file()
