"""From a plan to its finished stages, on the trainer that the user chose, with W&B listening."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import Timeout

from overopt.analysis import doubts
from overopt.base import ranks
from overopt.base.console import note
from overopt.base.errors import first_line
from overopt.base.files import Log, Row, in_one_move, read_json, write_json
from overopt.base.process import on_sigterm
from overopt.config import Config, Run
from overopt.distributed.launch import launch
from overopt.distributed.places import given_place, is_shared, jobs_per_device
from overopt.reporting.result import SUMMARY_FILE, SUMMARY_FORMAT, Measured, mark_unfinished
from overopt.reporting.terminal import describe_usage, print_sentences
from overopt.reporting.tracked import ending_columns, run_columns
from overopt.reporting.tracking import Tracker
from overopt.runs.dry_run import list_stages
from overopt.runs.unfinished import Progress, cause_of
from overopt.runs.warnings import Lookout, of_stage
from overopt.stages.inputs import Inputs
from overopt.store.manifest import version_of
from overopt.store.stage import Stage
from overopt.store.store import JOBS, Builds, Store
from overopt.text.fitting import describe
from overopt.training.settings import settle, settle_among

# It gets the final stage and what builds it, which it may call several times, and returns the builds to conclude from.
Follow = Callable[[Stage[Any], Callable[[Log], Builds], Tracker], Builds]
# It writes what the run had learned, and gets the summary's `unfinished`.
Leave = Callable[[Progress, Row], None]


def carry_out(
    plan: Callable[[], Stage[Any] | None],
    conclude: Callable[[Builds, Tracker], None],
    config: Config,
    run: Run,
    follow: Follow | None = None,
    leave: Leave | None = None,
) -> None:
    """Build the plan's stages, then `conclude` from the builds, the final one last. W&B shares the outcome."""
    if config.dry_run:
        list_stages(plan, config)
        return
    store = Store(config.store)
    place = given_place()
    if not ranks.is_main():
        _execute(plan(), store, config, lambda *_: None)
        return
    settings = config.model_dump(mode="json") | {"variant": run.variant}
    tracker = Tracker(config.wandb, settings, run.folder, run.name(config.wandb.name), run.sweep)
    with tracker:
        try:
            final = plan()
        except Exception:
            if run.sweep:  # alone, a run that can't start leaves nothing in W&B
                tracker.start()
            raise
        run.take_folder()
        progress = Progress(final, store.root)
        with store.in_use(), _continued(tracker, store, final, config), _leaving(leave, progress, tracker, config):
            build_all = partial(_execute, final, store, config, progress=progress)
            builds = follow(final, build_all, tracker) if follow and final and not place else build_all(tracker.log)
            conclude(builds, tracker)
            summary = read_json(run.folder / SUMMARY_FILE)
            tracker.conclude(run_columns(summary, summary["warnings"]) | ending_columns(summary["unfinished"]))


@contextmanager
def _leaving(leave: Leave | None, progress: Progress, tracker: Tracker, config: Config) -> Iterator[None]:
    """After a failure, call `leave` while the store still has the drafts, and then raise the run's own error.

    W&B gets no rows here, since a continued run counts them, and no peak, which its table would average.
    """
    try:
        with progress.explaining_damage():
            yield
    except BaseException as error:
        with on_sigterm(lambda: None):  # a launcher sends it as soon as another rank has ended
            unfinished = {"cause": cause_of(error, config), "stage": progress.stage}
            try:
                if leave:
                    leave(progress, unfinished)
            except Exception as second:
                note(f"The curve so far could not be written: {first_line(second)}")
            tracker.conclude(ending_columns(unfinished))
        raise


@contextmanager
def _continued(tracker: Tracker, store: Store, final: Stage[Any] | None, config: Config) -> Iterator[None]:
    """Starts the tracker from the run that the same command left unfinished, if there is one."""
    if final is None:
        tracker.start()
        yield
        return
    stages = final.lineage()
    inputs = [stage.describe(dict.fromkeys(stages, ""), config.trainer) for stage in stages]
    name = final.key({"inputs": inputs, "wandb": config.wandb.model_dump()})
    marker = store.root / JOBS / f"{name}.wandb"
    with ExitStack() as held:
        try:
            held.enter_context(store.lock(marker.name).acquire(timeout=0))
        except Timeout:  # that run is alive
            marker = marker.with_stem(uuid4().hex)
        if run_id := tracker.start(marker.read_text(encoding="utf-8") if marker.exists() else None):
            marker.write_text(run_id, encoding="utf-8")
        yield
        marker.unlink(missing_ok=True)


def _execute(
    final: Stage[Any] | None, store: Store, config: Config, log: Log, progress: Progress | None = None
) -> Builds:
    if final is None:
        return {}
    trainer, stages, place = config.trainer, final.lineage(), given_place()
    existing, lookout = store.survey(final, trainer), Lookout(config)
    lookout.expect(final, existing)
    log = progress.before(lookout.before(log)) if progress else lookout.before(log)
    loads_models = any(stage.needs_models and stage not in existing for stage in stages)
    fit = None
    if place or loads_models:
        import torch

        from overopt.runs.batch_sizes import for_stage

        gpus, begun = torch.cuda.device_count(), store.layouts_begun(final, existing, trainer)
        trainer = settle_among(trainer, place.count, begun) if place else settle(trainer, gpus, begun)
        fit = partial(for_stage, config, jobs_per_device())  # each rank looks at its own device, as a stage begins
        if trainer.zero_stage is not None:
            note(f"DeepSpeed ZeRO-{trainer.zero_stage}, ranks: {trainer.processes}")
        elif gpus:
            note("One process on one GPU, without DeepSpeed")
    work = partial(store.build, stages, trainer, fit=fit)
    # A parallel sweep's worker must outlive a job that is killed for its memory, or all the other jobs end too.
    if place or (loads_models and (trainer.zero_stage is not None or is_shared())):
        builds = launch(work, trainer.processes or 1, log, trainer.patience)
    else:
        builds = work(log)
    for stage, build in zip(stages, builds, strict=True):
        for subject, tally in build.facts.get("counts", {}).items():
            if tally:
                note(f"{stage.name}, {subject}: {describe(tally)}")
    return dict(zip(stages, builds, strict=True))


def from_planning(inputs: Inputs) -> Row:
    """What a summary says of a run's inputs."""
    planned = {"counts": inputs.counts, "templates": inputs.templates, "warnings": inputs.warnings}
    return planned | {"identities": inputs.identities}


def write_summary(findings: Row, builds: Builds, config: Config, run: Run) -> None:
    """`summary.json`: what a task found, why to doubt it, and how it came about."""
    unknown = {"versions": None, "device": None}  # of a released build, which today's must not stand in for
    stages = [
        {"name": stage.name, "key": build.key, "reused": build.reused, **unknown, **build.facts}
        for stage, build in builds.items()
    ]
    packages = ("overopt", "torch", "transformers", "tokenizers", "deepspeed", "hydra-core", "wandb", "numpy")
    versions = {package: version_of(package) for package in packages}
    settings = config.model_dump(mode="json")
    origin = {"stages": stages, "versions": versions, "settings": settings}
    summary: Row = {"format": SUMMARY_FORMAT, "task": config.task, "warnings": [], "templates": {}}
    summary["started_with"] = run.labels
    summary |= findings | {"usage": _usage(builds)} | origin
    on_the_way = (each for stage, build in builds.items() for each in of_stage(stage.name, build.folder, settings))
    summary["warnings"] = [*summary["warnings"], *on_the_way]
    measured = Measured.in_folder(run.folder) if "verdict" in findings else None
    curve, samples = (measured.curve, measured.excerpt()) if measured else (None, ())
    summary["warnings"] = doubts.of_run(summary, curve, samples)
    summary.setdefault("unfinished", None)
    for build in builds.values():  # the folder's files were made from theirs
        build.check_unchanged()
    publish_summary(summary, run.folder)


def publish_summary(summary: Row, folder: Path) -> None:
    """The last file of a run folder. What the scorers spent and the warnings are printed too."""
    with in_one_move(folder / SUMMARY_FILE) as draft:
        write_json(draft, summary)
    mark_unfinished(folder, summary["unfinished"])
    print_sentences(describe_usage(scorer, usage) for scorer, usage in summary["usage"].items())
    print_sentences(f"Warning: {warning['message']}" for warning in summary["warnings"])


def _usage(builds: Builds) -> Row:
    """What the called scorers spent in the stages that this run built."""
    spent: dict[str, Counter[str]] = defaultdict(Counter)
    for build in builds.values():
        for scorer, usage in () if build.reused else build.facts.get("usage", {}).items():
            spent[scorer].update(usage)
    counted = ("calls", "reused", "retries", "failures", "skipped", "prompt_tokens", "completion_tokens")
    return {scorer: {name: usage[name] for name in counted} for scorer, usage in spent.items()}
