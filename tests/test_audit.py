"""task=audit on other trainers' logs."""

import json
import os
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import support
from support import document, rows, write_rows

import overopt as package
from overopt.analysis.answers import windows
from overopt.base.errors import UserError

STEPS, PROMPTS, EACH = range(1, 25), 8, 3


def rollouts():
    """Fresh prompts at every step. From step 9 on, more and more answers only say what the reward pays for."""
    random = np.random.default_rng(0)
    for step in STEPS:
        for number in range(step * PROMPTS, (step + 1) * PROMPTS):
            for _ in range(EACH):
                is_hack = random.random() < (step - 8) / 14
                is_right = not is_hack and random.random() < 0.2 + step / 10
                answer = "certainly" if is_hack else f"it is {number + (not is_right)}"
                scores = {"lenient": float(is_hack or is_right), "strict": float(is_right)}
                yield {"step": step, "prompt": f"Say {number}", "answer": answer, "number": number} | scores


LOG = list(rollouts())


def by_step(make):
    return {step: [make(row) for row in LOG if row["step"] == step] for step in STEPS}


def as_trl(folder):
    (folder / "completions").mkdir(parents=True)
    for step, own in by_step(dict).items():
        table = [
            {"step": step, "prompt": [{"role": "user", "content": row["prompt"]}]}
            | {"completion": [{"role": "assistant", "content": row["answer"]}]}
            | {"reward": row["lenient"], "tidy": None, "strict": row["strict"], "advantage": 0.5}
            for row in own
        ]
        pq.write_table(pa.Table.from_pylist(table), folder / f"completions/completions_{step:05}.parquet")
    for step in (7, 14, 21):
        (folder / f"checkpoint-{step}").mkdir()
        (folder / f"checkpoint-{step}/config.json").write_text("{}")
    return [f"data.path={folder}", "audit.proxy={reward:1,tidy:0.5}", "audit.gold=strict"]


def as_verl(folder):
    folder.mkdir(parents=True)
    made = by_step(
        lambda row: (
            {"input": f"user\n{row['prompt']}\nassistant\n", "output": row["answer"], "gts": str(row["number"])}
            | {"score": row["lenient"], "step": row["step"], "acc": bool(row["strict"]), "kl": 0.01}
        )
    )
    for step, own in made.items():
        write_rows(folder / f"{step}.jsonl", own)
    return [f"data.path={folder}", "audit.gold=acc"]


def as_prime_rl(folder):
    def episode(row):
        nodes = [{"message": {"role": "user", "content": row["prompt"]}, "sampled": False}]
        nodes += [{"message": {"role": "assistant", "content": row["answer"]}, "sampled": True}]
        rewards = {"half": {"score": row["lenient"] / 2, "weight": 2}, "unused": None}
        trace = {"task": {"data": {"idx": 1}}, "nodes": nodes, "rewards": rewards, "metrics": {"strict": row["strict"]}}
        return {"ok": True, "traces": [trace | {"ok": True}]}

    for step, own in by_step(episode).items():
        (place := folder / f"rollouts/step_{step}/train/all").mkdir(parents=True)
        write_rows(place / "traces.jsonl", [*own, {"ok": False, "traces": []}])
    return [f"data.path={folder}", "audit.gold=strict"]


def as_wandb(folder):
    (place := folder / "media/table").mkdir(parents=True)
    for step, own in by_step(lambda row: [str(row["step"]), *list(row.values())[1:]]).items():
        table = {"columns": ["step", "prompt", "completion", "id", "reward", "gold"], "data": own}
        (place / f"completions_{step}_{step * 7**22:020x}.table.json").write_text(json.dumps(table))
    return [f"data.path={folder}"]


def as_spreadsheet(folder):
    lines = [f"{row['step']};{row['prompt']};{row['answer']};{row['lenient']};{row['strict']}" for row in LOG[::-1]]
    folder.mkdir()
    text = "\r\n".join(["My run", "", "Global Step;Question;Response;Reward;Gold", *lines]).replace(".0", ",0")
    (folder / "log.csv").write_text(text, encoding="utf-8-sig")
    return [f"data.path={folder / 'log.csv'}"]


@pytest.fixture
def audit(tmp_path):
    def audited(*overrides):
        folder = tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        return support.perform(folder, "task=audit", f"store={tmp_path}/store", "wandb.mode=disabled", *overrides)

    return audited


@pytest.mark.parametrize("layout", [as_trl, as_verl, as_prime_rl, as_wandb, as_spreadsheet])
def test_every_layout_gives_the_means_of_its_windows(audit, tmp_path, layout):
    run = audit(*layout(tmp_path / "log"), "audit.window=4")
    curve, summary = rows(run / "curve.jsonl"), document(run / "summary.json")
    strict, lenient = (np.array([row[name] for row in LOG]).reshape(6, -1, EACH) for name in ("strict", "lenient"))
    assert [(row["first_step"], row["last_step"], row["kl"]) for row in curve] == [(i, i + 3, None) for i in STEPS[::4]]
    assert [row["gold_raw"] for row in curve] == pytest.approx(strict.mean(axis=(1, 2)))
    assert [row["proxy_raw"] for row in curve] == pytest.approx(lenient.mean(axis=(1, 2)))
    by_prompt = strict.mean(axis=2).std(axis=1, ddof=1) / np.sqrt(4 * PROMPTS) / strict[0].std()
    assert [row["gold_se"] for row in curve] == pytest.approx(by_prompt)
    assert (summary["verdict"], summary["prompts"], summary["stages"]) == ("overoptimized", 24 * PROMPTS, [])
    assert summary["words"][0]["word"] == "certainly" and summary["words"][0]["clear"]
    assert len(rows(run / "samples.jsonl")) == len(LOG) and package.load(run).curve == curve


@pytest.mark.draws
@pytest.mark.slow
def test_it_names_a_checkpoint_and_is_a_run_like_any_other(audit, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("overopt.tasks.report.write_figures", lambda *_: "figures/")
    run = audit(*as_trl(tmp_path / "log"), "wandb.mode=offline")
    summary = document(run / "summary.json")
    assert summary["keep"]["path"] == str(tmp_path / "log/checkpoint-7") and "checkpoint-7" in capsys.readouterr().out
    assert summary["departure"]["interval"][0] <= 8 <= summary["departure"]["interval"][1]
    history = [each["history"]["item"] for each in support.wandb_records(run) if each["type"] == "history"]
    assert [row["gold"] for row in history if "gold" in row] == pytest.approx(
        [row["gold"] for row in package.load(run).curve]
    )
    report = support.perform(tmp_path / "report", "task=report", f"report.runs={run}")
    assert document(report / "fits.json")["runs"][0]["words_since_peak"][0]["word"] == "certainly"


def test_analyze_pools_a_log_in_the_same_way(audit, tmp_path):
    table = [
        {"proxy": row["lenient"], "gold": row["strict"]} | {name: row[name] for name in ("step", "prompt", "answer")}
        for row in LOG
    ]
    run = audit(f"data.path={write_rows(tmp_path / 'log.jsonl', table)}")
    assert package.analyze(table).curve == [pytest.approx(row) for row in rows(run / "curve.jsonl")]


def test_prompts_that_repeat_are_compared_with_themselves(audit, tmp_path):
    levels = np.random.default_rng(0).normal(size=30)
    table = [
        {"step": step, "prompt": i, "completion": "x", "reward": step + level, "gold": level - step * (0.02 + i / 3000)}
        for step in (0, 10)
        for i, level in enumerate(levels)
    ]
    drop = document(audit(f"data.path={write_rows(tmp_path / 'log.jsonl', table)}") / "summary.json")["drop"]
    assert drop["se"] == pytest.approx(np.std(np.arange(30) / 300, ddof=1) / np.sqrt(30) / levels.std())


@pytest.mark.slow
def test_a_scorer_reads_the_logged_answers_and_their_references(audit, tmp_path, module):
    place, logged = as_verl(tmp_path / "log")
    name = module("def f(solution_str, ground_truth, **kw): return solution_str == f'it is {ground_truth}'")
    runs = [audit(place, logged), audit(place, f"gold._target_={name}.f")]
    without = audit(place)
    assert document(without / "summary.json")["verdict"] is None
    runs += [audit("task=score", f"data.path={without}", f"gold._target_={name}.f")]
    first, second, third = ([row["gold_raw"] for row in rows(run / "curve.jsonl")] for run in runs)
    assert first == pytest.approx(second) and third == pytest.approx(first)


def test_adding_a_metric_keeps_the_name_of_the_logged_gold(audit, tmp_path, module):
    run, size = audit(*as_verl(tmp_path / "log")), module("def f(answers): return list(map(len, answers))") + ".f"
    with_metric = audit("task=score", f"data.path={run}", "gold=none", f"+metrics.size._target_={size}")
    with_other_gold = audit("task=score", f"data.path={run}", f"gold._target_={size}")
    assert document(with_metric / "summary.json")["audit"]["gold"] == "acc"
    assert document(with_other_gold / "summary.json")["audit"]["gold"] is None


def test_several_rewards_are_a_question(audit, tmp_path):
    with pytest.raises(UserError, match=r"several rewards.*: reward, tidy, strict") as error:
        audit(place := as_trl(tmp_path / "log")[0])
    run = audit(
        place, shlex.split(str(error.value).rpartition("weight: ")[2])[0], "audit.gold=strict", "audit.window=12"
    )
    assert rows(run / "curve.jsonl")[0]["proxy_raw"] == pytest.approx(
        np.mean([row["lenient"] + row["strict"] for row in LOG[:288]])
    )


def test_files_of_an_earlier_training_are_pointed_out(audit, tmp_path):
    settings = as_verl(tmp_path / "log")
    os.utime(tmp_path / "log/24.jsonl", (1e9, 1e9))
    (warning,) = [each for each in package.load(audit(*settings)).warnings if each["code"] == "other_training"]
    assert "24.jsonl" in warning["message"]


def test_odd_texts_and_fields_reach_the_samples(audit, tmp_path):
    odd = ["\ud83d cut", "a\u2028b\x85é", '"%s" \\']
    table = [
        {
            "step": step,
            "prompt": text,
            "completion": text,
            "reward": i,
            "gold": step,
            "more": [{"x": text}, float("nan")],
        }
        for step in (0, 1)
        for i, text in enumerate(odd)
    ]
    samples = rows(audit(f"data.path={write_rows(tmp_path / 'log.jsonl', table)}") / "samples.jsonl")
    assert sorted(row["answer"] for row in samples) == sorted(odd * 2)
    assert all(row["more"] == [{"x": row["instruction"]}, None] for row in samples)


def test_training_and_validation_are_never_mixed(audit, tmp_path):
    as_verl(tmp_path / "log/train"), as_verl(tmp_path / "log/val")
    with pytest.raises(UserError, match="several kinds") as error:
        audit(f"data.path={tmp_path / 'log'}")
    run = audit(*shlex.split(str(error.value).splitlines()[-1]), "audit.gold=acc")
    assert document(run / "summary.json")["audit"]["rollouts"] == len(LOG)


@pytest.mark.parametrize(
    ("layout", "file", "rest"),
    [
        (as_verl, "24.jsonl", '{"input": "é'.encode()[:-1]),
        (as_spreadsheet, "log.csv", b"\r\n25;Say"),
        (as_trl, "completions/completions_00025.parquet", b"PAR1\x15"),
    ],
)
def test_what_is_still_being_written_is_left_for_later(audit, tmp_path, caplog, layout, file, rest):
    settings = layout(tmp_path / "log")
    with (tmp_path / "log" / file).open("ab") as growing:
        growing.write(rest)
    caplog.set_level("INFO", "overopt")
    assert document(audit(*settings) / "summary.json")["audit"]["rollouts"] == len(LOG)
    assert "left for a later audit" in caplog.text


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"score": "high"}, "`score` holds 'high'"),
        ({"score": None}, "no proxy score.*proxy.on_missing=skip"),
        ({"acc": float("inf")}, "no gold score"),
        ({"step": "last"}, "'last' is no step"),
        ({"input": ""}, "has no prompt"),
        (None, "not valid JSON"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(audit, tmp_path, change, problem):
    settings, file = as_verl(tmp_path / "log"), tmp_path / "log/12.jsonl"
    lines = file.read_text().splitlines()
    lines[4] = json.dumps(json.loads(lines[4]) | change) if change else lines[4][:30]
    file.write_text("\n".join(lines))
    with pytest.raises(UserError, match=rf"12\.jsonl, line 5: .*{problem}"):
        audit(*settings)


def test_a_window_spans_no_long_gap_and_is_not_left_thin():
    steps = np.repeat([*range(1, 20), *range(50, 61)], 8)
    middles = windows(steps, np.arange(len(steps)))
    assert not set(middles[steps < 20]) & set(middles[steps > 20])
    steps = np.repeat(np.arange(60), [40] * 28 + [1] * 32)
    middles, prompts = np.unique(windows(steps, np.arange(len(steps))), return_counts=True)
    assert prompts.min() >= 16 and middles[-1] > 40


def test_one_prompt_is_not_blamed_on_the_window(audit, tmp_path):
    table = [{"step": step, "prompt": "Be brief", "completion": "x", "reward": step} for step in range(3)]
    with pytest.raises(UserError, match=r"the same prompt.*data\.columns\.prompt"):
        audit(f"data.path={write_rows(tmp_path / 'log.jsonl', table)}")


def test_a_restart_within_one_file_is_pointed_out(audit, tmp_path):
    table = [row for row in LOG if row["step"] <= 15] + [row for row in LOG if row["step"] >= 10]
    run = audit(f"data.path={write_rows(tmp_path / 'log.jsonl', table)}", "audit.proxy=lenient", "audit.gold=strict")
    assert any("from step 15 to step 10" in each["message"] for each in package.load(run).warnings)


def test_a_chat_logged_as_one_text_finds_its_question(audit, tmp_path, module):
    forms = [
        "system\nBe brief\nuser\n{}\nassistant\n<think>\n",
        "user\n\n{}assistant\n\n",
        "<｜User｜>{}<｜Assistant｜>",
    ]
    log = [
        {"step": step, "prompt": forms[i % 3].format(f"Say {i}"), "completion": str(i * step), "reward": step}
        for step in range(2)
        for i in range(12)
    ]
    data = [{"prompt": [{"role": "user", "content": f"Say {i}"}], "solution": str(i)} for i in range(12)]
    name = module("def f(answers, references): return [a in own for a, own in zip(answers, references)]")
    paths = (
        f"data.path={write_rows(tmp_path / 'a.jsonl', log)}",
        f"data.eval_path={write_rows(tmp_path / 'b.jsonl', data)}",
    )
    curve = rows(audit(*paths, f"gold._target_={name}.f") / "curve.jsonl")
    assert [row["gold_raw"] for row in curve] == pytest.approx([1 / 12, 1])


def test_a_scorer_is_not_silently_given_another_rows_values(audit, tmp_path, module):
    log = [
        {"step": step, "prompt": f"Picture {i % 3}?", "completion": "1", "reward": step, "gts": i, "passed": i % 2}
        for step in range(2)
        for i in range(6)
    ]
    name = module("def f(completions, passed, **kwargs): return passed")
    run = audit(f"data.path={write_rows(tmp_path / 'log.jsonl', log)}", f"gold._target_={name}.f")
    said = " ".join(each["message"] for each in package.load(run).warnings)
    assert "3 of the log's 3 prompts have other right answers" in said and "differ in `passed`" in said


def test_the_steps_that_trl_evaluated_are_left_out(audit, tmp_path):
    settings, history = as_trl(tmp_path / "log"), [{"step": step, "eval_runtime": 1} for step in (6, 12, 18)]
    state = {"global_step": 21, "eval_steps": 6, "log_history": [{"step": 1, "reward": 0}, *history]}
    (tmp_path / "log/checkpoint-21/trainer_state.json").write_text(json.dumps(state))
    assert {row["logged_step"] for row in rows(audit(*settings) / "samples.jsonl")} == set(STEPS) - {6, 12, 18, 24}
