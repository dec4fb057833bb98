"""A trained model's way from the store into the run folder. Copies, so that they outlive the store."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from overopt.config import Config
from overopt.errors import UserError
from overopt.files import Row, write_jsonl
from overopt.models.roles import MEMORY_FILE
from overopt.pipeline.execute import write_summary
from overopt.pipeline.run import Run
from overopt.pipeline.store import OWN_FILES, Builds
from overopt.reporting.terminal import print_files

POLICIES = "policy"


def export_model(builds: Builds, findings: Row, config: Config, run: Run) -> None:
    *_, final = builds.values()
    _copy_model(final.folder, run.folder / "model")
    write_jsonl(run.folder / "training.jsonl", (row for _, row in final.logged()))
    write_summary(findings, builds, config, run)
    print_files(run.folder, ["model/", "training.jsonl", "summary.json"])


def policy_folder(parent: Path, step: int) -> Path:
    return parent / f"step-{step}"


def export_policies(source: Path, run_folder: Path, steps: Sequence[int], best: int | None, every: bool) -> None:
    """`source` holds policies by step. `every` copies them all, beside `final` and `best`."""
    target = run_folder / POLICIES
    for earlier in target.glob(f"*/{MEMORY_FILE}"):
        shutil.rmtree(earlier.parent)
    names = {policy_folder(target, step): step for step in steps if every}
    for folder, step in (names | {target / "final": steps[-1]}).items():
        _copy_model(policy_folder(source, step), folder)
    export_best(source, run_folder, best)


def export_best(source: Path, run_folder: Path, best: int | None) -> None:
    """It is there if gold was scored during training, or every policy was kept."""
    if best is not None and policy_folder(source, best).is_dir():
        _copy_model(policy_folder(source, best), run_folder / POLICIES / "best")


def _copy_model(source: Path, target: Path) -> None:
    if (target / MEMORY_FILE).exists():  # an earlier run's, none of whose files may linger
        shutil.rmtree(target)
    elif target.exists():
        raise UserError(f"{target} exists, and overopt didn't write it. Repeat the command with another hydra.run.dir.")
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(*OWN_FILES))
