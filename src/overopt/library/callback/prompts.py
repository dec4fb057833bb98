"""The callback's held-out prompts, in any form that TRL takes, and what a scorer may ask of them."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.data.nested import value_at
from overopt.data.records import Message, Prompt, Record, prompt_of_fields, question, with_data_fields
from overopt.data.splits import prompt_key

_RIGHT_ANSWERS = ("references", "reward_model.ground_truth", "ground_truth", "answer", "solution", "reference")


class HeldOut:
    """It is the `Data` of `scorers/background.py`."""

    has_named_references = False
    encoder: Any  # of the trainer's prompts, once they are tokenized

    def __init__(self, given: Any, warn: Callable[[str, str], None]) -> None:
        self.warn = warn
        rows = [dict(each) if isinstance(each, Mapping) else {"prompt": each} for each in _items(given)]
        distinct: dict[bytes, tuple[Prompt, Row]] = {}
        for number, row in enumerate(rows):
            if (prompt := as_messages(row.get("prompt"))) is None or row.get("image") or row.get("images"):
                raise UserError(
                    f"prompts[{number}] is no text, no list of text messages, and no row that has one of those as its "
                    "`prompt`. Give the prompts in the form of the trainer's data set, without images."
                )
            distinct.setdefault(prompt_key(prompt), (prompt, row))
        self.rows = dict(distinct.values())
        if len(self.rows) < 2:
            raise UserError(f"prompts has {len(self.rows)} distinct prompts. Bring at least 2, and better 100.")
        if len({isinstance(row["prompt"], str) for row in rows}) > 1:
            raise UserError("prompts mixes texts with lists of messages. Give all in the form of the trainer's.")
        if repeats := len(rows) - len(self.rows):
            warn("repeated_prompts", f"{repeats:,} held-out prompts repeat an earlier one, and are left out.")
        self.is_chat = not isinstance(rows[0]["prompt"], str)
        self.columns = list(dict.fromkeys(name for row in rows for name in row))

    def compare_with(self, training: Any) -> None:
        """A stream of training data is left alone, since reading it might use it up."""
        if not hasattr(training, "__len__") or not len(training) or "prompt" not in (first := training[0]):
            return
        if isinstance(first["prompt"], str) == self.is_chat:
            form = "lists of messages" if not self.is_chat else "texts"
            raise UserError(f"prompts: the trainer's are {form}, which it formats otherwise. Give these as {form}.")
        if "prompt" in getattr(training, "column_names", ()):
            prompts = (as_messages(each) for batch in training.iter(1000) for each in batch["prompt"])
            if shared := self.by_prompt.keys() & (prompt_key(each) for each in prompts if each):
                self.warn(
                    "not_held_out",
                    f"{len(shared):,} of the {len(self.rows):,} held-out prompts are in the training data, so gold may "
                    "look better than it is on new prompts. Take them out of one of the two.",
                )

    def with_fields(self, sample: Row) -> Row:
        """A row of samples.jsonl, with those of its prompt's columns that JSON can hold."""
        fields = {}
        for name, value in self.rows[prompt_of_fields(sample)].items():
            with suppress(TypeError, ValueError):
                fields[name] = json.loads(json.dumps(value, allow_nan=False))
        return with_data_fields(sample, {name: value for name, value in fields.items() if name != "prompt"})

    @cached_property
    def by_prompt(self) -> dict[bytes, list[Record]]:
        return {
            prompt_key(prompt): [Record("prompt", prompt, origin="prompts", references=_right_answers(row), row=row)]
            for prompt, row in self.rows.items()
        }

    @property
    def references(self) -> dict[bytes, tuple[str, ...]]:
        found = {key: record.references for key, (record,) in self.by_prompt.items()}
        if not all(found.values()):
            raise UserError("prompts: a scorer takes `references`. Give every row a column `references` or `answer`.")
        return found

    def policy_for(self, scorer: str, is_needed: bool) -> Any:
        return SimpleNamespace(encoder=self.encoder)


def as_messages(prompt: Any) -> Prompt | None:
    """None if it is no prompt of text alone."""
    if isinstance(prompt, str):
        return question(prompt) if prompt else None
    with suppress(TypeError, LookupError):
        return tuple(Message(turn["role"], _text(turn["content"])) for turn in prompt) or None
    return None


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _items(given: Any) -> Iterable[Any]:
    if hasattr(given, "iloc") and hasattr(given, "columns"):
        return given.to_dict("records")
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise UserError(f"prompts must be a list or one split of a data set, and is {type(given).__name__}.")
    return given


def _right_answers(row: Row) -> tuple[str, ...]:
    found = (value_at(row, name.split(".")) for name in _RIGHT_ANSWERS)
    right: Any = next((each for each in found if each is not None), [])
    return tuple(map(str, right if isinstance(right, list | tuple) else [right]))
