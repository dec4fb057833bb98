"""What reward shaping compares with: the initial policy's answers to the training prompts, with their scores."""

from collections.abc import Sequence

import numpy as np

from overopt.algorithms.settings import ROLLOUTS
from overopt.base import seeds
from overopt.base.files import Row
from overopt.config import part
from overopt.scorers.ensemble import Blend, as_array
from overopt.scorers.settings import Shaping
from overopt.scorers.shaping import Shape, clipping, comparing
from overopt.stages.answers import Member, Sampled, Scored, reads_tokens
from overopt.stages.inputs import Inputs
from overopt.stages.proxy import numbered
from overopt.store import keys
from overopt.store.stage import Job, in_round


class PlannedShaping:
    """A part of an RL stage's plan."""

    def __init__(self, inputs: Inputs, members: Sequence[Member], draws: range, number: int) -> None:
        """Only the prompts at these `draws` of the training's walk get answers. `number` is the round's."""
        self._settings = settings = part(inputs.config.proxy, Shaping)
        self.description: Row = {"rule": settings.shaping}
        if settings.shaping == "clip":
            self.description["bound"] = settings.clip_at
            return
        every = inputs.training_queries
        met = seeds.cycled(range(len(every)), draws[: 2 * len(every)], inputs.config.seed, ROLLOUTS)
        queries = [every[index] for index in sorted(set(met))]
        counts = [settings.shaping_answers] * len(queries)
        own = Sampled(in_round("shaping", number), inputs, queries, counts, "shaping", reads_tokens(members))
        self._answers = inputs.baselines.setdefault(keys.queries(queries)["sha256"], own)
        self._scores = [
            Scored(in_round(numbered("shaping_proxy", place), number), self._answers, member)
            for place, member in enumerate(members)
        ]
        self.description |= {"steepness": settings.steepness, "answers": self._answers, "scores": self._scores}

    def shape(self, job: Job, blend: Blend) -> Shape:
        if self._settings.shaping == "clip":
            return clipping(self._settings.clip_at)
        scored = zip(job.read(self._answers), *map(job.read, self._scores), strict=True)
        initial = {
            group.prompt: blend.rewards(as_array(blend.rule, scores), np.array(group.lengths))
            for group, *scores in scored
        }
        return comparing(self._settings, blend, initial)


def plan_shaping(inputs: Inputs, members: Sequence[Member], draws: range, number: int) -> PlannedShaping | None:
    rule = inputs.config.proxy.shaping
    if number == 1 and rule != "clip":
        inputs.warn_unused(["proxy.clip_at"], "it is for proxy.shaping=clip")
    if number == 1 and rule in ("none", "clip"):
        inputs.warn_unused(["proxy.steepness", "proxy.shaping_answers"], "it is for proxy.shaping=logsigmoid or par")
    return None if rule == "none" else PlannedShaping(inputs, members, draws, number)
