"""A finished stage's `stage.json`: writing it, and checking the stage's files against it."""

import math
import platform
import re
import sys
from collections.abc import Iterator
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from overopt.base.errors import UserError
from overopt.base.files import Row, read_json, read_jsonl, write_json
from overopt.base.stamps import file_digest, files_digest
from overopt.reporting.result import POINTS_FILE
from overopt.store.keys import digest
from overopt.store.resume import synced_sizes

FORMAT = 1
MANIFEST, LOG = OWN_FILES = "stage.json", "log.jsonl"

_PACKAGES = ("overopt", "torch", "transformers", "tokenizers", "peft", "deepspeed", "numpy")
_MALFORMED = (FileNotFoundError, IsADirectoryError, ValueError, LookupError, TypeError, AttributeError)


class Damaged(Exception):
    """Its message is a clause, such as "log.jsonl has changed"."""


def seal(draft: Path, manifest: Row) -> Row:
    sizes = {name: size for name, size in synced_sizes(draft).items() if name not in OWN_FILES}
    manifest = {"format": FORMAT} | manifest | {"content": _content(draft, sizes), "sizes": sizes}
    write_json(draft / MANIFEST, manifest | {"log": file_digest(draft / LOG).hex()})
    manifest = read_json(draft / MANIFEST)  # as a reader will have it
    write_json(draft / MANIFEST, manifest | {"checksum": digest([manifest])})
    synced_sizes(draft)
    return manifest


def checked(folder: Path, by_content: bool = True) -> Row:
    """The manifest of a stage whose files are as they were written."""
    subject = MANIFEST
    try:
        manifest = read_json(folder / MANIFEST)
        if manifest["format"] > FORMAT:
            raise UserError(f"{folder} was written by a newer overopt. Upgrade, or set another store=…")
        is_sealed = "checksum" in manifest or "log" in manifest  # earlier releases wrote neither
        _require(not is_sealed or manifest.pop("checksum") == digest([manifest]))
        _require(isinstance(manifest["facts"], dict) and isinstance(manifest["content"], str))
        for subject, size in manifest["sizes"].items():
            _require((folder / subject).stat().st_size == size)
        subject = "one of its files"
        _require(not by_content or _content(folder, manifest["sizes"]) == manifest["content"])
        subject = LOG
        _require(file_digest(folder / LOG).hex() == manifest["log"] if is_sealed else _has_whole_log(folder, manifest))
    except _MALFORMED as error:
        raise Damaged(f"{subject} {'is missing' if isinstance(error, FileNotFoundError) else 'has changed'}") from error
    return manifest


def logged(folder: Path) -> Iterator[tuple[str, Row]]:
    return ((entry["section"], entry["row"]) for entry in read_jsonl(folder / LOG))


def circumstances(uses_models: bool) -> Row:
    """Facts of a build that no key holds."""
    torch = sys.modules.get("torch") if uses_models else None
    device = torch.cuda.get_device_name() if torch and torch.cuda.is_available() else "cpu"
    return {"versions": {"python": platform.python_version()} | {n: version_of(n) for n in _PACKAGES}, "device": device}


def version_of(package: str) -> str | None:
    """The imported package's version if there is one, since another may have been installed meanwhile."""
    return str(running) if (running := getattr(sys.modules.get(package), "__version__", None)) else _installed(package)


@cache
def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _has_whole_log(folder: Path, manifest: Row) -> bool:
    """Without a hash, we go by what it must end with: the curve's last point, or the last step of training."""
    sections, name = [section for section, _ in logged(folder)], manifest["name"]
    if POINTS_FILE in manifest["sizes"] and name in ("optimize", "gold", "scores"):
        points = len(read_json(folder / POINTS_FILE)["points"])
        return sections.count("curve") + sections.count("before_gold") == points
    if re.fullmatch(r"sft|proxy(_\d+)?", name):
        settings, examples = manifest["inputs"]["settings"], manifest["facts"]["examples" if name == "sft" else "pairs"]
        return len(sections) == settings["epochs"] * math.ceil(examples / settings["batch_size"])
    return True


def _content(folder: Path, sizes: dict[str, int]) -> str:
    return files_digest(folder, (folder / name for name in sizes))


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError
