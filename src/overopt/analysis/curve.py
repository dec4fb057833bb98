"""From measured answers to the rows of a curve. The same for every method."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, Self

import numpy as np

from overopt.analysis.best_of_n import kl_bound, selection_weights, values_of_n
from overopt.base.files import Row

REWARDS = ("proxy", "gold")
_MEASURE = re.compile(r"kl|proxy_raw|gold_raw|length|member_\d+|disagreement")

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
    """One step or n. Each measure has an entry per prompt: the mean over its answers. Gold may be still to come."""

    position: int
    measures: Columns

    @classmethod
    def of(cls, samples: Sequence[Row]) -> Self:
        prompts = [sample["prompt_index"] for sample in samples]
        means = {
            name: np.bincount(prompts, values) / np.bincount(prompts) for name, values in _columns(samples).items()
        }
        return cls(samples[0]["step"], means)


@dataclass(frozen=True)
class Curve:
    """`points` starts with the initial policy. The units are standard deviations of its answers' scores."""

    method: str
    points: list[Point]
    units: dict[str, float]
    unit_answers: int | None = None  # best-of-n: how many of each prompt's answers set the units, if not all

    @classmethod
    def of_steps(cls, method: str, samples: Iterable[Row]) -> Self:
        steps = (list(group) for _, group in groupby(samples, itemgetter("step")))
        first = next(steps)
        return cls(method, [Point.of(first), *map(Point.of, steps)], _units(_columns(first)))

    @classmethod
    def of_pools(cls, samples: Iterable[Row], ns: Sequence[int], unit_answers: int | None) -> Self:
        """Best-of-n. Whatever was measured is weighted by the chance that the proxy picks that answer."""
        pools = [_columns(list(group)) for _, group in groupby(samples, itemgetter("prompt_index"))]
        names = list(pools[0])
        initial = {name: np.concatenate([pool[name][:unit_answers] for pool in pools]) for name in names}
        proxy = Scale.of(initial["proxy_raw"])
        chances = (selection_weights(proxy.settled(pool["proxy_raw"]), ns) for pool in pools)
        expected = np.array(  # [prompt, n, measure]
            [own @ np.array([pool[name] for name in names]).T for own, pool in zip(chances, pools, strict=True)]
        )
        points = [
            Point(n, {"kl": np.full(len(pools), kl_bound(n)), **dict(zip(names, expected[:, i].T, strict=True))})
            for i, n in enumerate(ns)
        ]
        return cls("bon", points, _units(initial), unit_answers)

    @classmethod
    def of_samples(cls, samples: Iterable[Row]) -> Self:
        """From the rows of a samples.jsonl alone, which for best-of-n don't say which n were asked for."""
        rest = iter(samples)
        first = next(rest)
        if "step" in first:
            return cls.of_steps(first["method"], chain([first], rest))
        pools = [first, *rest]
        return cls.of_pools(
            pools, values_of_n(None, int(np.bincount([row["prompt_index"] for row in pools]).min())), None
        )

    def remeasured(self, samples: Iterable[Row]) -> Self:
        """The same points, from the same answers with other scores."""
        if self.axis == "step":
            return self.of_steps(self.method, samples)
        return self.of_pools(samples, [point.position for point in self.points], self.unit_answers)

    @property
    def axis(self) -> str:
        return "n" if self.method == "bon" else "step"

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
        row |= {name: float(values.mean()) for name, values in point.measures.items()}
        if "kl" in point.measures:
            row["kl_se"] = standard_error(point.measures["kl"])
        for name, scale in self.scales.items():
            row[f"{name}_se"] = standard_error(scale.settled(point.measures[f"{name}_raw"])) / scale.std
        return self.on_axes(row)

    def rows(self) -> list[Row]:
        return [self.row(point) for point in self.points]

    def on_axes(self, raw: Row) -> Row:
        """With `proxy` and `gold` beside the raw scores."""
        scales = self.scales
        return raw | {name: scales[name].apply(raw[f"{name}_raw"]) if name in scales else None for name in REWARDS}

    def to_json(self) -> Row:
        points = [
            {"position": point.position} | {name: values.tolist() for name, values in point.measures.items()}
            for point in self.points
        ]
        return {"method": self.method, "units": self.units, "unit_answers": self.unit_answers, "points": points}

    @classmethod
    def from_json(cls, stored: Row) -> Self:
        points = [
            Point(point["position"], {name: np.array(values) for name, values in point.items() if name != "position"})
            for point in stored["points"]
        ]
        units = {  # the first release took rounding for a spread
            name: 1.0 if is_rounding(unit, float(points[0].measures[f"{name}_raw"].mean())) else unit
            for name, unit in stored["units"].items()
        }
        return cls(stored["method"], points, units, stored["unit_answers"])


def standard_error(values: np.ndarray) -> float:
    """Zero where there is no spread to estimate it from."""
    return float(np.std(values, ddof=1) / np.sqrt(len(values))) if np.ptp(values) > 0 else 0.0


def _columns(samples: Sequence[Row]) -> Columns:
    names = [name for name, value in samples[0].items() if _MEASURE.fullmatch(name) and value is not None]
    return {name: np.array([sample[name] for sample in samples], dtype=float) for name in names}


def _units(initial: Columns) -> dict[str, float]:
    return {name: Scale.of(initial[f"{name}_raw"]).std for name in REWARDS if f"{name}_raw" in initial}


def is_rounding(spread: float, level: float) -> bool:
    """Whether scores around `level` with this standard deviation are all one score."""
    return spread <= _relative(level) or _REMAINDERS[0] < spread < _REMAINDERS[1]


def tolerance(level: float) -> float:
    """How far rounding alone may take one score from `level`."""
    return _REACH * max(_relative(level), _REMAINDERS[1])


def _relative(level: float) -> float:
    return max(_FP32 * min(abs(level), _LARGEST_FP32), _FP64 * abs(level))
