"""From measured answers to the rows of a curve. The same for every method."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, Self

import numpy as np

from overopt.analysis.best_of_n import kl_bound, selection_weights, values_of_n
from overopt.analysis.pools import pool_kl
from overopt.base.errors import UserError
from overopt.base.files import Row

REWARDS = ("proxy", "gold")
AUDIT = "audit"  # the method of a curve from training logs, whose points are windows of steps with prompts of their own
CHANCE = "gold_chance"  # in a sample under a budget: how likely it was to be chosen for gold, or None if it wasn't
POOL_AXES = {"bon": "n", "soft-bon": "n", "regularized-bon": "n", "pessimism": "inverse_beta"}  # by method
AXIS_NAMES = {"n": "n", "inverse_beta": "1/β", "step": "step"}  # each grows as a method optimizes harder
PICKS = "pick_chances"  # in a sample of a pool, unless best-of-n picks: its chance at each point, by its n or 1/β
_SCORER = r"(proxy|gold|metric_\w+)"
_MEASURE = re.compile(rf"{CHANCE}|kl|length|repetition|member_\d+|disagreement|{_SCORER}(_raw|/.+)")
_COUNT = re.compile(f"{_SCORER}_skipped")  # summed over prompts, where other measures are averaged
_ZERO_IF_ABSENT = re.compile(f"{_SCORER}_(skipped|missing)")
_RATES = ("accuracy", "false_positive_rate")  # where proxy and gold are both pass or fail
_KNOWN = "known:"  # before a measure's name: the weight of the answers that have it

Columns = dict[str, np.ndarray]

_FP32, _FP64 = 5e-7, 1e-15  # a few roundings, as a share of the number
_LARGEST_FP32 = 1e4  # a larger score is taken to be exact up to fp64: it is a count, or has an offset
_REMAINDERS = (1e-19, 4e-15)  # what sums like 0.1 + 0.2 − 0.3 leave of a zero
_REACH = 8  # from a standard deviation to the furthest score


@dataclass(frozen=True)
class Scale:
    mean: float
    std: float

    @classmethod
    def of(cls, scores: np.ndarray) -> Self:
        """Scores with no spread are only centred."""
        scores = np.asarray(scores)[~np.isnan(scores)]
        mean, std = float(np.mean(scores)), float(np.std(scores))
        return cls(mean, 1.0 if is_rounding(std, mean) else std)

    def apply(self, scores: Any) -> Any:
        return (self.settled(scores) - self.mean) / self.std

    def settled(self, scores: Any) -> Any:
        """Where there was no spread, the scores that equal the mean up to rounding become the mean."""
        if self.std != 1:
            return scores
        is_mean = abs(scores - self.mean) <= tolerance(self.mean)
        return np.where(is_mean, self.mean, scores) if np.ndim(scores) else self.mean if is_mean else scores


@dataclass(frozen=True)
class Point:
    """One step, n or 1/β. Each measure has an entry per prompt: the mean over its answers. Gold may come later."""

    position: Any
    measures: Columns
    facts: Row = field(default_factory=dict)  # further fields of its row, where `answers.py` made it

    @classmethod
    def of(cls, samples: Sequence[Row]) -> Self:
        prompts, columns = [sample["prompt_index"] for sample in samples], _columns_of(samples)
        filled = _zero_filled(columns, _names_with_gaps([columns]))
        means = {name: np.bincount(prompts, values) / np.bincount(prompts) for name, values in filled.items()}
        skipped = {name: np.bincount(prompts, values) for name, values in _skipped(columns).items()}
        return cls(samples[0]["step"], _over_known(means, f"at step {samples[0]['step']}") | skipped)


@dataclass(frozen=True)
class Curve:
    """`points` starts with the initial policy. The units are standard deviations of its answers' scores."""

    method: str
    points: list[Point]
    units: dict[str, float]
    unit_answers: int | None = None  # best-of-n: how many of each prompt's answers set the units, if not all
    facts: Row = field(default_factory=dict)  # `prompts` if they are more than the entries; a budget's `unit_error`

    @classmethod
    def of_steps(cls, method: str, samples: Iterable[Row]) -> Self:
        steps = (list(group) for _, group in groupby(samples, itemgetter("step")))
        first = next(steps)
        return cls(method, [Point.of(first), *map(Point.of, steps)], _units(_columns_of(first)))

    @classmethod
    def of_pools(cls, samples: Iterable[Row], ns: Sequence[int], unit_answers: int | None) -> Self:
        """Whatever was measured is weighted by the chance that the answer is picked."""
        method, pools, picks = "bon", [], []
        for _, group in groupby(samples, itemgetter("prompt_index")):
            pools.append(_columns_of(rows := list(group)))
            if PICKS in rows[0]:
                method = rows[0]["method"]
                picks.append(picks_of(rows).T)
        pools = _with_same_columns(pools)
        initial = {name: np.concatenate([pool[name][:unit_answers] for pool in pools]) for name in pools[0]}
        units, gaps = _units(initial), _names_with_gaps(pools)
        proxy, names = Scale.of(initial["proxy_raw"]), list(_zero_filled(pools[0], gaps))
        chances = picks or (selection_weights(proxy.settled(pool["proxy_raw"]), ns) for pool in pools)
        expected = np.array(  # [prompt, n, measure]
            [
                own @ np.array(list(_zero_filled(pool, gaps).values())).T
                for own, pool in zip(chances, pools, strict=True)
            ]
        )
        counts = [_skipped(pool, gaps) for pool in pools]
        skipped = {name: np.array([own[name].sum() for own in counts], dtype=float) for name in counts[0]}
        measures = (
            _over_known(dict(zip(names, expected[:, i].T, strict=True)), f"at {place({POOL_AXES[method]: n})}")
            for i, n in enumerate(ns)
        )
        kls = np.array(list(map(pool_kl, picks))).T if picks else [np.full(len(pools), kl_bound(n)) for n in ns]
        points = [Point(n, {"kl": kl} | own | skipped) for n, kl, own in zip(ns, kls, measures, strict=True)]
        return cls(method, points, units, unit_answers)

    @classmethod
    def of_samples(cls, samples: Iterable[Row]) -> Self:
        """From the rows of a samples.jsonl alone, which for best-of-n don't say which n were asked for."""
        rest = iter(samples)
        first = next(rest)
        if "step" in first:
            return cls.of_steps(first["method"], chain([first], rest))
        pools = [first, *rest]
        size = int(np.bincount([row["prompt_index"] for row in pools]).min())
        return cls.of_pools(pools, positions_of(first) or values_of_n(None, size), None)

    def remeasured(self, samples: Iterable[Row]) -> Self:
        """The same points, from the same answers with other scores."""
        if self.axis == "step":
            return self.of_steps(self.method, samples)
        return self.of_pools(samples, [point.position for point in self.points], self.unit_answers)

    @property
    def axis(self) -> str:
        return POOL_AXES.get(self.method, "step")

    @property
    def prompts(self) -> int:
        return self.facts.get("prompts") or len(self.points[0].measures["proxy_raw"])

    @property
    def is_budgeted(self) -> bool:
        return "unit_error" in self.facts

    @property
    def is_estimated(self) -> bool:
        """Whether a point may have only some of the prompts, or only some of gold's scores."""
        return self.method == AUDIT or self.is_budgeted

    @property
    def metrics(self) -> list[str]:
        return [name for name in self.units if name not in REWARDS]

    def chances(self, pool: Sequence[Row]) -> np.ndarray:
        """[point, answer]: how likely each of a prompt's samples is to be picked."""
        if PICKS in pool[0]:
            return picks_of(pool).T
        proxy = self.scales["proxy"].settled(np.array([sample["proxy_raw"] for sample in pool], dtype=float))
        return selection_weights(proxy, [point.position for point in self.points])

    def with_pool_kl(self, samples: Iterable[Row]) -> Self:
        """Best-of-n with its KL computed as for the other pool methods. Without ties, that equals its bound."""
        pools = (list(own) for _, own in groupby(samples, itemgetter("prompt_index")))
        kls = np.array([pool_kl(self.chances(pool)) for pool in pools]).T
        both = zip(self.points, kls, strict=True)
        return replace(self, points=[replace(point, measures=point.measures | {"kl": kl}) for point, kl in both])

    def with_as_gold(self, metric: str) -> Self:
        """For a verdict on that metric."""
        kept = ("kl", "length", "proxy_raw")
        points = [
            replace(each, measures={name: each.measures[name] for name in kept if name in each.measures})
            for each in self.points
        ]
        for own, point in zip(points, self.points, strict=True):
            own.measures["gold_raw"] = point.measures[f"{metric}_raw"]
        units = {"proxy": self.units["proxy"], "gold": self.units[metric]}
        return replace(self, points=points, units=units, facts={"prompts": self.prompts})

    @cached_property
    def scales(self) -> dict[str, Scale]:
        first = self.points[0].measures
        return {name: Scale(float(first[f"{name}_raw"].mean()), unit) for name, unit in self.units.items()}

    def by_prompt(self, reward: str) -> np.ndarray:
        """[point, prompt], normalized."""
        return self.scales[reward].apply(np.array([point.measures[f"{reward}_raw"] for point in self.points]))

    @property
    def kl_by_prompt(self) -> np.ndarray | None:
        """[point, prompt]. Evaluations made by other tools have none."""
        return np.array([point.measures["kl"] for point in self.points]) if "kl" in self.points[0].measures else None

    def row(self, point: Point) -> Row:
        """Answers to one prompt are not independent, so standard errors are over prompts."""
        fields = ("kl", "kl_se", "proxy", "proxy_se", "gold", "gold_se", "proxy_raw", "gold_raw", "length")
        row: Row = {"method": self.method, self.axis: point.position, **dict.fromkeys(fields)}
        row |= {"beta": beta_of(point.position)} if self.axis == "inverse_beta" else {}
        row |= {name: float(values.mean()) for name, values in point.measures.items()}
        row |= {name: round(values.sum()) for name, values in point.measures.items() if _COUNT.fullmatch(name)}
        row |= {
            f"{name}_se": standard_error(point.measures[name]) for name in ("kl", *_RATES) if name in point.measures
        }
        for name, scale in self.scales.items():
            row[f"{name}_se"] = standard_error(scale.settled(point.measures[f"{name}_raw"])) / scale.std
        row = self.on_axes(row | point.facts)
        if self.is_budgeted:  # the zero and the unit are estimates too
            start, unit = standard_error(self.points[0].measures["gold_raw"]), self.units["gold"]
            further = (start / unit, row["gold"] * self.facts["unit_error"]) if point is not self.points[0] else ()
            row |= {"gold_raw_se": row["gold_se"] * unit, "gold_se": math.hypot(row["gold_se"], *further)}
        return row

    def rows(self) -> list[Row]:
        """One row per point, all with the same fields."""
        rows = [self.row(point) for point in self.points]
        names = dict.fromkeys(name for row in rows for name in row)
        if not all("accuracy" in row for row in rows):
            names = {name: None for name in names if not name.startswith(_RATES)}
        return [{name: row.get(name, 0 if _ZERO_IF_ABSENT.fullmatch(name) else None) for name in names} for row in rows]

    def on_axes(self, raw: Row) -> Row:
        """With `proxy`, `gold` and each metric beside the raw scores."""
        known = {name: scale for name, scale in self.scales.items() if raw[f"{name}_raw"] is not None}
        return (
            raw
            | dict.fromkeys([*REWARDS, *self.scales])
            | {name: known[name].apply(raw[f"{name}_raw"]) for name in known}
        )

    def to_json(self) -> Row:
        points = [
            {"position": point.position}
            | {name: values.tolist() for name, values in point.measures.items()}
            | ({"facts": point.facts} if point.facts else {})
            for point in self.points
        ]
        stored = {"method": self.method, "units": self.units, "unit_answers": self.unit_answers, "points": points}
        return stored | ({"facts": self.facts} if self.facts else {})

    @classmethod
    def from_json(cls, stored: Row) -> Self:
        points = [
            Point(
                point["position"],
                {name: np.array(values) for name, values in point.items() if name not in ("position", "facts")},
                point.get("facts", {}),
            )
            for point in stored["points"]
        ]
        units = {  # the first release took rounding for a spread
            name: 1.0 if is_rounding(unit, float(points[0].measures[f"{name}_raw"].mean())) else unit
            for name, unit in stored["units"].items()
        }
        return cls(stored["method"], points, units, stored["unit_answers"], stored.get("facts", {}))


def axis_of(row: Row) -> str:
    return next(filter(row.__contains__, AXIS_NAMES), "step")


def beta_of(inverse: float) -> float | None:
    """β from 1/β, rounded back to what was typed. None is the initial policy, where β is infinite."""
    return float(f"{1 / inverse:.12g}") if inverse else None


def position(axis: str, value: float) -> str:
    """A step or an n as text. For 1/β it gives β, which is what users set."""
    return f"{value:,}" if axis != "inverse_beta" else f"{beta_of(value):g}" if value else "∞"


def place(row: Row, *further: float) -> str:
    """A point in words, such as "step 12", or with a `further` position "step 12 to 18"."""
    axis = axis_of(row)
    name = {"n": "n =", "inverse_beta": "β ="}.get(axis, axis)
    return f"{name} {' to '.join(dict.fromkeys(position(axis, each) for each in (row[axis], *further)))}"


def picks_of(samples: Sequence[Row]) -> np.ndarray:
    """[answer, point]"""
    return np.array([list(sample[PICKS].values()) for sample in samples])


def positions_of(sample: Row) -> list[Any]:
    return list(map(json.loads, sample.get(PICKS, ())))


def standard_error(values: np.ndarray) -> float:
    """Zero where there is no spread to estimate it from."""
    return float(np.std(values, ddof=1) / np.sqrt(len(values))) if np.ptp(values) > 0 else 0.0


def _columns_of(samples: Sequence[Row]) -> Columns:
    return with_rates(measures_of(samples))


def measures_of(samples: Sequence[Row]) -> Columns:
    """With NaN where an answer lacks a measure. A scorer that is still to come has none."""
    columns = {}
    for name in filter(_MEASURE.fullmatch, dict.fromkeys(chain.from_iterable(samples))):
        values = [sample.get(name) for sample in samples]
        kinds = set(map(type, values)) - {type(None)}
        if (kinds and str not in kinds) or (name.endswith("_raw") and f"{name[:-4]}/missing" in samples[0]):
            columns[name] = np.array(values, dtype=float)
    return columns


def with_rates(columns: Columns) -> Columns:
    if "gold_raw" in columns and all(_is_pass_or_fail(columns[f"{name}_raw"]) for name in REWARDS):
        proxy, gold = (columns[f"{name}_raw"].clip(0) for name in REWARDS)
        return columns | {"accuracy": gold, "false_positive_rate": np.where(gold == 0, proxy, np.nan)}
    return columns


def _is_pass_or_fail(scores: np.ndarray) -> bool:
    return set(np.unique(scores[~np.isnan(scores)])) <= {-1, 0, 1} and not {-1, 0} <= set(scores)


def _with_same_columns(pools: list[Columns]) -> list[Columns]:
    names = dict.fromkeys(chain.from_iterable(pools))
    if not all("accuracy" in pool for pool in pools):
        names = {name: None for name in names if name not in _RATES}
    return [{name: pool.get(name, np.full(len(pool["proxy_raw"]), np.nan)) for name in names} for pool in pools]


def _names_with_gaps(pools: Sequence[Columns]) -> list[str]:
    return [name for name in pools[0] if any(np.isnan(pool[name]).any() for pool in pools)]


def _zero_filled(columns: Columns, gaps: Sequence[str]) -> Columns:
    """Gaps become zeros, and a further column marks the known answers. `_over_known` corrects their means."""
    filled = {name: np.nan_to_num(columns[name]) for name in gaps}
    return columns | filled | {_KNOWN + name: 1.0 - np.isnan(columns[name]) for name in gaps}


def _skipped(columns: Columns, gaps: Sequence[str] | None = None) -> Columns:
    scores = [name for name in (_names_with_gaps([columns]) if gaps is None else gaps) if is_score(name)]
    return {f"{name[:-4]}_skipped": np.isnan(columns[name]) for name in scores}


def _over_known(means: Columns, where: str) -> Columns:
    """A measure with gaps is the mean over the answers that have it."""
    completed = {name: values for name, values in means.items() if not name.startswith(_KNOWN)}
    for name in [name for name in completed if _KNOWN + name in means]:
        sums, weights = means[name], means[_KNOWN + name]
        prompts, known = len(weights), np.count_nonzero(weights)
        if is_score(name):
            if known < min(2, prompts):
                raise too_few(name, where)
            completed[f"{name[:-4]}_missing"] = 1 - weights
        if not known:
            del completed[name]
            continue
        completed[name] = ratio_terms(sums, weights)
    return completed


def ratio_terms(sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For a ratio of two totals over prompts: each prompt's term of its first-order expansion.

    These terms have the ratio as their mean and its standard error as theirs, also in differences between points,
    whether those share all their prompts, some or none. So nothing after this needs to know of gaps.
    """
    ratio, prompts, known = sums.sum() / weights.sum(), len(weights), np.count_nonzero(weights)
    widening = np.sqrt(known * (prompts - 1) / ((known - 1) * prompts)) if known > 1 else 1  # Bessel's correction
    return ratio + widening * (sums - ratio * weights) / weights.mean()


def _units(initial: Columns) -> dict[str, float]:
    scores = [name for name in initial if is_score(name)]
    if unscored := [name for name in scores if np.isnan(initial[name]).all()]:
        raise too_few(unscored[0], "of the initial policy")
    return {name[:-4]: Scale.of(initial[name]).std for name in sorted(scores, key=lambda name: name != "proxy_raw")}


def is_score(name: str) -> bool:
    return name.endswith("_raw") and "/" not in name


def too_few(column: str, where: str) -> UserError:
    scorer = column[:-4].replace("metric_", "metrics.", 1)
    return UserError(
        f"{scorer} skipped nearly all answers {where}, which leaves nothing to measure. "
        f"Have it score such answers, or end the curve earlier. {scorer}.on_missing=stop shows why it skips them."
    )


def is_rounding(spread: float, level: float) -> bool:
    """Whether scores around `level` with this standard deviation are all one score."""
    return spread <= _relative(level) or _REMAINDERS[0] < spread < _REMAINDERS[1]


def tolerance(level: float) -> float:
    """How far rounding alone may take one score from `level`."""
    return _REACH * max(_relative(level), _REMAINDERS[1])


def _relative(level: float) -> float:
    return max(_FP32 * min(abs(level), _LARGEST_FP32), _FP64 * abs(level))
