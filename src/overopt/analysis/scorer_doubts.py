"""Reasons to doubt a curve that lie in its scorers: answers that they skipped, and a judge that hardly judges."""

from collections.abc import Iterator

import numpy as np

from overopt.analysis.curve import AUDIT, Curve, place, standard_error
from overopt.analysis.uncertainty import t_quantile
from overopt.base.files import Row

_SMALL_MOVE = 0.02  # a smaller change in the share of skipped answers is ignored, even if it is clear
_LARGE_MOVE = 0.25  # a change this large is warned of, even if it may be noise
_MOST = 0.5


def of_curve(curve: Curve) -> Iterator[Row]:
    for column in curve.units:
        scorer = column.replace("metric_", "metrics.", 1)
        if message := _missing(curve, column, scorer):
            yield {"code": "missing_scores", "message": message}
        for message in _unsure(curve, column, scorer):
            yield {"code": "judge_unsure", "message": message}


def _missing(curve: Curve, column: str, scorer: str) -> str | None:
    none = np.zeros(len(curve.points[0].measures["proxy_raw"]))
    by_prompt = np.array([point.measures.get(f"{column}_missing", none) for point in curve.points])
    shares, prompts = by_prompt.mean(axis=1), by_prompt.shape[1]
    first, last = sorted((int(shares.argmin()), int(shares.argmax())))
    move, pairs = abs(shares[last] - shares[first]), max(1, len(shares) * (len(shares) - 1) // 2)
    noise = standard_error(by_prompt[last] - by_prompt[first]) * t_quantile(max(2, prompts), pairs)
    way = f"`{column}/missing` in samples.jsonl gives each reason. Mend the cause, or have such answers scored."
    if curve.method == AUDIT and column == "proxy":  # a log gives no reasons
        way = "Find out why the log lacks their scores."
    if move >= _LARGE_MOVE or move > max(noise, _SMALL_MOVE):
        start, end = (f"{shares[i]:.0%} at {place({curve.axis: curve.points[i].position})}" for i in (first, last))
        return (
            f"The share of answers that {scorer} skipped goes from {start} to {end}. Each point describes only the "
            f"others, so this curve may be biased. {way}"
        )
    if shares.mean() > _MOST:
        return f"{scorer} skipped {shares.mean():.0%} of the answers, so its curve describes only a minority. {way}"
    return None


def _unsure(curve: Curve, column: str, scorer: str) -> Iterator[str]:
    def mean(part: str) -> float:
        known = [
            point.measures[name].mean() for point in curve.points if (name := f"{column}/{part}") in point.measures
        ]
        return float(np.mean(known or [0]))

    way = f"Name a stronger judge, or set {scorer}.explain=true."
    if (mass := mean("missing_mass")) > _MOST:
        yield f"{scorer}: the judge puts {mass:.0%} of its probability on tokens that are no score. {way}"
    if (share := mean("orders_disagree")) > _MOST:
        yield f"{scorer}: for {share:.0%} of the answers, the judge chose the same letter in both orders. {way}"
