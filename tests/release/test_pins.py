"""No stage's key or result changes unless its version does. `pins.py` says how to pin a raised one."""

import shutil

import pytest
import support
from release import fixture, pins
from torch.optim.optimizer import register_optimizer_step_post_hook

pytestmark = pytest.mark.slow

PINNED = pins.read()
ADVICE = "If that is meant, raise the stage's version and run: PYTHONPATH=src:tests python -m release.pins"


def is_as_released(released, folder):
    return (
        PINNED[pins.NAMES[folder]]["version"] == support.document(released / "store" / folder / "stage.json")["version"]
    )


@pytest.mark.parametrize("name", pins.FOLDERS)
def test_a_stage_has_its_pinned_version_key_and_result(root, name):
    changes = pins.differences(PINNED[name], pins.rebuilt(root, name, PINNED))
    assert not changes, "\n".join([*changes, ADVICE])


def test_a_pin_is_the_releases_own_build_until_its_version_is_raised(released):
    for name, folder in pins.FOLDERS.items():
        assert not pins.repin(name, {name: pins.observed(released / "store" / folder)}, PINNED[name]), name


@pytest.mark.parametrize(
    "change", [{"key": "b"}, {"result": {"loss": [0.51]}}, {"result": {}}, {"version": 1}], ids=str
)
def test_a_changed_stage_is_pinned_again_only_with_a_higher_version(change):
    before = {"version": 2, "key": "a", "result": {"loss": [0.5]}}
    pinned, raised = {"sft/sft": before}, before | change | {"version": 3}
    assert pins.repin("sft/sft", pinned, before | change)
    assert pinned == {"sft/sft": before}
    assert not pins.repin("sft/sft", pinned, raised)
    assert pinned == {"sft/sft": raised}


@pytest.mark.parametrize("run", ["sft", "reward", "bon", "averaged", "ppo", "dpo", "checkpoints", "answers"])
def test_the_releases_stages_are_reused_unless_their_version_was_raised(root, released, run):
    stages = support.document(pins.overopt(root, *fixture.RUNS[run]) / "summary.json")["stages"]
    are_parents_reused = True  # a rebuilt parent may or may not come out the same
    for stage, folder in zip(stages, pins.RUN_STAGES[run], strict=True):
        if not is_as_released(released, folder):
            assert not stage["reused"]
        elif are_parents_reused:
            assert (f"{stage['name']}-{stage['key']}", stage["reused"]) == (folder, True)
        are_parents_reused &= stage["reused"]


@pytest.mark.parametrize("run", fixture.INTERRUPTED)
def test_an_interrupted_stage_goes_on_unless_its_version_was_raised(root, released, run):
    folder = pins.RUN_STAGES[run][-1]
    steps = max(entry["row"]["step"] for entry in support.rows(root / "store" / folder / "log.jsonl"))
    updates_a_step = 2 if run == "ppo" else 1
    shutil.copytree(root / "interrupted" / run, root / "store/.building", dirs_exist_ok=True)
    updates = []
    with register_optimizer_step_post_hook(lambda *_: updates.append(None)):
        found = pins.rebuilt(root, pins.NAMES[folder], PINNED)
    if is_as_released(released, folder):
        assert len(updates) == (steps - fixture.INTERRUPTED[run]) * updates_a_step > 0
    else:
        assert len(updates) >= steps * updates_a_step
    assert not pins.differences(PINNED[pins.NAMES[folder]], found)
