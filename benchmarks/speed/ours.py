"""overopt's side of each case, through the code that a run uses."""

import sys
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from itertools import count

import hydra
import numpy as np
import torch
import workload as w
from laps import exact, plain_logprobs, sampled, serve

from overopt import cli
from overopt.algorithms.grpo import Grpo
from overopt.algorithms.own import of_record, own_functions
from overopt.config import Run
from overopt.data.records import Record, question
from overopt.experiment.direct import DirectTraining
from overopt.experiment.online import OnlineTraining
from overopt.generation.generator import Generator, Request
from overopt.scorers.ensemble import Ensemble
from overopt.scorers.function import FunctionScorer
from overopt.stages.answers import load_scorer
from overopt.stages.inputs import Inputs
from overopt.stages.supervised import encoded
from overopt.text.encoder import Encoded
from overopt.text.examples import Query
from overopt.training.loader import Loader


@dataclass(frozen=True)
class Planned(Generator):
    """Its answers end at the planned lengths, and nowhere else."""

    lengths: dict = field(default_factory=dict)

    def _rows(self, place, request):
        rows = super()._rows(place, request)
        for row, length in zip(rows, self.lengths[tuple(request.prompt_ids)], strict=True):
            row.limit = length
        return rows


def default_trainer(work, found, *, samples=False, trains=False):
    """What a run on this device would choose. Work that neither samples nor trains is scoring."""
    if not find_spec("overopt.runs.batch_sizes"):  # --beside may name a checkout whose sizes are fixed
        return found.config.trainer
    from overopt.runs import batch_sizes

    model, frozen = (found.policy, [found.policy] * trains) if samples or trains else (None, found.proxies)
    length = max(map(len, work.lengths(1))) + work.size.new_tokens
    return batch_sizes.default_trainer(
        found.config.trainer, model, frozen, length=length, samples=samples, trains=trains
    )


def setting(work, *overrides, **does):
    fixed = [f"model.path={work.policy}", f"proxy.model.path={work.reward}", "proxy.normalize=false"]
    fixed += ["template=plain", "template@proxy.template=plain", f"sampling.max_new_tokens={work.size.new_tokens}"]
    fixed += ["trainer.precision=bf16"] if work.on_gpu else []
    with hydra.initialize_config_dir(str(cli.CONF), version_base="1.3"):
        found = Inputs(cli.typed(hydra.compose("config", [*fixed, *overrides])), Run(work.folder))
    return found, default_trainer(work, found, **does)


def described(trainer):
    return f"{trainer.micro_batch_tokens} tokens a pass, {trainer.sampling_batch_size} answers at a time"


def generator(work, found, trainer, each):
    found.policy.encoder.stop_ids = frozenset()
    return Planned(found.policy.encoder, work.size.new_tokens, trainer.sampling_batch_size, lengths=work.lengths(each))


def sampling(work, each, lap, *overrides):
    found, trainer = setting(work, *overrides, samples=True)
    policy, sampler = Loader(trainer).whole_policy(found.policy, 1.0), generator(work, found, trainer, each)
    requests = [Request(list(ids), each, seed) for seed, ids in enumerate(sampler.lengths)]
    while True:
        answers = [answer for group in sampler.sample(policy, requests) for answer in group]
        lap(partial(_check_answers, work, each, answers), settings=described(trainer))


def _check_answers(work, each, answers):
    """The error is that of the generator's own log-probabilities, against a plain pass in fp32."""
    prompts, ids = [answer.prompt_ids for answer in answers], [answer.answer_ids for answer in answers]
    some = slice(None, None, len(answers) // 8)
    plain = np.concatenate(plain_logprobs(work.policy, torch.float32, prompts[some], ids[some]))
    error = np.abs(plain - np.concatenate([answer.logprobs for answer in answers[some]])).mean()
    return work.check_answers(each, prompts, ids) | exact(logprob_error=error)


def scoring(work, lap, *overrides):
    found, trainer = setting(work, *overrides)
    scorer = load_scorer(found.proxies[0], trainer)
    rows = [Encoded(p + a, [0] * len(p) + [1] * len(a), 0, len(p), len(p), len(p + a)) for p, a in work.answered()]
    while True:
        lap(partial(w.check_scores, scorer.score_encoded(rows)), settings=described(trainer))


def dpo(work, lap, *overrides, most=None):
    records = [Record("pair", question(row["prompt"]), (row["chosen"], row["rejected"])) for row in work.pairs()[:most]]
    sizes = [f"method.batch_size={len(records)}", f"method.lr={w.RATE}", f"method.beta={w.BETA}"]
    found, trainer = setting(work, "method=dpo", *sizes, *overrides, trains=True)
    method, loader = found.config.method, Loader(trainer)
    pairs = encoded(records, found.policy, found.limits, "pairs")[0]
    tokens = sum(len(side.ids) for pair in pairs for side in pair)
    policy, _ = loader.policy_to_train(found.policy, 1.0, method.lora, 0)
    w.moved(policy.model)
    loss = of_record(own_functions(method)["loss"], method)
    training = DirectTraining(policy, loader.reference(found.policy, 1.0), pairs, loss, method, trainer)
    for step in count(1):
        done = training.step(step)
        lap(partial(exact, tokens=tokens, loss=done["loss"], grad_norm=done["grad_norm"]), settings=described(trainer))
        training._comparisons.clear()  # or later steps would skip the reference, which the peer runs each time


def grpo(work, lap, samples=True):
    answers, seen = work.size.answers, []
    sizes = [f"method.rollouts={answers}", f"method.batch_size={answers}", f"method.group_size={w.GROUP}"]
    found, trainer = setting(work, "method=grpo", f"method.lr={w.RATE}", *sizes, samples=True, trains=True)
    config, loader = found.config, Loader(trainer)

    def rewards(_, texts):
        seen.extend(scores := list(map(w.reward, texts)))
        return scores

    policy, _ = loader.policy_to_train(found.policy, 1.0, config.method.lora, 0)
    proxy = Ensemble([FunctionScorer.of("proxy", rewards)], config.proxy)
    queries = [Query(question(text), work.ids(text)) for text in work.prompts(w.GROUP)]
    reference, sampler = loader.reference(found.policy, 1.0), generator(work, found, trainer, w.GROUP)
    training = OnlineTraining(policy, reference, proxy, Grpo(config.method), sampler, queries, trainer)
    if not samples:
        training.prepare()
        with training.policy() as whole:
            drawn = training.sample(whole, 1)
        training.sample = lambda *_: drawn
    for step in count(1):
        tokens = round(answers * training.step(step)["length"])
        assert tokens == sum(map(sum, sampler.lengths.values())), "the answers have other lengths"
        lap(lambda tokens=tokens: exact(tokens=tokens) | sampled(reward=seen), settings=described(trainer))


def cases(work):
    found = {
        "sampling_1": partial(sampling, work, 1),
        "sampling_8": partial(sampling, work, w.GROUP),
        "grpo": partial(grpo, work),
        "dpo": partial(dpo, work),
        "scoring": partial(scoring, work),
        "update": partial(grpo, work, samples=False),
    }
    for precision in ("fp32", "bf16"):  # for gpu_check.py, which compares the two
        override = f"trainer.precision={precision}"
        found[f"sampling in {precision}"] = lambda lap, own=override: sampling(work, w.GROUP, lap, own)
        found[f"scoring in {precision}"] = lambda lap, own=override: scoring(work, lap, own)
        found[f"dpo in {precision}"] = lambda lap, own=override: dpo(work, lap, own, most=8)
    return found


if __name__ == "__main__":
    serve(cases(w.Work(*sys.argv[1:])))
