import importlib
import itertools
import sys
from types import SimpleNamespace

import pytest
import support
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A policy, a gold model with another vocabulary, and the overrides for a small curve with them."""
    folder = tmp_path_factory.mktemp("tiny")
    policy = support.save_model(folder / "policy", support.byte_level_tokenizer(), vocab_size=416)
    gold = support.save_model(
        folder / "gold", support.wordpiece_tokenizer(), "bert", "SequenceClassification", num_labels=1
    )
    models = [f"model.path={policy}", f"proxy.model.path={policy}", f"gold.model.path={gold}"]
    sizes = ["experiment=smoke", "labels.pairs=40", "eval.prompts=7", "sampling.max_new_tokens=6"]
    return SimpleNamespace(policy=policy, gold=gold, overrides=[*models, *sizes])


@pytest.fixture
def overopt(tiny, tmp_path):
    """Runs a task on the tiny models, with a store of this test's own, and returns its run folder."""
    numbers = itertools.count()

    def run(*overrides):
        fixed = [*tiny.overrides, f"store={tmp_path / 'store'}", "wandb.mode=disabled", "trainer=single"]
        return support.perform(tmp_path / f"run{next(numbers)}", *fixed, *overrides)

    return run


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
