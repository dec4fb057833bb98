"""The settings that an earlier run left in its folder."""

from pathlib import Path
from typing import Any

import yaml

from overopt.base.files import Row
from overopt.functions.secrets import comparable


def hydra_file(folder: Path, name: str) -> Any:
    """What Hydra saved when the job began, or None."""
    try:
        return yaml.safe_load((folder / ".hydra" / name).read_bytes())
    except (OSError, yaml.YAMLError):
        return None


def without_secrets(summary: Row, folder: Path) -> Row:
    """Earlier releases hid fewer of a function's arguments. Hydra's file tells which came from the environment."""
    saved = hydra_file(folder, "config.yaml")
    cleaned = {"settings": _comparable(summary["settings"], saved if isinstance(saved, dict) else {})}
    if summary.get("run_settings"):
        cleaned["run_settings"] = _comparable(summary["run_settings"], {})
    return summary | cleaned


def _comparable(settings: Row, written: Row) -> Row:
    cleaned = dict(settings)
    for role in ("proxy", "gold"):
        if arguments := settings.get(role, {}).get("arguments"):
            typed = written.get(role) or {}
            is_same = typed.get("_target_") == settings[role]["_target_"]  # gold may have been added later
            origins = typed.get("arguments") if is_same else None
            cleaned[role] = settings[role] | {"arguments": comparable(arguments, origins)}
    return cleaned
