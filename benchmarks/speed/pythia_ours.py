"""overopt's side of the pythia cases, through the code that a run uses."""

from dataclasses import replace
from functools import partial
from itertools import count

import hydra
import numpy as np
import pythia as w
import transformers
from laps import exact, sampled, serve

import overopt
from overopt import cli
from overopt.algorithms.grpo import Grpo
from overopt.algorithms.own import of_record, own_functions
from overopt.algorithms.ppo import Ppo
from overopt.algorithms.supervised import WeightedPair, bradley_terry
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
from overopt.training.learner import learner_for
from overopt.training.loader import Loader


def setting(*overrides):
    fixed = [f"model.path={w.SMALL}", f"proxy.model.path={w.REWARD}", "template=plain", "template@proxy.template=plain"]
    fixed += ["trainer=single", *(["trainer.precision=bf16", "trainer.micro_batch_tokens=16384"] if w.ON_GPU else [])]
    with hydra.initialize_config_dir(str(cli.CONF), version_base="1.3"):
        found = Inputs(cli.typed(hydra.compose("config", [*fixed, *overrides])), Run(w.FOLDER))
    found.policy.encoder.stop_ids = frozenset()  # every answer has all its tokens, as the peer's do
    return found, found.config, Loader(found.config.trainer)


def sampling(path, each, lap):
    found, config, loader = setting(f"model.path={path}")
    policy = loader.whole_policy(found.policy, 1.0)
    sampler = Generator(found.policy.encoder, w.NEW_TOKENS, config.trainer.sampling_batch_size)
    requests = [Request(ids, each, seed) for seed, ids in enumerate(w.prompt_ids(4, 128))]
    while True:
        answers = [answer for group in sampler.sample(policy, requests) for answer in group]
        lap(partial(w.likelihoods, path, [a.prompt_ids for a in answers], [a.answer_ids for a in answers]))


def scoring(lap):
    found, config, _ = setting()
    scorer = load_scorer(found.proxies[0], config.trainer)
    rows = [Encoded(p + a, [0] * len(p) + [1] * len(a), 0, len(p), len(p), len(p + a)) for p, a in w.answered()]
    while True:
        scores = scorer.score_encoded(rows)
        lap(partial(exact, mean=np.mean(scores), spread=np.std(scores)))


def best_of_n_sampler(lap):
    model = overopt.AutoModelForCausalLMWithValueHead.from_pretrained(w.SMALL, dtype=w.DTYPE).to(w.DEVICE)
    seen, queries = [], w.prompt_ids(4, 128)
    model.pretrained_model.generation_config.eos_token_id = None
    options = transformers.GenerationConfig(do_sample=True, top_k=0, pad_token_id=1)
    scores = lambda texts: seen.extend(map(w.spaces, texts)) or seen[-len(texts) :]  # noqa: E731
    sampler = overopt.BestOfNSampler(model, w.tokenizer(), scores, lambda: w.NEW_TOKENS, 32, generation_config=options)
    while True:
        sampler.generate(queries, device=w.DEVICE)
        lap(lambda: exact(answers=len(seen)) | sampled(words=seen))


def pairs_for(role, found):
    records = [Record("pair", question(row["prompt"]), (row["chosen"], row["rejected"])) for row in w.pairs()]
    pairs = encoded(records, role, found.limits, "pairs")[0]
    return pairs, sum(len(side.ids) for pair in pairs for side in pair)


def dpo(lap):
    found, config, loader = setting(
        "method=dpo", "method.batch_size=16", f"method.lr={w.RATE}", f"method.beta={w.BETA}"
    )
    pairs, tokens = pairs_for(found.policy, found)
    policy, _ = loader.policy_to_train(setting(f"model.path={w.MOVED}")[0].policy, 1.0, config.method.lora, 0)
    loss = of_record(own_functions(config.method)["loss"], config.method)
    training = DirectTraining(policy, loader.reference(found.policy, 1.0), pairs, loss, config.method, config.trainer)
    for step in count(1):
        lap(partial(exact, tokens=tokens, loss=training.step(step)["loss"]))
        training._comparisons.clear()  # or later steps would skip the reference, which the peer runs each time


def reward(lap):
    found, config, loader = setting(f"proxy.lr={w.RATE}")
    pairs, tokens = pairs_for(found.proxies[0], found)
    model = loader.reward_model_to_train(found.proxies[0], config.proxy.lora, 0)
    learner, objective = learner_for(model, config.proxy, config.trainer), bradley_terry(score_l2=0)
    pairs = [WeightedPair(sides, 1) for sides in pairs]
    while True:
        lap(partial(exact, tokens=tokens, loss=learner.update(objective, pairs)["loss"]))


def online(kind, prompts, overrides, lap):
    found, config, loader = setting(*overrides, f"method.lr={w.RATE}", "proxy.normalize=false")
    policy, _ = loader.policy_to_train(found.policy, 1.0, config.method.lora, 0)
    asked = zip(w.texts(prompts, 64, 64, 0), w.prompt_ids(prompts, 64), strict=True)
    queries = [Query(question(text), ids) for text, ids in asked]
    sampler = Generator(found.policy.encoder, w.NEW_TOKENS, config.trainer.sampling_batch_size)
    role = found.proxies[0]
    no_end = replace(role, template=role.template.model_copy(update={"scorer_end": ""}))
    spaces = FunctionScorer.of("proxy", lambda _, answers: map(w.spaces, answers))
    proxy = Ensemble([spaces if kind is Grpo else load_scorer(no_end, config.trainer)], config.proxy)
    reference = loader.reference(found.policy, 1.0)
    training = OnlineTraining(policy, reference, proxy, kind(config.method), sampler, queries, config.trainer)
    rewards = training.sample(policy, 1)[1]
    for step in count(1):
        done = training.step(step)
        lap(lambda done=done: exact(tokens=32 * done["length"]) | sampled(reward=rewards))


if __name__ == "__main__":
    serve(
        {
            "sampling": partial(sampling, w.SMALL, 32),
            "sampling_larger": partial(sampling, w.LARGER, 16),
            "scoring": scoring,
            "best_of_n_sampler": best_of_n_sampler,
            "dpo": dpo,
            "grpo": partial(online, Grpo, 4, ["method=grpo", "method.group_size=8", "method.batch_size=32"]),
            "ppo": partial(online, Ppo, 32, ["method.kl_coef=0.05"]),
            "reward": reward,
        }
    )
