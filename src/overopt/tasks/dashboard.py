"""task=dashboard: a saved W&B workspace for the project's runs."""

import difflib
import shlex

import wandb

from overopt.algorithms.settings import METHODS
from overopt.base.errors import UserError, first_line
from overopt.base.files import write_json
from overopt.base.settings import flattened
from overopt.config import Config, Run, keys_of
from overopt.reporting.dashboard import build_workspace, specification
from overopt.reporting.terminal import print_files
from overopt.reporting.tracking import chosen_mode

FORMAT = 1


def run(config: Config, run: Run) -> None:
    _check_grouping(config)
    tracking = config.wandb
    try:
        workspace = build_workspace(config.dashboard, tracking.entity or "", tracking.project)
    except ValueError as error:
        raise UserError("dashboard.name: W&B refuses it. Use plain text without emoji.") from error
    title = {"format": FORMAT, "entity": tracking.entity, "project": tracking.project, "name": workspace.name}
    write_json(run.folder / "dashboard.json", title | {"spec": specification(workspace)})
    print_files(run.folder, ["dashboard.json"])
    try:
        if chosen_mode(tracking) == "online":
            workspace.entity = tracking.entity or wandb.Api().default_entity
            print(f"Saved the workspace: {workspace.save().url}")
            return
    except Exception as error:  # the client lets its HTTP and GraphQL libraries' errors through
        raise UserError(
            f"W&B did not save the workspace: {first_line(error)}\n"
            f"Check `wandb login` and wandb.entity, and that the project {tracking.project} has runs."
        ) from error
    typed = [override for override in run.overrides if not override.startswith("wandb.mode=")]
    print(
        "Not published: W&B is offline or you are not logged in. To publish, run `wandb login`, upload offline runs "
        f"with `wandb sync`, then: overopt {shlex.join([*typed, 'wandb.mode=online'])}"
    )


def _check_grouping(config: Config) -> None:
    """W&B would show one group of everything, and no error."""
    by = config.dashboard.by
    of_methods = (f"method.{key}" for kind in METHODS.values() for key in keys_of(kind))
    known = {*flattened(config.model_dump(mode="json")), *of_methods, "gold._target_", "proxy._target_"}
    if by and by not in known and not by.startswith(("gold.arguments.", "proxy.arguments.")):
        entries = [key for key in (f"{by}.name", f"{by}.path", f"{by}.model.path") if key in known]
        close = entries or difflib.get_close_matches(by, known, n=1)
        advice = f"Did you mean {close[0]}?" if close else "overopt --help lists them."
        raise UserError(f"dashboard.by={by} is not a setting. {advice}")
