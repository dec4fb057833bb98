"""From a plan to its finished stages, on the trainer that the user chose, with W&B listening."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import PackageNotFoundError, version

from overopt.config import Config
from overopt.console import note
from overopt.errors import HubError
from overopt.files import Row, write_json
from overopt.pipeline.launch import launch, settle
from overopt.pipeline.plans.outline import outline
from overopt.pipeline.run import Run
from overopt.pipeline.stage import Log, Stage
from overopt.pipeline.store import Builds, Store
from overopt.reporting.tracking import Tracker
from overopt.sources import without_downloads
from overopt.text.fitting import describe

SUMMARY_FORMAT = 1


def carry_out(plan: Callable[[], Stage], conclude: Callable[[Builds, Tracker], None], config: Config, run: Run) -> None:
    """Build the plan's stages, then `conclude` from the builds, the final one last. W&B shares the outcome."""
    if config.dry_run:
        _list_stages(plan, config)
        return
    name = " ".join(filter(None, [config.wandb.name, *(run.differences if run.sweep or not config.wandb.name else ())]))
    settings = config.model_dump(mode="json") | {"variant": run.variant}
    tracker = Tracker(config.wandb, settings, run.folder, name or None, run.sweep)
    with tracker:
        # Alone, a run that can't start leaves nothing in W&B. In a sweep it must show up as failed.
        if run.sweep:
            tracker.start()
        final = plan()
        tracker.start()
        conclude(_execute(final, config, tracker.log), tracker)


def _list_stages(plan: Callable[[], Stage], config: Config) -> None:
    try:
        with without_downloads():
            final = plan()
    except HubError as error:
        setting = str(error).partition(":")[0]
        note(f"{setting} is neither here nor downloaded yet, so the stages follow from the settings, unchecked.")
        actions = dict.fromkeys(outline(config), "build")
    else:
        existing = Store(config.store).survey(final)
        actions = {
            stage.name: f"reuse  {existing[stage].key}" if stage in existing else "build" for stage in final.lineage()
        }
    for name, action in actions.items():
        print(f"{name:<14} {action}")


def _execute(final: Stage, config: Config, log: Log) -> Builds:
    store, trainer, stages = Store(config.store), config.trainer, final.lineage()
    existing = store.survey(final)
    loads_models = any(stage.needs_models and stage not in existing for stage in stages)
    if loads_models:
        import torch

        trainer = settle(trainer, torch.cuda.device_count())
    work = partial(store.build, stages, trainer)
    try:
        if loads_models and trainer.zero_stage is not None:
            note(f"DeepSpeed ZeRO-{trainer.zero_stage}, ranks: {trainer.processes}")
            builds = launch(work, trainer.processes or 1, log)
        else:
            builds = work(log)
    finally:
        store.remove_abandoned()
    for stage, build in zip(stages, builds, strict=True):
        for subject, tally in build.facts.get("counts", {}).items():
            if tally:
                note(f"{stage.name}, {subject}: {describe(tally)}")
    return dict(zip(stages, builds, strict=True))


def write_summary(findings: Row, builds: Builds, config: Config, run: Run) -> None:
    """`summary.json`: what a task found, and how that came about."""
    stages = [
        {"name": stage.name, "key": build.key, "reused": build.reused, **build.facts} for stage, build in builds.items()
    ]
    packages = ("overopt", "torch", "transformers", "tokenizers", "deepspeed", "hydra-core", "wandb", "numpy")
    versions = {package: _version(package) for package in packages}
    origin = {"stages": stages, "versions": versions, "settings": config.model_dump(mode="json")}
    write_json(run.folder / "summary.json", {"format": SUMMARY_FORMAT, "task": config.task} | findings | origin)


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
