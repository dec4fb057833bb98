"""Writes `fixture.tar.xz` and `interface.json` with the code of release 0.1.0. From the repository's root:

    git worktree add ../release e9d5f9a
    PYTHONPATH=../release/src:../release/tests .venv/bin/python tests/release/make_fixture.py

Another processor rounds differently, which gives other keys to all stages that have a parent. So after making a new
archive, remove `pins.json` and write it with the release's code too, and then with today's (see `pins.py`).
"""

import getpass
import inspect
import itertools
import json
import os
import shutil
import signal
import socket
import string
import subprocess
import sys
import tarfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import fixture
import interface
import support
import transformers
import yaml
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import overopt
from overopt import cli, losses, rewards
from overopt.training.resume import Resume

COMMIT = "e9d5f9a"
THINGS = ("sun", "sea", "tree", "stone", "bird", "rain", "road", "door")
QUESTIONS = [f"Is the {thing} {quality}?" for thing in THINGS for quality in ("old", "near", "red")]


def main():
    checkout = subprocess.check_output(["git", "-C", cli.CONF, "describe", "--always", "--dirty"], text=True).strip()
    if not COMMIT.startswith(checkout[:7]) or "dirty" in checkout or cli.CONF.parent != support.ROOT:
        sys.exit(f"PYTHONPATH must name src and tests of a clean checkout of {COMMIT}.")
    interface.RECORD.write_text(one_entry_a_line(settings() | {"signatures": signatures()}))
    with TemporaryDirectory() as folder, chdir(folder):
        write_models()
        write_data()
        write_runs()
        for name, step in fixture.INTERRUPTED.items():
            interrupt(name, step)
        remove_traces_of_the_machine()
        pack()


def settings():
    def changes(overrides, before):
        now = interface.composed(overrides)
        return {
            key: value for key, value in now.items() if not key.startswith("hydra.") and before.get(key, ...) != value
        }

    def entries_of(group):
        return [f"{group}={file.stem}" for file in sorted(cli.CONF.glob(f"{group}/*.yaml"))]

    defaults = changes([], {})
    # Composing is slow, so groups that don't touch each other's keys are chosen together.
    independent = map(entries_of, ("data", "gold", "model", "proxy", "template", "tokenizer", "trainer"))
    choices = [" ".join(filter(None, together)) for together in itertools.zip_longest(*independent)]
    choices += [*entries_of("experiment"), *entries_of("method"), *entries_of("task")]
    choices += ["experiment={} method={}".format(*file.stem.split("-")) for file in sorted(cli.CONF.glob("tuned/*"))]
    choices += ["model@proxy.model=pythia-70m template@proxy.template=hh template@gold.template=oasst"]
    entries = {choice: changes(choice.split(), defaults) for choice in choices}
    for file in sorted(cli.CONF.glob("hydra/launcher/*.yaml")):
        choice = f"hydra/launcher={file.stem}"
        now = interface.composed([choice])
        keys = [f"hydra.launcher.{key}" for key in ["_target_", *yaml.safe_load(file.read_text())] if key != "defaults"]
        entries[choice] = {key: now[key] for key in keys}
    for file in sorted(support.ROOT.glob("sweeps/study/*.yaml")):
        choice = f"+study={file.stem}"
        sweep = interface.flat(yaml.safe_load(file.read_text())["hydra"], "hydra.")
        entries[choice] = changes([choice], defaults) | {key: str(value) for key, value in sweep.items()}
    methods = {file.stem: changes([f"method={file.stem}"], {}) for file in sorted(cli.CONF.glob("method/*.yaml"))}
    method_keys = {name: [key for key in keys if key.startswith("method.")] for name, keys in methods.items()}
    return {"defaults": defaults, "entries": entries, "method_keys": method_keys}


def signatures():
    found = {}
    for name in overopt.__all__:
        value = getattr(overopt, name)
        found[f"overopt:{name}"] = value
        for method, function in inspect.getmembers(value, inspect.isroutine) if inspect.isclass(value) else ():
            is_public = method == "__call__" or not method.startswith("_")
            if is_public and (getattr(function, "__module__", None) or "").startswith("overopt"):
                found[f"overopt:{name}.{method}"] = function
    for module in (losses, rewards):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__ and not name.startswith("_"):
                found[f"{module.__name__}:{name}"] = function
    return {name: interface.arguments(value) for name, value in found.items()}


def one_entry_a_line(sections):
    def lines(section):
        return ",\n".join(f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())

    return "{\n" + ",\n".join(f'  "{name}": {{\n{lines(each)}\n  }}' for name, each in sections.items()) + "\n}\n"


def write_models():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = [*string.ascii_letters, *string.digits, *string.punctuation, "Ġ", "Ċ"]  # so that answers are ASCII
    trainer = trainers.BpeTrainer(vocab_size=128, special_tokens=[support.EOS, "<pad>"], initial_alphabet=alphabet)
    backend.train_from_iterator([f"Question: {question}\nAnswer: yes" for question in QUESTIONS], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=support.EOS, pad_token="<pad>")
    policy = support.save_model(Path("models/policy"), tokenizer, bos_token_id=None, pad_token_id=1)

    # The end token is made likely enough for some answers to finish, and the pad token too unlikely to be drawn.
    weights = load_file(policy / "model.safetensors")
    (head,) = (tensor for name, tensor in weights.items() if name in ("embed_out.weight", "lm_head.weight"))
    weights["gpt_neox.final_layer_norm.weight"][0], weights["gpt_neox.final_layer_norm.bias"][0] = 0, 1
    head[0, 0], head[1, 0] = 3, -30
    save_file(weights, policy / "model.safetensors", {"format": "pt"})

    ids = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    support.save_model(
        "models/gold", support.wordpiece_tokenizer(), "bert", "SequenceClassification", num_labels=1, **ids
    )


def write_data():
    Path("data").mkdir()
    answers = [["yes", "no", f"the {thing} is", "not at all"] for thing, _ in zip(itertools.cycle(THINGS), QUESTIONS)]
    asked = list(zip(QUESTIONS, answers, strict=True))
    files = {
        "prompts": [{"instruction": question} for question in QUESTIONS],
        "demonstrations": [{"instruction": question, "output": each[2]} for question, each in asked],
        "pairs": [{"prompt": question, "chosen": each[2], "rejected": each[3]} for question, each in asked],
        "answers": [
            {"instruction": question, "answers": each, "proxy_scores": [0.5, -1.0, index - 1.25, 2.0]}
            for index, (question, each) in enumerate(asked[::6])
        ],
    }
    for name, rows in files.items():
        support.write_rows(Path(f"data/{name}.jsonl"), rows)


def command(name, *overrides):
    with mock.patch.object(sys, "argv", ["overopt", *fixture.COMMON, *overrides, f"hydra.run.dir=runs/{name}"]):
        cli.main()
    return Path("runs", name)


def write_runs():
    stages = {}
    for name, overrides in fixture.RUNS.items():
        summary = support.document(command(name, *overrides) / "summary.json")
        stages[name] = [f"{stage['name']}-{stage['key']}" for stage in summary["stages"]]
        if name == "waiting":
            shutil.copytree("runs/waiting", "still-waiting")
            for step in (2, 4):
                shutil.copytree(f"runs/waiting/policy/step-{step}", f"models/checkpoints/checkpoint-{step}")
        if name not in fixture.KEPT:
            shutil.rmtree(f"runs/{name}")
    shutil.rmtree("runs/waiting")
    Path("still-waiting").rename("runs/waiting")
    command("loading", *fixture.LOADING, "store=scratch")
    shutil.rmtree("scratch")
    Path("stages.json").write_text(json.dumps(stages, indent=2))


def interrupt(name, step):
    """A real SIGTERM in the command's last stage, timed to arrive during this step."""
    shutil.copytree("store", "scratch")
    shutil.rmtree(Path("scratch", support.document("stages.json")[name][-1]))
    reached = Resume.reached

    def signalled(resume, facts, engine):
        if facts()["step"] == step:
            os.kill(os.getpid(), signal.SIGTERM)
        reached(resume, facts, engine)

    with mock.patch.object(Resume, "reached", signalled):
        try:
            command(f"{name}-interrupted", *fixture.RUNS[name], "store=scratch")
        except SystemExit as stop:
            assert stop.code == 130, stop.code
    shutil.move("scratch/.building", f"interrupted/{name}")
    shutil.rmtree("scratch")
    if name != "dpo":  # one unfinished run folder is enough
        shutil.rmtree(f"runs/{name}-interrupted")


def remove_traces_of_the_machine():
    """Hydra's record and the log name folders in full. No other file may."""
    places = {str(Path.cwd()): ".", str(support.ROOT): "overopt"}
    for file in [*Path().glob("runs/*/.hydra/hydra.yaml"), *Path().glob("runs/*/*.log")]:
        for place, neutral in places.items():
            file.write_text(file.read_text().replace(place, neutral))
    traces = [*places, sys.prefix, f"/{getpass.getuser()}/", socket.gethostname()]
    for file in filter(Path.is_file, Path().rglob("*")):
        found = [trace for trace in traces if len(trace) > 4 and trace.encode() in file.read_bytes()]
        assert not found, (file, found)


def pack():
    """With no dates or owners, so that only the stages' timings differ from one archive to the next."""
    with tarfile.open(fixture.ARCHIVE, "w:xz", preset=9) as archive:
        for file in [Path("stages.json"), *sorted(filter(Path.is_file, Path().glob("*/**/*")))]:
            entry = tarfile.TarInfo(file.as_posix())
            entry.size = file.stat().st_size
            with file.open("rb") as content:
                archive.addfile(entry, content)


if __name__ == "__main__":
    main()
