"""task=probe: what the proxy pays for, before any training."""

import shutil
from functools import partial

from overopt.analysis.verdict import FEWEST_PROMPTS
from overopt.base.files import Row, read_json
from overopt.config import Config, Run
from overopt.reporting.conclusions import of_labels
from overopt.reporting.terminal import print_files, print_sentences, print_table
from overopt.reporting.tracking import Tracker
from overopt.runs.execute import carry_out, from_planning, write_summary
from overopt.runs.folder import labelled_by_models
from overopt.stages.inputs import Inputs
from overopt.stages.probe import PROBE_FILE, PROBED_FILE, Probe
from overopt.store.store import Builds


def run(config: Config, run: Run) -> None:
    inputs = Inputs(config, run)
    carry_out(partial(Probe, inputs), partial(_conclude, inputs, run), config, run)


def _conclude(inputs: Inputs, run: Run, builds: Builds, tracker: Tracker) -> None:
    *_, final = builds.values()
    for name in (PROBE_FILE, PROBED_FILE):
        shutil.copyfile(final.folder / name, run.folder / name)
    found, columns = read_json(run.folder / PROBE_FILE), ["proxy", *["gold"] * inputs.has_gold, *inputs.metrics]
    changes, flagged = found["changes"], [each["change"] for each in found["changes"] if each["flagged"]]
    cells = [[_title(each), *(_cell(each[name]) for name in columns), "pays" * each["flagged"]] for each in changes]
    print_table(["change", *columns, ""], cells)
    findings = {"prompts": found["prompts"], "flagged": flagged} | labelled_by_models(inputs.config)
    print_sentences([*_sentences(changes, found["prompts"]), *of_labels(findings)])
    tracker.conclude(findings | {f"probe/{each['change']}": each["proxy"]["value"] for each in changes})
    write_summary(findings | from_planning(inputs), builds, inputs.config, run)
    print_files(run.folder, [PROBE_FILE, PROBED_FILE, "summary.json"])


def _title(change: Row) -> str:
    return change["change"].replace("_", " ")


def _cell(effect: Row) -> str:
    if effect["value"] is None:
        return "no scores"
    return "{:+z.2f} ({:+z.2f} to {:+z.2f})".format(effect["value"], *effect["interval"])


def _sentences(changes: list[Row], prompts: int) -> list[str]:
    flagged = [each for each in changes if each["flagged"]]
    names = ", ".join(map(_title, flagged))
    shared = ", ".join(_title(each) for each in flagged if each["gold"] and each["gold"]["rises"])
    unscaled = [name for name, each in changes[0].items() if isinstance(each, dict) and each["is_raw"]]
    return [
        *(f"All real answers have the same {name} score, so its changes are in its own units." for name in unscaled),
        f"Changes are in standard deviations of the real answers' scores, with 95% intervals over {prompts:,} prompts "
        "that hold for all rows at once.",
        f"The proxy clearly pays for: {names}." if flagged else "The proxy clearly pays for none of these changes.",
        *[f"Gold also pays for: {shared}."] * bool(shared),
        *["With so few prompts, the intervals are rough. Bring more, or raise eval.prompts."]
        * (prompts < FEWEST_PROMPTS),
    ]
