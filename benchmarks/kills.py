"""Disturb runs at random moments, repeat them, and see that each ends in the right curve or in a clear error.

The runs are `experiment=smoke` on the tests' tiny model, and are forked as the tests' are, so that 40 trials take
minutes. Arguments are further overrides, such as method=grpo. It needs Linux.
"""

import argparse
import itertools
import os
import random
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import support
from warm.server import serving

LIMIT = 120  # seconds for any one run
SETTINGS = ["experiment=smoke", "method.steps=12", "method.kl_coef=0.1", "method.kl_target=0.1", "trainer.save_every=0"]
SETTINGS += ["method.lr=0.001"]  # so that the policy moves
COMPARED = ("curve.jsonl", "samples.jsonl", "training.jsonl", "policy/final/model.safetensors")
GOLD = "def gold(prompts, answers):\n    return [answer.count({!r}) + len(answer) / 100 for answer in answers]\n"


class Wrong(Exception):
    pass


class Place:
    """A store, a gold function, and the runs that use them. Each process works in a folder that tells it apart."""

    def __init__(self, folder, overrides):
        self.folder, self.store, self._runs = folder, folder / "store", 0
        self._settings = [*overrides, f"store={self.store}", f"gold._target_={folder / 'gold.py'}:gold"]
        folder.mkdir()
        self.write_gold("e")

    def write_gold(self, letter):
        (self.folder / "gold.py").write_text(GOLD.format(letter))

    def run(self, disturb=None, delay=0, nodes=1):
        """`disturb` comes `delay` seconds after the first stage began. Returns the run folder, or None if it failed."""
        self._runs += 1
        self.out, started = self.folder / f"run{self._runs}", time.monotonic()
        self.homes = [self.folder / f"node{self._runs}.{node}" for node in range(nodes)]
        self._killed, processes = None, list(map(self._start, self.homes, _launchers(nodes)))
        try:
            while processes[0].poll() is None and not re.search(": (building|reused)", self._said(self.homes[0])):
                if time.monotonic() > started + LIMIT:
                    raise Wrong("it never began")
                time.sleep(0.01)
            begun = time.monotonic()
            time.sleep(delay)
            self.is_too_late = (self.out / "summary.json").exists()
            self.event = disturb and disturb()
            codes = [self._wait(*node, started + LIMIT) for node in zip(processes, self.homes, strict=True)]
        finally:
            for home in self.homes:
                self._kill_in(home)
        self.seconds, self.error = time.monotonic() - begun, None
        for home, code in zip(self.homes, codes, strict=True):
            if code and home != self._killed:
                error = re.search("^error: (.*)", self._said(home), re.MULTILINE)
                if not error or re.search(r'File ".*/overopt/', self._said(home)):
                    raise Wrong(f"it ended without a clear error:\n{self._said(home)[-3000:]}")
                self.error = error[1].replace(str(self.folder), "…")
        return None if any(codes) else self.out

    def kill(self, node):
        self._killed = self.homes[node]
        return f"killed {self._kill_in(self._killed)} processes of node {node}"

    def kill_wandb(self):
        return f"killed {self._kill_in(self.homes[0], 'wandb-core')} W&B processes"

    def _start(self, home, launcher):
        home.mkdir()
        with (home / "log").open("w") as log:
            command = [sys.executable, *launcher, "-m", "overopt", *self._settings, f"hydra.run.dir={self.out}"]
            return subprocess.Popen(command, cwd=home, stdout=log, stderr=log)

    def _wait(self, process, home, deadline):
        """After its ranks have finished, torchrun itself waits five minutes for a node that is gone."""
        alone_since = time.monotonic()
        while process.poll() is None:
            if time.monotonic() > deadline:
                raise Wrong(f"it did not end in {LIMIT} s")
            commands = [each.info["cmdline"] or [] for each in self._processes_in(home)]
            if not self._killed or any("overopt" in own and "torch.distributed.run" not in own for own in commands):
                alone_since = time.monotonic()
            elif time.monotonic() > alone_since + 10 and (self.out / "summary.json").exists():
                self.event += ", after which only torchrun stayed"
                return 0
            time.sleep(0.1)
        return process.returncode

    def _said(self, home):
        return (home / "log").read_text(errors="replace")

    def _processes_in(self, home):
        return [each for each in psutil.process_iter(["cwd", "name", "cmdline"]) if each.info["cwd"] == str(home)]

    def _kill_in(self, home, name=None):
        chosen = [each for each in self._processes_in(home) if name in (None, each.info["name"])]
        for process in chosen:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return len(chosen)


def _launchers(nodes):
    if nodes == 1:
        return [[]]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = [f"--nnodes={nodes}", "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    return [["-m", "torch.distributed.run", *meeting, f"--node-rank={node}"] for node in range(nodes)]


class Trials:
    def __init__(self, folder, overrides):
        self._folder, self._overrides, self._draw, self._right = folder, overrides, random.Random(0), {}
        for letter in "ae":
            place = Place(folder / letter, overrides)
            place.write_gold(letter)
            self._right[letter], self._seconds = place.run(), {1: place.seconds}  # by the number of nodes
            if place.error:
                sys.exit(place.error)
        place = Place(folder / "nodes", overrides)
        self._check(place, place.run(nodes=2), "e", is_exact=False)
        self._seconds[2] = place.seconds

    def trial(self, number, fault):
        """What was done, and how the disturbed run ended. The same command must then give the right curve."""
        is_exact = fault != "node"  # which is repeated in one process
        nodes = 1 if is_exact else 2
        for attempt in itertools.count():
            place, delay = (
                Place(self._folder / f"{number}.{attempt}", self._overrides),
                self._draw.uniform(0, self._seconds[nodes]),
            )
            run = place.run(partial(getattr(self, fault), place), delay, nodes)
            if not place.is_too_late:  # or the run was over, and nothing was tried
                break
            self._seconds[nodes] = delay
        event, ending = (
            place.event,
            "the right curve" if run else f"an error: {place.error}" if place.error else "death",
        )
        if fault == "wandb" and not run:
            raise Wrong(f"W&B's death ended the run in {ending}")
        letters = "ae" if fault == "edit" else "e"
        if run:
            self._check(place, run, letters, is_exact)
        else:
            self._check_beginning(place.out, letters)
        for letter in letters:  # with the old gold again, a result that was kept under the wrong key would show
            place.write_gold(letter)
            self._check(place, place.run(), letter, is_exact)
        return f"at {delay:.1f} s, {event}", ending

    def kill(self, place):
        return place.kill(0)

    def node(self, place):
        return place.kill(self._draw.randrange(2))

    def wandb(self, place):
        return place.kill_wandb()

    def edit(self, place):
        place.write_gold("a")
        return "edited gold"

    def damage(self, place):
        deadline = time.monotonic() + LIMIT
        while not (stages := sorted(path.parent for path in place.store.glob("*/stage.json"))):
            if time.monotonic() > deadline:
                raise Wrong("no stage was finished")
            time.sleep(0.01)
        files = sorted(path for stage in stages for path in stage.rglob("*") if path.is_file() and path.stat().st_size)
        file, how = self._draw.choice(files), self._draw.choice(["removed", "emptied", "halved", "changed a digit of"])
        content = file.read_bytes()
        if how == "removed":
            file.unlink()
        elif how == "changed a digit of":
            at = self._draw.choice([found.start() for found in re.finditer(rb"[1-8]", content)] or [0])
            file.write_bytes(content[:at] + bytes([content[at] + 1]) + content[at + 1 :])
        else:
            file.write_bytes(content[: len(content) // 2 * (how == "halved")])
        return f"{how} {file.relative_to(place.store)}"

    def _check(self, place, run, letters, is_exact):
        def is_same(right):
            if is_exact:
                return all((run / name).read_bytes() == (right / name).read_bytes() for name in COMPARED)
            return len(_points(run)) == len(_points(right)) and _begins(run, right)

        if not run:
            raise Wrong(f"an undisturbed run failed: {place.error}")
        if not any(is_same(self._right[letter]) for letter in letters):
            raise Wrong(f"{run} has a wrong curve")

    def _check_beginning(self, run, letters):
        """A run that failed may have left its curve so far, and must then say that it is unfinished."""
        with suppress(FileNotFoundError):
            is_marked = support.document(run / "summary.json").get("unfinished")
            rights = [self._right[letter] for letter in letters]
            if not any(
                _begins(run, right) and (is_marked or len(_points(run)) == len(_points(right))) for right in rights
            ):
                raise Wrong(f"{run} has a wrong curve so far")


def _points(run):
    return np.array(
        [[row[name] for name in ("step", "kl", "proxy", "gold")] for row in support.rows(run / "curve.jsonl")]
    )


def _begins(run, right):
    return np.allclose(_points(run), _points(right)[: len(_points(run))], rtol=0, atol=1e-3)


def main():
    faults = ["kill", "edit", "damage", "wandb", "node"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--faults", nargs="+", choices=faults, default=faults)
    given, endings = parser.parse_args(), Counter()
    os.environ |= {"WANDB_MODE": "offline", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    with TemporaryDirectory() as name, serving() as forking:
        os.environ |= forking
        folder = Path(name).resolve()
        model = support.save_model(folder / "model", support.byte_level_tokenizer(), attention_bias=False)
        trials = Trials(folder, [*SETTINGS, f"model.path={model}", f"proxy.model.path={model}", *given.overrides])
        for number in range(given.trials):
            fault = given.faults[number % len(given.faults)]
            try:
                event, ending = trials.trial(number, fault)
            except Wrong as problem:
                event, ending = "", f"FAILURE: {problem}"
            endings[fault, ending.partition(":")[0]] += 1
            print(f"{number + 1} {fault}: {event}. It ended in {ending}", flush=True)
    for (fault, ending), count in sorted(endings.items()):
        print(f"{fault}: {count} ended in {ending}")
    sys.exit(any(ending == "FAILURE" for _, ending in endings))


if __name__ == "__main__":
    main()
