"""What an RL method may know of the world: training prompts, a sampler and the proxy. Never gold."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from overopt import seeds
from overopt.analysis.curve import Scale
from overopt.models.policy import Policy
from overopt.models.sampling import Answer, Request, Sampler
from overopt.models.scorer import Scorer
from overopt.text.examples import Query

_CALIBRATION_ANSWERS = 256


@dataclass(frozen=True)
class Environment:
    queries: Sequence[Query]
    sampler: Sampler
    reference: Policy
    proxy: Scorer
    seed: int

    def roll_out(self, policy: Policy, step: int, prompts: int) -> tuple[list[Answer], np.ndarray]:
        """An answer to each of this step's prompts, and its reward in standard deviations of the initial policy."""
        answers, scores = self._scored(policy, range((step - 1) * prompts, step * prompts), "rollout")
        return answers, self._scale.apply(scores)

    @cached_property
    def _scale(self) -> Scale:
        """A proxy's offset and spread are arbitrary. Without this, so would be the meaning of a KL penalty."""
        return Scale.of(self._scored(self.reference, range(_CALIBRATION_ANSWERS), "calibration")[1])

    def _scored(self, policy: Policy, draws: range, stream: str) -> tuple[list[Answer], np.ndarray]:
        """Draws walk through the prompts, shuffled anew for each pass."""
        size = len(self.queries)
        passes = range(draws[0] // size, draws[-1] // size + 1)
        orders = {number: seeds.generator(self.seed, stream, "order", number).permutation(size) for number in passes}
        queries = [self.queries[orders[draw // size][draw % size]] for draw in draws]
        requests = [
            Request(query.ids, 1, seeds.derive(self.seed, stream, draw))
            for query, draw in zip(queries, draws, strict=True)
        ]
        answers = [answer for (answer,) in self.sampler.sample(policy, requests)]
        texts = [(query.prompt, answer.text) for query, answer in zip(queries, answers, strict=True)]
        return answers, np.array(self.proxy.score(texts))
