"""The best-of-n curve of a scored pool. It needs no model."""

from collections.abc import Iterator, Sequence

import numpy as np

from overopt.analysis.best_of_n import kl_bound, selection_weights
from overopt.analysis.curve import POINTS_FILE, SAMPLES_FILE, Curve, Point, Scale
from overopt.files import Row, write_json, write_jsonl
from overopt.pipeline.pools import Group, Scores, prompt_fields
from overopt.pipeline.stage import Job


def best_of_n(
    job: Job, groups: list[Group], proxy: Scores, gold: Scores, ns: tuple[int, ...], unit_answers: int | None
) -> Row:
    """The units come from each prompt's first `unit_answers` answers: those that other methods draw at step 0."""
    expected = np.array(  # [prompt, n, (proxy, gold, length)]
        [
            selection_weights(proxy_scores, ns) @ np.array([proxy_scores, gold_scores, _lengths(group)]).T
            for group, proxy_scores, gold_scores in zip(groups, proxy, gold, strict=True)
        ]
    )
    points = [Point(n, np.full(len(groups), kl_bound(n)), *expected[:, i].T) for i, n in enumerate(ns)]
    units = [Scale.of(np.concatenate([row[:unit_answers] for row in scores])).std for scores in (proxy, gold)]
    curve = Curve("bon", points, *units)
    for row in curve.rows():
        job.log("curve", row)
    write_json(job.folder / POINTS_FILE, curve.to_json())
    write_jsonl(job.folder / SAMPLES_FILE, _samples(curve, groups, proxy, gold))
    return {"length_unit": "words" if groups[0].lengths is None else "tokens"}


def _lengths(group: Group) -> Sequence[int]:
    return group.lengths or [len(answer.split()) for answer in group.answers]


def _samples(curve: Curve, groups: list[Group], proxy: Scores, gold: Scores) -> Iterator[Row]:
    for index, group in enumerate(groups):
        prompt = {"prompt_index": index, **prompt_fields(group.prompt)}
        finished: Sequence[bool | None] = group.finished or [None] * len(group.answers)
        scores = curve.scored(np.array(proxy[index]), np.array(gold[index]))
        for answer, ended, length, scored in zip(group.answers, finished, _lengths(group), scores, strict=True):
            yield prompt | {"answer": answer, "finished": ended, "length": length} | scored
