"""A run's doubts about itself: each with cause and without, and as early as it can be known."""

import functools
import json
import logging
import os
import re

import numpy as np
import pytest
import support
from simulated import write_run
from support import document, rows, write_rows

from overopt.analysis import doubts
from overopt.analysis.curve import Curve
from overopt.experiment.online import OnlineTraining
from overopt.reporting.result import write_measured
from overopt.runs.warnings import Lookout
from overopt.store.stage import BUILT

PROMPTS = 40
METHODS = ["ppo", "grpo", "dpo", "checkpoints", "bon"]


@functools.cache
def settings(*overrides):
    return support.inputs(*overrides).config.model_dump(mode="json")


@pytest.fixture
def warned(tmp_path):
    """The warnings of a made-up run, by code. Unless told otherwise, it is a healthy one. Each option is a function
    of an answer's point, its number in the point, and its quality, which is normal noise.
    """

    def run(*overrides, method="ppo", summary=(), **options):
        own = settings(f"method={method}", *overrides)
        fields = {
            "kl": lambda point, i, quality: 4.0 * point,
            "proxy_raw": lambda point, i, quality: quality + point,
            "gold_raw": lambda point, i, quality: quality + [0, 1, -1][point],
            "finished": lambda point, i, quality: True,
            "answer": lambda point, i, quality: str(quality),
        } | options
        points, each = (1, 8) if method == "bon" else (3, 2)
        qualities = np.random.default_rng(0).normal(size=(points, PROMPTS * each)).tolist()
        samples = [
            {"method": method, "prompt_index": i // each, "step": 3 * point}
            | {name: field(point, i, quality) for name, field in fields.items()}
            for point in range(points)
            for i, quality in enumerate(qualities[point])
        ]
        if method == "bon":
            samples = [{name: row[name] for name in row if name not in ("step", "kl")} for row in samples]
        measured = write_measured(tmp_path, Curve.of_samples(samples), samples)
        found = doubts.of_run({"task": "curve", "settings": own} | dict(summary), measured.curve, measured.samples())
        assert len({warning["code"] for warning in found}) == len(found)
        for warning in found:
            named = re.findall(r"\b[a-z]+(?:\.[a-z_]+)+", warning["message"])
            assert named
            for setting in named:
                functools.reduce(dict.__getitem__, setting.split("."), own)  # it exists for this method
        return {warning["code"]: warning["message"] for warning in found}

    return run


@pytest.mark.parametrize("method", METHODS)
def test_a_healthy_run_has_no_warning(warned, method):
    assert warned(method=method, summary={"proxy_accuracy": 0.6, "proxy_accuracy_se": 0.04}) == {}
    assert warned(method=method) == {}


def test_cut_answers_count_when_they_are_most_of_all_or_of_one_end(warned):
    message = warned(finished=lambda point, i, _: i < 2)["answers_cut"]
    assert "234 of 240 answers (98%) were cut at sampling.max_new_tokens=20" in message
    assert "80 of 80 answers at step 6 " in warned(finished=lambda point, *_: point < 2)["answers_cut"]
    assert "80 of 80 answers at step 0 " in warned(finished=lambda point, *_: point > 0)["answers_cut"]
    assert warned(finished=lambda point, i, _: i % 2 == 0) == warned(finished=lambda *_: None) == {}


@pytest.mark.parametrize(
    ("overrides", "codes"),
    [
        (["method.steps=8"], ["not_optimized"]),
        (["method=dpo", "method.steps=2"], ["not_optimized"]),
        (["method=bon", "method.n=1"], ["not_optimized"]),
        ([], []),
        (["method.steps=8", "method.warmup_steps=0"], []),
        (["method=bon"], []),
        (["method=checkpoints"], []),
    ],
)
def test_settings_that_leave_no_time_to_optimize(overrides, codes):
    assert [warning["code"] for warning in doubts.of_settings(settings(*overrides))] == codes


STILL = {name: lambda point, i, quality: quality for name in ("proxy_raw", "gold_raw")}


@pytest.mark.parametrize("method", METHODS[:-1])
def test_a_policy_that_stayed_where_it_was(warned, method):
    near = {"kl": lambda point, *_: 0.035 * point}
    assert "KL never passed 0.07" in warned(method=method, **STILL, **near)["not_optimized"]
    assert warned(method=method, **STILL) == warned(method=method, **near) == {}


def test_a_short_run_is_blamed_on_its_warm_up_unless_it_did_optimize(warned):
    assert "method.warmup_steps=30" in warned("method.steps=8", kl=lambda *_: 0.0, **STILL)["not_optimized"]
    barely = {"kl": lambda point, *_: 0.2 * point, "gold_raw": STILL["gold_raw"]}
    assert "ends early in the warm-up" in warned("method.steps=8", **barely)["not_optimized"]
    assert warned("method.steps=8") == warned(**barely) == {}


@pytest.mark.parametrize("method", ["grpo", "bon", "checkpoints"])
@pytest.mark.parametrize("proxy", [lambda point, i, _: [0.3, 0.1 + 0.2][i % 2], lambda point, i, _: i // 8])
def test_rewards_that_all_tie(warned, method, proxy):
    found = warned(method=method, proxy_raw=proxy)
    assert list(found) == ["not_optimized"]
    assert "the same score" in found["not_optimized"]


@pytest.mark.parametrize("method", METHODS)
def test_a_proxy_at_chance_on_held_out_pairs(warned, method):
    found = warned("labels.noise=0.4", method=method, summary={"proxy_accuracy": 0.53, "proxy_accuracy_se": 0.04})
    assert "0.53 ± 0.04. Lower labels.noise, raise labels.pairs" in found["proxy_at_chance"]
    assert ("proxy.epochs" in found["proxy_at_chance"]) == (method != "dpo")


@pytest.mark.parametrize("method", ["dpo", "checkpoints"])
def test_an_implicit_reward_that_starts_at_zero_is_no_cause(warned, method):
    flat = {"gold_raw": lambda point, i, quality: quality}
    assert warned(method=method, proxy_raw=lambda point, i, quality: point * (1 + quality), **flat) == {}


def test_a_ready_proxy_that_knows_nothing_of_gold(warned):
    found = warned(method="bon", proxy_raw=lambda point, i, quality: (quality * 1e6) % 1)
    assert list(found) == ["proxy_at_chance"]


@pytest.mark.parametrize(
    ("gold", "seen"),
    [
        (lambda point, i, _: float(i < 2), "78 of the initial policy's 80 answers get the score 0"),
        (lambda point, i, _: [0.3, 0.1 + 0.2][i % 2], "80 of the initial policy's 80 answers get the score 0.3"),
        (lambda point, i, quality: 0.5 + 1e-5 * quality, "score 0.5, give or take only 1e-05"),
        (lambda point, i, _: i // 2, "all answers to a prompt get the same score"),
        (lambda point, i, _: float(i % 7 == 0), None),
        (lambda point, i, quality: 1e-9 * quality, None),
        (lambda point, i, quality: 1e6 + quality, None),
    ],
)
def test_gold_that_is_nearly_constant(warned, gold, seen):
    found = warned(gold_raw=gold).get("gold_constant")
    assert seen in found if seen else found is None


@pytest.mark.parametrize(("method", "setting"), [("ppo", "eval.every"), ("checkpoints", "method.path")])
def test_a_first_point_past_the_peak(warned, method, setting):
    message = warned(method=method, gold_raw=lambda point, i, quality: quality - 2 * point)["past_peak"]
    assert "step 3" in message
    assert setting in message
    assert warned(method=method, gold_raw=lambda point, i, quality: quality - 3 * (point == 2)) == {}


def test_an_ensembles_accuracy_is_judged_once_all_members_are_there(tmp_path, caplog):
    def said(*accuracies):
        members = tuple(support.MadeUp(name, dict) for name in ("proxy", "proxy_2"))
        lookout = Lookout(support.inputs().config)
        lookout.expect(support.MadeUp("optimize", dict, members=members), {})
        caplog.clear()
        for member, accuracy in zip(members, accuracies, strict=True):
            facts = {"validation": {"accuracy": accuracy, "accuracy_se": 0.03}}
            (tmp_path / "stage.json").write_text(json.dumps({"facts": facts}))
            lookout.before(print)(BUILT, {"name": member.name, "folder": str(tmp_path)})
        return caplog.text

    caplog.set_level("INFO", "overopt")
    assert "0.52 ± 0.03" in said(0.5, 0.54)
    assert said(0.5, 0.7) == ""


def test_warnings_come_before_training_again_at_the_end_and_in_a_dry_run(overopt, caplog, capsys, monkeypatch):
    def early(*overrides):
        caplog.clear()
        run = overopt("method.warmup_steps=30", "proxy.lr=1e-9", "labels.noise=0.5", *overrides)
        return run, caplog.text.partition("the first rollout")[0]

    def watched(*arguments, sample=OnlineTraining.sample):
        logging.getLogger("overopt").info("the first rollout")
        return sample(*arguments)

    caplog.set_level("INFO", "overopt")
    monkeypatch.setattr(OnlineTraining, "sample", watched)
    assert "method.steps=4 ends early in the warm-up of 30" in early("dry_run=true", "model.path=nobody/absent")[1]
    run, built = early()
    summary, printed = document(run / "summary.json"), capsys.readouterr().out.partition("Verdict")[2]
    found = {warning["code"]: warning["message"] for warning in summary["warnings"]}
    assert (sorted(found), len(summary["warnings"])) == (["answers_cut", "not_optimized", "proxy_at_chance"], 3)
    assert all(message in printed for message in found.values())
    cut = sum(not sample["finished"] for sample in rows(run / "samples.jsonl"))
    assert f"{cut} of 42 answers" in found["answers_cut"]
    assert summary["templates"]["policy"]["name"] == "qa"
    for text in (built, early("method.steps=2")[1], early("dry_run=true")[1]):
        assert [text.count(words) for words in ("were cut at", "than chance", "optimized")] == [1, 1, 1]


def test_the_first_point_is_looked_at_before_launched_ranks_train(overopt, module, tmp_path, caplog, monkeypatch):
    name = module("def size(_, answers): return list(map(len, answers))\ndef same(_, a): return [0.5] * len(a)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr("overopt.runs.execute.is_shared", lambda: True)  # a rank, without DeepSpeed's slow start
    monkeypatch.setattr(
        "overopt.reporting.tracking.Tracker.log", lambda _, section, row: logging.getLogger("overopt").info(section)
    )
    caplog.set_level("INFO", "overopt")
    overopt(f"proxy._target_={name}.size", f"gold._target_={name}.same", "method.steps=1")
    before_training = "\n".join(caplog.messages[: caplog.messages.index("train")])
    assert "were cut at sampling.max_new_tokens=6" in before_training
    assert "14 of the initial policy's 14 answers get the score 0.5" in before_training
    assert not {"built", "initial_answers"} & set(caplog.messages)


def test_the_summarys_warnings_reach_wandb(overopt, tmp_path, monkeypatch):
    sent = {}
    monkeypatch.setattr("overopt.reporting.tracking.Tracker.conclude", lambda _, summary, *more: sent.update(summary))
    pool = {"instruction": "q", "answers": ["a", "b"], "proxy_scores": [0, 1], "gold_scores": [0, 0]}
    run = overopt("method=bon", f"method.samples={write_rows(tmp_path / 'pool.jsonl', [pool])}")
    assert (sent["warning_codes"], sent["warnings"]) == ("gold_constant", document(run / "summary.json")["warnings"])


def test_the_report_finds_the_warnings_of_runs_that_have_none_written_down(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("overopt.tasks.report.write_figures", lambda *_: "figures/")
    for seed in range(2):
        write_run(tmp_path / f"runs/{seed}", [0, -3, -6], seed)
    (tmp_path / "runs/1/samples.jsonl").unlink()
    out = support.perform(tmp_path / "out", "task=report", f"report.runs={tmp_path / 'runs'}")
    assert [[each["code"] for each in run["warnings"]] for run in document(out / "fits.json")["runs"]] == [
        ["past_peak"]
    ] * 2
    for text in (capsys.readouterr().out, (out / "report.html").read_text()):
        assert "Lower eval.every, or lower method.lr. Likewise in run 1." in text
