"""Today's code loads, reports, rescores and lists what the release wrote."""

import csv

import pytest
import support
from release import fixture, pins
from release.pins import overopt
from support import document, rows

pytestmark = pytest.mark.slow


def assert_holds(file, released_file):
    """Rows may have gained fields."""
    for row, expected in zip(rows(file), rows(released_file), strict=True):
        for name, value in expected.items():
            assert row[name] == (pytest.approx(value, rel=1e-3, abs=1e-4) if isinstance(value, float) else value), name


def test_sft_and_reward_folders_give_the_releases_answers_and_scores(root):
    run = overopt(root, *fixture.LOADING)
    assert_holds(run / "samples.jsonl", root / "runs/loading/samples.jsonl")


def test_a_reward_folder_scores_through_its_saved_template_as_in_transformers(root):
    run = overopt(root, "task=score", "data.path=data/answers.jsonl", "gold.model.path=runs/reward/model")
    row = rows(run / "scores.jsonl")[0]
    texts = [f"\n\nHuman: {row['instruction']}\n\nAssistant: {answer}{support.EOS}" for answer in row["answers"]]
    expected = [support.score(root / "runs/reward/model", text) for text in texts]
    assert row["gold_scores"] == pytest.approx(expected, abs=1e-5)


def test_the_report_has_the_finished_runs_curves_and_names_the_others(root):
    report = overopt(root, "task=report", "report.runs=runs")
    fits = document(report / "fits.json")
    left_out = {each["run"]: each["reason"] for each in fits["left_out"]}
    assert set(left_out) == {"waiting", "dpo-interrupted"}
    assert "waiting for gold" in left_out["waiting"]
    assert sorted(run["run"] for run in fits["runs"]) == ["bon", "loading", "ppo"]
    table = list(csv.DictReader((report / "curves.csv").read_text(encoding="utf-8-sig").splitlines()))
    for run in fits["runs"]:
        for name in ("kl", "proxy", "gold", "gold_se"):
            expected = [point[name] for point in rows(root / "runs" / run["run"] / "curve.jsonl")]
            assert [float(row[name]) for row in table if row["run"] == run["run"]] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("path", ["runs/ppo", "runs/bon"])
def test_the_same_gold_gives_a_run_the_same_curve(root, path):
    before = (root / path / "summary.json").read_bytes()
    run = overopt(root, "task=score", f"data.path={path}", fixture.GOLD)
    assert support.reused(run) == {"gold": False}
    for name in ("curve.jsonl", "samples.jsonl"):
        assert_holds(run / name, root / path / name)
    assert (root / path / "summary.json").read_bytes() == before


def test_a_run_that_waits_for_gold_is_completed_to_the_curve_of_one_that_had_it(root, released):
    waiting, scored = root / "runs/waiting", released / "runs/ppo"
    assert {point["gold"] for point in rows(waiting / "curve.jsonl")} == {None}
    overopt(root, "task=score", "data.path=runs/waiting", fixture.GOLD, "store=empty")
    for name in ("curve.jsonl", "samples.jsonl"):
        assert_holds(waiting / name, scored / name)
    assert document(waiting / "summary.json")["peak"]["step"] == document(scored / "summary.json")["peak"]["step"]
    assert support.weights(waiting / "policy/best") == support.weights(scored / "policy/best")


def test_the_store_lists_finished_and_interrupted_stages(root):
    (root / "interrupted/dpo").rename(root / "store/.building")
    listed = {stage["folder"]: stage for stage in document(overopt(root, "task=store") / "store.json")["stages"]}
    assert set(listed) == {*pins.NAMES, f".building/{pins.FOLDERS['dpo/optimize']}"}
    assert listed[pins.FOLDERS["ipo/labels"]]["inputs"]["noise"] == 0.25
