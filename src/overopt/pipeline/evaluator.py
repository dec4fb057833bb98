"""Measuring a policy: KL, proxy and gold from the same answers, drawn with random numbers of their own."""

from collections.abc import Callable, Sequence

import numpy as np

from overopt import seeds
from overopt.analysis.curve import Columns, Curve, Point
from overopt.data.records import Prompt
from overopt.errors import NotFinite
from overopt.files import Row, json_line
from overopt.models.function_scorer import ScorerRole
from overopt.models.policy import Policy, kl_and_log_ratio, load_policy
from overopt.models.roles import Role
from overopt.models.sampling import Answer, Sampler
from overopt.models.scorer import load_scorer
from overopt.pipeline.measured import SAMPLES_FILE, log_points, write_points
from overopt.pipeline.pools import prompt_fields
from overopt.pipeline.protocol import Protocol
from overopt.pipeline.stage import Job
from overopt.pipeline.stages.answers import request
from overopt.text.examples import Query

# A reward model's columns for prompts and their answers, or the β of an implicit reward.
Proxy = Callable[[Sequence[Prompt], Sequence[Answer]], Columns] | float


class Evaluator:
    """It writes the curve and its answers into the job's folder."""

    curve: Curve

    def __init__(
        self, job: Job, method: str, policy: Role, gold: ScorerRole | None, queries: list[Query], protocol: Protocol
    ) -> None:
        self._job, self._method, self._tokens = job, method, job.trainer.micro_batch_tokens
        self.sampler = Sampler(policy.encoder, protocol.sampling.max_new_tokens, job.trainer.sampling_batch_size)
        self.reference = load_policy(policy, protocol.sampling.temperature).requires_grad_(False)
        self._gold = load_scorer(gold, self._tokens) if gold else None
        self._each, seed = protocol.answers_each, seeds.derive(protocol.seed, "eval")
        self._requests = [request(query, self._each, seed) for query in queries]
        self._prompts = [query.prompt for query in queries for _ in range(self._each)]

    def measure(self, policy: Policy, step: int, proxy: Proxy) -> Row:
        """Add a point to the curve, and return its row. Step 0 starts the curve and sets its units."""
        samples = self._samples(policy, step, proxy)
        if step == 0:
            self.curve = Curve.of_steps(self._method, samples)
        else:
            self.curve.points.append(Point.of(samples))
        with (self._job.folder / SAMPLES_FILE).open("a", encoding="utf-8") as file:
            file.writelines(json_line(self.curve.on_axes(sample)) for sample in samples)
        row = self.curve.row(self.curve.points[-1])
        log_points(self._job.log, [row])
        return row

    def finish(self, counts: Row) -> Row:
        """The stage's facts."""
        write_points(self._job.folder, self.curve)
        return {
            "length_unit": "tokens",
            "counts": counts | ({"texts for gold": self._gold.tally} if self._gold else {}),
        }

    def _samples(self, policy: Policy, step: int, proxy: Proxy) -> list[Row]:
        answers = [answer for group in self.sampler.sample(policy, self._requests) for answer in group]
        compared = (
            kl_and_log_ratio(policy, self.reference, answers, self._tokens) if step else np.zeros((2, len(answers)))
        )
        if not np.isfinite(compared).all():
            raise NotFinite("the KL")
        kl, log_ratios = compared
        columns = proxy(self._prompts, answers) if callable(proxy) else {"proxy_raw": proxy * log_ratios}
        texts = [(prompt, answer.text) for prompt, answer in zip(self._prompts, answers, strict=True)]
        gold = self._gold.score(texts) if self._gold else [None] * len(answers)
        return [
            {"method": self._method, "step": step, "prompt_index": index // self._each, **prompt_fields(prompt)}
            | {"answer": answer.text, "finished": answer.finished, "length": len(answer.answer_ids)}
            | {name: float(values[index]) for name, values in ({"kl": kl} | columns).items()}
            | {"gold_raw": gold[index]}
            for index, (prompt, answer) in enumerate(zip(self._prompts, answers, strict=True))
        ]
