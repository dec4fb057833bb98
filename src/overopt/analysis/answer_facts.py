"""What a set of scored answers shows at a glance: how many were cut, and whether the scores tell them apart."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from overopt.analysis.curve import standard_error
from overopt.analysis.rounding import is_rounding
from overopt.files import Row

_MOST_COMPARED = 32  # answers to one prompt that are compared two by two


def cut_count(finished: Iterable[bool | str | None]) -> Row:
    """Of the answers for which it is known."""
    known = [bool(each) for each in finished if each is not None]
    return {"cut": len(known) - sum(known), "answers": len(known)}


def spread(scores: Sequence[float]) -> Row | None:
    """`same` counts the scores that equal the median up to rounding, which any score that most share is."""
    if len(scores) < 2:
        return None
    values = np.array(scores, dtype=float)
    mean, std, median = float(values.mean()), float(values.std()), float(np.median(values))
    same = len(values) if is_rounding(std, mean) else np.isclose(values, median, rtol=0, atol=std * 1e-4).sum()
    return {"answers": len(values), "same": int(same), "median": median, "std": std}


def answer_facts(samples: Iterable[Row]) -> Row:
    """From the rows of a samples.jsonl, in one pass. A pool counts as a single step."""
    finished: dict[int, list[bool | None]] = defaultdict(list)
    initial: dict[int, list[tuple[float, float | None]]] = defaultdict(list)
    first: dict[int, Row] = {}
    differ = dict.fromkeys(("answer", "proxy_raw", "gold_raw"), False)
    for sample in samples:
        step = 0 if sample["method"] == "bon" else sample["step"]
        finished[step].append(sample.get("finished"))
        if len(finished) == 1:
            initial[sample["prompt_index"]].append((sample["proxy_raw"], sample["gold_raw"]))
        other = first.setdefault(sample["prompt_index"], sample)
        for name in differ:
            differ[name] = differ[name] or _differ(sample[name], other[name])
    gold = [score for pool in initial.values() for _, score in pool if score is not None]
    return {
        "cut": [{"step": step} | cut_count(own) for step, own in finished.items()],
        "proxy": spread([score for pool in initial.values() for score, _ in pool]),
        "gold": spread(gold),
        "differ_within_a_prompt": differ,
        "agreement": _agreement(initial.values()) if gold else None,
    }


def _differ(one: str | float | None, other: str | float | None) -> bool:
    if isinstance(one, int | float) and isinstance(other, int | float):
        return not is_rounding(abs(one - other) / 2, one)
    return one != other


def _agreement(pools: Iterable[list[tuple[float, float | None]]]) -> Row | None:
    """How often the proxy orders two answers to a prompt as gold does. Its own ties count half."""
    shares = []
    for pool in pools:
        proxy, gold = (np.sign(scores[:, None] - scores) for scores in np.array(pool[:_MOST_COMPARED], dtype=float).T)
        if gold.any():
            shares.append((1 + (proxy * gold)[gold != 0].mean()) / 2)
    if not shares:
        return None
    return {"accuracy": float(np.mean(shares)), "accuracy_se": standard_error(np.array(shares)), "prompts": len(shares)}
