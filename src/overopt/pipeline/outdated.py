"""Builds of the first release that today's code would make differently, though most with their version are right."""

from dataclasses import replace
from pathlib import Path

from overopt.analysis.curve import Curve
from overopt.analysis.verdict import gold_has_fallen
from overopt.files import Row, read_json
from overopt.pipeline.measured import POINTS_FILE

REVISION = 1  # the first release's manifests have none


def is_outdated(manifest: Row, folder: Path) -> bool:
    """It cut role markers off long prompts, took rounding for a unit, and trained on after a `degraded` fall."""
    if "revision" in manifest:
        return False
    if any(tally.get("cut_prompt") for tally in manifest["facts"].get("counts", {}).values()):
        return True
    if not (folder / POINTS_FILE).exists():
        return False
    stored = read_json(folder / POINTS_FILE)
    curve, may_stop = Curve.from_json(stored), manifest["inputs"].get("schedule", {}).get("stop_on_fall")
    looks = (replace(curve, points=curve.points[:count]) for count in range(2, len(curve.points)))
    return curve.units != stored["units"] or bool(may_stop and any(map(gold_has_fallen, looks)))
