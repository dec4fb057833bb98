"""From each prompt's measurements to the rows of a curve. The same for every method."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from overopt.files import Row

POINTS_FILE, SAMPLES_FILE = "points.json", "samples.jsonl"


@dataclass(frozen=True)
class Scale:
    mean: float
    std: float

    @classmethod
    def of(cls, scores: np.ndarray) -> Self:
        """Scores with no spread are only centred."""
        return cls(float(np.mean(scores)), float(np.std(scores)) if np.ptp(scores) > 0 else 1.0)

    def apply(self, scores: np.ndarray) -> np.ndarray:
        return (scores - self.mean) / self.std


@dataclass(frozen=True)
class Point:
    """Raw measurements at one step or n. Each array has one entry per prompt: the mean over its answers."""

    position: int
    kl: np.ndarray
    proxy: np.ndarray
    gold: np.ndarray
    length: np.ndarray


@dataclass(frozen=True)
class Curve:
    """`points` starts with the initial policy. The units are standard deviations of its answers' scores."""

    method: str
    points: list[Point]
    proxy_unit: float
    gold_unit: float

    @property
    def axis(self) -> str:
        return "n" if self.method == "bon" else "step"

    @property
    def proxy_scale(self) -> Scale:
        return Scale(float(self.points[0].proxy.mean()), self.proxy_unit)

    @property
    def gold_scale(self) -> Scale:
        return Scale(float(self.points[0].gold.mean()), self.gold_unit)

    def row(self, point: Point) -> Row:
        """Answers to one prompt are not independent, so standard errors are over prompts."""
        row: Row = {"method": self.method, self.axis: point.position}
        row |= {"kl": float(point.kl.mean()), "kl_se": standard_error(point.kl)}
        for name, raw, scale in (
            ("proxy", point.proxy, self.proxy_scale),
            ("gold", point.gold, self.gold_scale),
        ):
            row |= {name: float(scale.apply(raw.mean())), f"{name}_se": standard_error(raw) / scale.std}
        means = {"proxy_raw": point.proxy, "gold_raw": point.gold, "length": point.length}
        return row | {name: float(values.mean()) for name, values in means.items()}

    def rows(self) -> list[Row]:
        return [self.row(point) for point in self.points]

    def scored(self, proxy: np.ndarray, gold: np.ndarray) -> list[Row]:
        """Single answers' raw scores, beside their values on the curve's axes."""
        names = ("proxy", "gold", "proxy_raw", "gold_raw")
        columns = np.array([self.proxy_scale.apply(proxy), self.gold_scale.apply(gold), proxy, gold])
        return [dict(zip(names, values, strict=True)) for values in columns.T.tolist()]

    def to_json(self) -> Row:
        points = [{name: np.asarray(value).tolist() for name, value in vars(p).items()} for p in self.points]
        return vars(self) | {"points": points}

    @classmethod
    def from_json(cls, stored: Row) -> Self:
        arrays = ("kl", "proxy", "gold", "length")
        points = [Point(p["position"], *(np.array(p[name]) for name in arrays)) for p in stored["points"]]
        return cls(stored["method"], points, stored["proxy_unit"], stored["gold_unit"])


def standard_error(values: np.ndarray) -> float:
    """Zero where there is no spread to estimate it from."""
    return float(np.std(values, ddof=1) / np.sqrt(len(values))) if np.ptp(values) > 0 else 0.0
