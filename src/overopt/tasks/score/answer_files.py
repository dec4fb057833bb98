"""Scoring answers from other tools: a file of them, or llm_optimization's folder of evaluations."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path

from overopt.algorithms.settings import BestOfN
from overopt.analysis.best_of_n import values_of_n
from overopt.base.console import note
from overopt.base.errors import UserError
from overopt.base.files import Row, read_jsonl
from overopt.config import Run, part
from overopt.data.cleaning import cleaned
from overopt.data.readers import Answers, read_answers
from overopt.data.records import (
    Prompt,
    Record,
    TwoSided,
    prompt_fields,
    prompt_of_fields,
    with_data_fields,
)
from overopt.data.rows import NOT_STEPS, Step
from overopt.data.settings import ReadSettings
from overopt.data.splits import prompt_key
from overopt.reporting.result import POINTS_FILE, Measured
from overopt.reporting.terminal import print_files
from overopt.reporting.tracking import Tracker
from overopt.runs.execute import from_planning, write_summary
from overopt.runs.folder import CURVE_FILES, labelled_by_models, publish_curve
from overopt.stages.answers import Group, GroupScores, Scored, given
from overopt.stages.inputs import Inputs
from overopt.stages.proxy import needs_training, numbered, plan_members
from overopt.stages.tabulate import TABLE_FILE, Table
from overopt.store.store import Builds
from overopt.text.fitting import Tally

_EVALUATION = re.compile(r"eval-(\d+)\.json")


@dataclass
class AnswerFiles:
    path: Path
    inputs: Inputs
    run: Run

    def plan(self) -> Table:
        config, records = self.inputs.config, [record for _, record, _ in self._items]
        assert isinstance(config.method, BestOfN)
        if config.gold.budget or config.score.sheet:
            raise UserError(
                "gold.budget and score.sheet are for a curve, and task=score scores every answer of a file. For a log, "
                "use task=audit. For pools, use method=bon method.samples=FILE without task=score."
            )
        self.inputs.answered = records  # with their own references, and of any number of steps
        groups = [Group(record.prompt, record.answers) for record in records]
        pool = min(len(record.answers) for record in records)
        if max(config.method.n or [1]) > pool:
            raise UserError(f"method.n={max(config.method.n or [1])}, but a prompt has only {pool} answers. Lower it.")
        if any(record.gold_scores for record in records):
            note("The gold scores that the input has are replaced in the output.")
        scorers = ({"gold": self.inputs.ready_gold} if self.inputs.has_gold else {}) | self.inputs.metrics
        yardsticks = {column: Scored(column, groups, scorer) for column, scorer in scorers.items()}
        members = self._members(records, groups)
        steps, ns = self._steps(has_curve=bool(members)), values_of_n(config.method.n, pool)
        return Table(groups, members, yardsticks, self.inputs.rule, steps, ns)

    def conclude(self, builds: Builds, tracker: Tracker) -> None:
        *_, final = builds.values()
        with (self.run.folder / "scores.jsonl").open("w", encoding="utf-8") as file:
            for (step, record, row), scores in zip(self._items, read_jsonl(final.folder / TABLE_FILE), strict=True):
                whole = ({} if step is None else {"step": step}) | _with_scores(record, row, scores)
                file.write(json.dumps(whole, default=str) + "\n")  # a table's other columns may hold dates
        findings, files = {"answers": final.facts["answers"]}, ["scores.jsonl"]
        if (final.folder / POINTS_FILE).exists():
            measured = Measured.in_folder(final.folder)
            findings |= publish_curve(
                measured,
                labelled_by_models(self.inputs.config),
                self.run.folder,
                tracker,
                self._with_fields,
                self.inputs.config.eval.slice_by,
            )
            findings, files = findings | {"length_unit": "words"}, [*files, *CURVE_FILES]
        else:
            note(
                "No curve: that takes several answers to each prompt or several steps, and a proxy: proxy_scores, "
                "data.columns.proxy_score=FIELD for one answer per row, or score.proxy=true."
            )
        write_summary(findings | from_planning(self.inputs), builds, self.inputs.config, self.run)
        print_files(self.run.folder, [*files, "summary.json"])

    def _with_fields(self, sample: Row) -> Row:
        return with_data_fields(sample, self._fields[sample.get("step"), prompt_of_fields(sample)])

    @cached_property
    def _fields(self) -> dict[tuple[Step | None, Prompt], Row]:
        """Of the first record with each step and prompt. A curve over steps has the step already."""
        return {
            (step, record.prompt): {
                name: value for name, value in record.fields.items() if step is None or name != "step"
            }
            for step, record, _ in reversed(self._items)
        }

    def _members(self, records: list[Record], groups: list[Group]) -> list[GroupScores | Scored]:
        inputs = self.inputs
        if not inputs.config.score.proxy:
            scorers = ["proxy.model", "proxy._target_", "proxy.members"]
            inputs.warn_unused(scorers, "the proxy scores only with score.proxy=true")
            return [in_file] if (in_file := given(records, "proxy_scores")) else []
        if inputs.answers_source[1] == "data.path" and needs_training(inputs, inputs.proxies[0]):
            raise UserError(
                "score.proxy: name a reward model with proxy.model.path=…\n"
                "To train one on the prompts in data.path, name the answers with method.samples=FILE."
            )
        return [Scored(numbered("pool_proxy", i), groups, member) for i, member in enumerate(plan_members(inputs))]

    def _steps(self, has_curve: bool) -> list[int]:
        """Answers of several steps are never one pool: they make a curve over the steps, or none."""
        prompts: dict[Step | None, set[bytes]] = {}
        for step, record, _ in self._items:
            prompts.setdefault(step, set()).add(prompt_key(record.prompt))
        (first, asked), *later = prompts.items()
        if has_curve and later:
            cause = f"{self.path}: by {self._answers.step_source}, the answers are of {len(prompts)} steps"
            if unnumbered := [step for step in prompts if not isinstance(step, int)]:
                raise UserError(f"{cause}, but {unnumbered[0]!r} is no step's number. Number them. {NOT_STEPS}")
            if other := next((step for step, others in later if others != asked), None):
                raise UserError(
                    f"{cause}, and step {other} has other prompts than step {first}, so they can't share a curve.\n"
                    f"For a training log, use task=audit. Otherwise bring the same prompts at every step. {NOT_STEPS}"
                )
            note(f"Step {first} is taken as the initial policy. The curve has no KL, which answers alone don't tell.")
        return [step for step, _, _ in self._items if isinstance(step, int)]

    @cached_property
    def _items(self) -> list[tuple[Step | None, Record, Row | None]]:
        """Each record with its step, and the row that it came from."""
        records, steps, _, rows = self._answers
        items = [(step, record, rows.get(record.origin)) for step, record in zip_longest(steps, records)]
        return sorted(items, key=lambda item: item[0] if isinstance(item[0], int) else 0)

    @cached_property
    def _answers(self) -> Answers:
        if not (files := _evaluation_files(self.path)):
            return self._read(self.inputs.answers_source[0])
        by_step = {step: self._read(str(file)) for step, file in files.items()}
        return Answers(
            [record for answers in by_step.values() for record in answers.records],
            [step for step, answers in by_step.items() for _ in answers.records],
            "the files' names",
            {origin: row for answers in by_step.values() for origin, row in answers.rows.items()},
        )

    def _read(self, source: str) -> Answers:
        inputs, setting = self.inputs, self.inputs.answers_source[1]
        settings = part(inputs.config.data, ReadSettings)
        if settings.layout == "prompts":  # which is meant for a file of questions
            settings = settings.model_copy(update={"layout": None})
        tally = inputs.counts.setdefault(f"rows of {setting}", Tally())
        answers = read_answers(source, settings, setting, tally, inputs.keeps_rows)
        for record in answers.records:
            if not record.prompt or not record.answers:
                raise UserError(
                    f"{record.origin}: scoring needs a prompt and its answers. Name their fields with "
                    "data.columns.prompt and data.columns.answers or data.columns.response."
                )
        return answers._replace(records=[cleaned(record, inputs.config.data) for record in answers.records])


def _evaluation_files(path: Path) -> dict[int, Path]:
    found = [*path.glob("eval-*.json"), *path.glob("eval/eval-*.json")] if path.is_dir() else []
    return dict(sorted((int(number[1]), file) for file in found if (number := _EVALUATION.fullmatch(file.name))))


def _with_scores(record: Record, row: Row | None, scores: Row) -> Row:
    """Scores stand in the order of `answers`. A pair's are put back in the order that its row has them in."""
    row = row or dict(record.fields) | prompt_fields(record.prompt) | {"answers": record.answers}
    order = list(range(len(record.answers)))
    if isinstance(record, TwoSided):
        row = row | {"answers": record.answers}
    if record.kind == "pair":
        cells = [cell for value in row.values() for cell in (value if isinstance(value, list) else [value])]
        if all(answer in cells for answer in record.answers):
            order.sort(key=lambda place: cells.index(record.answers[place]))
        row = row | {"answers": [record.answers[place] for place in order]}
    return row | {name: [values[place] for place in order] for name, values in scores.items()}
