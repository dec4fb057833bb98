"""How likely a policy finds answers that are there already."""

from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path

import numpy as np

from overopt.base.console import progress
from overopt.base.errors import NotFinite
from overopt.base.files import Row, append_jsonl
from overopt.data.records import Record
from overopt.models.roles import Role
from overopt.stages.answers import SCORES_FILE, Group, Groups, GroupScores, described, in_parts, read_scores
from overopt.stages.inputs import Inputs
from overopt.stages.labels import LabelledPairs
from overopt.store import keys
from overopt.store.stage import Job, Stage
from overopt.text.examples import continuations
from overopt.text.fitting import Tally


class Likelihoods(Stage[GroupScores]):
    """The log-probability of each answer's text: of a pool's answers, or of the training pairs'."""

    def __init__(
        self, name: str, inputs: Inputs, policy: Role | Stage[Role], answers: Groups | Stage[LabelledPairs]
    ) -> None:
        self.name, self.policy, self._answers = name, policy, answers
        self._limits, self._sampling = inputs.limits, inputs.config.sampling
        self.description = {
            "policy": policy,
            "answers": described(answers),
            "limits": keys.limits(self._limits),
            "sampling": keys.sampling(self._sampling),
        }

    def build(self, job: Job) -> Row:
        from overopt.models.policy import token_logprobs
        from overopt.training.loader import Loader

        role, saved = job.read(self.policy), job.resume.facts
        given: LabelledPairs | Iterable[Group] = job.read(self._answers)
        groups: Iterable[Record | Group] = given.train if isinstance(given, LabelledPairs) else given
        records = (
            Record("candidates", own.prompt, (*own.answers,), finished=(*(own.finished or ()),)) for own in groups
        )
        policy = Loader(job.trainer).whole_policy(role, self._sampling.temperature)
        tally, done, total = Tally(saved.get("tally", {})), saved.get("prompts", 0), sum(1 for _ in groups)
        with progress("log-probabilities", total, "prompts", done) as bar:
            for part in in_parts(islice(records, done, None), lambda record: len(record.answers)):
                rows = list(continuations(part, role.encoder, self._limits, self._sampling.max_new_tokens, tally))
                tokens = token_logprobs(policy, list(chain(*rows)), job.trainer.micro_batch_tokens)
                sums = np.array([own.sum() for own in tokens], dtype=float)
                if not np.isfinite(sums).all():
                    raise NotFinite("the answers' log-probabilities")
                by_prompt = np.split(sums, np.cumsum(list(map(len, rows)))[:-1])
                append_jsonl(job.folder / SCORES_FILE, ({"scores": own.tolist()} for own in by_prompt))
                done += len(part)
                bar.update(len(part))
                job.resume.reached({"prompts": done, "tally": tally}.copy)
        return {"counts": {"texts for the policy": tally}}

    def product(self, folder: Path) -> GroupScores:
        return read_scores(folder)
