"""How a side of a case reports to `run.py`, and what it says of its results so that the two can be compared."""

import ctypes
import gc
import json
import os
import resource
import sys
import time
from contextlib import suppress
from functools import partial

import numpy as np
import torch
import transformers


class Over(BaseException):
    """Ends a case. It is no `Exception`, which a trainer might catch."""


class Laps:
    """Call it after each unit of work. It reports the time, and waits until the other side has had its turn."""

    def __init__(self, report):
        self._report, self._started, self._is_first = report, time.perf_counter(), True

    def __call__(self, check, **facts):
        """`check` gives what the two sides must agree on. Only the first lap, which is the warm-up, is checked."""
        if on_gpu := torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self._started
        peak = (
            torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        )
        self._report({"seconds": seconds, "bytes": peak, "check": check() if self._is_first else None, **facts})
        if sys.stdin.readline() != "again\n":
            raise Over
        self._started, self._is_first = time.perf_counter(), False


def serve(cases, keeps_memory=()):
    """Runs the cases that are named on the standard input, one after another."""
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what libraries print stays out of the reports
    report = partial(_write, pipe)
    gc.freeze()  # or a collection within a lap would walk through all that the libraries have imported
    for name in map(str.strip, sys.stdin):
        _tune_allocator(name in keeps_memory)
        torch.manual_seed(0)
        with suppress(Over):
            cases[name](Laps(report))
        gc.collect()
        torch.cuda.empty_cache()
        report({})
    os._exit(0)


def _write(pipe, report):
    print(json.dumps(report), file=pipe, flush=True)


def _tune_allocator(keeps_memory):
    """overopt's settings. A peer with many large logits is faster if all freed memory is kept."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(-1, 1 << 30)
        libc.mallopt(-3, 32 << 20)
        libc.mallopt(-4, 0 if keeps_memory else 65536)
        if not keeps_memory:
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def exact(**values):
    return {name: [float(value), 0] for name, value in values.items()}


def sampled(**draws):
    """Two sides draw other answers, so their means need only agree within their errors."""
    return {name: [float(np.mean(own)), float(np.std(own) / np.sqrt(len(own)))] for name, own in draws.items()}


@torch.no_grad()
def plain_logprobs(path, dtype, prompts, answers):
    """Of each answer's tokens, by transformers' forward pass on one row at a time."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype).to(device)
    found = []
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = model(torch.tensor([prompt + answer], device=device), logits_to_keep=len(answer) + 1).logits[0, :-1]
        found.append(logits.float().log_softmax(-1)[range(len(answer)), answer].cpu().numpy())
    return found
