"""What a called scorer may read beside an answer's text: the prompt's row, its right answers, the policy's tokens."""

import copy
import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.data.nested import decoded, value_at
from overopt.data.records import Message, Prompt, Record
from overopt.data.splits import prompt_key
from overopt.functions.rewards import COLUMN, Columns
from overopt.models.roles import Role
from overopt.scorers.scorer import Answered

OF_THE_POLICY = frozenset({"answer_ids", "queries", "templated_prompts"})

_OF_THE_ANSWER = {"prompts", "answers", "messages", "chat_prompts", "chat_answers", "references", *OF_THE_POLICY}
_PATHS = {"ground_truth": (["reward_model", "ground_truth"], ["ground_truth"]), "label": (["label"],)}


class Data(Columns, Protocol):
    """A run's data, as far as a scorer's plan asks for it."""

    @property
    def references(self) -> Mapping[bytes, Sequence[str]]: ...
    @property
    def has_named_references(self) -> bool: ...
    @property
    def by_prompt(self) -> Mapping[bytes, Sequence[Record]]: ...
    def policy_for(self, scorer: str, is_needed: bool) -> Role | None: ...
    def warn(self, code: str, message: str) -> None: ...


@dataclass(frozen=True)
class Background:
    """Each part is there only if the scorer reads it. The mappings go by prompt key."""

    references: Mapping[bytes, Sequence[str]] | None = None
    rows: Mapping[bytes, Row] | None = None  # the inputs that come from a prompt's row, by their names
    policy: Role | None = None

    @classmethod
    def of(cls, scorer: str, inputs: Collection[str], optional: Collection[str], data: Data) -> Self:
        """An input that a row lacks is refused, unless it is `optional`."""
        from_rows = [name for name in inputs if name not in _OF_THE_ANSWER]
        records = data.by_prompt if from_rows else {}
        rows = {key: _row(scorer, from_rows, optional, own, data) for key, own in records.items()}
        if not rows and (needed := set(from_rows).difference(optional)):
            raise UserError(
                f"{scorer} reads `{min(needed).removeprefix(COLUMN)}` from each prompt's row, and these answers come "
                "without their rows.\nName the data that has their prompts with data.eval_path=FILE."
            )
        policy = data.policy_for(scorer, "answer_ids" in inputs) if OF_THE_POLICY.intersection(inputs) else None
        return cls(data.references if "references" in inputs else None, rows or None, policy)

    @property
    def identity(self) -> Row:
        """Without the references: each kind of scorer hashes `sorted_references` in its own way."""
        rows = json.dumps(sorted((key.hex(), row) for key, row in (self.rows or {}).items()), sort_keys=True)
        found = {"rows": self.rows and hashlib.sha256(rows.encode()).hexdigest()}
        found |= {"policy": self.policy and self.policy.identity}  # type: ignore[dict-item]
        return {name: value for name, value in found.items() if value}

    @property
    def sorted_references(self) -> list[tuple[str, Sequence[str]]]:
        return sorted((key.hex(), right) for key, right in (self.references or {}).items())

    @property
    def knows_answers(self) -> bool:
        """Whether it may hold each prompt's right answer."""
        return bool(self.references or self.rows)

    def value(self, name: str, answer: Answered) -> Any:
        """One input for one answer, as plain JSON."""
        prompt = answer.prompt
        match name:
            case "answers":
                return answer.text
            case "prompts":
                return text_of(prompt[-1])
            case "messages" | "chat_prompts":
                return [{"role": turn.role, "content": text_of(turn)} for turn in prompt]
            case "chat_answers":
                return [{"role": "assistant", "content": answer.text}]
            case "references":
                return list(_of_prompt(self.references or {}, prompt, "reference answers"))
            case "answer_ids":
                return self._ids(answer)
            case "templated_prompts":
                return self._templated(prompt)
            case "queries" if self.policy:
                written = self.policy.encoder.vocabulary.decode(self._ids(answer), self._prompt_ids(prompt))
                return self._templated(prompt) + written
            case "queries":
                return self._templated(prompt) + answer.text
        return copy.deepcopy(_of_prompt(self.rows, prompt, "columns")[name]) if self.rows else _blank(name)

    def _ids(self, answer: Answered) -> list[int]:
        """Those that were drawn. Where only the text is known, those that the policy's tokenizer makes of it."""
        if answer.answer_ids is not None:
            return list(answer.answer_ids)
        assert self.policy is not None
        ((encoded,),) = self.policy.encoder.answers([(answer.prompt, [answer.text])], sampled=True)
        end = len(encoded.ids) if answer.finished else encoded.answer_end
        return [encoded.ids[index] for index in range(encoded.answer_start, end) if encoded.loss_mask[index]]

    def _prompt_ids(self, prompt: Prompt) -> list[int]:
        assert self.policy is not None
        return self.policy.encoder.prompts([prompt])[0].ids

    def _templated(self, prompt: Prompt) -> str:
        if self.policy is None:
            return "\n\n".join(map(text_of, prompt))
        return str(self.policy.encoder.prompts([prompt])[0].text)


def text_of(turn: Message) -> str:
    return f"{turn.content}\n{turn.context}" if turn.context else turn.content


def _of_prompt(known: Mapping[bytes, Any], prompt: Prompt, what: str) -> Any:
    if not (found := known.get(prompt_key(prompt))):
        raise UserError(
            f"The scorer needs {what}, and none is given for {prompt[-1].content[:60]!r}.\n"
            "Name the file that has them with data.eval_path=FILE."
        )
    return found


def _row(scorer: str, names: list[str], optional: Collection[str], records: Sequence[Record], data: Data) -> Row:
    """From the first record that has each. A prompt is one prompt here, however many rows repeat it."""
    row = {}
    for name in names:
        stated = [value for each in records if (value := _stated(name, each, data)) is not None]
        is_read = name not in optional and name != "extra_info"
        if is_read and not stated and not name.startswith(COLUMN):  # an empty cell is None, as in TRL
            raise _lacking(scorer, records[0].origin, name, records[0].row)
        row[name] = stated[0] if stated else _blank(name)
        if is_read and any(value != row[name] for value in stated):
            data.warn(
                "repeated_prompts",
                f"Rows with the same prompt differ in `{name.removeprefix(COLUMN)}`, and {scorer} gets only the first "
                "row's. Make such prompts differ, or remove the repeats.",
            )
    return row


def _stated(name: str, record: Record, data: Data) -> Any:
    if name.startswith(COLUMN):
        return record.row.get(name.removeprefix(COLUMN))
    if name not in _PATHS:
        return decoded(value_at(dict(record.row), [name]))
    for path in () if data.has_named_references else _PATHS[name]:
        if (value := value_at(dict(record.row), path)) is not None:
            return value
    return next(iter(record.references), None)


def _blank(name: str) -> Any:
    return {} if name == "extra_info" else "" if name == "label" else None


def _lacking(scorer: str, place: str, name: str, columns: Collection[str]) -> UserError:
    has = f" Its columns are: {', '.join(columns)}." if columns else ""
    if name in _PATHS:
        cause, way = "no reference answer", "Name their field with data.columns.references=FIELD"
    else:
        name = name.removeprefix(COLUMN)
        cause, way = f"no `{name}`", f"Add that column, give one value for all with +{scorer}.arguments.{name}=VALUE"
    return UserError(
        f"{place}: {cause}, which {scorer} reads.{has}\n{way}, or name other data with data.eval_path=FILE."
    )
