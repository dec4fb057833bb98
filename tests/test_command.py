"""The command as users type it."""

import re
import subprocess
import sys
import zipfile

import pytest
import support
import yaml
from support import ROOT, command, document, rows, wandb_records, write_rows

from overopt import cli

pytestmark = pytest.mark.slow


def imported(done):
    return set(re.findall(r"import time:.*\| +([\w.]+)$", done.stderr, re.MULTILINE))


def of_type(records, kind):
    return [record[kind] for record in records if record["type"] == kind]


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        ("--help", "trainer: auto, single, zero1, zero2, zero3, zero3-offload"),
        ("method.stpes=3", "Did you mean method.steps?"),
        ("method=bon method.steps=3", "belongs to method=ppo"),
        ("+labels.nosie=1", "Did you mean labels.noise?"),
        ("labels.noise=2", "labels.noise=2: Input should be less than or equal to 1"),
        ("method.steps=many", "method.steps=many"),
        ("method=pop", "ppo"),
        ("tokenizer.pad_token=<|pad|>", "quote"),
        ("trainer=single trainer.processes=2", "trainer=zero2"),
    ],
)
def test_help_and_mistakes_are_answered_without_a_model_library(tmp_path, arguments, answer):
    done = command(tmp_path, *arguments.split(), check=False, python=["-X", "importtime"])
    assert answer in done.stdout + done.stderr
    assert (done.returncode == 0) == (arguments == "--help")
    assert "Traceback" not in done.stderr
    assert imported(done) & {"hydra", "torch", "transformers", "wandb", "matplotlib"} == {"hydra"}


def test_a_scored_file_needs_no_torch(tmp_path):
    row = {"instruction": "a", "answers": list("wxyz"), "proxy_scores": [0, 1, 2, 3], "gold_scores": [0, 2, 3, 1]}
    arguments = ["method=bon", f"method.samples={write_rows(tmp_path / 'a.jsonl', [row])}", "method.n=[2,3,4]"]
    done = command(tmp_path, *arguments, "hydra.run.dir=run", python=["-X", "importtime"])
    assert imported(done) & {"numpy", "wandb", "torch", "transformers"} == {"numpy"}
    assert [row["gold_raw"] for row in rows(tmp_path / "run/curve.jsonl")] == pytest.approx([3 / 2, 11 / 6, 3 / 2, 1])
    assert "wandb sync run/wandb/offline-run-" in done.stdout


def test_a_sweep_of_the_real_smoke_experiment_gives_wandb_the_numbers_of_each_curve(tmp_path):
    sizes = ["labels.pairs=12", "eval.prompts=4", "sampling.max_new_tokens=4", "proxy.normalize=false"]
    sizes += ["method.rollouts=4", "method.batch_size=4"]
    command(tmp_path, "-m", "experiment=smoke", *sizes, "seed=0,1", "hydra.sweep.dir=sweep")
    for seed in (0, 1):
        folder = tmp_path / "sweep" / str(seed)
        records, curve = wandb_records(folder), rows(folder / "curve.jsonl")
        config = of_type(records, "run")[0]["config"]["update"]
        assert (config["seed"], config["model"]["path"]) == (seed, "EleutherAI/pythia-14m")
        history = [entry["item"] for entry in of_type(records, "history")]
        points = [item for item in history if "gold" in item]
        assert len(points) == 3
        for point, late, row in zip(points, [item for item in history if "win_rate" in item], curve, strict=True):
            del row["method"]
            assert {name: (point | late)[name] for name in row} == pytest.approx(row, abs=1e-12)
        training = [item for item in history if "train/loss" in item]
        assert [item["train/step"] for item in training] == [1, 2, 3, 4]
        diagnostics = ("clip_fraction", "entropy", "explained_variance", "grad_norm")
        assert all(f"train/{name}" in training[0] for name in diagnostics)
        axes = {m.get("name") or m["glob_name"]: m.get("step_metric") for m in of_type(records, "metric")}
        assert (axes["gold"], axes["proxy"], axes["by_step/*"]) == ("kl", "kl", "step")
        assert any(name.startswith("answers") for item in history for name in item)
        assert of_type(records, "exit")[0]["exit_code"] == 0
    assert rows(tmp_path / "sweep/0/curve.jsonl") != rows(tmp_path / "sweep/1/curve.jsonl")


def test_a_failed_job_has_its_own_wandb_run_and_spares_the_next(tmp_path):
    row = {"instruction": "a", "answers": ["x", "y"], "proxy_scores": [0, 1], "gold_scores": [0, 2]}
    write_rows(tmp_path / "good.jsonl", [row])
    done = command(
        tmp_path, "-m", "method=bon", "method.samples=gone.jsonl,good.jsonl", "hydra.sweep.dir=s", check=False
    )
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    for job, (file, code) in enumerate([("gone.jsonl", 1), ("good.jsonl", 0)]):
        records = wandb_records(tmp_path / "s" / str(job))
        assert of_type(records, "run")[0]["config"]["update"]["method"]["samples"] == file
        assert of_type(records, "exit")[0]["exit_code"] == code


def test_the_wheel_draws_a_curve_outside_the_checkout(tiny, tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", str(tmp_path), str(ROOT)]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    done = command(tmp_path, *tiny.overrides, "data.path=null", "hydra.run.dir=run", PYTHONPATH=str(tmp_path / "site"))
    assert str(tmp_path / "site/overopt/data/questions.jsonl") in done.stdout
    assert str(tmp_path / "site/overopt/conf") in (tmp_path / "run/.hydra/hydra.yaml").read_text()
    assert document(tmp_path / "run/summary.json")["prompts"] == 7


@pytest.mark.parametrize("group", ["model", "template", "trainer", "method", "proxy", "gold", "task", "experiment"])
def test_every_entry_gives_valid_settings(group):
    needs = {"judge": [f"{group}.model.path=wise"], "server": [f"{group}.url=http://127.0.0.1:1"]}
    entries = [file.stem for file in (cli.CONF / group).glob("*.yaml") if file.stem != "logged"]  # as gold=none
    configs = [cli.typed(support.compose(f"{group}={entry}", *needs.get(entry, ()))) for entry in entries]
    assert len({config.model_dump_json() for config in configs}) == len(configs) > 0


def test_every_key_has_a_comment():
    files = [cli.CONF / "config.yaml", *cli.CONF.glob("keys/*.yaml"), *cli.CONF.glob("method/*.yaml")]
    lines = [line for file in files if file.stem != "hydra" for line in file.read_text().splitlines()]
    settings = [line for line in lines if re.match(r" *\w+: +[^ #]", line) and yaml.safe_load(line)]
    assert len(settings) > 80
    assert [line for line in settings if "  # " not in line] == []
