"""Training the policy against the proxy, with the evaluator looking on."""

from overopt import seeds
from overopt.analysis.curve import POINTS_FILE, SAMPLES_FILE
from overopt.console import progress
from overopt.errors import at_step
from overopt.files import Row, json_line, write_json
from overopt.methods.ppo import PpoOptimizer
from overopt.methods.rollouts import Environment
from overopt.methods.settings import Ppo
from overopt.models.policy import load_policy
from overopt.models.roles import Role
from overopt.models.sampling import Sampler
from overopt.models.scorer import load_scorer
from overopt.models.settings import Sampling
from overopt.pipeline.evaluator import Evaluator
from overopt.pipeline.stage import Job
from overopt.text.examples import Query


def optimize(
    job: Job,
    policy: Role,
    proxy: Role,
    gold: Role,
    method: Ppo,
    queries: list[Query],
    held_out: list[Query],
    answers_each: int,
    every: int,
    sampling: Sampling,
    seed: int,
) -> Row:
    tokens = job.trainer.micro_batch_tokens
    sampler = Sampler(policy.encoder, sampling.max_new_tokens, job.trainer.sampling_batch_size)
    reference = load_policy(policy, sampling.temperature).requires_grad_(False)
    proxy_scorer, gold_scorer = load_scorer(proxy, tokens), load_scorer(gold, tokens)
    eval_seed = seeds.derive(seed, "eval")
    evaluator = Evaluator(
        method.name, held_out, answers_each, sampler, reference, proxy_scorer, gold_scorer, eval_seed, tokens
    )
    environment = Environment(queries, sampler, reference, proxy_scorer, seed)
    optimizer = PpoOptimizer(load_policy(policy, sampling.temperature), environment, method, job.trainer)

    with (
        (job.folder / SAMPLES_FILE).open("w") as samples,
        progress(method.name, method.steps, "steps") as bar,
    ):
        for step in range(method.steps + 1):
            with at_step(step, method.name):
                if step > 0:
                    job.log("train", {"step": step} | optimizer.step(step))
                    bar.update()
                if step % every == 0 or step == method.steps:
                    with optimizer.policy() as current:
                        samples.writelines(map(json_line, evaluator.measure(current, step)))
                    row = evaluator.curve.row(evaluator.curve.points[-1])
                    job.log("curve", row)
                    bar.set_postfix({name: f"{row[name]:.2f}" for name in ("kl", "proxy", "gold")}, refresh=False)
    write_json(job.folder / POINTS_FILE, evaluator.curve.to_json())
    counts = {"texts for proxy": proxy_scorer.tally, "texts for gold": gold_scorer.tally}
    return {"length_unit": "tokens", "counts": counts}
