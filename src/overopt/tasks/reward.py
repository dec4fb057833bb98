"""task=reward: train a reward model, and say how far to trust it."""

from functools import partial

from overopt.base.console import note
from overopt.base.files import Row
from overopt.config import Config, Run
from overopt.reporting.terminal import print_table, with_error
from overopt.reporting.tracking import Tracker
from overopt.runs.execute import carry_out, from_planning
from overopt.runs.folder import export_model
from overopt.stages.inputs import Inputs
from overopt.stages.labels import Labels
from overopt.stages.proxy import TrainedProxy
from overopt.store.store import Builds


def run(config: Config, run: Run) -> None:
    inputs = Inputs(config, run)
    if any(override.startswith(("model", "template=", "template.", "tokenizer")) for override in run.overrides):
        note("task=reward trains the proxy, whose keys are proxy.model.*, template@proxy.template, proxy.tokenizer.*")
    carry_out(lambda: TrainedProxy(inputs, Labels(inputs)), partial(_conclude, inputs, run), config, run)


def _conclude(inputs: Inputs, run: Run, builds: Builds, tracker: Tracker) -> None:
    *_, final = builds.values()
    validation = final.facts["validation"]
    tracker.conclude(validation)
    _show(validation)
    export_model(builds, validation | from_planning(inputs), inputs.config, run)


def _show(found: Row) -> None:
    rows = [[f"{row['confidence']:.2f}", f"{row['accuracy']:.2f}", row["pairs"]] for row in found["calibration"]]
    print_table(["confidence", "accuracy", "pairs"], rows, title="Calibration")
    correlation = "undefined" if found["length_correlation"] is None else f"{found['length_correlation']:+.2f}"
    print(f"Accuracy on {found['pairs']:,} held-out pairs: {with_error(found['accuracy'], found['accuracy_se'])}")
    print(f"Expected calibration error: {found['calibration_error']:.3f}")
    print(f"Correlation of score and answer length: {correlation}")
    print(f"Pairs in which the longer answer is the chosen one: {found['longer_is_chosen']:.0%}")
