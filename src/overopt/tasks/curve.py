"""task=curve: from prompts to proxy and gold reward against KL."""

import os
import shlex
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from overopt.algorithms.settings import Checkpoints, Direct, Online, Pooled, Trained
from overopt.analysis.verdict import highest
from overopt.base.files import Row, typed_path, write_jsonl
from overopt.config import Config, Run, key_of
from overopt.data.splits import BUILT_IN
from overopt.reporting.result import Measured
from overopt.reporting.terminal import print_files
from overopt.reporting.tracking import Tracker
from overopt.runs.execute import carry_out, from_planning, write_summary
from overopt.runs.folder import (
    CURVE_FILES,
    POLICIES,
    TRAINING_FILE,
    export_best,
    export_policies,
    find_policy,
    labelled_by_models,
    publish_curve,
    with_repetition,
)
from overopt.runs.identities import identified
from overopt.runs.rounds import of_rounds, training_rows, with_gold_of
from overopt.runs.sheet import offer_sheet
from overopt.runs.unfinished import INTERRUPTED, Progress
from overopt.runs.warnings import proxy_accuracy
from overopt.runs.watch import Follower
from overopt.scorers.settings import Calling
from overopt.stages.best_of_n import BestOfPool
from overopt.stages.checkpoints import CheckpointsRun
from overopt.stages.inputs import Inputs
from overopt.stages.late_scores import with_late_scores
from overopt.stages.optimize import DirectRun, Measuring, OnlineRun
from overopt.stages.rounds import plan_rounds
from overopt.store.stage import Stage, without_round
from overopt.store.store import Builds


def run(config: Config, run: Run) -> None:
    inputs = Inputs(config, run)
    conclude = partial(_conclude, inputs, run)
    follow = Follower(config, run, conclude) if isinstance(config.method, Checkpoints) else None
    carry_out(identified(inputs, partial(plan, inputs)), conclude, config, run, follow, partial(_leave, inputs, run))


def plan(inputs: Inputs) -> Stage[Measured]:
    measured: Stage[Measured]
    inputs.check_slices()
    match inputs.config.method:
        case Pooled() as method:
            return with_late_scores(inputs, BestOfPool(inputs, method), with_gold=False)
        case Online() as online:
            measured = plan_rounds(inputs, online)
        case Direct() as direct:
            measured = DirectRun(inputs, direct)
        case checkpoints:
            measured = CheckpointsRun(inputs, checkpoints)
    return with_late_scores(inputs, measured, with_gold=inputs.config.gold.when == "after")


def _conclude(inputs: Inputs, run: Run, builds: Builds, tracker: Tracker, unfinished: Row | None = None) -> None:
    config, files = inputs.config, [*CURVE_FILES, "summary.json"]
    on_curve = _on_the_curve(builds)
    policies = [builds[stage].folder for stage in on_curve]
    measured = Measured.in_folder(list(builds.values())[-1].folder)
    measured, findings = _publish(inputs, run, measured, builds, builds, policies, tracker, unfinished)
    peak = findings["peak"]
    if isinstance(config.method, Trained):
        every = peak is None if config.eval.keep_policies is None else config.eval.keep_policies
        steps = [point.position for point in measured.curve.points]
        export_policies(policies, run.folder, steps, peak and peak["step"], every)
        logs = (build.logged() for stage, build in builds.items() if isinstance(stage, Measuring))
        steps_taken = ([row for section, row in log if section == "train"] for log in logs)
        write_jsonl(run.folder / TRAINING_FILE, training_rows(steps_taken, config.iterate.rounds))
        files += [TRAINING_FILE, f"{POLICIES}/"]
    write_summary(findings | {"length_unit": builds[on_curve[-1]].facts["length_unit"]}, builds, config, run)
    print_files(run.folder, files)
    if peak is None and not unfinished and not offer_sheet(measured, config, run.folder):
        print("To add gold:", _adding_gold(inputs, run))


def _leave(inputs: Inputs, run: Run, progress: Progress, unfinished: Row) -> None:
    """The curve so far, if it has a point. A run that diverged would do so again, so it leaves its best policy too."""
    config, files = inputs.config, [*CURVE_FILES, "summary.json"]
    with TemporaryDirectory(prefix=".", dir=run.folder) as scratch:
        if (latest := progress.measured(Path(scratch))) is None:
            return
        measured, behind, builds = latest[0], latest[1].lineage(), progress.builds()  # a later round may have begun
        begun = {stage: folder for stage in behind if (folder := progress.folder(stage.name))}
        built = {stage: builds[stage] for stage in behind if stage in builds}
        # Copying a large model could outlast the time that a stopped job is given.
        policies = [] if unfinished["cause"] == INTERRUPTED else [begun[stage] for stage in _on_the_curve(begun)]
        _, findings = _publish(inputs, run, measured, behind, built, policies, Tracker.silent(), unfinished)
    if isinstance(config.method, Trained):
        steps_taken = (own.values() for own in progress.training.values())
        write_jsonl(run.folder / TRAINING_FILE, training_rows(steps_taken, config.iterate.rounds))
        files.append(TRAINING_FILE)
    facts = next((build.facts for stage, build in builds.items() if stage.name == "optimize"), {})
    write_summary(findings | {"length_unit": facts.get("length_unit", "tokens")}, builds, config, run)
    if policies and "best_policy" in findings:
        export_best(policies, run.folder, findings["peak"]["step"])
        files.append(f"{POLICIES}/")
    print_files(run.folder, files)


def _publish(
    inputs: Inputs,
    run: Run,
    measured: Measured,
    stages: Iterable[Stage[Any]],
    builds: Builds,
    policies: list[Path],
    tracker: Tracker,
    unfinished: Row | None,
) -> tuple[Measured, Row]:
    """The curve's files. Returns the curve as they have it, and all that the summary says of it."""
    config = inputs.config
    if not inputs.has_gold and "gold" not in measured.curve.units:
        measured = with_repetition(measured, run.folder, inputs.with_fields)
    validations = {
        stage.name: build.facts["validation"] for stage, build in builds.items() if "validation" in build.facts
    }
    known = proxy_accuracy(validations) | labelled_by_models(config) | {"unfinished": unfinished}
    trail = next((stage.trail for stage in stages if isinstance(stage, CheckpointsRun)), None)
    known |= {"checkpoints": trail.existing()} if trail else {}
    if policies and isinstance(config.method, Trained) and "gold" in measured.curve.units:
        best = measured.curve.points[highest(measured.curve)].position
        known |= {"best_policy": str(run.folder / POLICIES / "best")} if find_policy(policies, best) else {}
    if config.iterate.rounds > 1:
        known["rounds"] = of_rounds(builds) if unfinished else with_gold_of(measured.curve, of_rounds(builds))
    findings = publish_curve(measured, known, run.folder, tracker, inputs.with_fields, config.eval.slice_by)
    details = from_planning(inputs)
    if trail:
        details |= {"checkpoints": known["checkpoints"], "warnings": [*details["warnings"], *trail.warnings]}
    return measured, findings | details


def _on_the_curve(stages: Iterable[Stage[Any]]) -> list[Stage[Any]]:
    """The stage that drew the last curve, after those of the earlier rounds that it went on from."""
    drawing = [stage for stage in stages if without_round(stage.name) == "optimize"]
    return drawing if isinstance(drawing[-1], OnlineRun) and drawing[-1].earlier else drawing[-1:]


def _adding_gold(inputs: Inputs, run: Run) -> str:
    config, folder = inputs.config, f"data.path={os.path.relpath(run.folder)}"
    if "gold" in run.callables:
        return f'overopt.run("task=score", "{folder}", gold=…)'
    if not inputs.has_gold:
        command = shlex.join(["overopt", "task=score", folder, *_as_typed(run, "data.columns"), *_questions(config)])
        return f"{command}, with gold.model.path=…, gold._target_=… or gold=judge"
    if isinstance(config.gold, Calling):  # it may read the data, and the policy's tokens
        groups = ("gold", "experiment", "model", "tokenizer", "template", "data.columns")
        return shlex.join(["overopt", "task=score", folder, *_as_typed(run, *groups), *_questions(config)])
    return shlex.join(["overopt", "task=score", folder, *_as_typed(run, "gold", "experiment")])


def _as_typed(run: Run, *groups: str) -> list[str]:
    keys = set(run.typed(*groups)) - {"gold.when"}
    return [override for override in run.overrides if key_of(override) in keys]


def _questions(config: Config) -> list[str]:
    """The overrides with which task=score finds the records of the held-out prompts."""
    data = config.data
    if not (path := data.eval_path or data.path):
        return []
    is_training_split = not data.eval_path and path not in BUILT_IN and not typed_path(path).is_file()
    return [f"data.eval_path={path}"] + [f"data.eval_split={data.split}"] * is_training_split
