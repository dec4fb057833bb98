import json
import logging
from pathlib import Path

import pytest
import yaml

from overopt.data.readers import read_records
from overopt.data.settings import ReadSettings

DEFAULTS = yaml.safe_load((Path(__file__).parents[2] / "conf/keys/reading.yaml").read_text(encoding="utf-8"))


@pytest.fixture
def stream():
    def stream(source, setting="data.path", columns=None, needs_prompts=False, **overrides):
        values = DEFAULTS | overrides | {"columns": DEFAULTS["columns"] | (columns or {})}
        return read_records(str(source), ReadSettings(**values), setting, needs_prompts=needs_prompts)

    return stream


@pytest.fixture
def read(stream):
    return lambda source, **overrides: list(stream(source, **overrides))


@pytest.fixture
def write(tmp_path):
    """Writes bytes or text as they are, and a list as JSONL."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def read_rows(read, write):
    return lambda *rows, **overrides: read(write("rows.jsonl", list(rows)), **overrides)


@pytest.fixture
def notes(caplog):
    caplog.set_level(logging.INFO, logger="overopt")
    return lambda: "\n".join(caplog.messages)
