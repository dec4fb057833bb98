"""What the ranks in test_ranks.py run. A module of its own, since they import it by name."""

import os
import signal
import time
from contextlib import suppress

import deepspeed
import psutil
import torch
import transformers

from overopt import ranks
from overopt.methods import sft
from overopt.models.policy import load_policy
from overopt.pipeline.store import Store
from overopt.text.encoder import Encoded
from overopt.training import zero
from overopt.training.loader import Loader
from overopt.training.loop import Learner


def train(role, trainer, stages, log):
    """Under each ZeRO stage: batches that two ranks share evenly, unevenly and not at all.

    In the last, one rank's rows have a prompt in common and the other's have none.
    """
    results = {}
    for stage in stages:
        policy = load_policy(role, 1.0)
        groups = [{"params": list(policy.parameters()), "lr": 1e-3}]
        learner = Learner(policy, groups, 0.5, trainer.model_copy(update={"zero_stage": stage}))
        steps = []
        for lengths, lr_factor in [((1, 9), 1), ((9, 2, 8, 7, 1), 0.5), ((4,), 0.25)]:
            rows = [Encoded(list(range(n, 2 * n + 2)), [0, 0] + [1] * n, 0, 2, 2, 2 + n) for n in lengths]
            steps.append(learner.update(sft.OBJECTIVE, rows, lr_factor))
        rows = [Encoded([first] * 4 + [n], [0] * 4 + [1], 0, 4, 4, 5) for n, first in enumerate((2, 2, 3, 4))]
        steps.append(learner.update(sft.OBJECTIVE, rows))
        held = sum(parameter.numel() for parameter in policy.parameters())
        with learner.engine.whole() as whole:
            weights = torch.nn.utils.parameters_to_vector(whole.parameters()).detach().cpu()
        results[stage] = steps, weights, held
    return results


def build(jobs, log):
    """Each job's builds. One with a `stop` gets SIGTERM at each of those logged rows, and is then repeated."""
    results = []
    for root, stages, trainer, stops in jobs:
        store = Store(root)
        pending, attempts = list(stops), 0

        def watch(section, row, pending=pending):
            if pending and (section, row["step"]) == pending[0]:
                pending.pop(0)
                os.kill(os.getpid(), signal.SIGTERM)

        while True:
            attempts += 1
            with suppress(KeyboardInterrupt), store.in_use():
                builds = store.build(stages, trainer, watch)
                break
            zero.release()
        results.append(({stage.name: made.folder for stage, made in zip(stages, builds, strict=True)}, attempts))
    return results


def memory_of_loading(role, trainer, log):
    """A rank's own memory, not counting mapped files, at its highest while a frozen model is partitioned."""
    process, seen, start = psutil.Process(), [], deepspeed.zero.Init.__init__

    def own():
        found = process.memory_info()
        return found.rss - found.shared

    def watched(self, *arguments, **named):
        start(self, *arguments, **named)
        seen.append(own())

    deepspeed.zero.Init.__init__ = watched
    transformers.GPTNeoXForCausalLM, transformers.AutoModelForCausalLM, role.encoder  # noqa: B018 (imports)
    before = own()
    reference = Loader(trainer).reference(role, 1.0)
    held = sum(parameter.ds_tensor.numel() for parameter in reference.parameters())
    return max(seen) - before, held, sum(parameter.ds_numel for parameter in reference.parameters())


def fail(how, log):
    log("pids", {"pids": ranks.gather(os.getpid())})
    ranks.gather(None)
    if ranks.index() == 0:
        time.sleep(600)
    elif how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        raise RuntimeError("the cause")
