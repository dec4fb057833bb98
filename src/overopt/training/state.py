"""A trainer's state as whole tensors, from which any engine goes on, with any number of ranks."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from overopt.base import ranks

if TYPE_CHECKING:
    from torch import Tensor

_FILES = "trained-*.safetensors"
MOMENTS = ("exp_avg", "exp_avg_sq")  # as AdamW names them

_FILE_BYTES = 1 << 30  # about so much is in memory at a time


class Trained(NamedTuple):
    """One parameter, in fp32."""

    weight: "Tensor"
    exp_avg: "Tensor"
    exp_avg_sq: "Tensor"
    step: "Tensor"  # how many AdamW has taken


def is_whole(folder: Path) -> bool:
    return _file(folder, 0).exists()


def write_whole(folder: Path, parameters: Iterable[Trained]) -> None:
    """Every rank goes through them, since gathering one takes all ranks."""
    from safetensors.torch import save_file

    tensors: dict[str, Tensor] = {}
    files = 0
    for number, parameter in enumerate(parameters):
        if not ranks.is_main():
            continue
        if sum(each.nbytes for each in tensors.values()) >= _FILE_BYTES:
            save_file(tensors, _file(folder, files))
            tensors, files = {}, files + 1
        tensors |= {
            f"{number}.{name}": each.detach().to("cpu", copy=True).contiguous()
            for name, each in parameter._asdict().items()
        }
    if ranks.is_main():
        save_file(tensors, _file(folder, files))


def read_whole(folder: Path) -> Iterator[Trained]:
    """In the order in which they were written."""
    from safetensors import safe_open

    for file in range(len(list(folder.glob(_FILES)))):
        with safe_open(_file(folder, file), "pt") as tensors:
            for number in sorted({int(name.partition(".")[0]) for name in tensors.keys()}):  # noqa: SIM118 (no dict)
                yield Trained(*(tensors.get_tensor(f"{number}.{name}") for name in Trained._fields))


def _file(folder: Path, number: int) -> Path:
    return folder / _FILES.replace("*", str(number))
