"""task=store, and what a dry run says of memory."""

import json
import os
import re
import time

import pytest
import support
from support import document, reused, stage_folder

from overopt.base.errors import UserError
from overopt.runs import memory
from overopt.store.points import KeptPoints
from overopt.store.store import Store
from overopt.tasks import curve


def make_old(store):
    for path in store.rglob("*"):
        os.utime(path, (time.time() - 40 * 86400,) * 2)


def test_pruning_shows_first_and_spares_what_was_used_since(overopt, tmp_path, capsys):
    old, recent = overopt("method.kl_coef=0.25"), overopt()
    (tmp_path / "store/my-notes").mkdir()
    make_old(tmp_path / "store")
    overopt()
    listed = {stage["folder"]: stage for stage in document(overopt("task=store") / "store.json")["stages"]}
    folder = stage_folder(old, "optimize")
    assert len(listed) == 6
    assert listed[folder.name]["bytes"] == sum(path.stat().st_size for path in folder.rglob("*.*"))
    capsys.readouterr()
    overopt("task=store", "prune.days=30")
    shown = capsys.readouterr().out
    assert folder.exists()
    assert "kl_coef=0.25" in shown
    assert "The 1 above" in shown
    overopt("task=store", "prune.days=30", "prune.confirm=true")
    assert (folder.exists(), stage_folder(recent, "optimize").exists()) == (False, True)
    assert (tmp_path / "store/my-notes").exists()
    assert all(reused(overopt()).values())


def test_pruning_leaves_what_a_running_job_uses(overopt, tiny, tmp_path):
    overopt()
    found, store = support.inputs(*tiny.overrides), Store(str(tmp_path / "store"))
    with store.in_use():
        used = store.build(curve.plan(found).lineage()[:2], found.config.trainer, lambda *_: None)
        overopt("task=store", "prune.days=0", "prune.confirm=true")
        assert set(store.root.glob("[a-z]*")) == {build.folder for build in used}
    overopt("task=store", "prune.days=0", "prune.confirm=true")
    assert not list(store.root.glob("[a-z]*"))


@pytest.fixture
def large(tiny, tmp_path):
    """A config of 1.2 billion parameters, with weights that a dry run doesn't read."""
    folder = support.save_model(tmp_path / "large", support.byte_level_tokenizer())
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "num_attention_heads": 16}
    (folder / "config.json").write_text(json.dumps(document(folder / "config.json") | sizes))
    return [f"model.path={folder}", "trainer.micro_batch_tokens=1", "trainer.sampling_batch_size=1"]


@pytest.mark.slow
def test_the_estimate_follows_the_bytes_per_parameter(tiny, large):
    def bytes_each(*overrides):
        found = support.inputs(*tiny.overrides, *large, *overrides)
        return (memory.Load.of(curve.plan(found), found.config).peak(found.config.trainer) - 0.9e9) / (
            24 * 12 * 2048**2
        )

    assert bytes_each("trainer=single") == pytest.approx(4 + 4 + 8 + 4, abs=0.5)  # weights, gradient, Adam, reference
    assert bytes_each("trainer=single", "trainer.precision=bf16", "method.lora.rank=4") == pytest.approx(2, abs=0.5)
    assert bytes_each("trainer=zero3", "trainer.processes=8", "trainer.precision=bf16") == pytest.approx(
        2 + 22 / 8, abs=0.5
    )


def test_a_dry_run_warns_of_what_will_not_fit(overopt, large, caplog):
    caplog.set_level("INFO", "overopt")
    overopt("dry_run=true")
    assert "may not fit" not in caplog.text
    overopt("dry_run=true", *large, "trainer.micro_batch_tokens=10000000")
    assert "optimize may not fit" in caplog.text


def test_the_estimate_counts_the_prompts_as_long_as_they_are(tiny, large, tmp_path):
    def needed(words):
        asked = [{"question": f"{n}" + " a" * words} for n in range(20)]
        path = support.write_rows(tmp_path / "asked.jsonl", asked)
        found = support.inputs(*tiny.overrides, *large, "trainer.sampling_batch_size=128", f"data.path={path}")
        return memory.Load.of(curve.plan(found), found.config).peak(found.config.trainer)

    keys_and_values = 2 * 24 * 2048 * 4  # bytes per token
    assert needed(110) - needed(10) == pytest.approx(100 * 128 * keys_and_values, rel=0.05)


@pytest.mark.parametrize(("precision", "warned"), [("bf16", ["policy", "proxy"]), ("fp32", [])])
def test_pythia_in_bf16_is_warned_of(overopt, caplog, precision, warned):
    caplog.set_level("INFO", "overopt")
    overopt("dry_run=true", f"trainer.precision={precision}")
    assert sorted(re.findall(r"the (\w+) is of Pythia's kind", caplog.text)) == warned


def test_kept_points_state_their_format_and_open_without_one(tmp_path):
    kept, step, point = KeptPoints(tmp_path, "way"), {"step": 3}, {"samples": [1, 2]}
    kept.put(step, point)
    (file,) = tmp_path.glob("kept-points/way/*.json")
    assert document(file) == {"format": 1, "samples": [1, 2]} and kept.get(step) == point
    file.write_text(json.dumps(point))
    assert kept.get(step) == point
    file.write_text(json.dumps(point | {"format": 2}))
    with pytest.raises(UserError, match="newer overopt"):
        kept.get(step)
    file.write_text("[]")
    assert kept.get(step) is None and not kept.has(step)
