"""What the ranks in test_ranks.py run. A module of its own, since they import it by name."""

import os
import signal
import time

from overopt import ranks
from overopt.methods import sft
from overopt.models.policy import load_policy
from overopt.text.encoder import Encoded
from overopt.training.loop import Learner


def train(role, trainer, stages, log):
    """Under each ZeRO stage: batches that two ranks share evenly, unevenly and not at all."""
    results = {}
    for stage in stages:
        policy = load_policy(role, 1.0)
        groups = [{"params": list(policy.parameters()), "lr": 1e-3}]
        learner = Learner(policy, groups, 0.5, trainer.model_copy(update={"zero_stage": stage}))
        steps = []
        for lengths, lr_factor in [((1, 9), 1), ((9, 2, 8, 7, 1), 0.5), ((4,), 0.25)]:
            rows = [Encoded(list(range(n, 2 * n + 2)), [0, 0] + [1] * n, 0, 2, 2, 2 + n) for n in lengths]
            steps.append(learner.update(sft.OBJECTIVE, rows, lr_factor))
        held = sum(parameter.numel() for parameter in policy.parameters())
        with learner.engine.whole() as whole:
            weights = whole.model.get_output_embeddings().weight.detach().cpu().clone()
        results[stage] = steps, weights, held
    return results


def fail(how, log):
    log("pids", {"pids": ranks.gather(os.getpid())})
    ranks.gather(None)
    if ranks.index() == 0:
        time.sleep(600)
    elif how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        raise RuntimeError("the cause")
