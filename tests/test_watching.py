"""Checkpoints in a folder that changes: between two runs, and while it is watched."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
import support
from support import document, rows

from overopt.base.errors import UserError
from overopt.models import saving
from overopt.reporting.tracking import Tracker
from overopt.runs import watch
from overopt.training.loader import Loader


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("trained"), support.byte_level_tokenizer()
    return [support.save_model(folder / str(seed), tokenizer, seed=seed, vocab_size=416) for seed in range(1, 6)]


@pytest.fixture
def live(overopt, models, tmp_path, monkeypatch):
    """A trainer's folder. `events` happen one at a time, in place of the pauses between looks."""
    root, read, on_read, load = tmp_path / "out", [], {}, Loader.whole_policy

    def save(step, training="first", model=None):
        folder = shutil.copytree(models[model or step - 1], root / f"checkpoint-{step}", dirs_exist_ok=True)
        if training:
            log = [{"step": n, "loss": training} for n in range(1, step + 1)]
            (folder / "trainer_state.json").write_text(
                json.dumps({"log_history": log, "global_step": step, "max_steps": 5})
            )
        return folder

    def whole_policy(loader, role, temperature, checkpoint):
        on_read.pop(checkpoint.step, list)()
        policy = load(loader, role, temperature, checkpoint)
        read.append(checkpoint.step)
        return policy

    def run(*overrides, events=None):
        pending = iter(events or ())
        clock = SimpleNamespace(sleep=lambda _: next(pending)(), monotonic=watch.time.monotonic)
        monkeypatch.setattr(watch, "time", clock)
        read.clear()
        folder = overopt("method=checkpoints", f"method.path={root}", f"method.watch={events is not None}", *overrides)
        summary, curve = document(folder / "summary.json"), rows(folder / "curve.jsonl")
        others = " ".join(each["message"] for each in summary["warnings"] if each["code"] == "other_training")
        return SimpleNamespace(steps=[row["step"] for row in curve], curve=curve, summary=summary, others=others)

    monkeypatch.setattr(Loader, "whole_policy", whole_policy)
    return SimpleNamespace(
        root=root,
        save=save,
        run=run,
        read=read,
        on_read=on_read,
        remove=lambda step: shutil.rmtree(root / f"checkpoint-{step}"),
    )


def interrupt():
    raise KeyboardInterrupt


def test_only_new_checkpoints_are_measured_and_removed_ones_stay(live, tmp_path):
    live.save(1), live.save(2)
    live.run()
    live.save(3)
    whole = live.run(f"store={tmp_path / 'other'}")
    live.remove(1), live.remove(2)
    again = live.run()
    assert live.read == [3] and again.curve == whole.curve and not again.others
    assert again.summary["checkpoints"] == [{"step": 3, "path": str(live.root / "checkpoint-3")}]
    assert live.run("seed=1").steps == [0, 3]


def test_an_earlier_training_is_left_out(live):
    live.save(1), live.save(2)
    os.utime(live.save(4) / "trainer_state.json", (1, 1))
    live.run()
    live.remove(1), live.remove(2)
    live.save(3, "second")
    found = live.run()
    assert found.steps == [0, 3] and "steps 4." in found.others and "steps 1, 2, 4." in found.others


def test_without_a_log_a_checkpoint_that_stayed_vouches_for_the_others(live):
    live.save(1, None), live.save(2, None), live.save(3, None)
    live.run()
    live.remove(1)
    assert live.run().steps == [0, 1, 2, 3]
    live.save(2, None, model=4)
    found = live.run()
    assert found.steps == [0, 2, 3] and "older than a step before them: steps 3" in found.others
    live.remove(2), live.remove(3), live.save(4, None)
    found = live.run()
    assert found.steps == [0, 4] and "steps 2, 3" in found.others


def test_watching_follows_a_training_to_its_end(live, tmp_path, monkeypatch):
    logged, seen = [], []
    monkeypatch.setattr(Tracker, "log", lambda _, section, row: logged.append((section, row["step"])))

    def half_written():
        seen.append([row["step"] for row in rows(tmp_path / "run0/curve.jsonl")])
        os.truncate(live.save(2, None) / "model.safetensors", 9000)

    def rotated():
        live.remove(1), live.remove(2), live.save(3), live.save(4)
        live.on_read[3] = lambda: live.remove(3)

    found = live.run(
        events=[lambda: live.save(1), half_written, list, list, lambda: live.save(2), rotated, lambda: live.save(5)]
    )
    assert seen == [[0, 1]] and live.read == [1, 2, 4, 5] and not found.others
    assert logged == [("curve", step) for step in found.steps] and found.steps == [0, 1, 2, 4, 5]
    assert [each["step"] for each in found.summary["checkpoints"]] == [4, 5]


def test_watching_ends_with_a_run_folder_on_ctrl_c_or_when_idle(live):
    with pytest.raises(UserError, match="no whole checkpoint arrived"):
        live.run("method.idle_minutes=1e-9", events=[])
    live.save(1), live.save(2)
    live.on_read[2] = interrupt
    found = live.run(events=[])
    assert found.steps == [0, 1] and len(found.summary["checkpoints"]) == 1
    assert live.run("method.idle_minutes=1e-9", events=[]).steps == [0, 1, 2] and live.read == [2]


def test_a_trainer_without_a_log_is_followed_once_its_files_rest(live):
    def rotated():
        live.remove(1), live.save(2, None)

    found = live.run(events=[lambda: live.save(1, None), list, rotated, list, lambda: live.save(3, None), interrupt])
    assert found.steps == [0, 1, 2] and not found.others


def test_shards_are_whole_only_with_their_index(models, tmp_path):
    names = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    shutil.copy(models[0] / "model.safetensors", tmp_path / names[0])
    assert not saving.is_whole(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": dict(zip("ab", names, strict=True))})
    )
    assert not saving.is_whole(tmp_path)
    shutil.copy(tmp_path / names[0], tmp_path / names[1])
    assert saving.is_whole(tmp_path)
