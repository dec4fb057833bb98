"""What a run leaves when it fails, what it does with an earlier run's files, and how a report tells runs apart."""

import html
import importlib
import json
import os
import shutil
import signal
import sys
from collections import Counter
from functools import partial

import pytest
import support
import torch
from simulated import write_run
from support import document, rows

import overopt as api
from overopt import cli
from overopt.base.errors import UserError
from overopt.config import Run
from overopt.experiment.online import OnlineTraining
from overopt.functions import Function
from overopt.runs import execute
from overopt.runs.claim import RECORD_FILE, claimed
from overopt.runs.identities import identified
from overopt.runs.unfinished import cause_of, whole_points
from overopt.store.store import Build
from overopt.tasks import curve

FALLING = [0, 2, 3, 2, 1, 0]
SCORERS = """
import os, pathlib

def size(answers):
    return [len(answer) for answer in answers]

def gold(answers, api_key=None):
    with pathlib.Path(__file__).with_name("calls").open("a") as calls:
        calls.write("x")
    if pathlib.Path(calls.name).stat().st_size == int(os.environ.get("FAILING_CALL", 0)):
        if os.environ.get("RANK"):
            os.kill(os.getpid(), 9)
        raise ValueError(f"{api_key} was refused")
    return [len(set(answer)) for answer in answers]
"""


@pytest.fixture
def again(tiny, tmp_path, module, monkeypatch):
    """Runs a small curve with functions for scorers, into the same folder each time."""
    name, folder = module(SCORERS), tmp_path / "run"
    own = [f"proxy._target_={name}.size", f"gold._target_={name}.gold", "gold.keep_scores=false", "trainer=single"]
    fixed = [*tiny.overrides, *own, f"store={tmp_path / 'store'}", "wandb.mode=disabled"]

    def run(*overrides):
        folder.mkdir(exist_ok=True)
        cli.perform(support.compose(*fixed, *overrides), folder, (*fixed, *overrides))
        return folder

    run.folder, run.overrides = folder, fixed
    return run


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.setattr("overopt.tasks.report.write_figures", lambda *_: "figures/")

    def run(runs):
        folder = support.perform(tmp_path / "report", "task=report", f"report.runs={runs}")
        return document(folder / "fits.json"), html.unescape((folder / "report.html").read_text().split("<script")[0])

    return run


def at_step(monkeypatch, number, event):
    step = OnlineTraining.step

    def stepping(training, own):
        if own == number:
            event(training)
        return step(training, own)

    monkeypatch.setattr(OnlineTraining, "step", stepping)


def diverge(training):
    with training.policy() as policy, torch.no_grad():
        for weight in policy.model.parameters():
            weight.fill_(torch.nan)


def steps(folder, name="curve.jsonl"):
    return [row["step"] for row in rows(folder / name)]


def listing(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file())


@pytest.mark.slow
def test_a_nan_at_step_18_of_20_leaves_the_curve_so_far_and_the_same_command_finishes_it(again, monkeypatch, capsys):
    settings, folder = ["method.steps=20", "eval.every=8", "method.rollouts=4", "trainer.save_every=0"], again.folder
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"NaN or infinity in .* at step 18"):
        at_step(patch, 18, diverge)
        again(*settings)
    result = api.load(folder)
    assert (steps(folder), steps(folder, "training.jsonl")) == ([0, 8, 16], list(range(1, 18)))
    assert "at step 18" in result.unfinished and result.summary["unfinished"]["stage"] == "optimize"
    assert "unfinished" in result.plot().get_suptitle() and "Unfinished" in repr(result)
    assert "Warning: This run is unfinished, and its curve ends at step 16. NaN" in capsys.readouterr().out
    assert (folder / "curve.png").exists() and os.listdir(folder / "policy") == ["best"]  # noqa: PTH208
    so_far, samples = result.curve, result.samples
    whole = api.load(again(*settings))
    assert (whole.curve[:3], whole.samples[: len(samples)], steps(folder)) == (so_far, samples, [0, 8, 16, 20])
    assert whole.unfinished is None and "unfinished" not in [each["code"] for each in whole.warnings]
    assert not (folder / ".unfinished").exists()


def run_out_of_memory(_):
    raise MemoryError


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "event", "error", "cause", "reached"),
    [
        (1, run_out_of_memory, UserError, "out of memory", [0]),
        (3, lambda _: signal.raise_signal(signal.SIGINT), KeyboardInterrupt, "interrupted", [0, 2]),
        (3, lambda _: signal.raise_signal(signal.SIGTERM), KeyboardInterrupt, "interrupted", [0, 2]),
    ],
    ids=["memory", "ctrl-c", "sigterm"],
)
def test_any_early_end_leaves_its_points(again, monkeypatch, step, event, error, cause, reached):
    at_step(monkeypatch, step, event)
    with pytest.raises(error):
        again("method.steps=6")
    result = api.load(again.folder)
    assert cause in result.unfinished and steps(again.folder) == reached
    assert not any("KL never passed" in each["message"] for each in result.warnings)


@pytest.mark.slow
def test_a_lost_rank_leaves_the_curve_and_wandb_learns_why(again, monkeypatch):
    monkeypatch.setenv("FAILING_CALL", "3")
    monkeypatch.setattr(execute, "is_shared", lambda: True)  # a parallel sweep's job gets a rank without DeepSpeed
    with pytest.raises(UserError, match="killed by signal 9"):
        again("method.steps=6", "wandb.mode=offline")
    assert "killed by signal 9" in api.load(again.folder).unfinished and steps(again.folder) == [0, 2]
    updates = [each["summary"]["update"] for each in support.wandb_records(again.folder) if each["type"] == "summary"]
    told = {key: value for update in updates for key, value in update.items()}
    assert told["unfinished"] is True and "signal 9" in told["unfinished_cause"] and "verdict" not in told


@pytest.mark.slow
def test_a_failed_late_gold_leaves_the_curve_without_its_secret_and_scoring_keeps_the_mark(again, overopt, monkeypatch):
    monkeypatch.setenv("FAILING_CALL", "2")
    with pytest.raises(UserError, match="was refused"):
        again("method.steps=2", "gold.when=after", "+gold.arguments.api_key=hush-hush-1234")
    result = api.load(again.folder)
    assert (result.verdict, steps(again.folder), result.summary["unfinished"]["stage"]) == (None, [0, 2], "gold")
    assert "was refused" in result.unfinished
    assert not any(b"hush-hush" in file.read_bytes() for file in again.folder.iterdir() if file.is_file())
    scored = overopt("task=score", f"data.path={again.folder}/samples.jsonl", "gold._target_=users_own.size")
    for each in map(api.load, (scored, again.folder)):
        assert each.verdict and "was refused" in each.unfinished
        assert each.summary["identities"]["gold"] != result.summary["identities"]["gold"]
        assert each.summary["identities"]["policy"] == result.summary["identities"]["policy"]


def test_a_half_written_point_is_left_out(tmp_path):
    file = support.write_rows(tmp_path / "samples.jsonl", [{"step": step} for step in (0, 0, 2, 2)])
    whole = file.read_bytes()
    for size in range(len(whole) + 1):
        file.write_bytes(whole[:size])
        assert [row["step"] for row in whole_points(file, 2)] == [0, 0, 2, 2][: 2 * (2 * size // len(whole))]


def test_a_ranks_traceback_gives_one_line_without_a_secret():
    config = support.inputs("gold._target_=a.b", "+gold.arguments.api_key=hush-hush-1234").config
    text = 'rank 1: KeyError: hush-hush-1234\nTraceback (most recent call last):\n  File "a.py", line 1\n'
    assert cause_of(UserError(text), config) == "rank 1: KeyError: (hidden)."


@pytest.mark.slow
@pytest.mark.parametrize("is_released", [False, True])
def test_no_file_of_an_earlier_run_stays_beside_a_new_or_a_failed_one(again, overopt, is_released):
    folder = again("method.steps=2")
    for own in (folder / "notes.txt", folder / "policy/final/README.md"):
        own.write_text("mine")
        os.utime(own, (2**32, 2**32))
    if is_released:
        (folder / RECORD_FILE).unlink()
    before = listing(folder)
    with pytest.raises(UserError, match=r"model\.path reads .*policy/best"):
        again("method=bon", f"model.path={folder}/policy/best")
    with pytest.raises(UserError, match=r"README\.md exists"):
        again("method.steps=2")
    assert listing(folder) == before
    mine = ["notes.txt", "policy/final/README.md"]
    assert set(listing(again("method=bon", "method.pool=4", "method.n=[4]"))) == {
        *curve.CURVE_FILES,
        "summary.json",
        *mine,
    }
    before = listing(folder)
    with pytest.raises(UserError, match=r"gone\.jsonl"):
        again("method=bon", "data.path=gone.jsonl")
    assert listing(folder) == before  # a typing mistake costs no result
    config = support.inputs("method=bon").config
    with pytest.raises(UserError), claimed(config, Run(folder)) as run:
        run.take_folder()
        raise UserError("gone.jsonl")
    assert listing(folder) == mine
    for use in (partial(api.load, folder), partial(overopt, "task=score", f"data.path={folder}")):
        with pytest.raises(UserError, match=r"a curve: .*gone\.jsonl|no curve\. .*gone\.jsonl"):
            use()


def claim(folder, *overrides, writes=(), **more):
    with claimed(support.inputs(*overrides).config, Run(folder, **more)) as run:
        run.take_folder()
        for name in writes:
            (folder / name).parent.mkdir(exist_ok=True, parents=True)
            (folder / name).write_text("{}")
        return (folder / RECORD_FILE).read_bytes()


def test_what_a_killed_run_wrote_is_removed_too(tmp_path):
    record = claim(tmp_path, writes=["samples.jsonl", "policy/final/config.json"])
    (tmp_path / RECORD_FILE).write_bytes(record)  # as it was while the run lasted
    claim(tmp_path, "method=bon")
    assert listing(tmp_path) == [] and not (tmp_path / "policy").exists()


def test_a_model_that_the_run_reads_stays_until_a_run_does_not(tmp_path):
    claim(tmp_path, "task=sft", writes=["model/config.json", "training.jsonl"])
    with pytest.raises(UserError, match=r"model\.path reads"):
        claim(tmp_path, "task=sft", f"model.path={tmp_path}/model")
    claim(tmp_path, f"model.path={tmp_path}/model")
    assert listing(tmp_path) == ["model/config.json"]
    claim(tmp_path)
    assert listing(tmp_path) == []


@pytest.mark.parametrize(
    ("is_own", "names", "overrides", "message"),
    [
        (False, ["training.jsonl"], [], "no earlier run"),
        (False, ["summary.json"], [], "no earlier run"),
        (False, ["sheet.csv", "sheet-key.json"], [], "people's scores"),
        (True, ["samples.jsonl"], ["task=score", "data.path={}"], "data.path reads"),
        (True, ["samples.jsonl"], ["task=audit", "data.path={}/s*.jsonl"], "data.path reads"),
        (True, ["samples.jsonl"], ["gold._target_=a.b", "+gold.arguments.of={}/samples.jsonl"], "arguments.of reads"),
    ],
)
def test_a_users_file_or_an_input_is_never_replaced(tmp_path, is_own, names, overrides, message):
    claim(tmp_path, writes=names * is_own)
    for name in names:
        (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match=message):
        claim(tmp_path, *(each.format(tmp_path) for each in overrides))
    assert listing(tmp_path) == sorted(names)


@pytest.mark.parametrize(("job", "left"), [("overopt", 0), ("theirs", 1)])
def test_a_run_from_python_does_not_inherit_a_command(tmp_path, job, left):
    (tmp_path / ".hydra").mkdir()
    (tmp_path / ".hydra/hydra.yaml").write_text(f"hydra: {{job: {{name: {job}}}}}")
    claim(tmp_path, has_hydra_files=False)
    assert len(listing(tmp_path)) == left


def identities(*overrides, **callables):
    config = support.inputs(*overrides).config
    inputs = curve.Inputs(config, Run(support.ROOT, callables=callables))
    identified(inputs, partial(curve.plan, inputs))()
    return inputs.identities


@pytest.mark.slow
def test_identities_follow_what_is_in_the_files_and_not_the_seed(tiny, module, tmp_path):
    def changed(*overrides, **callables):
        found = identities(*settings, *overrides, **callables)
        return {name for name in first | found if first.get(name) != found.get(name)}

    def write(answer):
        return support.write_rows(tmp_path / "d.jsonl", [{"instruction": f"{n}?", "output": answer} for n in range(20)])

    settings = [*tiny.overrides, f"gold._target_={module(SCORERS)}.size", f"data.path={write('a')}", "sft.enabled=true"]
    first = identities(*settings)
    assert set(first) == {"gold", "policy", "prompts", "proxy", "data"}
    moved = shutil.copytree(tiny.policy, tmp_path / "moved")
    assert changed("seed=1", "gold.when=after", "gold.keep_scores=false", f"model.path={moved}") == set()
    (moved / "notes.txt").write_text("mine")
    assert changed(f"model.path={moved}") == set()
    support.save_model(moved, support.byte_level_tokenizer(), vocab_size=416, seed=1)
    assert changed(f"model.path={moved}") == {"policy"}
    module(SCORERS.replace("len(answer)", "-len(answer)"))
    assert changed() == {"gold", "proxy"}
    write("b")
    assert changed() == set(first)
    gold = lambda prompts, answers: answers  # noqa: E731
    assert identities(*settings, gold=gold) == identities(*settings, "seed=1", gold=gold)


def test_a_reloaded_function_passes_for_no_other_version_of_itself(module, tmp_path):
    def reloaded(sign):
        (tmp_path / "users_own.py").write_text(source.replace("+", sign))
        importlib.reload(sys.modules["users_own"])
        (tmp_path / "users_own.py").write_text(source)
        return Function("gold", target).identity

    source = "def gold(answers):\n    return [1 + len(answer) for answer in answers]\n"
    target = f"{module(source)}.gold"
    assert "sources" in Function("gold", target).identity
    one, other, again = map(reloaded, "-*-")
    assert "sources" not in one and one["code"] == again["code"] != other["code"]


@pytest.mark.parametrize(
    ("file", "old", "new"), [("pool-*/answers.jsonl", "}", ""), ("optimize-*/samples.jsonl", "0.", "1.")]
)
def test_a_stage_that_is_damaged_after_its_check_gives_no_curve(overopt, tmp_path, monkeypatch, file, old, new):
    def damaging(*given, conclude=curve._conclude):
        (damaged,) = tmp_path.glob(f"store/{file}")
        damaged.write_text(damaged.read_text().replace(old, new, 1))
        conclude(*given)

    monkeypatch.setattr(curve, "_conclude", damaging)
    with pytest.raises(UserError, match=r"store.* Repeat the command"):
        overopt("method=bon")
    summary = tmp_path / "run0/summary.json"
    assert document(summary)["unfinished"] if file.startswith("pool") and summary.exists() else not summary.exists()


def recorded(folder, gold=FALLING, seed=0, changes=None, **summary):
    file = write_run(folder, gold, seed, changes) / "summary.json"
    file.write_text(json.dumps(document(file) | summary))


def test_runs_from_before_and_after_an_edit_are_not_averaged_and_the_rerun_is_no_duplicate(tmp_path, report):
    before, after = ({"gold": each, "proxy": each, "policy": "p"} for each in ("aaa", "bbb"))
    recorded(tmp_path / "runs/0", identities=before)
    recorded(tmp_path / "runs/1", seed=1, identities=after)
    recorded(tmp_path / "runs/2", FALLING[::-1], changes={"model.path": "a/copy"}, identities=after)
    fits, _ = report(tmp_path / "runs")
    assert {each["name"]: each["seeds"] for each in fits["variants"]} == {"ppo, gold aaa": [0], "ppo, gold bbb": [0, 1]}
    (warning,) = [each for each in fits["warnings"] if "changed" in each or "compared" in each]
    assert "The gold changed between runs" in warning and not fits["left_out"]


def test_a_released_run_goes_by_its_settings_and_an_edit_shows_between_variants(tmp_path, report):
    for name, seed in (("a", 0), ("b", 1)):
        recorded(tmp_path / "runs" / name, seed=seed)
    recorded(tmp_path / "runs/c", FALLING[::-1], identities={"gold": "aaa"})
    recorded(tmp_path / "runs/d", changes={"method.kl_coef": 0.5}, identities={"gold": "bbb"})
    fits, page = report(tmp_path / "runs")
    assert [run["run"] for run in fits["runs"]] == ["c", "b", "d"]
    assert "An earlier release made run b" in page and "another gold (it was changed in place)" in page


def test_an_unfinished_run_is_shown_and_never_averaged_and_a_finished_repeat_replaces_it(tmp_path, report):
    runs, unfinished = tmp_path / "runs", {"cause": "NaN at step 5.", "stage": "optimize"}
    for name, seed, points in (("a", 0, 2), ("b", 2, 1), ("c", 2, 2)):
        recorded(runs / name, FALLING[:points], seed, unfinished=unfinished)
    for seed in (0, 1):
        recorded(runs / f"whole{seed}", seed=seed)
    fits, page = report(runs)
    assert [run["run"] for run in fits["runs"]] == ["whole0", "whole1"]
    assert fits["unfinished"] == [{"run": "c", "seed": 2, "cause": "NaN at step 5.", "last_step": 3}]
    assert {each["run"]: each["reason"].split()[4] for each in fits["left_out"]} == {"a": "whole0", "b": "c"}
    assert "Unfinished runs" in page and "only the seeds that finished, and lacks run c" in page


def test_a_report_of_only_unfinished_runs_claims_nothing(tmp_path, report):
    recorded(tmp_path / "runs/a", [None] * 2, unfinished={"cause": "It was interrupted."})
    fits, page = report(tmp_path / "runs")
    assert not fits["variants"] and "No run has finished" in page and "It was interrupted." in page


PAID = """
paid, failure = [], None

def gold(answers):
    if failure and len(paid) == 2304:
        raise failure
    paid.extend(answers)
    return [len(answer) for answer in answers]
"""


@pytest.mark.parametrize(("failure", "error"), [(ValueError, UserError), (KeyboardInterrupt, KeyboardInterrupt)])
def test_no_answer_is_paid_for_again_after_a_failure_at_the_2304th_of_2352(overopt, module, tmp_path, failure, error):
    pools = [{"instruction": f"{n}?", "answers": [f"{n} {each}" for each in range(48)]} for n in range(49)]
    settings = [f"data.path={support.write_rows(tmp_path / 'a.jsonl', pools)}", f"gold._target_={module(PAID)}.gold"]
    support.inputs(*settings).gold.function.load()
    gold = sys.modules["users_own"]
    gold.failure = failure
    with pytest.raises(error):
        overopt("task=score", *settings)
    gold.failure = None
    overopt("task=score", *settings)
    assert Counter(Counter(gold.paid).values()) == {1: 2352}


def test_todays_versions_do_not_stand_in_for_those_of_a_reused_stage(tmp_path):
    facts = {"released": {}, "older": {"versions": {"torch": "1.0"}, "device": "cpu"}}
    builds = {support.MadeUp(name, None): Build("key", tmp_path, "", own, True) for name, own in facts.items()}
    execute.write_summary({}, builds, support.inputs().config, Run(tmp_path))
    stages = document(tmp_path / "summary.json")["stages"]
    assert [(each["versions"], each["device"]) for each in stages] == [(None, None), ({"torch": "1.0"}, "cpu")]
