"""task=tokenize: preference pairs as an array for another trainer, streamed."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from overopt.base.console import progress
from overopt.base.errors import UserError
from overopt.base.files import Row, write_json
from overopt.config import Config, Run
from overopt.data.cleaning import cleaned
from overopt.data.records import Record, as_pairs
from overopt.reporting.terminal import print_files
from overopt.stages.inputs import Inputs
from overopt.text.encoder import Encoded
from overopt.text.examples import chunks, examples
from overopt.text.fitting import Tally, describe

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


FORMAT = 1
_BLOCK_CELLS = 1 << 22
_WRITERS = {"npy": ("pairs.npy", write_npy), "hdf5": ("pairs.h5", write_hdf5)}


def run(config: Config, run: Run) -> None:
    inputs, dtype = Inputs(config, run), config.tokenize.dtype
    if (size := inputs.policy.encoder.vocabulary.size) - 1 > np.iinfo(dtype).max:
        raise UserError(f"tokenize.dtype={dtype} can't hold the ids of {size:,} tokens. Choose int32.")
    name, write = _WRITERS[config.tokenize.format]
    counts, tally, draft = Counter[str](), Tally(), run.folder / f"{name}.partial"
    try:
        write(draft, _blocks(inputs, counts, tally), config.data.max_length, dtype)
        if not counts["successful"]:
            raise UserError(f"no pair is left: {describe(tally)}. Check the data.* limits against task=lengths.")
        draft.replace(run.folder / name)
    finally:
        draft.unlink(missing_ok=True)
    stats = _stats(counts, tally, config.data.max_length)
    write_json(run.folder / "stats.json", stats)
    print(f"Kept {stats['successful']:,} of {stats['processed']:,} pairs. {describe(tally)}".rstrip())
    print_files(run.folder, [name, "stats.json"])


def _blocks(inputs: Inputs, counts: Counter[str], tally: Tally) -> Iterator[np.ndarray]:
    config, encoder = inputs.config, inputs.policy.encoder
    length = config.data.max_length
    raw = as_pairs(
        inputs.read_raw(config.data.path, "data.path", tally), tally, "task=tokenize needs preference pairs."
    )
    with progress("tokenizing", None, "pairs") as bar:
        for chunk in chunks(raw, max(1, _BLOCK_CELLS // (6 * length))):
            records = [cleaned(record, config.data) for record in chunk]
            counts.update(_text_sizes("raw", chunk) | _text_sizes("normalized", records))
            # The layout's own rule cuts a prompt as plain tokens, which only a chat template can't bear.
            fitted = examples(records, encoder, inputs.limits, tally, keeps_markers=encoder.template.kind == "chat")
            pairs = list(filter(None, fitted))
            block = as_block(pairs, length, encoder.vocabulary.pad_id, config.tokenize.dtype)
            real_tokens = sum(len(side.ids) for pair in pairs for side in pair)
            counts.update(successful=len(pairs), real=real_tokens, loss=int(block[:, MASK_ROWS].sum()))
            if config.tokenize.inverse_mask:
                block[:, MASK_ROWS] = 1 - block[:, MASK_ROWS]
            if pairs:
                yield block
            bar.update(len(chunk))


def _text_sizes(prefix: str, records: list[Record]) -> dict[str, int]:
    asked = (message.content + message.context for record in records for message in record.prompt)
    text = "".join([*asked, *(answer for record in records for answer in record.answers)])
    return {f"{prefix}_chars_count": len(text), f"{prefix}_bytes_count": len(text.encode())}


def _stats(counts: Counter[str], tally: Tally, length: int) -> Row:
    def reasons(prefix: str) -> dict[str, int]:
        return {name.removeprefix(prefix): count for name, count in tally.items() if name.startswith(prefix)}

    kept, discarded = counts["successful"], sum(reasons("dropped_").values())
    positions = 2 * kept * length
    return {
        "format": FORMAT,
        "processed": kept + discarded,
        "successful": kept,
        "discarded": discarded,
        **{name: count for name, count in counts.items() if name.endswith("_count")},
        "num_tokens": 3 * positions,
        "num_pad_tokens": positions - counts["real"],
        "loss_valid_tokens": counts["loss"],
        "num_masked_tokens": positions - counts["loss"],
        "truncations": {"prompt": 0, "answer": 0} | reasons("cut_"),
        "discards": reasons("dropped_"),
    }
