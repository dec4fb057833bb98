"""task=tokenize: preference pairs as an array for another trainer, streamed."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from overopt.base.console import progress
from overopt.base.errors import UserError
from overopt.base.files import Row, write_json
from overopt.config import Config, Run
from overopt.data.cleaning import cleaned
from overopt.data.records import Record, as_pairs
from overopt.reporting.terminal import print_files
from overopt.stages.inputs import Inputs
from overopt.text.examples import chunks, examples
from overopt.text.fitting import Tally, describe
from overopt.text.pair_arrays import MASK_ROWS, as_block, write_hdf5, write_npy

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
