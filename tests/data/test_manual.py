"""Every example in docs/data.md is read as the layout it stands under."""

import re
from pathlib import Path

import pytest

from overopt.data.layouts import LAYOUTS

MANUAL = (Path(__file__).parents[2] / "docs/data.md").read_text(encoding="utf-8")
BLOCKS = dict(re.findall(r"### `(\w+)`.*?```jsonl\n(.*?)```", MANUAL, re.DOTALL))


@pytest.mark.parametrize("name", [layout.name for layout in LAYOUTS])
def test_examples(read, write, notes, caplog, name):
    for example in BLOCKS[name].splitlines():
        caplog.clear()
        read(write("example.jsonl", example))
        assert f"layout {name} " in notes()
