"""Data sets on the Hugging Face hub. `datasets` 4 and later run no code from a repository."""

from collections.abc import Callable, Iterator
from pathlib import Path

from overopt.base.errors import HubError, first_line
from overopt.data.containers.arrow import BATCH_ROWS, batch_entries
from overopt.data.reading import Entry, Reading, no_such_split, wanted_splits


def load(name: str, reading: Reading) -> Callable[[], Iterator[Entry]]:
    import datasets

    try:
        splits = datasets.load_dataset(name, reading.settings.hub_config)
    except Exception as error:  # the library raises many unrelated types
        raise HubError(
            f"{reading.setting}: no such file, and {name} can't be loaded from the hub: {_cause(error)} "
            f"Check the name, data.hub_config and your login, or name one file: hf://datasets/{name}/FILE."
        ) from None
    split = next((split for split in wanted_splits(reading)[1] if split in splits), None)
    if split is None:
        raise no_such_split(list(map(str, splits)), reading)
    reading.say(f"{reading.source}: reading the split {split}.")
    rows = splits[split].with_format("arrow")  # which also leaves images and audio undecoded
    return lambda: batch_entries(rows.iter(BATCH_ROWS), f"{name} ({split})")


def download(name: str, file: str, reading: Reading) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(name, file, repo_type="dataset"))
    except Exception as error:
        raise HubError(
            f"{reading.setting}: can't fetch {file} from the hub data set {name}: {_cause(error)} "
            "Check both names and your login."
        ) from None


def _cause(error: Exception) -> str:
    choices = [line for line in str(error).splitlines()[1:] if "available configs" in line]
    return " ".join([first_line(error.__cause__ or error), *choices])[:400].rstrip(".") + "."
