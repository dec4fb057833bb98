"""The data files in a folder."""

import re
from pathlib import Path

from overopt.data.containers.formats import FORMATS, format_of
from overopt.data.containers.split_names import parts_to_read
from overopt.data.reading import Reading, listed
from overopt.errors import UserError

_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|changelog|citation)(\.|$)|(dataset_infos?|dataset_dict|state)\.json$|~\$",
    re.IGNORECASE,
)


def data_files(folder: Path, reading: Reading) -> dict[str, Path]:
    """By their names within the folder, with part-2 before part-10."""
    paths = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    visible = [path for path in paths if not any(part.startswith((".", "__")) for part in path.parts)]
    names = sorted((path.as_posix() for path in visible), key=_natural_order)
    data = [name for name in names if format_of(name) and not _NOT_DATA.match(Path(name).name)]
    data = [name for name in data if format_of(name) != ".txt"] or data  # beside tables, text files are notes
    if not data:
        raise UserError(f"{reading.setting}: the folder {folder} has no data file ({', '.join(FORMATS)}).")
    files = {name: folder / name for name in parts_to_read(data, reading)}
    rest = [name for name in names if name not in files]
    reading.say(f"{reading.source}: reading {listed(files)}" + (f"; left out: {listed(rest)}." if rest else "."))
    return files


def _natural_order(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]
