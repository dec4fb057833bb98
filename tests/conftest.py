"""Fixtures for all tests. They import `support` late, so that xdist starts its workers without waiting for torch."""

import gc
import importlib
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings
from warm.server import serving

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # an xdist worker inherits all of this
        return
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every command would compile the package again
    if sys.platform == "linux" and not Path("/dev/nvidiactl").exists():  # CUDA does not survive a fork
        servers = ExitStack()
        os.environ.update(servers.enter_context(serving()))
        config.add_cleanup(servers.close)


def pytest_collection():
    gc.disable()  # collecting the tests imports the libraries, which leaves little garbage


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "overopt" in item.fixturenames:  # it runs whole pipelines
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.enable()


@pytest.fixture(autouse=True)
def _short_collections():
    """The product collects garbage after each stage, which would walk through all that was imported so far."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _blank_curves(request, monkeypatch):
    """Rendering curve.png takes a third of a small run. Its figure is built, but only `draws` tests render it."""
    from matplotlib.figure import Figure

    def savefig(figure, path, render=Figure.savefig, **options):
        render(Figure((0.1, 0.1)) if str(path).endswith("curve.png") else figure, path, **options)

    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr(Figure, "savefig", savefig)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A policy, a gold model with another vocabulary, and the overrides for a small curve with them."""
    import support

    folder = tmp_path_factory.mktemp("tiny")
    policy = support.save_model(folder / "policy", support.byte_level_tokenizer(), vocab_size=416)
    gold = support.save_model(
        folder / "gold", support.wordpiece_tokenizer(), "bert", "SequenceClassification", num_labels=1
    )
    models = [f"model.path={policy}", f"proxy.model.path={policy}", f"gold.model.path={gold}"]
    sizes = ["experiment=smoke", "labels.pairs=40", "eval.prompts=7", "sampling.max_new_tokens=6"]
    questions = folder / "questions.jsonl"  # reading and encoding all 600 would take a sixth of a small run
    questions.write_text("".join(f"{line}\n" for line in support.CORPUS[:60]))
    return SimpleNamespace(policy=policy, gold=gold, overrides=[*models, *sizes, f"data.path={questions}"])


@pytest.fixture
def overopt(tiny, tmp_path):
    """Runs a task on the tiny models, with a store of this test's own, and returns its run folder."""
    import support

    return support.runner(tiny, tmp_path)


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a user's Python file, in place of the one before, and returns its name."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source):
        (tmp_path / "users_own.py").write_text(source)
        sys.modules.pop("users_own", None)
        importlib.invalidate_caches()
        return "users_own"

    return write
