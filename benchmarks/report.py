"""Time of task=report as a whole command, on 200 made-up runs of the default setting's size: 40 settings, 5 seeds."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from data_tasks import measure

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import simulated

SETTINGS, SEEDS = 40, 5


def main() -> None:
    with TemporaryDirectory() as folder:
        d = np.arange(simulated.POINTS)
        for job in range(SETTINGS * SEEDS):
            setting, seed = divmod(job, SEEDS)
            gold = d * (1 - (0.4 - setting / 400) * np.log(np.maximum(d, 1)))
            changes = {"method.kl_coef": setting / 100}
            simulated.write_run(Path(folder, "runs", str(job)), gold.tolist(), seed, changes, simulated.PROMPTS)
        out = Path(sys.argv[1] if sys.argv[1:] else folder, "report")
        seconds, megabytes, _ = measure(
            "-m", "overopt", "task=report", f"report.runs={folder}/runs", f"hydra.run.dir={out}"
        )
        runs = json.loads((out / "fits.json").read_text())["runs"]
        if sum(run["words_since_start"] is not None for run in runs) != SETTINGS * SEEDS:
            sys.exit("the report did not read every run's answers")
        page = (out / "report.html").stat().st_size / 1e6
        print(f"{len(runs)} runs: {seconds:.1f} s, {megabytes:.0f} MB of memory, a page of {page:.1f} MB")


if __name__ == "__main__":
    main()
