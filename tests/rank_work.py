"""What the ranks in test_ranks.py run. A module of its own, since they import it by name."""

import os
import signal
import time
from contextlib import suppress

import deepspeed
import psutil
import pytest
import torch
import transformers

from overopt.algorithms.ppo import Ppo
from overopt.algorithms.supervised import FINE_TUNING
from overopt.base import ranks
from overopt.data.records import question
from overopt.experiment.online import OnlineTraining
from overopt.generation.generator import Generator, Request
from overopt.models.loading import device
from overopt.models.policy import load_policy
from overopt.scorers.ensemble import Ensemble
from overopt.scorers.function import FunctionScorer
from overopt.store.store import Store
from overopt.text.encoder import Encoded
from overopt.text.examples import Query
from overopt.training import zero
from overopt.training.learner import Learner
from overopt.training.loader import Loader


def train(role, trainer, stages, log, penalty=0):
    """Under each ZeRO stage: batches that two ranks share evenly, unevenly and not at all.

    In the last, one rank's rows have a prompt in common and the other's have none.
    """
    results = {}
    for stage in stages:
        policy = load_policy(role, 1.0)
        groups = [{"params": list(policy.parameters()), "lr": 1e-3}]
        learner = Learner(policy, groups, 0.5, trainer.model_copy(update={"zero_stage": stage}), penalty)
        steps = []
        for lengths, lr_factor in [((1, 9), 1), ((9, 2, 8, 7, 1), 0.5), ((4,), 0.25)]:
            rows = [Encoded(list(range(n, 2 * n + 2)), [0, 0] + [1] * n, 0, 2, 2, 2 + n) for n in lengths]
            steps.append(learner.update(FINE_TUNING, rows, lr_factor))
        rows = [Encoded([first] * 4 + [n], [0] * 4 + [1], 0, 4, 4, 5) for n, first in enumerate((2, 2, 3, 4))]
        steps.append(learner.update(FINE_TUNING, rows))
        held = sum(parameter.numel() for parameter in policy.parameters())
        with learner.engine.whole() as whole:
            weights = torch.nn.utils.parameters_to_vector(whole.parameters()).detach().cpu()
        results[stage] = steps, weights, held
    return results


def each(works, log):
    """Several tests' work in one launch."""
    return {name: work(log) for name, work in works.items()}


def add_up_in_bf16(trainer, folder, log):
    """Per ZeRO stage: the norm of a gradient of many small parts, and the weights after its step.

    That step starts from the saved state of an engine that sums in bf16, as the first release did.
    """

    def started(stage, **options):
        layer = torch.nn.Linear(9, 1, bias=False, dtype=torch.bfloat16, device=device())  # 9 needs padding
        torch.nn.init.ones_(layer.weight)
        chosen = trainer.model_copy(update={"zero_stage": stage, "precision": "bf16", "deepspeed": options})
        return zero.ZeroEngine(layer, [{"params": [layer.weight], "lr": 0.125}], 1.0, chosen), layer

    def step(engine, sizes):
        for size in sizes:
            engine.backward(engine.forward(torch.full((9,), size, dtype=torch.bfloat16, device=device())).float().sum())
        return engine.step(1)

    results = {}
    for stage in (1, 2):
        (earlier, _), (engine, layer) = started(stage, data_types={}), started(stage)
        step(earlier, [1])
        earlier._engine.save_checkpoint(str(folder / str(stage)), "zero", save_latest=False)
        engine.load(folder / str(stage))
        results[stage] = step(engine, [1] + [1 / 512] * 64), layer.weight.flatten().tolist()
    return results


def step_without_moving(role, config, log):
    """Per ZeRO stage: the diagnostics of a PPO step."""
    results = {}
    for stage in (1, 2, 3):
        trainer = config.trainer.model_copy(update={"zero_stage": stage})
        policy, _ = Loader(trainer).policy_to_train(role, 1.0, config.method.lora, 0)
        proxy = Ensemble([FunctionScorer.of("proxy", lambda _, answers: map(len, answers))], config.proxy)
        queries = [Query(question("a"), [2, 3]), Query(question("b"), list(range(2, 40)))]
        reference, generator = Loader(trainer).reference(role, 1.0), Generator(role.encoder, 12, 128)
        results[stage] = OnlineTraining(policy, reference, proxy, Ppo(config.method), generator, queries, trainer).step(
            1
        )
        zero.release()
    return results


def sample_unevenly(role, trainer, log):
    """From a partitioned model, with one rank whose share takes other passes than its peer's, and then none."""
    reference, generator = Loader(trainer).reference(role, 1.0), Generator(role.encoder, 6, 2)
    requests = [Request([2, 3, 4], 7, 0), Request([5], 1, 1)]
    found = [generator.sample(reference, asked) for asked in (requests, requests[:1])]
    zero.release()
    return [answer.answer_ids for groups in found for group in groups for answer in group]


def build(jobs, log):
    """Each job's builds. One with a `stop` gets SIGTERM at each of those logged rows, and is then repeated."""
    results = []
    for root, stages, trainer, stops in jobs:
        store = Store(root)
        pending, attempts = list(stops), 0

        def watch(section, row, pending=pending):
            if pending and (section, row.get("step")) == pending[0]:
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


def build_until(jobs, log):
    """Each job until SIGTERM at its stop."""
    for root, stages, trainer, (stop,) in jobs:
        store = Store(root)

        def watch(section, row, stop=stop):
            if (section, row.get("step")) == stop:
                os.kill(os.getpid(), signal.SIGTERM)

        with pytest.raises(KeyboardInterrupt), store.in_use():
            store.build(stages, trainer, watch)
        zero.release()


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
