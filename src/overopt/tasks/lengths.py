"""task=lengths: how many tokens the records take, and how many the limits would touch."""

import numpy as np

from overopt.base.console import progress
from overopt.base.files import Row, write_json
from overopt.config import Config, Run
from overopt.reporting.plots import plot_lengths
from overopt.reporting.terminal import print_files, print_table
from overopt.stages.inputs import Inputs
from overopt.text.examples import by_passage, merged
from overopt.text.lengths import Lengths

FORMAT = 1


def run(config: Config, run: Run) -> None:
    inputs, data = Inputs(config, run), config.data
    sources = {}
    if data.path or not data.eval_path:
        sources["train"] = inputs.read(data.path, "data.path")
    if data.eval_path:
        sources["dev"] = inputs.read(data.eval_path, "data.eval_path")
    encoder = inputs.policy.encoder
    splits = {name: Lengths(encoder, inputs.limits, config.sampling.max_new_tokens) for name in sources}
    for name, records in sources.items():
        with progress(name, None, "records") as bar:
            for done in splits[name].add(map(merged, by_passage(records, encoder, config.sft.turns == "all"))):
                bar.update(done)
    tables = {name: lengths.table() for name, lengths in splits.items()}
    write_json(run.folder / "lengths.json", {"format": FORMAT} | tables)
    limit = min(data.max_length, encoder.context)
    plot_lengths({name: np.array(split.longest) for name, split in splits.items()}, limit, run.folder / "lengths.png")
    for name, table in tables.items():
        _show(name, table, config)
    print_files(run.folder, ["lengths.json", "lengths.png"])


def _show(split: str, table: Row, config: Config) -> None:
    rows = [[name, *values.values()] for name, values in table.items() if isinstance(values, dict)]
    print_table(["", "min", "mean", "p50", "p95", "max"], rows, title=f"{split}: {table['count']:,} records")
    print(
        f"{table['share_too_long']:.1%} are too long for the current limits (data.overlong={config.data.overlong}), "
        f"and {table['share_too_short']:.1%} too short.\n"
    )
