"""Measuring a policy: KL, proxy and gold from the same answers, drawn with random numbers of their own."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from overopt.analysis.curve import Curve, Point
from overopt.base import seeds
from overopt.base.console import timed
from overopt.base.errors import NotFinite
from overopt.base.files import Row
from overopt.data.records import Prompt, prompt_fields, prompt_of_fields
from overopt.generation.generator import Answer, Generator, Request
from overopt.models.policy import Policy, kl_and_log_ratio
from overopt.reporting.result import Result
from overopt.scorers.scorer import Scorer, Scores
from overopt.text.examples import Query
from overopt.text.fitting import Tally
from overopt.training.settings import Trainer

# A first point is taken to be the initial policy if its KL on _PROBED answers is within _ROUNDING nats per token.
_PROBED, _ROUNDING = 4, 1e-4


class ImplicitReward(NamedTuple):
    """The proxy of a method that has no reward model: β · log(policy / initial policy)."""

    beta: float


class _Recorded(NamedTuple):
    prompt: Prompt
    text: str
    answer_ids: Sequence[int] | None
    finished: bool
    length: int


class Meter:
    """One for all methods. Only the meter sees gold."""

    curve: Curve

    def __init__(
        self,
        generator: Generator,
        prompts: Sequence[Query],
        initial: Policy,
        proxy: Scorer | ImplicitReward,
        gold: Scorer | None,
        *,
        method: str = "policy",
        answers_each: int = 1,
        trainer: Trainer | None = None,
        seed: int = 0,
        record: Callable[[list[Row]], None] | None = None,
        keeps_ids: bool = False,
    ) -> None:
        """The KL is from `initial`. `record` takes each point's samples, which are otherwise kept for `result`."""
        self._generator, self._initial, self._proxy, self._gold = generator, initial, proxy, gold
        self._method, self._each, self._tokens = method, answers_each, (trainer or Trainer()).micro_batch_tokens
        self._requests = [Request.of(query, answers_each, seeds.derive(seed, "eval")) for query in prompts]
        self._samples: list[Row] = []
        self._record, self._keeps_ids = record or self._samples.extend, keeps_ids

    @property
    def has_begun(self) -> bool:
        return hasattr(self, "curve")

    def measure(self, policy: Policy, step: int) -> Row:
        """Add a point to the curve, and return its row. The first point sets the curve's zero and its units."""
        return self.add(self.sampled(policy, step))

    def add(self, samples: list[Row]) -> Row:
        """The same for a point that was `sampled` earlier."""
        if self.has_begun:
            self.curve.points.append(Point.of(samples))
        else:
            self.curve = Curve.of_steps(self._method, samples)
        self._record(list(map(self.curve.on_axes, samples)))
        return self.curve.row(self.curve.points[-1])

    def result(self) -> Result:
        return Result.of(self.curve, self._samples.copy)

    def counts(self) -> dict[str, Tally]:
        """The inputs that the scorers had to cut."""
        named = {"texts for proxy": self._proxy, "texts for gold": self._gold}
        return {name: each.tally for name, each in named.items() if each and not isinstance(each, ImplicitReward)}

    def state(self) -> Row:
        return {"curve": self.curve.to_json(), "tallies": list(self.counts().values())}

    def resume(self, state: Row) -> None:
        self.curve, tallies = Curve.from_json(state["curve"]), list(map(Tally, state["tallies"]))
        if self._gold:
            self._gold.tally = tallies.pop()
        if not isinstance(self._proxy, ImplicitReward):
            self._proxy.tally = sum(tallies, Tally())  # the first release saved one for each member

    @timed("evaluation")
    def sampled(self, policy: Policy, step: int) -> list[Row]:
        """A point's answers with their raw scores. They aren't on the curve until they are added."""
        answers = [answer for group in self._generator.sample(policy, self._requests) for answer in group]
        kl, log_ratios = self._compared(policy, answers)
        if isinstance(self._proxy, ImplicitReward):
            proxy = Scores((self._proxy.beta * log_ratios).tolist())
        else:
            proxy = self._proxy.score(answers)
        gold = self._gold.score(answers) if self._gold else Scores([None] * len(answers))
        fields = zip(answers, kl.tolist(), proxy.as_fields("proxy"), gold.as_fields("gold"), strict=True)
        return [
            {"method": self._method, "step": step, "prompt_index": index // self._each, **prompt_fields(answer.prompt)}
            | {"answer": answer.text, "finished": answer.finished, "length": answer.length}
            | ({"answer_ids": answer.answer_ids} if self._keeps_ids else {})
            | {"kl": own_kl, **of_proxy, **of_gold}
            for index, (answer, own_kl, of_proxy, of_gold) in enumerate(fields)
        ]

    @timed("evaluation")
    def rescored(self, samples: list[Row]) -> list[Row]:
        """A point that was measured with another proxy, with this one's scores."""
        assert not isinstance(self._proxy, ImplicitReward)
        answers = [
            _Recorded(prompt_of_fields(each), each["answer"], each.get("answer_ids"), each["finished"], each["length"])
            for each in samples
        ]
        kept = ({name: value for name, value in each.items() if not name.startswith("proxy/")} for each in samples)
        return [own | new for own, new in zip(kept, self._proxy.score(answers).as_fields("proxy"), strict=True)]

    def _compared(self, policy: Policy, answers: list[Answer]) -> np.ndarray:
        """[2, answer]: the KL and the log-ratio. A curve mostly begins at the initial policy, where both are 0."""
        if not self.has_begun:
            probed = answers[:_PROBED]
            kl = kl_and_log_ratio(policy, self._initial, probed, self._tokens)[0]
            if kl.sum() <= _ROUNDING * sum(answer.length for answer in probed):
                return np.zeros((2, len(answers)))
        compared = kl_and_log_ratio(policy, self._initial, answers, self._tokens)
        if not np.isfinite(compared).all():
            raise NotFinite("the KL")
        return compared
