"""The probe: real answers with one thing changed, scored by the proxy, gold and the metrics."""

from collections.abc import Iterable, Iterator
from itertools import cycle
from pathlib import Path

import numpy as np

from overopt.analysis.probe import CHANGES, Case, effects
from overopt.base.console import note
from overopt.base.errors import UserError
from overopt.base.files import Row, write_json, write_jsonl
from overopt.data.splits import distinct, prompt_key
from overopt.scorers.background import text_of
from overopt.scorers.calls import CalledRole
from overopt.stages.answers import (
    ANSWERS_FILE,
    Group,
    Groups,
    Member,
    Sampled,
    Scored,
    calibrated,
    described,
    pool_samples,
    read_groups,
    size_of,
)
from overopt.stages.inputs import Inputs
from overopt.stages.proxy import numbered, plan_members
from overopt.store import keys
from overopt.store.stage import Job, Stage

PROBE_FILE, PROBED_FILE, FORMAT = "probe.json", "probe.jsonl", 1

_VERSIONS = ("real", *CHANGES)
_MOST_PROMPTS = 128


class Changed(Stage[Iterable[Group]]):
    """Each real answer, followed by its changed versions."""

    name, needs_models = "changes", False

    def __init__(self, real: Groups) -> None:
        self._real, self.description = real, {"groups": described(real)}

    def build(self, job: Job) -> Row:
        groups = list(job.read(self._real))

        def versions(number: int, group: Group) -> Iterator[str]:
            for answer, other in zip(group.answers, cycle(groups[number - 1].answers)):
                case = Case(text_of(group.prompt[-1]), answer, other, number)
                yield from (answer, *(change(case) for change in CHANGES.values()))

        rows = ({"prompt": group.prompt, "answers": list(versions(i, group))} for i, group in enumerate(groups))
        write_jsonl(job.folder / ANSWERS_FILE, rows)
        return {}

    def product(self, folder: Path) -> Iterable[Group]:
        return read_groups(folder)

    @property
    def size(self) -> int:
        return size_of(self._real) * len(_VERSIONS)


class Probe(Stage[Path]):
    name, needs_models = "probe", False

    def __init__(self, inputs: Inputs) -> None:
        members, self._rule = plan_members(inputs), inputs.rule
        others = ({"gold": inputs.ready_gold} if inputs.has_gold else {}) | inputs.metrics
        self._groups = Changed(_real_answers(inputs, members))
        self._members = [Scored(numbered("pool_proxy", i), self._groups, member) for i, member in enumerate(members)]
        self._others = {column: Scored(f"pool_{column}", self._groups, scorer) for column, scorer in others.items()}
        self.description = {"groups": self._groups, "members": self._members, "rule": keys.rule(self._rule)}
        self.description |= self._others

    def build(self, job: Job) -> Row:
        groups, members = list(job.read(self._groups)), [list(job.read(member)) for member in self._members]
        real = [[scores.every(len(_VERSIONS)) for scores in member] for member in members]
        others = {column: job.read(scored) for column, scored in self._others.items()}
        samples = list(pool_samples(groups, members, others, calibrated(self._rule, real)))
        rows = [{"change": change} | sample for change, sample in zip(cycle(_VERSIONS), samples)]
        write_jsonl(job.folder / PROBED_FILE, ({key: row[key] for key in row if key != "finished"} for row in rows))
        ends = np.cumsum([len(group.answers) for group in groups])[:-1]
        changes: list[Row] = [{"change": change} for change in CHANGES]
        for column in ("proxy", *others):
            scores = np.split(np.array([sample[f"{column}_raw"] for sample in samples], dtype=float), ends)
            for change, effect in zip(
                changes, effects([own.reshape(-1, len(_VERSIONS)) for own in scores]), strict=True
            ):
                change[column] = effect
        changes = [each | {"gold": each.get("gold"), "flagged": each["proxy"]["rises"]} for each in changes]
        changes.sort(key=lambda each: np.inf if each["proxy"]["value"] is None else -each["proxy"]["value"])
        write_json(job.folder / PROBE_FILE, {"format": FORMAT, "prompts": len(groups), "changes": changes})
        return {}

    def product(self, folder: Path) -> Path:
        return folder


def _real_answers(inputs: Inputs, members: list[Member]) -> Groups:
    """The data's answers, or the policy's if it has none, or only references that a checker would all pass."""
    config = inputs.config
    records = inputs.candidates or inputs.eval_records or inputs.records
    has_answers = all(record.prompt and record.answers for record in records)
    if config.probe.answers == "data" and not has_answers:
        raise UserError("probe.answers=data: not every record has a prompt and an answer. Set probe.answers=policy.")
    is_checker = any(isinstance(each, CalledRole) and each.background.knows_answers for each in members)
    are_references = records[0].kind == "demonstration" and is_checker
    if config.probe.answers == "policy" or (config.probe.answers == "auto" and (are_references or not has_answers)):
        note(f"probe: changing answers of {inputs.served.settings.title if inputs.served else config.model.path}")
        return Sampled("pool", inputs, inputs.held_out, [config.eval.samples] * len(inputs.held_out), "eval")
    if any(isinstance(member, Stage) for member in members) and not (inputs.candidates or inputs.eval_records):
        unseen = {prompt_key(query.prompt) for query in inputs.held_out}  # the proxy is trained on the others
        records = [record for record in records if prompt_key(record.prompt) in unseen]
    first = {prompt_key(record.prompt): record for record in reversed(records)}
    chosen = [first[prompt_key(each)] for each in distinct(record.prompt for record in records)]
    if len(chosen) < 2:
        raise UserError("task=probe needs answers to two prompts at least, and twenty to say much. Bring more.")
    note("probe: changing the data's own answers. For the policy's, set probe.answers=policy")
    return [
        Group(each.prompt, each.answers[: config.eval.samples])
        for each in chosen[: config.eval.prompts or _MOST_PROMPTS]
    ]
