"""Which split a setting asks for, among files, lists or a hub data set's splits."""

import re

from overopt.data.reading import Reading, listed
from overopt.errors import UserError

_EVALUATION = ("validation", "valid", "val", "dev", "eval", "test")


def wanted_splits(reading: Reading) -> tuple[str, tuple[str, ...]]:
    """The key that chooses, and the names it accepts, best first."""
    if reading.setting != "data.eval_path":
        return "data.split", (reading.settings.split,)
    return "data.eval_split", (reading.settings.eval_split,) if reading.settings.eval_split else _EVALUATION


def no_such_split(names: list[str], reading: Reading) -> UserError:
    key, wanted = wanted_splits(reading)
    return UserError(f"{reading.source} has no split '{wanted[0]}'. It holds: {listed(names)}. Choose with {key}.")


def parts_to_read(names: list[str], reading: Reading) -> list[str]:
    """Of the parts of a local source, those named after the wanted split, or else those named after none."""
    _, wanted = wanted_splits(reading)
    for split in wanted:
        if parts := [name for name in names if _is_named(name, split)]:
            return parts
    unnamed = [name for name in names if not any(_is_named(name, split) for split in ("train", *_EVALUATION))]
    if wanted == ("train",):
        return unnamed or names
    if wanted == _EVALUATION and unnamed == names:
        return names
    raise no_such_split(names, reading)


def _is_named(name: str, split: str) -> bool:
    return re.search(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])", name.lower()) is not None
