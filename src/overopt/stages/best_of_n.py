"""Best-of-n and its kin: a pool of answers, scored once by each member and by gold. The curve itself needs no model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from overopt.algorithms.settings import BestOfN, Pessimism, Pooled, RegularizedBestOfN, SoftBestOfN
from overopt.analysis.best_of_n import selection_weights, values_of_n
from overopt.analysis.curve import PICKS, Curve, Scale
from overopt.analysis.pools import pessimistic_weights, soft_weights
from overopt.base.console import note, progress
from overopt.base.errors import UserError
from overopt.base.files import Row, read_jsonl, write_jsonl
from overopt.reporting.result import Measured, log_points, write_measured
from overopt.scorers.scorer import Scores
from overopt.scorers.settings import Rule
from overopt.stages.answers import (
    Group,
    Groups,
    GroupScores,
    Member,
    Sampled,
    Scored,
    calibrated,
    described,
    given,
    measuring,
    pool_samples,
    reads_tokens,
    size_of,
)
from overopt.stages.inputs import Inputs
from overopt.stages.late_scores import late_scorers
from overopt.stages.likelihoods import Likelihoods
from overopt.stages.proxy import numbered, plan_members
from overopt.stages.sft import initial_policy
from overopt.store import keys
from overopt.store.stage import Job, Stage


class BestOfPool(Stage[Measured]):
    name, needs_models = "optimize", False

    def __init__(self, inputs: Inputs, method: Pooled) -> None:
        config, candidates = inputs.config, inputs.candidates
        self._groups: Groups
        self._ns: tuple[Any, ...]  # or for pessimism, the values of 1/β
        self._gold: GroupScores | Scored | None = given(candidates, "gold_scores")
        given_proxy = given(candidates, "proxy_scores")
        members = [] if given_proxy else plan_members(inputs)
        is_late = config.gold.when == "later" or config.gold.budget
        gold = inputs.ready_gold if self._gold is None and not is_late else None
        chosen = method.n if isinstance(method, BestOfN) else None
        if candidates:
            fewest = min(candidates, key=lambda record: len(record.answers))
            if max(chosen or [2]) > len(fewest.answers):
                raise UserError(
                    f"{fewest.origin}: n={max(chosen or [2])} is greater than this prompt's pool of "
                    f"{len(fewest.answers)}. Lower method.n, or bring more answers."
                )
            self._ns, self._unit_answers = values_of_n(chosen, len(fewest.answers)), None
            self._groups = [Group(record.prompt, record.answers) for record in candidates]
        else:
            self._ns, self._unit_answers = values_of_n(chosen, method.pool), config.eval.samples
            keeps_ids = reads_tokens([*members, gold, *late_scorers(inputs)])
            counts = [method.pool] * len(inputs.held_out)
            self._groups = Sampled("pool", inputs, inputs.held_out, counts, "eval", keeps_ids)
            members = [measuring(inputs, member, "held_out") for member in members]
        self._members = _member_scores(inputs, self._groups, given_proxy, members, is_gold_given=self._gold is not None)
        if self._gold and not isinstance(self._members[0], Stage):
            inputs.warn_unused(
                ["gold.model", "gold._target_", "gold.url"] if config.gold.budget else ["gold"],
                "the file has gold_scores. Ignore them with data.columns.gold_scores=''",
            )
        if gold:
            self._gold = Scored("pool_gold", self._groups, gold if candidates else measuring(inputs, gold, "held_out"))
        if isinstance(method, Pessimism):
            self._ns = (0.0, *sorted({1 / beta for beta in method.betas}))
        self._method, self._logprobs = method, None
        if isinstance(method, RegularizedBestOfN):
            self._logprobs = Likelihoods("pool_likelihoods", inputs, initial_policy(inputs), self._groups)
        self._rule, self.points = inputs.rule, len(self._ns)
        self.description = {
            "members": list(map(described, self._members)),
            "gold": described(self._gold),
            "groups": described(self._groups),
            "rule": keys.rule(self._rule),
            "ns": self._ns,
            "unit_answers": self._unit_answers,
        }
        if method.name != "bon":
            picking = method.model_dump(include={"name", "sharpness", "beta"})
            self.description |= {"picking": picking, "logprobs": self._logprobs}

    def build(self, job: Job) -> Row:
        groups, members = job.read(self._groups), [job.read(member) for member in self._members]
        gold = {} if self._gold is None else {"gold": job.read(self._gold)}
        picked = None if self._method.name == "bon" else partial(self._picked, job)
        write_best_of_n(job, groups, members, gold, self._rule, self._ns, self._unit_answers, picked)
        return {"length_unit": "words" if next(iter(groups)).lengths is None else "tokens"}

    def _picked(self, job: Job, samples: Iterable[Row], scale: Scale) -> Iterator[Row]:
        """Each with its chance at every point. `scale` gives the curve's `proxy`, in which the settings are."""
        method, logprobs = self._method, iter(job.read(self._logprobs) if self._logprobs else ())
        with progress(method.name, self.size, "answers") as bar:
            for _, group in groupby(samples, itemgetter("prompt_index")):
                pool = [sample | {"method": method.name} for sample in group]
                scores = scale.apply(np.array([sample["proxy_raw"] for sample in pool], dtype=float))
                if isinstance(method, RegularizedBestOfN):
                    own = next(logprobs).values
                    pool = [sample | {"initial_logprob": each} for sample, each in zip(pool, own, strict=True)]
                    by_text = dict(zip(map(itemgetter("answer"), pool), own, strict=True))  # so that equal ones tie
                    ranked = scores + method.beta * np.array([by_text[sample["answer"]] for sample in pool])
                    chances = selection_weights(ranked, self._ns)
                elif isinstance(method, SoftBestOfN):
                    chances = soft_weights(method.sharpness * scores, self._ns)
                else:
                    chances = pessimistic_weights(scores, self._ns)
                for sample, each in zip(pool, chances.T.tolist(), strict=True):
                    yield sample | {PICKS: dict(zip(map(str, self._ns), each, strict=True))}
                bar.update(len(pool))

    def product(self, folder: Path) -> Measured:
        return Measured.in_folder(folder)

    @property
    def size(self) -> int:
        return size_of(self._groups)


def write_best_of_n(
    job: Job,
    groups: Iterable[Group],
    members: Sequence[GroupScores],
    yardsticks: Mapping[str, GroupScores],
    rule: Rule,
    ns: tuple[Any, ...],
    unit_answers: int | None,
    picked: Callable[[Iterable[Row], Scale], Iterator[Row]] | None = None,
) -> None:
    """The units come from each prompt's first `unit_answers` answers: those that other methods draw at step 0.

    `picked` adds each answer's chances, unless they are those of best-of-n.
    """
    blend = calibrated(rule, members)

    def samples() -> Iterator[Row]:
        return ({"method": "bon"} | sample for sample in pool_samples(groups, members, yardsticks, blend))

    rows = samples
    if picked:  # the chances are slow to compute, and too many to hold
        scale, draft = Curve.of_pools(samples(), [1], unit_answers).scales["proxy"], job.folder / "picked.jsonl"
        write_jsonl(draft, picked(samples(), scale))
        rows = partial(read_jsonl, draft)
    curve = Curve.of_pools(rows(), ns, unit_answers)
    write_measured(job.folder, curve, rows())
    if picked:
        draft.unlink()
    log_points(job.log, curve.rows())


def _member_scores(
    inputs: Inputs, groups: Groups, in_file: list[Scores] | None, members: list[Member], is_gold_given: bool
) -> Sequence[GroupScores | Scored]:
    config = inputs.config
    if inputs.candidates and config.proxy.length_penalty:
        note("proxy.length_penalty is per word here: the file doesn't say how many tokens its answers had.")
    if in_file:
        if config.proxy.size > 1:
            raise UserError(
                "proxy.members: the file's proxy_scores are those of one proxy. To score its answers with an "
                "ensemble instead, ignore them with data.columns.proxy_scores="
            )
        inputs.warn_unused(
            ["proxy.model", "proxy._target_"],
            "the file has proxy_scores. Ignore them with data.columns.proxy_scores=''",
        )
        return [in_file]
    if is_gold_given and isinstance(members[0], Stage) and config.labels.source == "gold" and inputs.has_gold:
        note(
            f"warning: the proxy will learn from {config.gold.title}, and be judged by the file's gold_scores. If "
            "those come from another model, name it with gold.model.path, or bring its preferences with "
            "data.path=FILE labels.source=given."
        )
    return [Scored(numbered("pool_proxy", number), groups, member) for number, member in enumerate(members)]
