"""What the command line knows of one job beyond its settings."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Run:
    folder: Path
    overrides: tuple[str, ...] = ()
    sweep: str | None = None  # the name that a sweep's jobs share
    chosen_templates: frozenset[str] = frozenset()  # roles for which a model's remembered template gives way
