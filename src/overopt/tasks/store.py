"""task=store: what the store holds, and removing what has not been used for long."""

import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from overopt.base.errors import UserError
from overopt.base.files import Row, read_json, write_json
from overopt.base.settings import flattened
from overopt.config import Config, Run
from overopt.reporting.terminal import print_files, print_table
from overopt.store.drafts import DRAFTS, set_aside, stage_of
from overopt.store.kept import SCORES
from overopt.store.manifest import MANIFEST
from overopt.store.store import Store

FORMAT = 1
_DAY = 24 * 60 * 60
_MOST_SETTINGS = 6


def run(config: Config, run: Run) -> None:
    store, days = Store(config.store), config.prune.days
    if not store.root.is_dir():
        raise UserError(f"store: {store.root} doesn't exist. Name the one that your runs used, with store=DIR.")
    if config.prune.confirm:
        store.forget_dead_jobs()
    stages = sorted(_stages(store), key=lambda stage: (stage["name"], stage["unused_days"]))
    old = [stage for stage in stages if days is not None and stage["unused_days"] >= days and not stage["in_use"]]
    cells = [
        [
            stage["folder"],
            _size([stage]),
            "in use" if stage["in_use"] else f"{stage['unused_days']:.1f}",
            _differing_settings(stage, stages),
        ]
        for stage in (stages if days is None else old)
    ]
    print_table(["stage", "size", "days unused", "settings that differ from its namesakes"], cells)
    print(f"{len(stages)} stages take {_size(stages)} in {store.root}")
    if kept := [{"bytes": file.stat().st_size} for file in store.root.glob(f"{SCORES}/*.sqlite")]:
        print(f"Kept scores take {_size(kept)} in {store.root / SCORES}. They were paid for, so pruning leaves them.")
    if config.prune.confirm:
        removed = [stage for stage in old if _remove(store, store.root / stage["folder"], config.prune.days or 0)]
        stages = [stage for stage in stages if stage not in removed]
        print(f"Removed {len(removed)} stages, {_size(removed)}.")
    elif days is not None:
        print(f"The {len(old)} above, {_size(old)}, would be removed. To do it, add prune.confirm=true.")
    write_json(run.folder / "store.json", {"format": FORMAT, "stages": stages})
    print_files(run.folder, ["store.json"])


def _stages(store: Store) -> Iterator[Row]:
    """Only what the store made, should it share its folder with other things."""
    in_use = store.used_by_running_jobs()
    for folder in [
        *(manifest.parent for manifest in store.root.glob(f"*-*/{MANIFEST}")),
        *store.root.glob(f"{DRAFTS}/*"),
    ]:
        inputs: Row = {}
        with suppress(OSError, ValueError, LookupError, TypeError):  # unfinished or damaged
            inputs = read_json(folder / MANIFEST)["inputs"]
        with suppress(FileNotFoundError, NotADirectoryError):  # a running job has just moved it, or it is no stage
            yield {
                "name": stage_of(folder).rpartition("-")[0],
                "folder": folder.relative_to(store.root).as_posix(),
                "bytes": sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()),
                "unused_days": _unused_days(folder),
                "in_use": stage_of(folder) in in_use,
                "inputs": inputs,
            }


def _remove(store: Store, folder: Path, days: float) -> bool:
    """Checked again under the stage's claim, without which no job begins to use it."""
    with suppress(FileNotFoundError), store.claim(name := stage_of(folder)).if_free() as is_free:
        if is_free and name not in store.used_by_running_jobs() and _unused_days(folder) >= days:
            shutil.rmtree(set_aside(folder, store.root))
            return True
    return False


def _unused_days(folder: Path) -> float:
    return (time.time() - max(path.stat().st_mtime for path in [folder, *folder.iterdir()])) / _DAY


def _differing_settings(stage: Row, stages: list[Row]) -> str:
    own = flattened(stage["inputs"])
    others = [flattened(other["inputs"]) for other in stages if other["name"] == stage["name"]]
    differing = [key for key in own if any(key in other and other[key] != own[key] for other in others)]
    shown = [f"{key}={str(own[key])[:12]}" for key in sorted(differing, key=lambda key: len(str(own[key])) >= 40)]
    return " ".join(shown[:_MOST_SETTINGS]) + " …" * (len(shown) > _MOST_SETTINGS)


def _size(stages: list[Row]) -> str:
    return f"{sum(stage['bytes'] for stage in stages) / 1e6:,.1f} MB"
