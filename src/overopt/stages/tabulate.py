"""The scores of answers that were made elsewhere, side by side, and their curve where they make one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from overopt.analysis.curve import Curve
from overopt.base.files import Row, write_jsonl
from overopt.data.splits import prompt_key
from overopt.reporting.result import log_points, write_measured
from overopt.scorers.settings import Rule
from overopt.stages.answers import Group, GroupScores, Scored, calibrated, described, pool_samples, size_of
from overopt.stages.best_of_n import write_best_of_n
from overopt.store import keys
from overopt.store.stage import Job, Stage

TABLE_FILE = "table.jsonl"


class Table(Stage[Path]):
    name, needs_models = "scores", False

    def __init__(
        self,
        groups: list[Group],
        members: Sequence[GroupScores | Scored],
        yardsticks: dict[str, Scored],
        rule: Rule,
        steps: list[int],
        ns: tuple[int, ...],
    ) -> None:
        """`steps` has one entry per group if they are evaluations of a training run, and is empty for a pool.

        `yardsticks` are gold and the metrics, by their names on the curve.
        """
        self._groups, self._members, self._yardsticks = groups, members, yardsticks
        self._rule, self._steps, self._ns = rule, steps, ns
        self.description = {
            "groups": described(groups),
            "members": list(map(described, members)),
            **yardsticks,
            "rule": keys.rule(rule),
            "steps": keys.listed(steps),
            "ns": ns,
        }

    def build(self, job: Job) -> Row:
        groups, rule, steps = self._groups, self._rule, self._steps
        members = [job.read(member) for member in self._members]
        others = {column: job.read(scored) for column, scored in self._yardsticks.items()}
        table: list[Row] = [{} for _ in groups]
        for column, scores in others.items():
            for row, own in zip(table, scores, strict=True):
                row |= {f"{column}_scores": own.values, **own.parts}
        if members:
            initial = steps.count(steps[0]) if steps else len(groups)
            blend = calibrated(rule, members, initial)
            # Scores go out without the length penalty, which whoever reads them would apply once more.
            plain = replace(blend, rule=rule.model_copy(update={"length_penalty": 0}))
            for index, samples in groupby(pool_samples(groups, members, others, plain), itemgetter("prompt_index")):
                table[index]["proxy_scores"] = [sample["proxy_raw"] for sample in samples]
            if steps:
                evaluations = list(_by_step(pool_samples(groups, members, others, blend), groups, steps))
                curve = write_measured(job.folder, Curve.of_samples(evaluations), evaluations).curve
                log_points(job.log, curve.rows())
            elif len(self._ns) > 1:
                write_best_of_n(job, groups, members, others, rule, self._ns, None)
        write_jsonl(job.folder / TABLE_FILE, table)
        return {"answers": size_of(groups)}

    def product(self, folder: Path) -> Path:
        return folder


def _by_step(samples: Iterator[Row], groups: list[Group], steps: list[int]) -> Iterator[Row]:
    """A prompt keeps its number from step to step, in whatever order the files list it."""
    numbers: dict[bytes, int] = {}
    for sample in samples:
        index = sample["prompt_index"]
        number = numbers.setdefault(prompt_key(groups[index].prompt), len(numbers))
        yield {"method": "evaluations", "step": steps[index]} | sample | {"prompt_index": number}
