"""The scripts in examples/, on tiny models."""

import re
import runpy
import sys
from functools import partial

import pytest
import support

import overopt

pytestmark = pytest.mark.slow

EXAMPLES = support.ROOT / "examples"


@pytest.fixture
def script(tmp_path, monkeypatch, capsys):
    """Runs one as `python examples/NAME` would, and returns its variables and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__"), capsys.readouterr().out

    return run


def test_every_example_has_a_test():
    assert sorted(file.name for file in EXAMPLES.glob("*.py")) == ["core.py", "custom_loss.py", "notebook.py"]


def test_the_core(script, tiny, tmp_path):
    _, printed = script("core.py", str(tiny.policy))
    assert re.findall(r"^step +(\d+)  KL", printed, re.MULTILINE) == ["0", "2", "4", "6", "8", "10", "12"]
    assert "<Result of 7 points" in printed
    assert not list(tmp_path.iterdir())


def test_a_custom_loss(script, tiny, tmp_path):
    own = ["wandb.mode=disabled", "hydra.run.dir=run", "method.lr=0.05", "method.epochs=2"]
    _, printed = script("custom_loss.py", *tiny.overrides, *own)
    assert "<Result of 3 points" in printed
    assert 0 < support.rows(tmp_path / "run/training.jsonl")[0]["capped"] < 1


def test_the_notebook(script, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(overopt, "run", partial(overopt.run, f"model.path={tiny.policy}"))
    variables, printed = script("notebook.py")
    assert variables["again"].curve == variables["result"].curve != variables["distinct"].curve
    assert "{'pool': True, 'pool_proxy': False, 'pool_gold': False" in printed
    assert "overoptimized with its peak at step 20" in printed
    assert (tmp_path / "curve.pdf").read_bytes().startswith(b"%PDF")
