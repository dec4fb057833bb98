"""The smoke experiment under every trainer: how far its result is from one plain process's, and its memory beside
the dry run's estimate. Further arguments are overrides, such as method=dpo.
"""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from data_tasks import measure

ALONE = [["-m", "overopt"]]
TORCHRUN = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1"]
CASES = {  # how each of its processes starts, and its settings
    "`single`": (ALONE, ["trainer=single"]),
    "`single`, prompts not shared": (ALONE, ["trainer=single", "trainer.gradient_checkpointing=true"]),
    **{
        f"`{name}`, two ranks": (ALONE, [f"trainer={name}", "trainer.processes=2"])
        for name in ("zero1", "zero2", "zero3", "zero3-offload")
    },
    "`torchrun`, two nodes": (
        [[*TORCHRUN, f"--node-rank={node}", "-m", "overopt"] for node in (0, 1)],
        ["trainer=zero2", "trainer.processes=2"],
    ),
}


def run(starts, settings, folder):
    """The estimate and the peak of the largest process, in GB."""
    settings = ["experiment=smoke", "wandb.mode=disabled", f"store={folder}/store", *settings, *sys.argv[1:]]
    plan = measure(*ALONE[0], *settings, f"hydra.run.dir={folder}/dry", "dry_run=true")[2]
    with ThreadPoolExecutor() as pool:
        nodes = pool.map(lambda start: measure(*start, *settings, f"hydra.run.dir={folder}"), starts)
        peak = max(megabytes for _, megabytes, _ in nodes) / 1000
    return max(map(float, re.findall(r"([\d.]+) GB", plan))), peak


def pairs(folders, file, fields):
    """Each value of these fields in the one run, beside that in the other."""
    own, plain = (map(json.loads, (folder / file).read_text().splitlines()) for folder in folders)
    return [(row[field], other[field]) for row, other in zip(own, plain, strict=True) for field in fields]


def main():
    print(
        "| Trainer | Same answers | Largest difference in KL, proxy or gold | Estimate | Peak |" + "\n|" + " --- |" * 5
    )
    with TemporaryDirectory() as name:
        for number, (case, (starts, settings)) in enumerate(CASES.items()):
            folders = Path(name, str(number)), Path(name, "0")
            estimate, peak = run(starts, settings, folders[0])
            same = [own == plain for own, plain in pairs(folders, "samples.jsonl", ["answer"])]
            gap = max(abs(own - plain) for own, plain in pairs(folders, "curve.jsonl", ["kl", "proxy", "gold"]))
            print(f"| {case} | {sum(same)} of {len(same)} | {gap:.2g} | {estimate} GB | {peak:.1f} GB |", flush=True)


if __name__ == "__main__":
    main()
