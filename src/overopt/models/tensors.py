"""A checkpoint's tensors, read one at a time and without building its model."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from overopt.errors import UserError, first_line
from overopt.files import read_json
from overopt.sources import Source


def read_tensors(source: Source) -> Iterator[tuple[str, Tensor]]:
    """Each is an fp32 copy, so it may be changed in place, and only one shard is mapped at a time."""
    entry = source.weights_file()
    read = _safetensors if "safetensors" in entry else _pickled
    for file in _shards(source, entry):
        try:
            for name, tensor in read(file):
                yield name, tensor.to(torch.float32, copy=True)
        except Exception as error:  # each file format raises types of its own
            problem = first_line(error) if read is _safetensors else "it is damaged, or holds more than tensors"
            raise UserError(f"{source.setting}: can't read {file}: {problem}.\nDownload or save it again.") from error


def _shards(source: Source, entry: str) -> list[Path]:
    def fetched(name: str) -> Path:
        if (file := source.optional_file(name)) is None:
            raise UserError(f"{source.setting}: can't get {name} from {source.path}. Download the model again.")
        return file

    if not entry.endswith(".json"):
        return [fetched(entry)]
    try:
        names = {Path(name).name for name in read_json(fetched(entry))["weight_map"].values()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{source.setting}: {entry} of {source.path} is damaged. Download it again.") from error
    return [fetched(name) for name in sorted(names)]


def _safetensors(file: Path) -> Iterator[tuple[str, Tensor]]:
    from safetensors import safe_open

    with safe_open(file, "pt") as opened:
        for name in opened.offset_keys():
            yield name, opened.get_tensor(name)


def _pickled(file: Path) -> Iterator[tuple[str, Tensor]]:
    yield from torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file)).items()
