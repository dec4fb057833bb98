"""Kill the smoke experiment with SIGKILL at 20 random moments, repeat it each time, and compare what comes out.

Further arguments are overrides, such as trainer=zero2 trainer.processes=2.
"""

import itertools
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

KILLS = 20
SETTINGS = ["experiment=smoke", "method.steps=12", "method.kl_coef=0.1", "method.kl_target=0.1", "trainer.save_every=0"]
COMPARED = ("curve.jsonl", "samples.jsonl", "training.jsonl", "policy/final/model.safetensors")


def attempt(folder, store, patience=None):
    """Kills it `patience` seconds after it begins to build. Returns the seconds built, and the last stage begun."""
    places = [f"store={store}", f"hydra.run.dir={store}-run"]
    command = [sys.executable, "-u", "-m", "overopt", *SETTINGS, *places, *sys.argv[1:]]
    log = folder / "log"
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=folder, stdout=file, stderr=file, start_new_session=True)
    while process.poll() is None and not re.search("building|optimize: reused", log.read_text()):
        time.sleep(0.05)
    started = time.monotonic()
    try:
        if process.wait(patience):
            sys.exit(log.read_text())
        return time.monotonic() - started, None
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return patience, re.findall(r"(\w+): (?:building|reused)", log.read_text())[-1]


def main():
    draw, kills = random.Random(0), 0
    with TemporaryDirectory() as name:
        folder = Path(name)
        whole, _ = attempt(folder, "straight")
        for store in map(str, itertools.count()):
            while stage := attempt(folder, store, draw.uniform(0, whole / 4) if kills < KILLS else None)[1]:
                kills += 1
                print(f"kill {kills}: in {stage}", flush=True)
            for file in COMPARED:
                if (folder / f"{store}-run" / file).read_bytes() != (folder / "straight-run" / file).read_bytes():
                    sys.exit(f"{file} differs from the uninterrupted run's")
            print(f"after {kills} kills: the same bytes as the uninterrupted run", flush=True)
            if kills == KILLS:
                return


if __name__ == "__main__":
    main()
