"""The release's settings, config entries and Python names still mean what they did."""

import pkgutil

import pytest
import support
from hydra.core.override_parser.types import Quote, QuotedString
from release import interface

import overopt

RELEASED = support.document(interface.RECORD)
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def changed(expected, found):
    """Some defaults are now `auto`. A model without a template gets `qa`, and a CPU with room these batch sizes."""
    were = {"template.name": "qa", "trainer.micro_batch_tokens": 2048, "trainer.sampling_batch_size": 128}
    return {
        key: (value, now)
        for key, value in expected.items()
        if (now := found.get(key, "missing")) != value
        and not (now == "auto" and any(key.endswith(name) and value == was for name, was in were.items()))
    }


def released_settings(choice):
    entry = RELEASED["entries"][choice]
    keys = RELEASED["method_keys"][entry.get("method.name", "ppo")]
    settings = RELEASED["defaults"] | entry
    return {key: value for key, value in settings.items() if key in keys or not key.startswith("method.")}


def as_typed(value):
    return (
        QuotedString(value, Quote.single).with_quotes()
        if isinstance(value, str)
        else "null"
        if value is None
        else value
    )


@pytest.mark.slow
@pytest.mark.parametrize("choice", RELEASED["entries"])
def test_an_entry_composes_to_its_released_values(choice):
    assert not changed(released_settings(choice), interface.composed(choice.split()))


@pytest.mark.slow
@pytest.mark.parametrize("method", RELEASED["method_keys"])
def test_every_key_can_be_typed_with_its_released_value(method):
    settings = released_settings(f"method={method}")
    keys = set(settings) - {"task"} if method == "ppo" else RELEASED["method_keys"][method]
    found = interface.composed([f"method={method}", *(f"{key}={as_typed(settings[key])}" for key in sorted(keys))])
    assert {key: found[key] for key in keys} == {key: settings[key] for key in keys}


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_public_name_keeps_its_arguments(name):
    released, now = RELEASED["signatures"][name], interface.arguments(pkgutil.resolve_name(name))
    module, _, path = name.partition(":")
    assert module != "overopt" or path.partition(".")[0] in overopt.__all__
    positional = [argument for argument in released if argument[1] in POSITIONAL]
    assert now[: len(positional)] == positional
    assert [argument for argument in released if argument not in now] == []
    added = [argument for argument in now if argument not in released]
    assert [argument for argument, kind, *default in added if not default and not kind.startswith("VAR_")] == []
