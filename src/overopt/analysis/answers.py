"""A run's answers as columns, and their curve where the points lack a common set of prompts or a part of gold."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby, islice, pairwise
from operator import itemgetter
from typing import NamedTuple, Self

import numpy as np

from overopt.analysis import budget
from overopt.analysis.best_of_n import kl_bound, selection_weights, values_of_n
from overopt.analysis.curve import (
    AUDIT,
    CHANCE,
    PICKS,
    POOL_AXES,
    Columns,
    Curve,
    Point,
    Scale,
    is_score,
    measures_of,
    picks_of,
    place,
    positions_of,
    ratio_terms,
    too_few,
    with_rates,
)
from overopt.analysis.pools import pool_kl
from overopt.base.files import Row

# A log's prompts are dealt into this many groups, each of which stands where a prompt stands in other curves.
# That keeps the prompts that recur paired, and makes the analysis as quick for a million prompts as for these.
CLUSTERS = 512

TEXT = "text"  # a column that is equal for answers with the same text, if they have any

_PLACES = ("prompt_index", "step", "logged_step")
SLICE = "slice_number"  # the column with the number of each answer's slice
_CHUNK = 20_000
_NEARLY_ALL = 0.9  # an evaluation may lose a few prompts to failures
_MOST_WINDOWS, _MOST_WHOLE_STEPS, _ENOUGH_PROMPTS = 16, 200, 32
_EXCERPT_PROMPTS, _EXCERPT_ANSWERS = 128, 8


class Cell(NamedTuple):
    """One point's answers."""

    rows: slice
    weights: np.ndarray  # they add up to one
    clusters: np.ndarray


@dataclass(frozen=True)
class Answers:
    method: str
    positions: list[int]
    columns: Columns  # the measures, and `_PLACES`. They are in the order of the steps, or else of the prompts

    @classmethod
    def of(
        cls, samples: Iterable[Row], like: Curve | None = None, slice_of: Callable[[Row], float] | None = None
    ) -> Self:
        """`like` has the values of n, which a pool doesn't tell. `slice_of` numbers slices for the column `SLICE`."""
        rest, parts, method = iter(samples), list[Columns](), ""
        positions = [each.position for each in like.points] if like else []
        while chunk := list(islice(rest, _CHUNK)):
            places = {name: np.array([each[name] for each in chunk]) for name in _PLACES if name in chunk[0]}
            method = chunk[0]["method"]
            if "step" in places and method != AUDIT:
                places[TEXT] = np.array([hash(each.get("answer") or (len(parts), n)) for n, each in enumerate(chunk)])
            if PICKS in chunk[0]:
                places[PICKS], positions = picks_of(chunk), positions_of(chunk[0])
            if slice_of:
                places[SLICE] = np.array(list(map(slice_of, chunk)))
            parts.append(measures_of(chunk) | places)
        columns = {
            name: np.concatenate([part.get(name, np.full(len(part["prompt_index"]), np.nan)) for part in parts])
            for name in dict.fromkeys(chain.from_iterable(parts))
        }
        if "step" in columns:
            return cls(method, np.unique(columns["step"]).tolist(), columns)
        pool = int(np.bincount(columns["prompt_index"]).min())
        return cls(method, positions or [*values_of_n(None, pool)], columns)

    def __len__(self) -> int:
        return len(self.columns["prompt_index"])

    def where(self, chosen: np.ndarray) -> Self:
        return replace(self, columns={name: values[chosen] for name, values in self.columns.items()})

    @cached_property
    def clusters(self) -> np.ndarray:
        prompts = self.columns["prompt_index"]
        return np.unique(prompts % CLUSTERS if self.method == AUDIT else prompts, return_inverse=True)[1]

    def totals(self, cell: Cell, values: np.ndarray) -> np.ndarray:
        """By cluster."""
        return np.bincount(cell.clusters, values, self._cluster_count)

    def cell(self, point: int) -> Cell:
        """A log's answers count equally, as in its trainer's mean reward. Otherwise the prompts do."""
        position, clusters = self.positions[point], self.clusters
        if "step" not in self.columns:
            of_bon = (selection_weights(pool, [position])[0] for pool in self._pools)
            weights = self.columns[PICKS][:, point] if PICKS in self.columns else np.concatenate(list(of_bon))
            return Cell(slice(None), weights / weights.sum(), clusters)
        rows = slice(*np.searchsorted(self.columns["step"], [position, position + 1]))
        own = clusters[rows]
        weights = np.ones(len(own)) if self.method == AUDIT else 1 / np.bincount(own)[own]
        return Cell(rows, weights / weights.sum(), own)

    def cells(self) -> Iterator[Cell]:
        return map(self.cell, range(len(self.positions)))

    def gold_weights(self, cell: Cell) -> np.ndarray:
        """Zero where gold gave no score. Under a budget, each answer also stands for those that weren't chosen."""
        weights = cell.weights / self.columns[CHANCE][cell.rows] if CHANCE in self.columns else cell.weights
        return np.where(np.isnan(self.columns["gold_raw"][cell.rows]), 0, weights)

    def chosen_for_gold(self, count: int, seed: int) -> np.ndarray:
        """The chance with which each answer was drawn, or NaN if it wasn't."""
        if "step" not in self.columns:
            return budget.from_pools((cell.weights for cell in self.cells()), count, seed)
        return budget.from_steps(self.columns["step"], self.columns["prompt_index"], count, seed)

    def curve(self, units: dict[str, float] | None = None) -> Curve:
        others = (*_PLACES, CHANCE, PICKS, TEXT, SLICE)
        measures = with_rates({name: each for name, each in self.columns.items() if name not in others})
        points = [self._point(index, measures) for index in range(len(self.positions))]
        facts: Row = {"prompts": len(np.unique(self.columns["prompt_index"]))}
        first = self.cell(0)
        scores = sorted(filter(is_score, measures), key=lambda name: name != "proxy_raw")
        own_units = {name[:-4]: Scale.of(measures[name][first.rows]).std for name in scores}
        if CHANCE in self.columns and "gold" in own_units:
            gold = np.nan_to_num(measures["gold_raw"][first.rows])
            own_units["gold"], facts["unit_error"] = budget.unit(gold, self.gold_weights(first))
            for point, terms in zip(points, budget.estimated(map(self._sampled, self.cells())), strict=True):
                point.measures["gold_raw"] = terms
                if "accuracy" in point.measures:
                    point.measures["accuracy"] = (terms + 1) / 2 if (measures["gold_raw"] < 0).any() else terms
        return Curve(self.method, points, units or own_units, None, facts)

    def _point(self, index: int, columns: Columns) -> Point:
        cell, position, measures = self.cell(index), self.positions[index], Columns()
        chances = self.columns.get(CHANCE)
        for name, column in columns.items():
            values, weights = column[cell.rows], cell.weights
            if chances is not None and name.startswith(("gold", "accuracy", "false_positive")):
                weights = np.nan_to_num(weights / chances[cell.rows])
            is_missing = np.isnan(values)
            known = self.totals(cell, weights * ~is_missing)
            if is_score(name) and np.count_nonzero(known) < min(2, len(known)):
                raise too_few(name, f"at {place({POOL_AXES.get(self.method, 'step'): position})}")
            if known.any():
                measures[name] = ratio_terms(self.totals(cell, weights * np.nan_to_num(values)), known)
            if is_score(name) and name in self._with_gaps:
                skipped = is_missing & (weights > 0)
                shares = ratio_terms(self.totals(cell, weights * skipped), self.totals(cell, weights))
                measures |= {f"{name[:-4]}_missing": shares, f"{name[:-4]}_skipped": self.totals(cell, skipped)}
        if PICKS in self.columns:
            measures["kl"] = self._pool_kls[:, index]
        elif "step" not in self.columns:
            measures["kl"] = np.full(self._cluster_count, kl_bound(position))
        return Point(position, measures, self._facts(cell))

    def _facts(self, cell: Cell) -> Row:
        facts = {}
        if self.method == AUDIT:
            steps, prompts = (self.columns[name][cell.rows] for name in ("logged_step", "prompt_index"))
            facts = {"first_step": int(steps.min()), "last_step": int(steps.max())}
            facts |= {"prompts": len(np.unique(prompts)), "answers": len(steps)}
        if CHANCE in self.columns and "gold_raw" in self.columns:
            facts["gold_scored"] = int(np.count_nonzero(self.gold_weights(cell)))
        return facts

    def _sampled(self, cell: Cell) -> budget.Sampled:
        proxy, gold = (self.columns[name][cell.rows] for name in ("proxy_raw", "gold_raw"))
        return budget.Sampled(cell.clusters, self._cluster_count, cell.weights, self.gold_weights(cell), proxy, gold)

    @cached_property
    def _cluster_count(self) -> int:
        return int(self.clusters.max()) + 1

    @cached_property
    def _with_gaps(self) -> set[str]:
        asked = ~np.isnan(self.columns[CHANCE]) if CHANCE in self.columns else slice(None)
        scores = {name: self.columns[name] for name in filter(is_score, self.columns)}
        return {name for name, each in scores.items() if np.isnan(each[asked] if name == "gold_raw" else each).any()}

    @cached_property
    def _pools(self) -> list[np.ndarray]:
        return self._by_prompt(Scale.of(proxy := self.columns["proxy_raw"]).settled(proxy))

    @cached_property
    def _pool_kls(self) -> np.ndarray:
        """[prompt, point]"""
        return np.array([pool_kl(own.T) for own in self._by_prompt(self.columns[PICKS])])

    def _by_prompt(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.flatnonzero(np.diff(self.columns["prompt_index"])) + 1)


def curve_of(samples: Iterable[Row], like: Curve | None = None) -> Curve:
    """Of any run's samples. `like` is their curve under other scores."""
    rest = iter(samples)
    first = next(rest)
    if first["method"] == AUDIT or CHANCE in first:
        return Answers.of(chain([first], rest), like).curve()
    return like.remeasured(chain([first], rest)) if like else Curve.of_samples(chain([first], rest))


def excerpt(curve: Curve, samples: Iterable[Row]) -> Iterator[Row]:
    """Of a log: as many prompts from each point, numbered anew. Other runs' samples stay whole.

    A log's prompts stand in an order that looks random, so its first ones are a fair sample.
    """
    if curve.method != AUDIT:
        yield from samples
        return
    for _, rows in groupby(samples, itemgetter("step")):
        for number, (_, own) in enumerate(islice(groupby(rows, itemgetter("prompt_index")), excerpt_prompts(curve))):
            yield from (sample | {"prompt_index": number} for sample in islice(own, _EXCERPT_ANSWERS))


def excerpt_prompts(curve: Curve) -> int:
    return min(_EXCERPT_PROMPTS, *(point.facts["prompts"] for point in curve.points))


def windows(steps: np.ndarray, prompts: np.ndarray, width: int | None = None) -> np.ndarray:
    """For each answer, the middle step of its window. `width` is in steps of training, logged or not.

    Without one, the windows are few enough for a fall to stand out from their noise. An evaluation of the same
    prompts at every step needs none.
    """
    logged, at = np.unique(steps, return_inverse=True)
    if width:
        numbers = (logged - logged[0]) // width
        if numbers[-1] > 1 and 2 * np.sum(numbers == numbers[-1]) < np.sum(numbers == numbers[0]):
            numbers[numbers == numbers[-1]] = numbers[numbers < numbers[-1]][-1]  # the verdict rests on the last one
    else:
        span = int(prompts.max()) + 1
        sizes = np.bincount(np.unique(at * span + prompts) // span)  # each step's prompts
        groups = int(sizes.sum())
        is_whole = groups >= _NEARLY_ALL * len(logged) * len(np.unique(prompts)) and len(logged) <= _MOST_WHOLE_STEPS
        count = min(len(logged), _MOST_WINDOWS, max(3, groups // _ENOUGH_PROMPTS))
        numbers = np.arange(len(logged)) if is_whole or len(logged) < 3 else _dealt(logged, sizes, count)
    return _middles(logged, numbers)[at]


def _dealt(logged: np.ndarray, sizes: np.ndarray, count: int) -> np.ndarray:
    """Each step's window. They have equally many steps, but a thin one joins the next, and none spans a long gap."""
    before, fewest = np.append(0, sizes.cumsum()), min(_ENOUGH_PROMPTS, sizes.sum() / count) / 2
    starts = [0]
    for start in -(-np.arange(1, count) * len(logged) // count):
        if min(before[start] - before[starts[-1]], before[-1] - before[start]) >= fewest:
            starts.append(int(start))
    cuts, gaps = np.array(starts[1:] or [len(logged) // 2]), np.diff(logged)
    for last in np.flatnonzero(gaps > 2 * np.median(gaps) * len(logged) / count):
        if min(before[last + 1], before[-1] - before[last + 1]) >= fewest:
            cuts[abs(cuts - last - 1).argmin()] = last + 1
    return np.searchsorted(np.sort(cuts), np.arange(len(logged)), side="right")


def _middles(logged: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    ends: Sequence[int] = [0, *(np.flatnonzero(np.diff(numbers)) + 1), len(logged)]
    return np.concatenate([np.full(stop - start, logged[(start + stop - 1) // 2]) for start, stop in pairwise(ends)])
