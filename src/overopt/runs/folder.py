"""Writing a run folder. Models are copied into it, so that they outlive the store."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from overopt.analysis.answers import Answers, curve_of
from overopt.analysis.curve import AUDIT
from overopt.analysis.details import details, slices
from overopt.analysis.exploits import find_exploits, repetition
from overopt.base.console import note
from overopt.base.errors import UserError
from overopt.base.files import Row, read_jsonl, write_jsonl
from overopt.config import Config, Run
from overopt.data.slicing import Slicer
from overopt.models.roles import MEMORY_FILE
from overopt.reporting.result import POINTS_FILE, SAMPLES_FILE, Measured, Result, write_measured, write_points
from overopt.reporting.terminal import print_curve, print_files
from overopt.reporting.tracked import answers_table, send_curve
from overopt.reporting.tracking import Tracker
from overopt.runs.execute import write_summary
from overopt.scorers.scorer import column_of
from overopt.scorers.settings import Judging
from overopt.stages.optimize import policy_folder
from overopt.store.manifest import OWN_FILES
from overopt.store.store import Builds

CURVE_FILES = ("curve.png", "curve.jsonl", SAMPLES_FILE, POINTS_FILE)

POLICIES, MODEL, TRAINING_FILE = "policy", "model", "training.jsonl"


def publish_curve(
    measured: Measured,
    known: Row,
    folder: Path,
    tracker: Tracker,
    annotate: Callable[[Row], Row] | None = None,
    slice_by: str | None = None,
    read: tuple[Answers, list[str]] | None = None,
) -> Row:
    """Returns what the summary says of it. `known` is what no point tells. `annotate` adds to each answer's row.

    `read` has the answers and the names of their slices, where the caller has them already.
    """
    if measured.samples_file != folder / SAMPLES_FILE and annotate:
        write_jsonl(folder / SAMPLES_FILE, map(annotate, measured.samples()))
    elif measured.samples_file != folder / SAMPLES_FILE:
        shutil.copyfile(measured.samples_file, folder / SAMPLES_FILE)
    measured = Measured(measured.curve, folder / SAMPLES_FILE)
    result = Result.of(measured.curve, measured.samples, known | _from_answers(measured, slice_by, read))
    curve, rows, findings = measured.curve, result.curve, result.findings
    # A log's excerpt takes a pass over a large file, so it is held. Any other is all answers, which may not fit.
    excerpt = list(measured.excerpt()).copy if curve.method == AUDIT else measured.samples
    if "repetition" in rows[0] or (result.verdict and curve.axis == "step"):
        findings = findings | {"words": find_exploits(curve, excerpt(), 0)["words_since_start"]}
    write_jsonl(folder / "curve.jsonl", rows)
    write_points(folder, curve)
    result.plot().savefig(folder / "curve.png", dpi=200)
    send_curve(tracker, findings, rows, answers_table(excerpt()), folder / "curve.png")
    print_curve(rows, findings)
    for name, unit in curve.units.items():
        if unit == 1 and not rows[0][f"{name}_se"]:
            note(f"{name} gives all of the initial policy's answers one score, so its curve is in raw units.")
    return findings


def _from_answers(measured: Measured, slice_by: str | None, read: tuple[Answers, list[str]] | None) -> Row:
    curve, slicer = measured.curve, Slicer(slice_by) if slice_by else None
    if read is None and ("gold" in curve.units or slicer):
        answers = Answers.of(read_jsonl(measured.samples_file), curve, slicer.number if slicer else None)
        read = answers, slicer.names if slicer else []
    if read is None:
        return {}
    return details(curve, read[0]) | ({"slice_by": slice_by, "slices": slices(curve, *read)} if slice_by else {})


def labelled_by_models(config: Config, earlier: Sequence[str] | None = None) -> Row:
    """The curves whose scores a judge gave. `earlier` are those of a run that is scored again, with its own proxy."""
    judges = [key for key, scorer in config.called.items() if isinstance(scorer, Judging)]
    own = [column_of(key.partition(".members")[0]) for key in judges]
    if earlier is not None or (config.task in ("score", "audit") and not config.score.proxy):
        own = [*(earlier or ()), *(name for name in own if name != "proxy")]
    return {"model_labelled": list(dict.fromkeys(own))} if own else {}


def with_repetition(measured: Measured, folder: Path, annotate: Callable[[Row], Row]) -> Measured:
    """Write the curve into the run folder with each answer's repetition: without gold, the plainest sign of a hack."""

    def samples() -> Iterator[Row]:
        return (sample | {"repetition": repetition(sample["answer"])} for sample in measured.samples())

    return write_measured(folder, curve_of(samples(), measured.curve), map(annotate, samples()))


def export_model(builds: Builds, findings: Row, config: Config, run: Run) -> None:
    *_, final = builds.values()
    _copy_model(final.folder, run.folder / MODEL)
    write_jsonl(run.folder / TRAINING_FILE, (row for _, row in final.logged()))
    write_summary(findings, builds, config, run)
    print_files(run.folder, ["model/", "training.jsonl", "summary.json"])


def export_policies(
    sources: Sequence[Path], run_folder: Path, steps: Sequence[int], best: int | None, every: bool
) -> None:
    """`sources` hold policies by step. `every` copies them all, beside `final` and `best`."""
    target = run_folder / POLICIES
    names = {policy_folder(target, step): step for step in steps if every}
    for folder, step in (names | {target / "final": steps[-1]}).items():
        _copy_model(find_policy(sources, step) or policy_folder(sources[-1], step), folder)
    export_best(sources, run_folder, best)


def find_policy(sources: Sequence[Path], step: int) -> Path | None:
    """The policy of this step, if it was saved completely. `MEMORY_FILE` is written last."""
    folders = (policy_folder(source, step) for source in sources)
    return next((folder for folder in folders if (folder / MEMORY_FILE).is_file()), None)


def export_best(sources: Sequence[Path], run_folder: Path, best: int | None) -> None:
    """Copy the best policy, which exists only if gold was scored during training or every policy was kept."""
    if best is not None and (found := find_policy(sources, best)):
        _copy_model(found, run_folder / POLICIES / "best")


def _copy_model(source: Path, target: Path) -> None:
    if (target / MEMORY_FILE).exists():  # of an earlier scoring, none of whose files may linger
        shutil.rmtree(target)
    elif target.exists():
        raise UserError(f"{target} exists, and overopt didn't write it. Repeat the command with another hydra.run.dir.")
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(*OWN_FILES))
