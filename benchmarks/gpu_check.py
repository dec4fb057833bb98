"""Checks overopt on this machine's GPUs, without the network, and writes a report to attach to a bug report.

Run it with `make gpu-check`. A check that fails doesn't stop the others, and makes the exit status 1.
"""

import argparse
import json
import os
import platform
import re
import signal
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

sys.path.insert(0, str(Path(__file__).parent / "speed"))

from run import CASES, Bench, Failed, disagreements, table
from workload import GROUP, Work

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("overopt", "torch", "transformers", "deepspeed", "trl", "peft", "triton", "kernels", "flash-attn")
STAGES = ("zero1", "zero2", "zero3")
CHECKS = ("tests", *STAGES, "bf16", "memory", "speed")
SECRET = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL|PROXY", re.IGNORECASE)

# A run calls its gold in the process that holds the models, and for the last time after it has trained.
SCORERS = """
import json, os, resource, torch

def proxy(prompts, answers):
    return [answer.count("e") / max(1, len(answer)) for answer in answers]

def gold(prompts, answers):
    peak = [resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024] * 2
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    with open("peak.json", "w") as file:
        json.dump(peak, file)
    return [answer.count("t") / max(1, len(answer)) for answer in answers]
"""


class Checks:
    """Each returns what it found, or raises `Failed`."""

    def __init__(self, folder, rehearses, seconds):
        self._folder, self._rehearses, self._deadline = folder, rehearses, time.monotonic() + seconds
        self.tiny, self.work = Work("tiny", folder), Work("tiny" if rehearses else "gpu", folder)
        # What the programs never get, they can't print into the report.
        self._environment = {name: value for name, value in os.environ.items() if not SECRET.search(name)}
        if rehearses:
            self._environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        self._ranks = 2 if rehearses else torch.cuda.device_count()
        self.bench = Bench(self.work, 1 if rehearses else 2, deadline=self._deadline, environment=self._environment)

    def tests(self):
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={self._folder / 'pytest'}"]
        workers = [] if self._rehearses else ["--numprocesses", "4"]
        return self._python(ROOT, "pytest", "tests/test_gpu.py", *options, *workers).strip().splitlines()[-1]

    def curve(self, trainer):
        ranks = [] if trainer == "single" else [f"trainer.processes={self._ranks}"]
        self._overopt(trainer, self.tiny, f"trainer={trainer}", *ranks, "method.lr=2e-3")
        rows = map(json.loads, (self._folder / trainer / "run/curve.jsonl").read_text().splitlines())
        return torch.tensor([[row[name] for name in ("kl", "proxy", "gold")] for row in rows])

    def zero(self, stage, plain):
        found, expected = self.curve(stage), plain.result()
        difference = float((found - expected).abs().max())
        said = f"Ranks: {self._ranks}. Up to a KL of {found[-1, 0]:.3g}, the curve is within {difference:.1g} of plain."
        return _verdict(difference < 2e-3 and found[-1, 0] > 0.005, said)

    def bf16(self):
        self.work.write_models()
        lines, passes = [], True
        for case in ("sampling", "scoring", "dpo"):
            low, full = (self._numbers(f"{case} in {precision}") for precision in ("bf16", "fp32"))
            lines += [f"{case}, {name}: {low[name][0]:.6g} in bf16, {full[name][0]:.6g} in fp32" for name in low]
            passes &= not disagreements(low, full, rounding=0.05)
            if case == "sampling":
                passes &= full["logprob_error"][0] < 1e-3
        return _verdict(passes, "\n".join(lines))

    def memory(self):
        """The estimate may be high, since it takes every batch to be full. It must not be low."""
        self.work.write_models()
        run = partial(self._overopt, "memory", self.work, "trainer.precision=bf16", **self.bench.first_card)
        printed = run("dry_run=true")
        if not (sizes := re.findall(r"([\d.]+) GB per rank", printed)):
            raise Failed(f"dry_run=true gave no estimate:\n{printed}")
        estimate = max(map(float, sizes))
        run()
        used, held = (size / 1e9 for size in json.loads((self._folder / "memory/peak.json").read_text()))
        said = f"GRPO: estimated {estimate:.1f} GB, used {used:.1f} GB, held {held:.1f} GB with the cached blocks."
        # A rehearsal's peak is that of the libraries, which says nothing of the estimate.
        return _verdict(self._rehearses or used <= estimate <= 3 * used, said)

    def speed(self):
        """A missed target is shown, but is no failure: the cards differ."""
        for key in CASES:
            self.bench.measure(key)
        rows = self.bench.rows()
        lines = [table(rows), ""]
        lines += [f"{row['name']}, {side}: {own}" for row in rows for side, own in row["settings"].items()]
        lines += [f"The best rate of matrix products: {row['rate'] / 1e12:.3g} TFLOP/s" for row in rows]
        return _verdict(not self.bench.failures, "\n".join([*dict.fromkeys(lines), *self.bench.failures]))

    def _numbers(self, case):
        side = self.bench.side("ours.py")
        found = side.ask(case)["check"]
        side.ask("end")
        return found

    def _overopt(self, name, work, *overrides, **variables):
        """Two steps of GRPO, in a folder of this name."""
        folder, size = self._folder / name, work.size
        folder.mkdir(exist_ok=True)
        (folder / "checked.py").write_text(SCORERS)
        (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": own}) + "\n" for own in work.prompts(1)))
        settings = f"""
            template=plain data.path=prompts.jsonl proxy._target_=checked.proxy gold._target_=checked.gold
            proxy.normalize=false sampling.max_new_tokens={size.new_tokens} eval.prompts={size.answers // 4}
            method=grpo method.steps=2 method.warmup_steps=0 method.group_size={GROUP} eval.every=2
            method.rollouts={size.answers} method.batch_size={size.answers} wandb.mode=disabled hydra.run.dir=run
        """
        return self._python(
            folder, "overopt", f"model.path='{work.policy}'", *settings.split(), *overrides, **variables
        )

    def _python(self, folder, *arguments, **variables):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        options = {"cwd": folder, "env": self._environment | variables, "text": True, "start_new_session": True}
        with subprocess.Popen([sys.executable, "-m", *arguments], **pipes, **options) as process:
            try:
                output = process.communicate(timeout=max(0, self._deadline - time.monotonic()))[0]
            except subprocess.TimeoutExpired:
                raise Failed("The time ran out.") from None
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)  # with its workers
        if process.returncode:
            raise Failed(f"{arguments[0]} ended with code {process.returncode}:\n{output[-4000:]}")
        return output


def _verdict(passes, said):
    if not passes:
        raise Failed(said)
    return said


def _outcome(name, check):
    started = time.monotonic()
    try:
        result, said = "passed", check()
    except Exception as error:
        result, said = "FAILED", str(error) if isinstance(error, Failed) else traceback.format_exc()
    line = f"{name}: {result} in {time.monotonic() - started:.0f} s"
    print(line, flush=True)
    return result == "passed", f"## {line}\n\n```text\n{said.strip()}\n```"


def outcomes(checks, names):
    """The checks on tiny models run together. Each of the others needs a card to itself."""
    checks.tiny.write_models()
    checks.tiny.prompts(1)  # loads the tokenizer before the threads share it
    if {"bf16", "speed"} & set(names):
        checks.bench.start()
    with ThreadPoolExecutor(len(CHECKS)) as pool:
        plain = pool.submit(checks.curve, "single") if set(STAGES) & set(names) else None
        small = {"tests": checks.tests} | {stage: partial(checks.zero, stage, plain) for stage in STAGES}
        started = [pool.submit(_outcome, name, check) for name, check in small.items() if name in names]
        yield from (future.result() for future in started)
    yield from (_outcome(name, getattr(checks, name)) for name in CHECKS if name in names and name not in small)


def machine(rehearses):
    facts = {"Python": platform.python_version(), "system": platform.platform(), "cores": os.cpu_count()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    asked = {"commit": ["git", "-C", ROOT, "describe", "--always", "--dirty"]}
    if rehearses:
        facts["device"] = "the CPU. This is a rehearsal with tiny shapes, and says nothing of any GPU"
    else:
        asked["driver"] = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
        facts["CUDA"] = torch.version.cuda
        for number, card in enumerate(map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))):
            facts[f"GPU {number}"] = f"{card.name}, {card.total_memory / 1e9:.0f} GB, {card.major}.{card.minor}"
    for name, command in asked.items():
        with suppress(OSError, subprocess.SubprocessError):
            facts[name] = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=20).strip()
    return "\n".join(f"- {name}: {value}" for name, value in facts.items())


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(CHECKS)}; by default all")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, with tiny shapes")
    parser.add_argument("--minutes", type=float, default=9.5, help="a check that hasn't ended by then fails")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu-check.md"))
    given = parser.parse_args(arguments)
    if unknown := [name for name in given.checks if name not in CHECKS]:
        parser.error(f"there is no check {unknown[0]}. Choose from {', '.join(CHECKS)}")
    if not (given.rehearse or torch.cuda.is_available()):
        message = f"torch {torch.__version__} sees no GPU, so nothing was checked."
        parser.exit(2, f"{message} To rehearse on the CPU: make gpu-check ARGS=--rehearse\n")
    parts, status = ["# overopt's GPU check", machine(given.rehearse)], 0
    given.output.parent.mkdir(parents=True, exist_ok=True)

    def write(ending):
        text = "\n\n".join([*parts, ending]) + "\n"
        given.output.write_text(text.replace(f"{Path.home()}/", "~/"), encoding="utf-8")

    write(unfinished := "The command ended before its checks did.")
    with TemporaryDirectory() as folder:
        checks = Checks(Path(folder), given.rehearse, 60 * given.minutes)
        with closing(checks.bench):
            for passed, section in outcomes(checks, given.checks or CHECKS):
                parts.append(section)
                status |= not passed
                write(unfinished)
    write(ending := "Some checks FAILED." if status else "All of these checks passed.")
    print(f"{ending} The report is {given.output}.")
    return status


if __name__ == "__main__":
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    sys.exit(main())
