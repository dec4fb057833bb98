"""What a run's functions, judges and servers may ask of its data. Each part is found when one first asks for it."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from overopt.algorithms.settings import Pooled
from overopt.base.console import note
from overopt.base.errors import UserError
from overopt.config import Run
from overopt.data.nested import decoded
from overopt.data.records import Record, right_answers
from overopt.data.splits import prompt_key
from overopt.models.roles import Role

if TYPE_CHECKING:
    from overopt.stages.inputs import Inputs


class DataForScorers:
    def __init__(self, inputs: "Inputs", run: Run) -> None:
        self._inputs, self._run, self.warn = inputs, run, inputs.warn
        config = inputs.config
        has_samples = isinstance(config.method, Pooled) and bool(config.method.samples)
        self._is_score = config.task in ("score", "audit")
        self._has_answers = has_samples or self._is_score
        self._has_questions = config.data.path is not None if has_samples else not self._is_score
        self.has_named_references = bool(config.data.columns.references)
        self.is_of_a_run = False  # whether the answers are those of an earlier run

    @cached_property
    def references(self) -> dict[bytes, tuple[str, ...]]:
        """Each prompt's right answers, by its key: from the questions, or else from the rows of the answers."""

        def lacking(record: Record) -> UserError:
            if self._is_score and self._inputs.eval_records and record not in self._inputs.eval_records:
                return UserError(
                    f"{record.origin}: no reference answer, and data.eval_path has no prompt like "
                    f"{record.prompt[-1].content[:60]!r}. Name the data that these answers were written for."
                )
            return UserError(
                f"{record.origin}: no reference answer, and a scorer takes `references`.\n"
                "Name their field with data.columns.references=FIELD, or bring questions with their answers"
                + (" as data.eval_path=FILE." if self._is_score else ".")
            )

        found: dict[bytes, tuple[str, ...]] = {}
        for record in self._questions:
            if not (right := right_answers(record)):
                raise lacking(record)
            key = prompt_key(record.prompt)
            found[key] = tuple(dict.fromkeys([*found.get(key, ()), *right]))
        own: dict[bytes, tuple[str, ...]] = {}
        for record in self._answers:
            if (key := prompt_key(record.prompt)) not in found:
                own[key] = tuple(dict.fromkeys([*own.get(key, ()), *record.references]))
                if not own[key]:
                    raise lacking(record)
        return found | own

    @cached_property
    def by_prompt(self) -> dict[bytes, list[Record]]:
        """A question's `references` hold its right answer, also where that is its demonstration."""
        found: dict[bytes, list[Record]] = defaultdict(list)
        for record in [*(replace(each, references=right_answers(each)) for each in self._questions), *self._answers]:
            found[prompt_key(record.prompt)] += [record, *(replace(record, row=row) for row in record.further_rows)]
        return dict(found)

    @cached_property
    def columns(self) -> list[str]:
        rows = (row for record in [*self._questions, *self._answers] for row in (record.row, *record.further_rows))
        return list(dict.fromkeys(name for row in rows for name in row))

    @cached_property
    def is_chat(self) -> bool:
        return any(map(_is_chat, [*self._questions, *self._answers]))

    def policy_for(self, scorer: str, is_needed: bool) -> Role | None:
        """The policy whose tokens or template a scorer reads. Answers made elsewhere don't say which that was."""
        if not (self._has_answers or self._inputs.served) or self._run.typed("model", "experiment"):
            return self._inputs.policy
        if is_needed or self.is_of_a_run:
            raise UserError(
                f"{scorer} reads the policy's tokens. Name the model that wrote these answers with model.path=…, "
                "and repeat any template or tokenizer settings that it had."
            )
        note(f"{scorer}: no model.path is named, so each query is a prompt and its answer with no template around them")
        return None

    @property
    def _questions(self) -> list[Record]:
        return [*(self._inputs.records if self._has_questions else ()), *self._inputs.eval_records]

    @property
    def _answers(self) -> list[Record]:
        return self._inputs.answered if self._has_answers else []


def _is_chat(record: Record) -> bool:
    """As in TRL, a column `prompt` decides, whatever the others hold."""
    values = map(decoded, [record.row["prompt"]] if "prompt" in record.row else record.row.values())
    firsts = (each[0] for each in values if isinstance(each, list) and each)
    return any(isinstance(first, dict) and not first.keys().isdisjoint(["role", "from"]) for first in firsts)
