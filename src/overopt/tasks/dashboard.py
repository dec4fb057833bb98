"""task=dashboard: a saved W&B workspace for the project's runs."""

import difflib
import shlex

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from overopt.algorithms.settings import METHODS
from overopt.base.errors import UserError, first_line
from overopt.base.files import Row, write_json
from overopt.base.settings import flattened
from overopt.config import Config, Run
from overopt.reporting.settings import Dashboard
from overopt.reporting.terminal import print_files
from overopt.reporting.tracking import chosen_mode
from overopt.scorer_kinds import keys_of

FORMAT = 1

_CONCLUSIONS = {"peak_gold": "Peak gold", "peak_kl": "KL at the peak", "drop": "Drop after the peak"}
_LAW = {"fit_alpha": "α", "fit_beta": "β"}
_HEALTH = ("reward", "loss", "grad_norm", "entropy", "clip_fraction", "approx_kl", "explained_variance", "unfinished")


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


def build_workspace(settings: Dashboard, entity: str, project: str) -> workspaces.Workspace:
    by = settings.by or "variant"
    over_seeds = {"groupby": panels.Config(by), "groupby_aggfunc": "mean", "groupby_rangefunc": "stderr"}

    def line(title: str, x: str, y: str) -> panels.LinePlot:
        return panels.LinePlot(title=title, x=x, y=[y], **over_seeds)

    def bars(titles: dict[str, str]) -> list[panels.BarPlot]:
        return [panels.BarPlot(title=title, metrics=[key], **over_seeds) for key, title in titles.items()]

    sections = {
        "Curves": [line(f"{name.capitalize()} against √KL", "sqrt_kl", name) for name in ("gold", "proxy", "length")],
        "Peak by setting": bars(_CONCLUSIONS),
        "Scaling law by setting": bars(_LAW),
        "Training health": [line(name.replace("_", " "), "train/step", f"train/{name}") for name in _HEALTH],
        "Answers": [panels.WeavePanelSummaryTable(table_name="answers")],
    }
    runs = workspaces.RunsetSettings(
        filters=f"Metric('Group') == {settings.group!r}" if settings.group else "",
        groupby=[workspaces.Config(by)],
        order=[workspaces.Ordering(workspaces.Summary("peak_gold"), ascending=False)],
        pinned_columns=[f"summary:{key}" for key in ("verdict", *_CONCLUSIONS, *_LAW)],
    )
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=settings.name,
        sections=[workspaces.Section(name=name, panels=shown, is_open=True) for name, shown in sections.items()],
        runset_settings=runs,
    )


def specification(workspace: workspaces.Workspace) -> Row:
    """What `save` would send. The library has no public name for it."""
    return workspace._to_model().spec.model_dump(mode="json", by_alias=True, exclude_none=True)
