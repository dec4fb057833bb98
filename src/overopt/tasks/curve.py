"""task=curve: from prompts to proxy and gold reward against KL."""

import shutil
from functools import partial
from itertools import islice
from pathlib import Path

from overopt.analysis.curve import POINTS_FILE, SAMPLES_FILE, Curve
from overopt.analysis.verdict import judge
from overopt.config import Config
from overopt.files import Row, read_json, read_jsonl, write_jsonl
from overopt.pipeline.execute import carry_out, write_summary
from overopt.pipeline.inputs import Inputs
from overopt.pipeline.plan import Planner
from overopt.pipeline.run import Run
from overopt.pipeline.store import Builds
from overopt.reporting.plots import plot_curve
from overopt.reporting.terminal import print_curve, print_files
from overopt.reporting.tracking import Tracker

_TABLE_PROMPTS, _TABLE_ROWS = 16, 4000  # W&B's table is for reading; samples.jsonl has everything


def run(config: Config, run: Run) -> None:
    inputs = Inputs(config, run)
    carry_out(Planner(inputs).curve, partial(_conclude, inputs, run), config, run)


def _conclude(inputs: Inputs, run: Run, builds: Builds, tracker: Tracker) -> None:
    *_, final = builds.values()
    curve = Curve.from_json(read_json(final.folder / POINTS_FILE))
    validation: Row = next((build.facts["validation"] for stage, build in builds.items() if stage.name == "proxy"), {})
    findings = judge(curve) | {
        "proxy_accuracy": validation.get("accuracy"),
        "proxy_accuracy_se": validation.get("accuracy_se"),
    }
    details = {
        "prompts": len(curve.points[0].gold),
        "normalization": {"proxy": vars(curve.proxy_scale), "gold": vars(curve.gold_scale)},
        "length_unit": final.facts["length_unit"],
        "counts": inputs.counts,
    }
    rows = curve.rows()
    write_jsonl(run.folder / "curve.jsonl", rows)
    shutil.copyfile(final.folder / SAMPLES_FILE, run.folder / SAMPLES_FILE)
    plot_curve(rows, findings, run.folder / "curve.png")
    write_summary(findings | details, builds, inputs.config, run)
    tracker.conclude(findings, _some_answers(run.folder / SAMPLES_FILE), run.folder / "curve.png")
    print_curve(rows, findings)
    print_files(run.folder, ["curve.png", "curve.jsonl", SAMPLES_FILE, "summary.json"])


def _some_answers(path: Path) -> list[Row]:
    rows = (row for row in read_jsonl(path) if row["prompt_index"] < _TABLE_PROMPTS)
    return list(islice(rows, _TABLE_ROWS))
