"""What the command line knows of one job beyond its settings."""

from dataclasses import dataclass, field
from pathlib import Path

from overopt.files import Row


@dataclass(frozen=True)
class Run:
    folder: Path
    overrides: tuple[str, ...] = ()  # as typed, less their secrets
    sweep: str | None = None  # the name that a sweep's jobs share
    template_keys: dict[str, set[str]] = field(default_factory=dict)  # per role, those that the user chose
    swept_keys: frozenset[str] = frozenset()
    warnings: tuple[Row, ...] = ()  # about how it was started; each has a code and a message

    @property
    def differences(self) -> list[str]:
        """The overrides that tell it from the other jobs of its sweep. Alone, all of them."""
        swept = [override for override in self.overrides if override.partition("=")[0] in self.swept_keys]
        return swept or list(self.overrides)

    @property
    def variant(self) -> str:
        """What the seeds of one setting share."""
        return " ".join(override for override in self.differences if not override.startswith("seed=")) or "default"

    def typed(self, *groups: str) -> list[str]:
        """The keys on the command line that are one of these, or lie under one."""
        keys = map(key_of, self.overrides)
        return [key for key in keys if any(key == group or key.startswith(f"{group}.") for group in groups)]


def key_of(override: str) -> str:
    return override.lstrip("+").partition("=")[0].rpartition("@")[2]
