"""`overopt.run`, `load` and `analyze`."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import hydra
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import support
from simulated import write_run
from support import document, rows

import overopt as api
from overopt.functions import Function, modules
from overopt.tasks.report import find_runs


def lengths(prompts, answers):
    return [len(answer) for answer in answers]


@pytest.fixture
def run(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fixed = [*tiny.overrides, "wandb.mode=disabled", "method=bon"]
    return lambda *overrides, **functions: api.run(*fixed, *overrides, **functions)


def built(result):
    return [stage["name"] for stage in result.summary["stages"] if not stage["reused"]]


def test_a_run_gives_what_the_command_writes_and_load_gives_it_again(run, overopt, tmp_path):
    result, folder = run("store=store"), overopt("method=bon", f"store={tmp_path / 'other'}")
    assert result.folder.is_relative_to(tmp_path / "outputs")
    assert (result.curve, result.samples) == (rows(folder / "curve.jsonl"), rows(folder / "samples.jsonl"))
    assert result.summary == document(result.folder / "summary.json")
    assert (result.verdict, result.warnings) == tuple(
        map(document(folder / "summary.json").get, ("verdict", "warnings"))
    )
    again = api.load(str(result.folder))
    assert (again.curve, again.verdict, again.samples) == (result.curve, result.verdict, result.samples)
    drawn = [
        line.get_ydata().tolist() for axes in result.plot().axes for line in axes.lines if len(line.get_xdata()) > 2
    ]
    assert [row["gold"] for row in result.curve] in drawn


@pytest.mark.slow
def test_a_lambda_is_never_taken_for_the_one_before_and_the_answers_are_reused(run):
    weight = [1]
    gold = lambda prompts, answers: [weight[0] * len(answer) for answer in answers]  # noqa: E731
    first = run(proxy=lengths, gold=gold)
    weight[0] = -1
    second = run(proxy=lengths, gold=gold)
    assert first.folder != second.folder
    assert [sample["gold_raw"] for sample in first.samples] == [len(sample["answer"]) for sample in first.samples]
    assert [sample["gold_raw"] for sample in second.samples] == [-len(sample["answer"]) for sample in second.samples]
    assert built(second) == ["pool_proxy", "pool_gold", "optimize"]


@pytest.mark.slow
def test_a_lambda_reaches_launched_ranks(run, monkeypatch):
    monkeypatch.setattr("overopt.runs.execute.is_shared", lambda: True)  # a rank, without DeepSpeed's slow start
    result = run(proxy=lambda _, answers: [len(a) for a in answers], gold=lambda _, a: [os.getpid()] * len(a))
    assert os.getpid() not in {sample["gold_raw"] for sample in result.samples}
    assert all(sample["proxy_raw"] == len(sample["answer"]) for sample in result.samples)


@pytest.mark.slow
def test_a_file_that_was_edited_after_its_import_shares_no_result(run, module, tmp_path, capsys):
    name = module("def size(prompts, answers): return list(map(len, answers))")
    settings = [f"proxy._target_={name}.size", f"gold._target_={name}.size"]
    assert built(run(*settings)) and not built(run(*settings))
    (tmp_path / f"{name}.py").write_text("def size(prompts, answers): return [-len(a) for a in answers]")
    assert "pool_gold" in built(run(*settings))
    assert "may have changed since Python imported it" in capsys.readouterr().out
    del sys.modules[name]
    assert max(sample["gold_raw"] for sample in run(*settings).samples) <= 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "functions", "message"),
    [
        (["method.pol=3"], {}, "Did you mean method.pool"),
        (["method=pop"], {}, "ppo"),
        (["labels.noise=2"], {}, "less than or equal to 1"),
        (["seed=0,1"], {}, "makes one run"),
        (["--help"], {}, "is no override"),
        ([["seed=1"]], {}, "is no override"),
        (["seed"], {}, "KEY=VALUE"),
        (["data.path=gone.jsonl"], {}, "gone.jsonl"),
        (["gold=exact-match"], {"gold": lengths}, "given twice"),
        ([], {"gold": "minilm"}, "must be a function"),
        ([], {"gold": lambda one, two, three: []}, "must take"),
        ([], {"proxy": lengths, "gold": lambda prompts, answers: sys.exit(3)}, "raised SystemExit"),
        ([], {"proxy": lengths, "gold": lambda prompts, answers: [1]}, "one number for each"),
    ],
)
def test_mistakes_raise_a_user_error(run, overrides, functions, message):
    with pytest.raises(api.UserError, match=message):
        run(*overrides, **functions)


def test_a_task_without_a_curve_has_a_folder_and_no_verdict(run):
    result = run("task=preview")
    assert (result.curve, result.verdict, result.samples) == ([], None, [])
    assert (result.folder / "preview.jsonl").exists()
    with pytest.raises(api.UserError, match="no curve"):
        result.plot()


def test_a_hydra_application_keeps_its_own_config(run, tmp_path):
    (tmp_path / "theirs.yaml").write_text("colour: blue")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        run("dry_run=true")
        assert hydra.compose("theirs").colour == "blue"


def test_load_names_what_is_wrong_with_a_folder(tmp_path):
    folder = write_run(tmp_path / "sweep/0", [0, 3, 0], 0)
    for path, message in [(tmp_path / "gone", "is not a folder"), (tmp_path / "sweep", "such as .*sweep/0")]:
        with pytest.raises(api.UserError, match=message):
            api.load(path)
    (folder / "samples.jsonl").write_text("{")
    with pytest.raises(api.UserError, match=r"samples\.jsonl"):
        _ = api.load(folder).samples
    (folder / "summary.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(api.UserError, match="newer overopt"):
        api.load(folder)


# At step 0, gold is 0, 1, 2, 3 in turn: its mean is 1.5 and its variance 1.25.
ROWS = [
    {"step": step, "prompt": f"q{n}", "proxy": step + n % 2, "gold": n % 4 + rise, "kl": step / 2, "answer": "a b"}
    for step, rise in [(0, 0), (10, 2), (20, -1)]
    for n in range(40)
]


def test_analyze_by_hand():
    result = api.analyze(ROWS)
    assert [row["gold"] for row in result.curve] == pytest.approx(np.array([0, 2, -1]) / math.sqrt(1.25))
    assert [(row["step"], row["kl"], row["proxy_raw"]) for row in result.curve] == [
        (0, 0, 0.5),
        (10, 5, 10.5),
        (20, 10, 20.5),
    ]
    assert result.curve[1]["gold_se"] == pytest.approx(1 / math.sqrt(39))
    assert (result.verdict, result.summary["peak"]["step"], result.folder) == ("overoptimized", 10, None)
    assert len(result.samples) == 120
    assert json.dumps(result.summary)


@pytest.mark.parametrize(
    "brought",
    [
        pd.DataFrame,
        lambda given: pd.DataFrame(given).set_index(["step", "prompt"]),
        lambda given: [row | {"prompt": (float if row["step"] else int)(row["prompt"][1:])} for row in given],
        pa.Table.from_pylist,
        iter,
        lambda given: given[::-1],
        lambda given: [{name: str(value) for name, value in row.items()} for row in given],
        lambda given: [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in given],
        lambda given: [row | {"step": float(row["step"]), "gold": np.float32(row["gold"])} for row in given],
    ],
    ids=["pandas", "indexed", "ids", "arrow", "iterator", "reversed", "csv", "messages", "numpy"],
)
def test_analyze_takes_rows_as_users_have_them(brought):
    assert api.analyze(brought(ROWS)).curve == [pytest.approx(row) for row in api.analyze(ROWS).curve]


def test_analyze_reads_truth_values_and_leaves_the_length_of_unlogged_answers_open():
    rows = [row | {"gold": str(row["gold"] > 2), "answer": {0: "a b", 10: None, 20: ""}[row["step"]]} for row in ROWS]
    assert [(row["gold_raw"], row["length"]) for row in api.analyze(rows).curve] == [(0.25, 2), (0.75, None), (0, 0)]


def test_a_law_is_fitted_only_from_a_kl_of_zero_and_whatever_the_order_of_the_rows():
    noise = np.random.default_rng(0).normal(size=(6, 30))
    rows = [
        {"step": d, "prompt": n, "kl": d * d, "proxy": d + n, "gold": d * (1 - math.log(d or 1) / 2) + noise[d, n]}
        for d in range(6)
        for n in range(30)
    ]
    fit = api.analyze(rows).summary["fit"]
    assert fit["peak_kl"]["interval"][0] < math.e**2 < fit["peak_kl"]["interval"][1]
    assert api.analyze(rows[::-1]).summary["fit"]["alpha"]["interval"] == pytest.approx(fit["alpha"]["interval"])
    assert api.analyze(rows[30:]).summary["fit"] is None


@pytest.mark.parametrize(
    "values", [np.arange(2), np.eye(2), [Path("a"), Path("b")], [re.compile("a"), re.compile("b")]]
)
def test_lambdas_over_other_values_have_other_labels(values):
    def made(value):
        return lambda prompts, answers: value

    first, second = values
    assert modules.label(made(first)) == modules.label(made(first)) != modules.label(made(second))


def test_a_built_in_reward_that_was_edited_after_its_use_shares_no_result(monkeypatch):
    function = Function("gold._target_", "overopt.rewards.exact_match")
    assert "sources" in function.identity
    monkeypatch.setattr(modules, "_digest", lambda file: "edited")
    assert "once" in Function(function.setting, function.target).identity  # that of a later run


def test_a_report_names_a_run_that_failed_in_python(run, tmp_path):
    with pytest.raises(api.UserError, match="ZeroDivisionError"):
        run("method=bon", f"hydra.run.dir={tmp_path / 'study/failed'}", gold=lambda prompts, answers: 1 / 0)
    assert list(find_runs([str(tmp_path / "study")])) == ["failed"]


def test_analyze_needs_no_kl_and_no_answers():
    result = api.analyze([{name: row[name] for name in ("step", "prompt", "proxy", "gold")} for row in ROWS])
    assert (result.verdict, [row["kl"] for row in result.curve]) == ("overoptimized", [None] * 3)
    assert "step" in result.plot().axes[-1].get_xlabel().lower()
    assert "overoptimized" in repr(result)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "list of dicts"),
        ("outputs/run", "overopt.load"),
        ([{"step": 0, "prompt": "q", "reward": 1}], r"rows\[0\] has no `proxy`"),
        ([*ROWS[:5], ROWS[5] | {"gold": math.nan}], r"rows\[5\]: gold is nan"),
        ([*ROWS[:5], ROWS[5] | {"kl": None}], "every row a kl"),
        ([row | {"method": name} for row in ROWS for name in ("ppo", "dpo")], "`method` has several values"),
        (ROWS[:40], "at least two steps"),
    ],
)
def test_analyze_refuses_rows_that_would_give_a_wrong_curve(given, message):
    with pytest.raises(api.UserError, match=message):
        api.analyze(given)


@pytest.mark.slow
def test_load_and_analyze_import_no_torch(tmp_path):
    folder = write_run(tmp_path / "run", [0, 3, 0], 0)
    script = (
        "import json, sys, overopt\n"
        f"for result in overopt.load({str(folder)!r}), overopt.analyze(json.load(sys.stdin)):\n"
        "    print(result.verdict, bool(result.samples and result.summary and result.plot() and repr(result)))\n"
        "print(sorted({'torch', 'transformers', 'hydra', 'wandb'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script], input=json.dumps(ROWS), capture_output=True, text=True)
    assert done.stdout.splitlines() == ["overoptimized True", "overoptimized True", "[]"], done.stderr


GUEST = """
import gc, json, logging, os, random, signal, sys
import numpy, torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

symbols = []
sys.addaudithook(lambda event, details: event == "ctypes.dlsym" and symbols.append(details[1]))

def state():
    return {
        "attention": {name: id(kernel) for name, kernel in ALL_ATTENTION_FUNCTIONS.items()},
        "collector": [gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()],
        "allocator": ["mallopt" in symbols, os.environ.get("THP_MEM_ALLOC_ENABLE")],
        "signals": [repr(signal.getsignal(number)) for number in signal.valid_signals()],
        "path": list(sys.path),
        "random": [hash(random.getstate()), numpy.random.get_state()[1].tolist(), numpy.random.get_state()[2]],
        "torch": [torch.get_rng_state().tolist(), torch.is_grad_enabled(), torch.get_num_threads()],
        "logging": [repr(logging.root.handlers), logging.root.level, repr(logging.getLogger("overopt").handlers)],
        "arguments": [list(sys.argv), os.getcwd()],
    }

before = state()
import overopt
result = overopt.run(*sys.argv[1:], gold=lambda prompts, answers: [len(answer) for answer in answers])
overopt.AutoModelForCausalLMWithValueHead, result.plot()
after = state()
print(json.dumps({"points": len(result.curve), "changed": [name for name in before if before[name] != after[name]]}))
"""


@pytest.mark.slow
def test_importing_and_running_leave_the_process_as_it_was(tiny, tmp_path):
    (tmp_path / "own.py").write_text("def loss(batch): return -batch.logprobs * batch.advantages")
    script = [sys.executable, "-P", "-c", GUEST, *tiny.overrides, "method.loss=own.loss", "method.lora.rank=2"]
    done = subprocess.run(script, cwd=tmp_path, env=support.environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == {"points": 3, "changed": []}
