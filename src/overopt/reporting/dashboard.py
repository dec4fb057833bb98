"""A saved W&B workspace, of the keys that `tracking.py` logs."""

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from overopt.base.files import Row
from overopt.reporting.settings import Dashboard

_CONCLUSIONS = {"peak_gold": "Peak gold", "peak_kl": "KL at the peak", "drop": "Drop after the peak"}
_LAW = {"fit_alpha": "α", "fit_beta": "β"}
_HEALTH = ("reward", "loss", "grad_norm", "entropy", "clip_fraction", "approx_kl", "explained_variance", "unfinished")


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
