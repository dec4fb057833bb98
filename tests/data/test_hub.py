"""The real `datasets` loader, given a local folder in place of the hub's repository."""

from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest

from overopt.base.errors import UserError

CARD = """---
configs:
- config_name: easy
  data_files:
  - {split: train, path: a.jsonl}
  - {split: test, path: b.jsonl}
  - {split: validation, path: c.jsonl}
- config_name: hard
  data_files: [{split: train_prefs, path: b.jsonl}]
---
"""


@pytest.fixture(autouse=True)
def local_hub(write, tmp_path, monkeypatch):
    repository = write("hub/someone/set/README.md", CARD).parent
    for name in "abc":
        write(f"hub/someone/set/{name}.jsonl", [{"question": name, "answer": ["x"]}])
    load = datasets.load_dataset
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda name, config: load(
            str(repository) if name == "someone/set" else name, config, cache_dir=str(tmp_path / "cache")
        ),
    )


@pytest.mark.parametrize(
    ("source", "overrides", "prompt"),
    [
        ("someone/set", {"hub_config": "easy"}, "a"),
        ("hf://datasets/someone/set", {"hub_config": "easy", "setting": "data.eval_path"}, "c"),
        ("someone/set", {"hub_config": "easy", "setting": "data.eval_path", "eval_split": "test"}, "b"),
        ("someone/set", {"hub_config": "hard", "split": "train_prefs"}, "b"),
    ],
)
def test_config_and_split(read, source, overrides, prompt):
    (record,) = read(source, **overrides)
    assert (record.prompt[0].content, record.answers) == (prompt, ("x",))


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        ("someone/set", {}, "easy.*hard.*data.hub_config"),
        ("someone/set", {"hub_config": "hard"}, "no split 'train'.*train_prefs.*data.split"),
        ("someone/other", {}, "^data.path: no such file, and someone/other can't be loaded"),
        ("someone/set@v1", {"hub_config": "easy"}, "gave no revision v1 of someone/set.*someone/set@v1/FILE"),
        ("hf://datasets/someone/other/a.json", {}, "can't fetch a.json"),
    ],
)
def test_errors(read, source, overrides, message):
    with pytest.raises(UserError, match=message):
        read(source, **overrides)


def test_one_file_of_a_repository(read, write):
    commit = "0" * 40
    write("cache/datasets--someone--set/refs/main", commit)
    write(f"cache/datasets--someone--set/snapshots/{commit}/folder/val.json", '["a"]')
    (record,) = read("hf://datasets/someone/set/folder/val.json")
    assert record.prompt[0].content == "a"


def test_a_revision_of_one_file(read, write):
    for name, commit in {"main": "0" * 40, "v1": "1" * 40}.items():
        write(f"cache/datasets--someone--set/refs/{name}", commit)
        write(f"cache/datasets--someone--set/snapshots/{commit}/val.json", f'["{name}"]')
    for revision in ("v1", "1" * 40):
        (record,) = read(f"hf://datasets/someone/set@{revision}/val.json")
        assert record.prompt[0].content == "v1"


@pytest.mark.parametrize("source", ["someone/set@refs/pr/1.old", "hf://datasets/someone/set@refs%2Fpr%2F1.old"])
def test_a_revision_of_a_data_set(read, monkeypatch, source):
    load, commits = datasets.load_dataset, {("someone/set", "refs/pr/1.old"): SimpleNamespace(sha="abc")}
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda name, revision: commits[name, revision])
    monkeypatch.setattr(datasets, "load_dataset", lambda name, _, revision: load(name, {"abc": "easy"}[revision]))
    (record,) = read(source)
    assert record.prompt[0].content == "a"
