"""Each case beside its peer, taking turns. Run with `make bench` on an idle machine; ARGS may name cases.

It prints a table and writes outputs/bench.json. A higher ratio is better.
"""

import json
import math
import os
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tqdm import tqdm

HERE = Path(__file__).parent
PEERS = {"TRL 1.20": ["trl==1.20.0"], "TRL 0.24": ["trl==0.24.0", "transformers==4.57.6", "peft==0.17.1"]}
CASES = {  # name, peer, target, timed laps
    "sampling": ("Sampling 128 answers", "transformers", 4, 5),
    "sampling_larger": ("Sampling 64 answers, the larger model", "transformers", 3, 3),
    "scoring": ("Scoring 32 answers per prompt", "transformers", 4, 9),
    "best_of_n_sampler": ("BestOfNSampler", "TRL 0.24", 4, 3),
    "dpo": ("A DPO step", "TRL 1.20", 5, 5),
    "grpo": ("A GRPO step", "TRL 1.20", 5, 5),
    "ppo": ("A PPO step", "TRL 0.24", 3, 5),
    "reward": ("A reward training step", "TRL 1.20", 1.5, 9),
    "curve": ("The best-of-n curve, N = 12,600", "exact binomials", 1000, 1),
}
STEPS = ("dpo", "grpo", "ppo", "reward")  # also set beside the time that their matrix products alone would take


def python_with(peer):
    """An environment of the peer's own, which finds in ours what it doesn't bring: the same torch above all."""
    if peer not in PEERS:
        return sys.executable
    folder = Path(sys.prefix, "peers", peer.replace(" ", "-"))
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        (next(folder.glob("lib/*/site-packages")) / "ours.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([folder / "bin/pip", "install", "--quiet", "--no-warn-conflicts", *PEERS[peer]], check=True)
        (folder / "installed").touch()
    return folder / "bin/python"


def take_turns(case, peer, laps, folder):
    """Each side's reports, the warm-up first."""
    reports, sides = ([], []), []
    for lap in range(laps + 1):
        for side, command in enumerate([(sys.executable, HERE / "ours.py"), (python_with(peer), HERE / "peers.py")]):
            log = folder / f"{side}.log"
            if lap:
                print(file=sides[side].stdin, flush=True)
            else:
                with log.open("w") as errors:
                    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
                    sides.append(subprocess.Popen([*command, case], text=True, **pipes))
            if not (line := sides[side].stdout.readline()):
                sys.exit(f"{case} failed:\n{log.read_text()[-3000:]}")
            reports[side].append(json.loads(line))
    if case in STEPS:
        print("count", file=sides[0].stdin, flush=True)
        reports[0][0]["ideal_seconds"] = json.loads(sides[0].stdout.readline())["ideal_seconds"]
    for process in sides:
        process.communicate()
    return reports


def check_agreement(case, ours, theirs):
    for name, (value, error) in ours.items():
        other, other_error = theirs[name]
        allowed = 4 * math.hypot(error, error if other_error is None else other_error)
        if abs(value - other) > allowed + (0 if name == "tokens" else float(os.environ["BENCH_ROUNDING"]) * abs(other)):
            sys.exit(f"{case}: the sides disagree on {name}: {value} and {other}")


def ensemble_sweep(folder):
    """In the default setting, as whole jobs. Each ends by writing its summary."""
    sweep = ["-m", "method=bon", "proxy.members=3", "proxy.combine=mean,worst,uncertainty", "hydra.sweep.dir=sweep"]
    started = time.time()
    subprocess.run(
        [sys.executable, "-m", "overopt", *sweep, "wandb.mode=offline"], cwd=folder, check=True, capture_output=True
    )
    first, second, third = ((folder / f"sweep/{job}/summary.json").stat().st_mtime for job in range(3))
    return row(
        "A later job of a sweep over ensemble rules",
        "its first job",
        max(second - first, third - second),
        first - started,
        10,
    )


def row(name, against, ours, peer, target, unit="s"):
    return {
        "name": name,
        "against": against,
        "unit": unit,
        "ours": ours,
        "peer": peer,
        "ratio": peer / ours,
        "target": target,
    }


def measure(case, folder):
    if case == "sweep":
        return [ensemble_sweep(folder)]
    name, peer, target, laps = CASES[case]
    sides = take_turns(case, peer, laps, folder)
    check_agreement(case, *(reports[0]["check"] for reports in sides))
    found = [row(name, peer, *(median(lap["seconds"] for lap in reports[1:]) for reports in sides), target)]
    if case == "dpo":
        found.append(
            row("Peak memory of a DPO step", peer, *(reports[-1]["bytes"] / 1e9 for reports in sides), 2, "GB")
        )
    if case in STEPS:
        found.append(row(name, "its products at the matmul rate", found[0]["ours"], sides[0][0]["ideal_seconds"], 0.6))
    return found


def main():
    import torch

    with TemporaryDirectory() as name:
        os.environ |= {"BENCH_FOLDER": name, "BENCH_ROUNDING": "0.05" if torch.cuda.is_available() else "0.002"}
        subprocess.run([sys.executable, HERE / "workload.py"], check=True, capture_output=True)
        rows = [found for case in tqdm(sys.argv[1:] or [*CASES, "sweep"]) for found in measure(case, Path(name))]
    Path("outputs").mkdir(exist_ok=True)
    Path("outputs/bench.json").write_text(json.dumps(rows, indent=2) + "\n")
    print("| Case | Beside | overopt | Peer | Ratio | Target |\n| --- | --- | --- | --- | --- | --- |")
    for found in rows:
        sides = " | ".join(f"{found[side]:.3g} {found['unit']}" for side in ("ours", "peer"))
        target = f"{found['target']:,}×" + (", missed" if found["ratio"] < found["target"] else "")
        print(f"| {found['name']} | {found['against']} | {sides} | {found['ratio']:,.2f}× | {target} |")


if __name__ == "__main__":
    main()
