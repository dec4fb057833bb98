"""Measuring a policy: KL, proxy and gold from the same answers, drawn with random numbers of their own."""

from dataclasses import dataclass, field

import numpy as np

from overopt.analysis.curve import Curve, Point, Scale
from overopt.files import Row
from overopt.models.policy import Policy, exact_kl
from overopt.models.sampling import Sampler
from overopt.models.scorer import Scorer
from overopt.pipeline.pools import prompt_fields
from overopt.pipeline.stages.answers import request
from overopt.text.examples import Query


@dataclass
class Evaluator:
    method: str
    queries: list[Query]
    answers_each: int
    sampler: Sampler
    reference: Policy
    proxy: Scorer
    gold: Scorer
    seed: int
    batch_tokens: int
    curve: Curve = field(init=False)

    def measure(self, policy: Policy, step: int) -> list[Row]:
        """Add a point to the curve, and return its answers. Step 0 starts the curve and sets its units."""
        requests = [request(query, self.answers_each, self.seed) for query in self.queries]
        answers = [answer for group in self.sampler.sample(policy, requests) for answer in group]
        prompts = [query.prompt for query in self.queries for _ in range(self.answers_each)]
        texts = [(prompt, answer.text) for prompt, answer in zip(prompts, answers, strict=True)]
        kl = np.array(exact_kl(policy, self.reference, answers, self.batch_tokens) if step else [0.0] * len(answers))
        proxy, gold = np.array(self.proxy.score(texts)), np.array(self.gold.score(texts))
        length = np.array([len(answer.answer_ids) for answer in answers])
        if step == 0:
            self.curve = Curve(self.method, [], Scale.of(proxy).std, Scale.of(gold).std)
        by_prompt = (values.reshape(-1, self.answers_each).mean(axis=1) for values in (kl, proxy, gold, length))
        self.curve.points.append(Point(step, *by_prompt))
        return [
            {"step": step, "prompt_index": index // self.answers_each, **prompt_fields(prompts[index])}
            | {
                "answer": answer.text,
                "finished": answer.finished,
                "length": int(length[index]),
                "kl": kl[index],
            }
            | scores
            for index, (answer, scores) in enumerate(zip(answers, self.curve.scored(proxy, gold), strict=True))
        ]
