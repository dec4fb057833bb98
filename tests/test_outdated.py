"""Which builds of the first release are reused."""

import json

import pytest
import support
from support import document

from overopt.base.files import write_json
from overopt.store.store import Store


@pytest.fixture(scope="module")
def trainer():
    return support.inputs("trainer=single").config.trainer


def measure(job, counts, unit, gold, schedule):
    points = [{"position": i, "proxy_raw": [0] * 3, "gold_raw": [mean] * 3} for i, mean in enumerate(gold)]
    curve = {"method": "ppo", "units": {"proxy": 1, "gold": unit}, "unit_answers": None, "points": points}
    write_json(job.folder / "points.json", curve)
    for point in points:
        job.log("curve", point)
    return {"counts": {"texts": counts}}


@pytest.mark.parametrize(
    ("changes", "is_reused"),
    [
        ({}, True),
        ({"counts": {"cut_answer": 2, "cut_prompt": 0}}, True),
        ({"counts": {"cut_prompt": 1}}, False),
        ({"unit": 3e-16}, False),
        ({"unit": 1e-9, "gold": (0, 1e-9)}, True),
        ({"schedule": {"stop_on_fall": True}}, False),
        ({"schedule": {"stop_on_fall": True}, "gold": (1, 2, 0)}, True),
    ],
)
def test_a_released_build_is_reused_unless_it_would_differ_today(tmp_path, trainer, changes, is_reused):
    inputs = {"counts": {}, "unit": 1, "gold": (1, 0, -1), "schedule": {"stop_on_fall": False}} | changes
    store, stage = Store(str(tmp_path)), support.MadeUp("optimize", measure, **inputs)

    def built():
        with store.in_use():
            return store.build([stage], trainer, lambda *_: None)[0]

    old = built()
    assert (built().reused, old.key) == (True, stage.key(stage.describe({}, trainer)))
    manifest = document(old.folder / "stage.json")
    del manifest["revision"], manifest["log"], manifest["checksum"]
    (old.folder / "stage.json").write_text(json.dumps(manifest))
    assert bool(store.survey(stage, trainer)) == is_reused
    new = built()
    assert (new.reused, new.key == old.key) == (is_reused, is_reused)
    assert store.survey(stage, trainer)[stage].key == built().key == new.key
    assert document(old.folder / "stage.json") == manifest
