"""Each case beside its peers. Run with `make bench` on an idle machine; ARGS may name cases.

It prints a table and writes outputs/bench.json. A higher ratio is better.
"""

import argparse
import json
import math
import os
import select
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

import pythia
import torch
from products import Costs, best_rate
from tqdm import tqdm
from workload import GROUP, SIZES, Work

HERE = Path(__file__).parent
OLD_TRL, OLD_PACKAGES = "TRL 0.24", ["trl==0.24.0", "transformers==4.57.6", "peft==0.17.1"]


class Case(NamedTuple):
    name: str
    laps: int  # timed ones, after a warm-up, on the CPU
    products: Callable  # from `Costs` and the lengths to the operations that are needed
    each: int  # answers to a prompt
    cpu: dict  # from the peers, of which the fastest counts, to the target
    gpu: dict


class Guard(NamedTuple):
    name: str
    peer: str
    target: float
    laps: int


SAMPLERS = {("generate", "generate_batch"): 2}, {("generate",): 4, ("generate_batch",): 1.2}
TRAINERS = {("TRL",): 2}, {("TRL", "TRL with generate_batch"): 2.5}
SORTED = {("a sorted, padded batch",): 1.5}
CASES = {
    "sampling_1": Case("Sampling, one answer per prompt", 1, Costs.forward, 1, *SAMPLERS),
    "sampling_8": Case("Sampling, eight answers per prompt", 1, Costs.forward, GROUP, *SAMPLERS),
    "grpo": Case("A GRPO step", 1, Costs.grpo, GROUP, *TRAINERS),
    "dpo": Case("A DPO step", 1, Costs.dpo, 2, {("TRL",): 1.5}, {("TRL",): 1.5}),
    "scoring": Case("Scoring, eight answers per prompt", 3, Costs.scoring, GROUP, SORTED, SORTED),
    "update": Case("The update alone", 1, Costs.update, GROUP, {(): 0.85}, {(): 0.45}),
}
GUARDS = {
    "pythia_sampling": Guard("Sampling 128 answers", "transformers", 4, 5),
    "pythia_sampling_larger": Guard("Sampling 64 answers, the larger model", "transformers", 3, 3),
    "pythia_scoring": Guard("Scoring 32 answers per prompt", "transformers", 4, 9),
    "pythia_best_of_n_sampler": Guard("BestOfNSampler", OLD_TRL, 4, 3),
    "pythia_dpo": Guard("A DPO step", "TRL", 5, 5),
    "pythia_grpo": Guard("A GRPO step", "TRL", 5, 5),
    "pythia_ppo": Guard("A PPO step", OLD_TRL, 3, 5),
    "pythia_reward": Guard("A reward training step", "TRL", 1.5, 9),
}
SETS = {"real": CASES, "pythia": GUARDS}


class Failed(Exception):
    pass


class Side:
    """A process that runs one case after another, so that it imports its libraries once."""

    def __init__(self, command, environment, deadline):
        self._log, self._deadline = TemporaryFile("a+"), deadline  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = subprocess.Popen(command, env=environment, text=True, **pipes)

    def ask(self, order):
        """A case's name for its first lap, `again` for another, or `end`."""
        process = self._process
        if process.poll() is None:
            print(order, file=process.stdin, flush=True)
        left = self._deadline and max(0, self._deadline - time.monotonic())
        is_in_time = select.select([process.stdout], [], [], left)[0]
        if is_in_time and (line := process.stdout.readline()):
            return json.loads(line)
        self._log.seek(0)
        problem = self._log.read()[-3000:] if is_in_time else "The time ran out."
        self.close()
        raise Failed(problem)

    @property
    def is_closed(self):
        return self._log.closed

    def close(self):
        if not self.is_closed:
            self._process.kill()
            self._process.communicate()
            self._log.close()


class Bench:
    """`beside` is another checkout's src, which then takes the place of every peer."""

    def __init__(self, work, laps=None, beside=None, deadline=None, environment=os.environ):
        self.work, self.failures = work, []
        self._laps, self._beside, self._deadline = laps, beside, deadline
        self._rows, self._sides, self._rate = [], {}, 0
        first_card = environment.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        self.first_card = {"CUDA_VISIBLE_DEVICES": first_card if work.on_gpu else ""}
        self._environment = {**environment, **self.first_card, "BENCH_FOLDER": str(work.folder)}
        # A CPU's speed drifts, so the sides take turns on it. On a GPU each needs all the memory to itself.
        self._takes_turns = work.name == "cpu"

    def side(self, script, number=0, python=sys.executable, src=None):
        key = script, number, src
        if key not in self._sides or self._sides[key].is_closed:
            environment = self._environment | ({"PYTHONPATH": str(src)} if src else {})
            command = [python, HERE / script, self.work.name, self.work.folder]
            self._sides[key] = Side(command, environment, self._deadline)
        return self._sides[key]

    def start(self):
        """Lets both sides import their libraries while the caller does other work."""
        for script in ("ours.py", "peers.py"):
            self.side(script)

    def close(self):
        for side in self._sides.values():
            side.close()

    def measure(self, key):
        """A failure is noted, and leaves out only the rows that depend on it."""
        if self._deadline and time.monotonic() > self._deadline:
            self.failures.append(f"{key}: The time ran out.")
            return
        try:
            self._rows += self._case(key) if key in CASES else self._guard(key)
        except Failed as problem:
            self.failures.append(f"{key}: {problem}")
        self._rate = max(self._rate, best_rate(self.work.size.matrix, self.work.device, self.work.dtype))
        torch.cuda.empty_cache()

    def rows(self):
        """With their limits, at the best rate that was seen after any case."""
        found = []
        for row in self._rows:
            limit = row["operations"] and row["operations"] / self._rate
            peer = row["peer"] or limit
            ratios = {"ratio": peer / row["ours"], "limit": limit, "limit_ratio": limit and peer / limit}
            found.append(row | {"peer": peer, **ratios, "rate": self._rate})
        return found

    def _case(self, key):
        case, work = CASES[key], self.work
        work.write_models()
        sides = {"overopt": (lambda: self.side("ours.py"), key)}
        if self._beside:
            targets = {(str(self._beside),): 1}
            sides[str(self._beside)] = lambda: self.side("ours.py", src=self._beside), key
        else:
            targets = case.cpu if work.name == "cpu" else case.gpu
            for number, peer in enumerate(peer for peers in targets for peer in peers):
                sides[peer] = lambda own=number * self._takes_turns: self.side("peers.py", own), f"{key} by {peer}"
        reports = self._race(key, sides, 3 if work.on_gpu else case.laps)
        operations = case.products(Costs.of(work.policy), work.groups(case.each))
        return [
            _row(case.name, work.size.model, reports, peers, target, operations)
            for peers, target in targets.items()
            if not peers or reports.keys() & peers
        ]

    def _guard(self, key):
        """In fresh processes, since a row compares their peak memory."""
        guard, order = GUARDS[key], key.removeprefix("pythia_")
        self.close()
        model, operations = pythia.prepare(self.work.folder, order, self.work.on_gpu)
        sides = {"overopt": (lambda: self.side("pythia_ours.py"), order)}
        if self._beside:
            peer, targets = str(self._beside), (1, 1)
            sides[peer] = lambda: self.side("pythia_ours.py", src=self._beside), order
        else:
            peer, targets = guard.peer, (guard.target, 2)
            python = _python_with_old_trl() if peer == OLD_TRL else sys.executable
            sides[peer] = lambda: self.side("pythia_peers.py", python=python), order
        reports = self._race(key, sides, guard.laps)
        self.close()
        if peer not in reports:
            return []
        rows = [_row(guard.name, model, reports, [peer], targets[0], operations)]
        if order == "dpo":
            ours, theirs = (reports[name][-1]["bytes"] / 1e9 for name in sides)
            memory = {"name": "Peak memory of a DPO step", "unit": "GB", "ours": ours, "peer": theirs}
            rows.append(rows[0] | memory | {"target": targets[1], "operations": None, "laps": None})
        return rows

    def _race(self, key, sides, laps):
        """The reports of each side that finished and agrees with ours, the warm-up first."""
        for start, _ in sides.values():
            start()  # they import at the same time
        reports = {name: [] for name in sides}
        orders = list(enumerate([None, *["again"] * (self._laps or laps), "end"]))
        turns = [(name, *order) for name in sides for order in orders]
        for name, _, order in sorted(turns, key=lambda turn: turn[1]) if self._takes_turns else turns:
            start, first = sides[name]
            try:
                if name in reports and (report := start().ask(order or first)):
                    reports[name].append(report)
            except Failed as problem:
                if name == "overopt":
                    self.close()
                    raise
                self.failures.append(f"{key}, {name}: {problem}")
                del reports[name]
        for name in list(reports)[1:]:
            ours, theirs = reports["overopt"][0]["check"], reports[name][0]["check"]
            if found := disagreements(ours, theirs, 0.05 if self.work.on_gpu else 0.002):
                self.failures.append(f"{key}: overopt and {name} disagree on {found}")
                del reports[name]
        return reports


def disagreements(ours, theirs, rounding):
    error, _ = ours.get("logprob_error", (0, 0))  # in nats per token, against a plain pass and not the other side
    found = [] if error <= rounding else [f"the log-probabilities, by {error:.2g}"]
    for name in sorted(ours.keys() - {"logprob_error"}):
        (value, error), (other, other_error) = ours[name], theirs[name]
        allowed = 4 * math.hypot(error, error if other_error is None else other_error)
        if not abs(value - other) <= allowed + (0 if name == "tokens" else rounding * abs(other)):
            found.append(f"{name}: {value:.6g} and {other:.6g}")
    return "; ".join(found)


def _row(name, model, reports, peers, target, operations):
    laps = {side: [lap["seconds"] for lap in reports[side][1:]] for side in ("overopt", *peers) if side in reports}
    seconds = {side: median(own) for side, own in laps.items()}
    ours, fastest = seconds.pop("overopt"), min(seconds, key=seconds.get, default=None)
    against = fastest or "its products at the matmul rate"
    if against.startswith("TRL") and against != OLD_TRL:
        against = against.replace("TRL", f"TRL {version('trl').removesuffix('.0')}")
    return {
        "name": name,
        "model": model,
        "against": against,
        "unit": "s",
        "ours": ours,
        "peer": seconds.get(fastest),
        "target": target,
        "operations": operations,
        "laps": laps,
        "settings": {side: reports[side][0].get("settings") for side in laps},
    }


def _python_with_old_trl():
    """An environment of the peer's own, which finds in ours what it doesn't bring: the same torch above all."""
    folder = Path(sys.prefix, "peers", OLD_TRL.replace(" ", "-"))
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        (next(folder.glob("lib/*/site-packages")) / "ours.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([folder / "bin/pip", "install", "--quiet", "--no-warn-conflicts", *OLD_PACKAGES], check=True)
        (folder / "installed").touch()
    return folder / "bin/python"


def table(rows):
    lines = ["| Case | Model | Beside | overopt | Peer | Ratio | Target | Limit |", "| --- " * 8 + "|"]
    for row in rows:
        shown = "{:.0%}".format if row["target"] < 1 else "{:,.2f}×".format
        times = [f"{row[side]:.3g} {row['unit']}" for side in ("ours", "peer")]
        target = (shown(row["target"]) if row["target"] < 1 else f"{row['target']}×") + (
            ", missed" if row["ratio"] < row["target"] else ""
        )
        limit = f"{row['limit']:.3g} s, {shown(row['limit_ratio'])}" if row["limit"] else ""
        cells = [row["name"], row["model"], row["against"], *times, shown(row["ratio"]), target, limit]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join([*SETS, *CASES, *GUARDS])}; by default all")
    parser.add_argument("--size", choices=SIZES, default="gpu" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--laps", type=int, help="timed laps of each case, in place of its own number")
    parser.add_argument("--beside", type=Path, metavar="SRC", help="another checkout's src, in place of the peers")
    given = parser.parse_args()
    names = given.cases or (["real"] if given.size == "tiny" else SETS)
    keys = [key for name in names for key in SETS.get(name, [name])]
    if unknown := [key for key in keys if key not in CASES | GUARDS]:
        parser.error(f"there is no case {unknown[0]}. --help lists them")
    if given.beside and not (given.beside / "overopt").is_dir():
        parser.error(f"{given.beside} has no folder overopt. Name a checkout's src")
    if given.laps is not None and given.laps < 1:
        parser.error("--laps must be at least 1")
    output = Path("outputs", "bench-beside.json" if given.beside else "bench.json")
    output.parent.mkdir(exist_ok=True)
    with TemporaryDirectory() as folder, closing(Bench(Work(given.size, folder), given.laps, given.beside)) as bench:
        for key in tqdm(keys):
            bench.measure(key)
            output.write_text(json.dumps(bench.rows(), indent=2) + "\n")
    print(table(bench.rows()))
    sys.exit("\n\n".join(bench.failures) or 0)


if __name__ == "__main__":
    main()
