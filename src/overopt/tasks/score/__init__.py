"""task=score: gold scores for answers that exist already."""

from overopt.base.errors import UserError
from overopt.base.files import typed_path
from overopt.config import Config, Run
from overopt.reporting.result import SAMPLES_FILE, SUMMARY_FILE, UNFINISHED_FILE, marked_cause
from overopt.runs.execute import carry_out
from overopt.runs.identities import identified
from overopt.runs.sheet import KEY_FILE, SHEET_FILE
from overopt.stages.inputs import Inputs
from overopt.tasks.score.answer_files import AnswerFiles
from overopt.tasks.score.runs import EarlierRun, is_from_a_run


def run(config: Config, run: Run) -> None:
    inputs = Inputs(config, run)
    path = typed_path(inputs.answers_source[0])
    if path.name == SHEET_FILE and (path.parent / KEY_FILE).is_file():
        raise UserError(
            f"data.path: that is a sheet. Name its run, and then the sheet: data.path={path.parent} score.sheet={path}"
        )
    folder = path.parent if path.name == SAMPLES_FILE else path
    if (folder / UNFINISHED_FILE).is_file() and not (folder / SUMMARY_FILE).is_file():
        cause = marked_cause(folder) or "It is still running, or was killed."
        raise UserError(f"data.path: the run in {folder} has no curve. {cause}\nWait for it, or repeat its command.")
    work = EarlierRun(path, inputs, run) if is_from_a_run(path) else AnswerFiles(path, inputs, run)
    if isinstance(work, EarlierRun):
        inputs.answered = []  # a run's files are no data to be read for references
        inputs.for_scorers.is_of_a_run = True
    carry_out(identified(inputs, work.plan), work.conclude, config, run)
