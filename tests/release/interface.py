"""The settings and Python names that users rely on, in the form in which `interface.json` records them."""

import inspect
from pathlib import Path

import hydra
import support
from omegaconf import OmegaConf

from overopt import cli

RECORD = Path(__file__).with_name("interface.json")


def composed(overrides):
    """The flat settings, Hydra's own included, once the product has accepted them."""
    with hydra.initialize_config_dir(str(cli.CONF), version_base="1.3"):
        studies = f"hydra.searchpath=['file://{support.ROOT / 'sweeps'}']"
        config = hydra.compose("config", [*overrides, studies], return_hydra_config=True)
    task = OmegaConf.masked_copy(config, [key for key in config if key != "hydra"])
    cli.typed(task)
    own = OmegaConf.to_container(config.hydra, enum_to_str=True)
    return flat(OmegaConf.to_container(task, resolve=True) | {"hydra": own})


def flat(tree, prefix=""):
    leaves = {}
    for key, value in tree.items():
        leaves |= flat(value, f"{prefix}{key}.") if value and isinstance(value, dict) else {f"{prefix}{key}": value}
    return leaves


def arguments(function):
    """Each one's name, kind and, if it has one, default."""
    return [
        [each.name, each.kind.name, *([] if each.default is each.empty else [repr(each.default)])]
        for each in inspect.signature(function).parameters.values()
    ]
