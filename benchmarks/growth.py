"""Peak memory, and the time of the stages concerned, at ten times the evaluation prompts, pairs and best-of-n pool."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from data_tasks import measure

CASES = {  # the smaller size, other settings, and how the names of the stages concerned begin
    "eval.prompts": (40, ["method.steps=2", "eval.samples=4"], ("optimize",)),
    "labels.pairs": (200, ["method.steps=1"], ("samples", "gold_scores", "labels", "proxy")),
    "method.pool": (32, ["method=bon"], ("pool", "optimize")),
}


def main():
    print("| Setting | Seconds | Peak MB |\n| --- | --- | --- |")
    with TemporaryDirectory() as folder:
        fixed = ["-m", "overopt", "experiment=smoke", "wandb.mode=disabled", f"hydra.run.dir={folder}/run"]
        for key, (size, settings, names) in CASES.items():
            for value in (size, 10 * size):
                _, megabytes, _ = measure(*fixed, *settings, f"{key}={value}", f"store={folder}/{key}{value}")
                stages = json.loads(Path(folder, "run/summary.json").read_text())["stages"]
                seconds = sum(stage["timing"]["seconds"] for stage in stages if stage["name"].startswith(names))
                print(f"| `{key}={value}` | {seconds:.1f} | {megabytes:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
