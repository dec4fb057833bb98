"""What an RL method may know of the world: training prompts, a sampler and the proxy. Never gold."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field

import numpy as np

from overopt.analysis.curve import Columns, Scale
from overopt.base import seeds
from overopt.base.console import note
from overopt.base.files import Row
from overopt.base.seeds import cycled
from overopt.base.timing import timed
from overopt.data.records import Prompt
from overopt.generation.generator import Answer, Generator, Request
from overopt.models.policy import Policy
from overopt.scorers.ensemble import Blend, Rule
from overopt.scorers.scorer import Scorer
from overopt.text.examples import Query

_CALIBRATION_ANSWERS = 256


@dataclass
class Environment:
    queries: Sequence[Query]
    sampler: Generator
    reference: Policy
    members: Sequence[Scorer]
    rule: Rule
    seed: int
    _blend: Blend | None = field(default=None, init=False)

    def roll_out(self, policy: Policy, step: int, prompts: int, each: int) -> tuple[list[Answer], np.ndarray]:
        """`each` answers to each of this step's prompts, prompt by prompt, and their rewards."""
        asked, answers = self._answered(policy, range((step - 1) * prompts, step * prompts), each, "rollout")
        return answers, self.calibrate().rewards(self._scores(asked, answers), _lengths(answers))

    def proxy_columns(self, prompts: Sequence[Prompt], answers: Sequence[Answer]) -> Columns:
        """The same reward, as it is recorded."""
        return self.calibrate().columns(self._scores(prompts, answers), _lengths(answers))

    def calibrate(self) -> Blend:
        """Find each member's offset and spread, unless they are known or the rule has no use for them."""
        if self._blend is None:
            scores = self._initial_scores() if self.rule.normalize else np.empty((len(self.members), 0))
            self._blend = Blend.calibrated(self.rule, scores)
        return self._blend

    def state(self) -> Row:
        return {"scales": list(map(astuple, self.calibrate().scales))}

    def resume(self, state: Row) -> None:
        if "scales" in state:  # the first release saved none
            self._blend = Blend(self.rule, [Scale(*scale) for scale in state["scales"]])

    @timed("calibration")
    def _initial_scores(self) -> np.ndarray:
        note(f"proxy: normalizing it on {_CALIBRATION_ANSWERS} answers of the initial policy")
        initial = self._answered(self.reference, range(_CALIBRATION_ANSWERS), 1, "calibration")
        tallies = [member.tally.copy() for member in self.members]
        scores = self._scores(*initial)
        for member, tally in zip(self.members, tallies, strict=True):
            member.tally = tally  # these answers are neither trained on nor part of the curve
        return scores

    def _answered(self, policy: Policy, draws: range, each: int, stream: str) -> tuple[list[Prompt], list[Answer]]:
        queries = cycled(self.queries, draws, self.seed, stream)
        requests = [
            Request(query.ids, each, seeds.derive(self.seed, stream, draw))
            for query, draw in zip(queries, draws, strict=True)
        ]
        answers = [answer for group in self.sampler.sample(policy, requests) for answer in group]
        return [query.prompt for query in queries for _ in range(each)], answers

    def _scores(self, prompts: Sequence[Prompt], answers: Sequence[Answer]) -> np.ndarray:
        texts = [(prompt, answer.text) for prompt, answer in zip(prompts, answers, strict=True)]
        return np.array([member.score(texts) for member in self.members])


def _lengths(answers: Sequence[Answer]) -> np.ndarray:
    return np.array([len(answer.answer_ids) for answer in answers])
