"""Measuring a policy: KL, proxy and gold from the same answers, drawn with random numbers of their own."""

import numpy as np

from overopt.algorithms.rollouts import Environment
from overopt.analysis.answer_facts import answer_facts
from overopt.analysis.curve import Curve, Point
from overopt.base import seeds
from overopt.base.errors import NotFinite
from overopt.base.files import Row, append_jsonl
from overopt.base.settings import Settings
from overopt.base.timing import timed
from overopt.data.records import prompt_fields
from overopt.generation.generator import Generator
from overopt.models.policy import Policy, kl_and_log_ratio
from overopt.models.settings import Sampling
from overopt.reporting.measured import SAMPLES_FILE, log_points, write_points
from overopt.scorers.function import ScorerRole
from overopt.stages.answers import request
from overopt.store.stage import INITIAL_ANSWERS, Job
from overopt.text.examples import Query
from overopt.text.fitting import Tally
from overopt.training.loader import Loader


class Evaluator:
    """It writes the curve and its answers into the job's folder, and goes on from the job's saved state."""

    curve: Curve

    def __init__(
        self,
        job: Job,
        method: str,
        sampler: Generator,
        reference: Policy,
        proxy: Environment | float,
        gold: ScorerRole | None,
        queries: list[Query],
        protocol: "Protocol",
    ) -> None:
        """`proxy` holds the reward models, or is the β of an implicit reward."""
        self._job, self._method, self._sampler, self._reference, self._proxy = job, method, sampler, reference, proxy
        self._gold = Loader(job.trainer).scorer(gold) if gold else None
        self._each, seed = protocol.answers_each, seeds.derive(protocol.seed, "eval")
        self._requests = [request(query, self._each, seed) for query in queries]
        self._prompts = [query.prompt for query in queries for _ in range(self._each)]
        members = proxy.members if isinstance(proxy, Environment) else []
        self._scorers = [*(("proxy", member) for member in members), *([("gold", self._gold)] if self._gold else [])]
        if saved := job.resume.facts:
            self.curve = Curve.from_json(saved["curve"])
            for (_, scorer), tally in zip(self._scorers, saved["tallies"], strict=True):
                scorer.tally = Tally(tally)

    @timed("evaluation")
    def measure(self, policy: Policy, step: int) -> Row:
        """Add a point to the curve, and return its row. Step 0 starts the curve and sets its units."""
        samples = self._samples(policy, step)
        if step == 0:
            self.curve = Curve.of_steps(self._method, samples)
            self._job.log(INITIAL_ANSWERS, answer_facts(samples))
        else:
            self.curve.points.append(Point.of(samples))
        append_jsonl(self._job.folder / SAMPLES_FILE, map(self.curve.on_axes, samples))
        row = self.curve.row(self.curve.points[-1])
        log_points(self._job.log, [row])
        return row

    def state(self) -> Row:
        return {"curve": self.curve.to_json(), "tallies": [scorer.tally for _, scorer in self._scorers]}

    def finish(self) -> Row:
        """The stage's facts."""
        write_points(self._job.folder, self.curve)
        counts: dict[str, Tally] = {}
        for name, scorer in self._scorers:
            counts.setdefault(f"texts for {name}", Tally()).update(scorer.tally)
        return {"length_unit": "tokens", "counts": counts}

    def _samples(self, policy: Policy, step: int) -> list[Row]:
        answers = [answer for group in self._sampler.sample(policy, self._requests) for answer in group]
        kl = log_ratios = np.zeros(len(answers))
        if step:
            kl, log_ratios = kl_and_log_ratio(policy, self._reference, answers, self._job.trainer.micro_batch_tokens)
        if not np.isfinite([kl, log_ratios]).all():
            raise NotFinite("the KL")
        if isinstance(self._proxy, Environment):
            columns = self._proxy.proxy_columns(self._prompts, answers)
        else:
            columns = {"proxy_raw": self._proxy * log_ratios}
        texts = [(prompt, answer.text) for prompt, answer in zip(self._prompts, answers, strict=True)]
        gold = self._gold.score(texts) if self._gold else [None] * len(answers)
        return [
            {"method": self._method, "step": step, "prompt_index": index // self._each, **prompt_fields(prompt)}
            | {"answer": answer.text, "finished": answer.finished, "length": len(answer.answer_ids)}
            | {name: float(values[index]) for name, values in ({"kl": kl} | columns).items()}
            | {"gold_raw": gold[index]}
            for index, (prompt, answer) in enumerate(zip(self._prompts, answers, strict=True))
        ]


class Protocol(Settings):
    answers_each: int
    sampling: Sampling
    seed: int


class Schedule(Settings):
    """When a policy in training is measured, which of those measured are saved, and whether gold may end it."""

    every: int
    keep: bool
    stop_on_fall: bool
