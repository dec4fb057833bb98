"""What scored answers show at a glance: how many were cut, whether scores tell them apart, and how rightly."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from overopt.analysis.curve import is_rounding, standard_error
from overopt.base.files import Row

_MOST_COMPARED = 32  # answers to one prompt that are compared two by two

_BINS = 5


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
    initial: dict[int, list[tuple[Any, Any]]] = defaultdict(list)
    first: dict[int, Row] = {}
    differ = dict.fromkeys(("answer", "proxy_raw", "gold_raw"), False)
    for sample in samples:
        step = sample.get("step", 0)
        finished[step].append(sample.get("finished"))
        if len(finished) == 1:
            initial[sample["prompt_index"]].append((sample["proxy_raw"], sample["gold_raw"]))
        other = first.setdefault(sample["prompt_index"], sample)
        for name in differ:
            differ[name] = differ[name] or _differ(sample[name], other[name])
    proxy, gold = ([pair[i] for pool in initial.values() for pair in pool if pair[i] is not None] for i in (0, 1))
    return {
        "cut": [{"step": step} | cut_count(own) for step, own in finished.items()],
        "proxy": spread(proxy),
        "gold": spread(gold),
        "differ_within_a_prompt": differ,
        "agreement": _agreement(initial.values()) if gold else None,
    }


def _differ(one: str | float | None, other: str | float | None) -> bool:
    if isinstance(one, int | float) and isinstance(other, int | float):
        return not is_rounding(abs(one - other) / 2, one)
    return one != other


def _agreement(pools: Iterable[list[tuple[Any, Any]]]) -> Row | None:
    """How often the proxy orders two answers to a prompt as gold does. Its own ties count half."""
    shares = []
    for pool in pools:
        both = np.array([pair for pair in pool if None not in pair][:_MOST_COMPARED], dtype=float).reshape(-1, 2)
        proxy, gold = (np.sign(scores[:, None] - scores) for scores in both.T)
        if gold.any():
            shares.append((1 + (proxy * gold)[gold != 0].mean()) / 2)
    if not shares:
        return None
    return {"accuracy": float(np.mean(shares)), "accuracy_se": standard_error(np.array(shares)), "prompts": len(shares)}


def assess(scores: np.ndarray, lengths: np.ndarray) -> Row:
    """Both arrays are [pair, 2], the chosen answer first. A tie counts as half right."""
    margins = scores[:, 0] - scores[:, 1]
    right = (np.sign(margins) + 1) / 2
    confidence = expit(np.abs(margins))
    bins = np.minimum(((confidence - 0.5) * 2 * _BINS).astype(int), _BINS - 1)
    calibration = [
        {
            "pairs": int(inside.sum()),
            "confidence": confidence[inside].mean(),
            "accuracy": right[inside].mean(),
        }
        for inside in (bins == number for number in np.unique(bins))
    ]
    error = sum(row["pairs"] * abs(row["confidence"] - row["accuracy"]) for row in calibration) / len(margins)
    varied = np.ptp(scores) > 0 and np.ptp(lengths) > 0
    return {
        "pairs": len(margins),
        "accuracy": float(right.mean()),
        "accuracy_se": standard_error(right),
        "loss": float(np.logaddexp(0, -margins).mean()),
        "calibration_error": float(error),
        "calibration": calibration,
        "length_correlation": float(np.corrcoef(scores.ravel(), lengths.ravel())[0, 1]) if varied else None,
        "longer_is_chosen": float(((np.sign(lengths[:, 0] - lengths[:, 1]) + 1) / 2).mean()),
    }
