"""Gold on a budget, from a scorer or from people."""

import csv
import shlex
from dataclasses import replace

import numpy as np
import pytest
import simulated
import support
from support import document, public_file, rows, write_rows

from overopt.analysis.answers import Answers
from overopt.base.errors import UserError

SIZE = "def size(answers):\n    return [len(each) for each in answers]"


def errors(answers, count, draws):
    """[draw, point]: each estimate less the value from all scores, and its standard error."""
    truth = [row["gold_raw"] for row in answers.curve().rows()]
    found = [simulated.on_a_budget(answers, count, seed).curve().rows() for seed in range(draws)]
    values, spreads = (np.array([[row[name] for row in own] for own in found]) for name in ("gold_raw", "gold_raw_se"))
    return values - truth, spreads


@pytest.mark.slow
def test_a_good_proxy_narrows_the_interval_and_a_bad_one_biases_nothing():
    random = np.random.default_rng(0)
    gold, noise = random.normal(size=(2, 3, 400))
    proxy = np.array([gold[0] + 0.2 * noise[0], noise[1], np.exp(-2 * gold[2])])
    places = {"step": np.arange(3).repeat(400), "prompt_index": np.tile(np.arange(400), 3)}
    answers = Answers("ppo", [0, 1, 2], places | {"proxy_raw": proxy.ravel(), "gold_raw": gold.ravel()})
    misses, spreads = errors(answers, 120, 200)
    assert (abs(misses.mean(axis=0)) < 3 * misses.std(axis=0) / np.sqrt(200)).all()
    assert (abs(misses) < 1.96 * spreads).mean(axis=0).min() >= 0.93
    assert misses[:, 0].std() < 0.5 / np.sqrt(50) and spreads[:, 0].mean() < 0.8 / np.sqrt(50)


@pytest.mark.slow
def test_best_of_n_scores_the_top_ranks_more_often_without_bias():
    answers = Answers.of(
        {"method": "bon", "prompt_index": index, "proxy_raw": proxy, "gold_raw": gold}
        for index, row in enumerate(rows(public_file("humaneval_chrf_pool.jsonl")))
        for proxy, gold in zip(row["proxy_scores"], row["gold_scores"], strict=True)
    )
    is_drawn, best = ~np.isnan(answers.chosen_for_gold(322, 0)), answers.cell(-1).weights > 0
    assert is_drawn.sum() == 322 and is_drawn[best].mean() > 3 * is_drawn[~best].mean()
    misses, spreads = errors(answers, 322, 30)
    assert (abs(misses.mean(axis=0)) < 3 * misses.std(axis=0) / np.sqrt(30)).all()
    assert (abs(misses) < 1.96 * spreads).mean() >= 0.93


def test_a_budget_for_every_answer_changes_no_value():
    answers = simulated.logged(simulated.training_log(np.random.default_rng(0), np.arange(12) / 6))
    whole = replace(answers, columns=answers.columns | {"gold_chance": np.ones(len(answers))})
    assert [row["gold"] for row in whole.curve().rows()] == pytest.approx(
        [row["gold"] for row in answers.curve().rows()]
    )
    with pytest.raises(UserError, match="Set it to 18 or more"):
        answers.chosen_for_gold(17, 0)


@pytest.mark.parametrize(
    "method", [["method=grpo", "method.steps=2"], ["method=bon", "method.pool=16", "method.n=[4]"]]
)
def test_gold_scores_no_more_than_its_budget(overopt, module, tmp_path, method):
    name = module(
        f"{SIZE}\ndef gold(answers):\n"
        f"    open(r'{tmp_path}/calls', 'a').write('.' * len(answers))\n    return size(answers)"
    )
    settings = [f"proxy._target_={name}.size", f"gold._target_={name}.gold", "gold.keep_scores=false", "eval.samples=4"]
    with pytest.raises(UserError, match="too little for 2 points"):
        overopt(*settings, *method, "gold.budget=9", "dry_run=true")
    run = overopt(*settings, *method, "gold.budget=40")
    samples, summary = rows(run / "samples.jsonl"), document(run / "summary.json")
    scored = [row for row in samples if row["gold_chance"]]
    assert len((tmp_path / "calls").read_text()) == len(scored) == 40 < len(samples)
    assert all(row["gold_raw"] == (len(row["answer"]) if row["gold_chance"] else None) for row in samples)
    for row in rows(run / "curve.jsonl"):  # here the proxy is gold, so it tells what gold would have said
        assert row["gold_raw"] == pytest.approx(row["proxy_raw"], abs=row["gold_raw_se"])
    assert summary["verdict"] and (summary["keep"]["path"] == str(run / "policy/best")) == (method[0] == "method=grpo")


def test_people_fill_in_a_blind_sheet(overopt, module, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = [
        {"step": step, "prompt": f"q{i}", "completion": "=" + "x" * (i % 7 + 3 * step), "reward": i % 5}
        for step in range(3)
        for i in range(40)
    ]
    settings = ["task=audit", f"data.path={write_rows(tmp_path / 'log.jsonl', log)}", "gold=none", "gold.budget=45"]
    run = overopt(*settings)
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])[1:]
    with (run / "sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *sheet = csv.reader(file)
    assert header == ["id", "prompt", "answer", "score"] and len(sheet) == 45
    assert all(row[2].startswith("'=") for row in sheet)
    assert np.corrcoef(range(45), [len(row[2]) for row in sheet])[0, 1] < 0.5
    with pytest.raises(UserError, match="45 of the 45 answers have no score"):
        overopt(*command)
    lines = [f"{name};{prompt};{answer};{len(answer) - 1},5" for name, prompt, answer, _ in sorted(sheet)]
    (run / "sheet.csv").write_text("\r\n".join(["ID;Prompt;Answer;Score", *lines]))
    overopt(*command)
    name = module("def f(answers): return [len(each) + 0.5 for each in answers]")
    direct = overopt(*settings, f"gold._target_={name}.f")
    by_hand = [{name: row[name] for name in row if name != "repetition"} for row in rows(run / "curve.jsonl")]
    assert by_hand == [pytest.approx(row) for row in rows(direct / "curve.jsonl")]
    assert document(run / "summary.json")["verdict"] == "rising"


def test_gold_for_later_keeps_its_budget(overopt, module, tmp_path, capsys):
    name = module(SIZE)
    gold = [f"gold._target_={name}.size", "gold.budget=40"]
    run = overopt(
        f"proxy._target_={name}.size", *gold, "gold.when=later", "method=bon", "method.pool=16", "method.n=[4]"
    )
    assert "gold.budget=40" in capsys.readouterr().out and not (run / "sheet.csv").exists()
    for typed, missed in zip(gold, ["gold.budget=40", "gold._target_"], strict=True):
        with pytest.raises(UserError, match=f"other gold settings: {missed}"):
            support.perform(tmp_path / missed, "task=score", f"data.path={run}", "wandb.mode=disabled", typed)
