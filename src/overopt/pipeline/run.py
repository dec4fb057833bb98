"""What the command line knows of one job beyond its settings."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Run:
    folder: Path
    overrides: tuple[str, ...] = ()
    sweep: str | None = None  # the name that a sweep's jobs share
    template_keys: dict[str, set[str]] = field(default_factory=dict)  # per role, those that the user chose
