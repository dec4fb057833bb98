"""What W&B gets from a sweep, and the workspace that shows it."""

import json
from types import SimpleNamespace

import pytest
import support
from support import document, wandb_records, write_rows

from overopt.base.errors import UserError

pytestmark = pytest.mark.slow


def of_type(records, kind):
    return [record[kind] for record in records if record["type"] == kind]


def summary_of(records):
    return {key: value for update in of_type(records, "summary") for key, value in update["update"].items()}


def values_under(tree, wanted):
    if isinstance(tree, dict):
        yield from (value for key, value in tree.items() if key == wanted)
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from values_under(child, wanted)


def test_every_panel_names_keys_that_an_offline_run_logged(overopt, capsys):
    run = overopt("wandb.mode=offline", "method.lr=0.003", "eval.every=1")
    records, found = wandb_records(run), document(run / "summary.json")
    history, summary = [entry["item"] for entry in of_type(records, "history")], summary_of(records)
    config = of_type(records, "run")[0]["config"]["update"]
    assert (summary["verdict"], summary["peak_gold"]) == (found["verdict"], pytest.approx(found["peak"]["gold"]))
    assert summary["fit_beta"] == pytest.approx(found["fit"]["beta"]["value"])

    spec = document(overopt("task=dashboard") / "dashboard.json")["spec"]["section"]
    assert "wandb login" in capsys.readouterr().out
    kinds = set()
    for panel in (panel for section in spec["panelBankConfig"]["sections"] for panel in section["panels"]):
        kind, shown = panel["viewType"], panel["config"]
        kinds.add(kind)
        if kind == "Weave":
            (name,) = [value for value in values_under(shown, "val") if isinstance(value, str)]
            assert any(key.split(".")[0] == name and "table-file" in json.dumps(row) for row in history for key in row)
            continue
        assert shown["groupBy"].removesuffix(".value") in config
        if kind == "Bar Chart":
            assert all(isinstance(summary[key], int | float) for key in shown["metrics"])
        else:
            assert sum({shown["xAxis"], *shown["metrics"]} <= row.keys() for row in history) >= 4, shown
    assert len(kinds) == 3
    (runs,) = spec["runSets"]
    assert {key.removeprefix("summary:") for key in runs["runFeed"]["columnPinned"]} - summary.keys() == {
        "run:displayName"
    }


def test_a_sweeps_runs_share_a_group_and_are_named_by_what_differs(tmp_path):
    row = {"instruction": "a", "answers": list("xyz"), "proxy_scores": [0, 1, 2], "gold_scores": [0, 2, 1]}
    fixed = ["method=bon", f"method.samples={write_rows(tmp_path / 'a.jsonl', [row])}", "hydra.sweep.dir=study"]
    support.command(tmp_path, "-m", *fixed, "seed=range(1)", "method.n=[2],[2,3]")
    runs = [of_type(wandb_records(tmp_path / "study" / job), "run")[0] for job in "01"]
    assert [(run["run_group"], run["display_name"], run["config"]["update"]["variant"]) for run in runs] == [
        ("study", "seed=0 method.n=[2]", "method.n=[2]"),
        ("study", "seed=0 method.n=[2,3]", "method.n=[2,3]"),
    ]


def test_with_a_login_the_workspace_is_saved_and_a_refusal_is_explained(overopt, monkeypatch):
    saved = []

    def save(workspace):
        saved.append((workspace.entity, workspace.project))
        if workspace.project == "gone":
            raise ConnectionError("project not found")
        return SimpleNamespace(url="the address")

    monkeypatch.setattr("wandb_workspaces.workspaces.Workspace.save", save)
    online = ["task=dashboard", "wandb.mode=online", "wandb.entity=team"]
    spec = document(overopt(*online, "dashboard.by=method.kl_coef", 'dashboard.group="it\'s"') / "dashboard.json")
    assert list(values_under(spec["spec"]["section"]["runSets"], "value")) == ["it's"]
    assert saved == [("team", "overopt")]
    assert set(values_under(spec, "groupBy")) == {"method.value.kl_coef"}
    with pytest.raises(UserError, match="project not found"):
        overopt(*online, "wandb.project=gone")


@pytest.mark.parametrize(("key", "meant"), [("method.kl_cof", "method.kl_coef"), ("gold", "gold.model.path")])
def test_grouping_by_an_unknown_setting_is_refused(overopt, key, meant):
    with pytest.raises(UserError, match=f"Did you mean {meant}"):
        overopt("task=dashboard", f"dashboard.by={key}")
