"""Which runs measured the same thing. Their identities tell, and for a released run, which has none, its settings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from overopt.base.files import Row

Identities = Mapping[str, str]

ASKED = "asked"  # a digest of the prompts in samples.jsonl, which released runs have too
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
_PLACES = {
    "gold": ("gold.model.path", "gold.tokenizer.path"),
    "policy": ("model.path", "tokenizer.path", "sft.path"),
    "proxy": ("proxy.model.path", "proxy.tokenizer.path"),
    "prompts": ("data.eval_path",),
    "data": ("data.path",),
}


def with_one_place(runs: Sequence[tuple[Row, Identities]]) -> list[Row]:
    """Each run's settings. A model or a data file that was copied or moved goes by its first path."""
    first: dict[tuple[str, str], str] = {}
    return [
        settings
        | {
            key: first.setdefault((key, identities[name]), settings[key])
            for name, keys in _PLACES.items()
            for key in keys
            if name in identities and settings.get(key)
        }
        for settings, identities in runs
    ]


def differing(runs: Sequence[Identities]) -> list[str]:
    """What is unknown is not different."""
    return [name for name in WORDS if len({run[name] for run in runs if name in run}) > 1]


def telling(runs: Sequence[Identities]) -> list[str]:
    """Less those that follow from others, as a trained proxy does from the gold that labelled its pairs."""
    kept: list[str] = []
    for name in differing(runs):
        kept += [name] * (len(_parts(runs, [*kept, name])) > len(_parts(runs, kept)))
    return kept


def parted(runs: Sequence[Identities]) -> dict[str, list[int]]:
    """The places of the runs that belong together, under what their variant's name gains."""
    names = telling(runs)
    return {
        "".join(f", {WORDS[name]} {own[:6] if own else 'unknown'}" for name, own in zip(names, values, strict=True)): of
        for values, of in _parts(runs, names).items()
    }


def _parts(runs: Sequence[Identities], names: Sequence[str]) -> dict[tuple[str | None, ...], list[int]]:
    parts = defaultdict(list)
    for place, run in enumerate(runs):
        parts[tuple(run.get(name) for name in names)].append(place)
    return parts
