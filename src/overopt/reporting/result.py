"""What one run found: a curve with its answers as folders hold them, and the `Result` that all readers get of it."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Self

from overopt.analysis import details, doubts
from overopt.analysis.answers import Answers, excerpt, excerpt_prompts
from overopt.analysis.curve import AUDIT, Curve
from overopt.analysis.decisions import decide
from overopt.analysis.laws import fit_law
from overopt.analysis.verdict import judge, judge_metrics
from overopt.base.errors import UserError
from overopt.base.files import Log, Row, read_json, read_jsonl, write_json, write_jsonl
from overopt.reporting.conclusions import headline

if TYPE_CHECKING:
    from matplotlib.figure import Figure

POINTS_FILE, POINTS_FORMAT = "points.json", 1
SUMMARY_FILE, SUMMARY_FORMAT = "summary.json", 1
SAMPLES_FILE = "samples.jsonl"
UNFINISHED_FILE = ".unfinished"  # from a run's start until it has finished, with the cause if it failed

# Fields that pass from `known` into the findings unchanged.
_KEPT_AS_KNOWN = ("model_labelled", "checkpoints", "best_policy", "slice_by", "slices", "words", "unfinished", "rounds")


@dataclass(frozen=True)
class Measured:
    curve: Curve
    samples_file: Path

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        try:
            stored = read_up_to(POINTS_FORMAT, folder / POINTS_FILE)
            measured = cls(Curve.from_json(stored), folder / SAMPLES_FILE)
            if measured.curve.units != stored["units"] and measured.samples_file.is_file():
                # Its unit was rounding, and best-of-n may have picked answers by that.
                return cls(measured.curve.remeasured(measured.samples()), measured.samples_file)
            return measured
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"{folder / POINTS_FILE} is damaged. Copy the run folder again.") from error

    @property
    def identity(self) -> Row:
        with self.samples_file.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
        positions = [point.position for point in self.curve.points]
        return {"samples": content, "positions": positions, "unit_answers": self.curve.unit_answers}

    def samples(self) -> Iterator[Row]:
        return map(self.curve.on_axes, read_jsonl(self.samples_file))

    def excerpt(self) -> Iterator[Row]:
        """See `answers.excerpt`. A log may have millions of lines, so only those that it takes are parsed."""
        if self.curve.method != AUDIT:
            yield from self.samples()
            return
        with self.samples_file.open("rb") as file:  # a line begins with its step, and then its prompt's number
            for _, lines in groupby(file, lambda line: line[: line.find(b'"prompt_index"')]):
                prompts = groupby(lines, lambda line: line[: line.find(b",", line.find(b'"prompt_index"'))])
                taken = (line for _, own in islice(prompts, excerpt_prompts(self.curve)) for line in own)
                yield from excerpt(self.curve, map(json.loads, taken))


def read_up_to(newest_format: int, file: Path) -> Row:
    stored = read_json(file)
    if stored["format"] > newest_format:
        raise UserError(f"{file.parent} was written by a newer overopt. Upgrade to read it.")
    return stored


def mark_unfinished(folder: Path, unfinished: Row | None) -> None:
    if unfinished is None:
        (folder / UNFINISHED_FILE).unlink(missing_ok=True)
    else:
        write_json(folder / UNFINISHED_FILE, {"format": SUMMARY_FORMAT} | unfinished)


def marked_cause(folder: Path) -> str | None:
    """Why the run failed. None if it is alive, was killed, or is from an earlier release, whose mark is empty."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return read_json(folder / UNFINISHED_FILE)["cause"]
    return None


def write_points(folder: Path, curve: Curve) -> None:
    write_json(folder / POINTS_FILE, {"format": POINTS_FORMAT} | curve.to_json())


def write_measured(folder: Path, curve: Curve, samples: Iterable[Row]) -> Measured:
    write_points(folder, curve)
    write_jsonl(folder / SAMPLES_FILE, map(curve.on_axes, samples))
    return Measured(curve, folder / SAMPLES_FILE)


def log_points(log: Log, rows: Iterable[Row]) -> None:
    """Points that still lack gold have a section of their own, so that the curve gets each point once."""
    for row in rows:
        log("before_gold" if row["gold"] is None else "curve", row)


class Result:
    """The curve, verdict, samples and warnings of one run. Get one from `overopt.run`, `load` or `analyze`."""

    folder: Path | None  # the run folder, or None if nothing was written

    def __init__(
        self, points: Curve | None, samples: Callable[[], Iterable[Row]], known: Row, folder: Path | None = None
    ) -> None:
        """`known` is what the points don't tell: for a run folder, its summary."""
        self.points, self.read_samples, self._known, self.folder = points, samples, known, folder

    @classmethod
    def of(cls, points: Curve, samples: Callable[[], Iterable[Row]], known: Row | None = None) -> Self:
        settings = {"task": doubts.NO_TASK, "method": {"name": points.method}}
        return cls(points, samples, {"task": doubts.NO_TASK, "settings": settings} | (known or {}))

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        try:
            summary = read_up_to(SUMMARY_FORMAT, folder / SUMMARY_FILE)
            if "verdict" not in summary and not (folder / POINTS_FILE).exists():
                return cls(None, list, summary, folder)
            measured = Measured.in_folder(folder)
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise UserError(
                f"{folder}: its {SUMMARY_FILE} or {POINTS_FILE} is missing or damaged. Copy the folder again."
            ) from error
        return cls(measured.curve, measured.samples, summary, folder)

    @cached_property
    def curve(self) -> list[Row]:
        """One row per point, as in `curve.jsonl`. It is empty for a task that draws no curve."""
        rows, rates = self.points.rows() if self.points else [], self.details.get("win_rates")
        return [row | rate for row, rate in zip(rows, rates["points"], strict=True)] if rates else rows

    @property
    def verdict(self) -> str | None:
        """`overoptimized`, `degraded`, `rising`, `plateau` or `no_gain`. It is None without gold or a curve."""
        return self.findings.get("verdict")

    @property
    def unfinished(self) -> str | None:
        """Why the run ended early or goes on, or None if it finished. The curve and its verdict are those so far."""
        return (self._known.get("unfinished") or {}).get("cause")

    @cached_property
    def summary(self) -> Row:
        """The contents of `summary.json`. Without a folder, it has the fields that the curve alone gives."""
        return self._known if self.folder else self.findings | {"warnings": self.warnings}

    @cached_property
    def samples(self) -> list[Row]:
        """One row per measured answer, as in `samples.jsonl`. The file is read when they are first asked for."""
        try:
            return list(self.read_samples())
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise UserError(f"{self.folder}: its {SAMPLES_FILE} is missing or damaged. Copy it again.") from error

    @cached_property
    def warnings(self) -> list[Row]:
        """Reasons to doubt the curve, each with a `code` and a `message`."""
        return doubts.of_run(self._known, self.points, self.read_samples()) if self._known else []

    def plot(self) -> "Figure":
        """The figure of `curve.png`. A notebook shows it, and its `savefig` writes it to a file."""
        from overopt.reporting.plots import curve_figure

        if not self.curve:
            raise UserError("This result has no curve to plot. Only task=curve, task=audit and task=score draw one.")
        return curve_figure(self.curve, self.findings)

    @cached_property
    def findings(self) -> Row:
        """What today's analysis makes of the points, which for an older run may correct its summary."""
        if (points := self.points) is None:
            return {}
        accuracy = {key: self._known.get(key) for key in ("proxy_accuracy", "proxy_accuracy_se")}
        scales = {name: vars(scale) for name, scale in points.scales.items()}
        sizes = {"prompts": points.prompts, "normalization": scales}
        further = {"metrics": judge_metrics(points), **{key: self._known.get(key) for key in _KEPT_AS_KNOWN}}
        further = {name: value for name, value in further.items() if value}
        decisions = decide(points, self._known.get("checkpoints"))
        if decisions["keep"] and "best_policy" in further:
            decisions["keep"]["path"] = further["best_policy"]
        return judge(points) | decisions | self.details | {"fit": fit_law(points)} | accuracy | sizes | further

    @cached_property
    def details(self) -> Row:
        """What only the answers tell. An older summary lacks it, and a copied folder may lack the answers too."""
        if self.points is None or "gold" not in self.points.units:
            return dict.fromkeys(details.FIELDS)
        if self._known.get("win_rates"):
            return {key: self._known[key] for key in details.FIELDS}
        try:
            answers = Answers.of(self.read_samples(), self.points)
            if answers.positions != [point.position for point in self.points.points]:
                raise ValueError("these aren't the curve's answers")
            return details.details(self.points, answers)
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return dict.fromkeys(details.FIELDS)

    def __repr__(self) -> str:
        said = f"{self.verdict}. {headline(self.findings, self.curve)}" if self.verdict else "no verdict."
        kind = "Unfinished result" if self.unfinished else "Result"
        codes = ", ".join(dict.fromkeys(warning["code"] for warning in self.warnings))
        return f"<{kind} of {len(self.curve)} points: {said}{f' Warnings: {codes}.' * bool(codes)}>"
