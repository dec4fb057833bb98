"""task=report: from run folders to findings. It loads no model."""

from overopt.config import Config
from overopt.console import progress
from overopt.errors import UserError
from overopt.pipeline.run import Run
from overopt.reporting.report.cautions import cautions
from overopt.reporting.report.figures import write_figures
from overopt.reporting.report.findings import overview
from overopt.reporting.report.page import write_page
from overopt.reporting.report.study import LeftOut, Result, Study
from overopt.reporting.report.tables import write_tables
from overopt.reporting.terminal import print_files, print_sentences
from overopt.tasks.report.folders import find_runs
from overopt.tasks.report.results import read_run


def run(config: Config, run: Run) -> None:
    folders, found = find_runs(config.report.runs), []
    with progress("report", len(folders), "runs") as bar:
        for name, folder in folders.items():
            found.append(read_run(name, folder, config.report))
            bar.update()
    results = [each for each in found if isinstance(each, Result)]
    left_out = [each for each in found if isinstance(each, LeftOut)]
    if not results:
        print_sentences(f"{each.name}: {each.reason}" for each in left_out)
        raise UserError("report.runs: no run there has a finished curve with gold. Finish one, or name other folders.")
    study = Study.of(results, left_out)
    files = [write_page(study, run.folder), *write_tables(study, run.folder), write_figures(study, run.folder)]
    print_sentences([*overview(study), *(f"Warning: {caution}" for caution in cautions(study))])
    print_files(run.folder, files)
