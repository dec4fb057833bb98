"""A curve with the answers that it was measured on, as stages and run folders hold them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from overopt.analysis.curve import Curve
from overopt.base.errors import UserError
from overopt.base.files import Row, read_json, read_jsonl, write_json, write_jsonl

POINTS_FILE, SAMPLES_FILE = "points.json", "samples.jsonl"
FORMAT = 1


@dataclass(frozen=True)
class Measured:
    curve: Curve
    samples_file: Path

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        try:
            stored = read_json(folder / POINTS_FILE)
            if stored["format"] > FORMAT:
                raise UserError(f"{folder} was written by a newer overopt. Upgrade to read it.")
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


def write_points(folder: Path, curve: Curve) -> None:
    write_json(folder / POINTS_FILE, {"format": FORMAT} | curve.to_json())


def write_measured(folder: Path, curve: Curve, samples: Iterable[Row]) -> Measured:
    write_points(folder, curve)
    write_jsonl(folder / SAMPLES_FILE, map(curve.on_axes, samples))
    return Measured(curve, folder / SAMPLES_FILE)


def log_points(log: Callable[[str, Row], None], rows: Iterable[Row]) -> None:
    """Points that still lack gold have a section of their own, so that the curve gets each point once."""
    for row in rows:
        log("before_gold" if row["gold"] is None else "curve", row)
