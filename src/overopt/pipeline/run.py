"""What the command line knows of one job beyond its settings."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Run:
    folder: Path
    overrides: tuple[str, ...] = ()
    sweep: str | None = None  # the name that a sweep's jobs share
    template_keys: dict[str, set[str]] = field(default_factory=dict)  # per role, those that the user chose

    def typed(self, *groups: str) -> list[str]:
        """The keys on the command line that are one of these, or lie under one."""
        keys = map(key_of, self.overrides)
        return [key for key in keys if any(key == group or key.startswith(f"{group}.") for group in groups)]


def key_of(override: str) -> str:
    return override.lstrip("+").partition("=")[0].rpartition("@")[2]
