"""Preference pairs as one array of shape (pairs, 6, length), written a block at a time."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from overopt.base.errors import UserError
from overopt.text.encoder import Encoded

MASK_ROWS = [1, 4]


def as_block(pairs: Sequence[Sequence[Encoded]], length: int, pad_id: int, dtype: str) -> np.ndarray:
    """Ids, loss mask and labels, for chosen and then rejected. Position i's mask and label are token i + 1's."""
    block = np.full((len(pairs), 2, 3, length), pad_id, dtype=dtype)
    block[:, :, 1] = 0
    for rows, pair in zip(block, pairs, strict=True):
        for (ids, mask, labels), side in zip(rows, pair, strict=True):
            size = len(side.ids)
            ids[:size], mask[: size - 1] = side.ids, side.loss_mask[1:]
            labels[: size - 1] = np.where(mask[: size - 1], ids[1:size], pad_id)
    return block.reshape(len(pairs), 6, length)


def write_npy(path: Path, blocks: Iterable[np.ndarray], length: int, dtype: str) -> None:
    """NumPy pads its header so that the first axis can grow: the count is filled in at the end."""

    def write_header(count: int) -> None:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (count, 6, length)}
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header)

    with path.open("wb") as file:
        write_header(count := 0)
        for block in blocks:
            file.write(block.data)
            count += len(block)
        write_header(count)


def write_hdf5(path: Path, blocks: Iterable[np.ndarray], length: int, dtype: str) -> None:
    try:
        import h5py
    except ImportError:
        raise UserError("tokenize.format=hdf5 needs h5py: pip install h5py") from None

    with h5py.File(path, "w") as file:
        row = (6, length)
        data = file.create_dataset("data", (0, *row), dtype, maxshape=(None, *row), chunks=(1, *row), compression=1)
        for block in blocks:
            data.resize(len(data) + len(block), axis=0)
            data[len(data) - len(block) :] = block
        file.attrs["n_examples"] = len(data)
