"""A trained model's way from the store into the run folder."""

import shutil

from overopt.config import Config
from overopt.errors import UserError
from overopt.files import Row, write_jsonl
from overopt.models.roles import MEMORY_FILE
from overopt.pipeline.execute import write_summary
from overopt.pipeline.run import Run
from overopt.pipeline.store import OWN_FILES, Builds
from overopt.reporting.terminal import print_files


def export_model(builds: Builds, findings: Row, config: Config, run: Run) -> None:
    """A copy, so that it outlives the store."""
    *_, final = builds.values()
    target = run.folder / "model"
    if (target / MEMORY_FILE).exists():  # an earlier run's, none of whose files may linger
        shutil.rmtree(target)
    elif target.exists():
        raise UserError(f"{target} exists, and overopt didn't write it. Repeat the command with another hydra.run.dir.")
    shutil.copytree(final.folder, target, ignore=shutil.ignore_patterns(*OWN_FILES))
    write_jsonl(run.folder / "training.jsonl", (row for _, row in final.logged()))
    write_summary(findings, builds, config, run)
    print_files(run.folder, ["model/", "training.jsonl", "summary.json"])
