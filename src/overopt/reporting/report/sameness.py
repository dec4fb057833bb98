"""Which runs measured the same thing. Identities tell that, but runs from an earlier release have only settings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from overopt.base.files import Row

Identities = Mapping[str, str]

ASKED = "asked"  # a digest of the prompts in samples.jsonl, which runs from an earlier release have too
WORDS = {
    "gold": "gold",
    "policy": "initial policy",
    ASKED: "prompts",
    "prompts": "prompts",
    "proxy": "proxy",
    "method": "method's function",
    "data": "training data",
}
# Settings that only say where something lies. A function's file isn't among them: it may read those beside it.
_PATHS = {
    "gold": ("gold.model.path", "gold.tokenizer.path"),
    "policy": ("model.path", "tokenizer.path", "sft.path"),
    "proxy": ("proxy.model.path", "proxy.tokenizer.path"),
    "prompts": ("data.eval_path",),
    "data": ("data.path",),
}


def with_first_paths(runs: Sequence[tuple[Row, Identities]]) -> list[Row]:
    """Each run's settings. A model or a data file that was copied or moved goes by its first path."""
    first: dict[tuple[str, str], str] = {}
    return [
        settings
        | {
            key: first.setdefault((key, identities[name]), settings[key])
            for name, keys in _PATHS.items()
            for key in keys
            if name in identities and settings.get(key)
        }
        for settings, identities in runs
    ]


def differing(runs: Sequence[Identities]) -> list[str]:
    """The identities in which the runs differ. A run that lacks one doesn't count as different."""
    return [name for name in WORDS if len({run[name] for run in runs if name in run}) > 1]


def telling(runs: Sequence[Identities]) -> list[str]:
    """The differing ones, less those that follow from others, as a trained proxy does from its labels' gold."""
    kept: list[str] = []
    for name in differing(runs):
        kept += [name] * (len(_parts(runs, [*kept, name])) > len(_parts(runs, kept)))
    return kept


def parted(runs: Sequence[Identities]) -> dict[str, list[int]]:
    """The indices of the runs that belong together, by the suffix of their variant's name, such as ", gold 1a2b3c"."""
    names, found = telling(runs), dict[str, list[int]]()
    for values, indices in _parts(runs, names).items():
        pairs = zip(names, values, strict=True)
        found["".join(f", {WORDS[name]} {own[:6] if own else 'unknown'}" for name, own in pairs)] = indices
    return found


def _parts(runs: Sequence[Identities], names: Sequence[str]) -> dict[tuple[str | None, ...], list[int]]:
    parts = defaultdict(list)
    for index, run in enumerate(runs):
        parts[tuple(run.get(name) for name in names)].append(index)
    return parts
