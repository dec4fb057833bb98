"""Where rows come from: one module per container."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from overopt.data.containers import folders, hub
from overopt.data.containers.formats import FORMATS, entries_of, format_of
from overopt.data.reading import Entry, Reading
from overopt.errors import UserError

_HUB_PREFIX = "hf://datasets/"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_ENDING = re.compile(r"\.[A-Za-z]{2,7}$")


def locate(reading: Reading) -> Callable[[], Iterator[Entry]]:
    """A function that goes through the source's rows from the start."""
    source = reading.source
    if source.startswith(_HUB_PREFIX):
        owner, name, file = [*source.removeprefix(_HUB_PREFIX).split("/", 2), "", ""][:3]
        if not file:
            return hub.load(f"{owner}/{name}", reading)
        files = {file: hub.download(f"{owner}/{name}", file, reading)}
    else:
        try:
            path = Path(source).expanduser()
            if source and path.is_dir():
                files = folders.data_files(path, reading)
            elif path.is_file():
                files = {path.name: path}
            elif _HUB_ID.fullmatch(source) and not _FILE_ENDING.search(source) and not path.parent.is_dir():
                return hub.load(source, reading)
            else:
                raise UserError(
                    f"{reading.setting}: no such file or folder: {path.absolute()}. "
                    "Check the path; a hub data set is named owner/name."
                )
        except (OSError, RuntimeError) as error:  # RuntimeError: ~ of an unknown user
            raise UserError(f"{reading.setting}: can't open {source}: {error}") from None
    for name in files:
        if format_of(name) is None:
            raise UserError(
                f"{reading.setting}: can't tell the format of {name} from its name. "
                f"Save it as one of {', '.join(FORMATS)}, with or without .gz."
            )
    return lambda: (
        entry._replace(file=name) for name, path in files.items() for entry in entries_of(path, name, reading)
    )
