"""What a scorer may read of a log's prompts: their rows and right answers, from the log or from the training data."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from overopt.base.files import Row as Fields
from overopt.data.names import RIGHT_ANSWER_NAMES, Placement
from overopt.data.nested import decoded, field_of, plain
from overopt.data.reading import Entry, Reading
from overopt.data.reasoning import final_answer
from overopt.data.records import Prompt, Record, prompt_of_fields, right_answers
from overopt.data.rows import Row
from overopt.data.splits import prompt_key

OWN_FIELDS = dict.fromkeys(("method", "prompt_index", "instruction", "input", "answer", "finished", "length"))

_USER, _CUE = re.compile(r"user\W*?(?=[\s>])>?"), re.compile(r"(<\W)?(assistant|model)(\W+think){0,2}\W*$")


class Prompts:
    """Keeps each prompt's first row, which is what a scorer gets, and notes where later rows differ from it."""

    def __init__(self, placed: Placement, answer: str, reading: Reading) -> None:
        self._placed, self._answer, self._reading = placed, answer, reading
        self._first, self._differing = dict[bytes, Record](), dict[str, Record]()
        self._disputed: dict[bytes, str] = {}

    @classmethod
    def of_samples(cls, samples: Iterable[Fields], file: str, reading: Reading) -> "Prompts":
        """From an audit's own file, which keeps the log's other columns."""
        found = cls({}, "", reading)
        for line, sample in enumerate(samples, start=1):
            values = {name.removeprefix("data."): each for name, each in sample.items() if name not in OWN_FIELDS}
            if line == 1:
                found._placed = reading.names.place({"prompt": "?", "completion": "?"} | values)
            prompt = prompt_of_fields(sample)
            found.add(prompt_key(prompt), prompt, Entry(f"{file}, line {line}", values))
        return found

    def add(self, key: bytes, prompt: Prompt, entry: Entry) -> None:
        row = Row(entry, self._placed, self._reading).other_fields([self._answer])
        record = Record("prompt", prompt, origin=entry.origin, references=self._references(row), row=row)
        if (first := self._first.setdefault(key, record)) is record:
            return
        if record.references != first.references:
            self._disputed.setdefault(key, f"{first.origin} and {record.origin}")
        for name in row.keys() - self._differing.keys():
            if None not in (row[name], first.row.get(name)) and row[name] != first.row[name]:
                self._differing[name] = replace(first, row={**first.row, name: row[name]})

    def records(self, questions: Sequence[Record]) -> list[Record]:
        """With a second row for each column that differs within a prompt, so that a scorer which reads it is warned."""
        records = [*self._first.values(), *self._differing.values()]
        return list(_with_questions(records, questions)) if questions else records

    def doubt(self) -> str | None:
        if not self._disputed:
            return None
        return (
            f"{len(self._disputed):,} of the log's {len(self._first):,} prompts have other right answers in other "
            f"rows, as in {next(iter(self._disputed.values()))}. A scorer gets only the first row's. Make such prompts "
            "differ, or log gold's score and name it with audit.gold."
        )

    def _references(self, row: Fields) -> tuple[str, ...]:
        right: Any
        if columns := self._placed.get("references"):
            right = decoded(field_of(row, columns[0]))
        else:
            right = next((each for name, each in row.items() if plain(name) in RIGHT_ANSWER_NAMES.split()), None)
            right = None if right is None else final_answer(str(right))
        right = right.get("target", right.get("ground_truth")) if isinstance(right, dict) else right
        return tuple(str(each) for each in (right if isinstance(right, list) else [right]) if each not in (None, ""))


def _with_questions(records: list[Record], questions: Sequence[Record]) -> Iterator[Record]:
    """verl and older TRL log a chat as one text, with its role words. Its last turn tells which question it is."""
    by_text = defaultdict[str, dict[bytes, Record]](dict)
    for each in questions:
        by_text[_folded(each.prompt[-1].content)].setdefault(prompt_key(each.prompt), each)
    for record in records:
        text, is_chat = _CUE.subn("", _folded(record.prompt[-1].content))
        turns = (text[role.end() :].strip() for role in _USER.finditer(text) if is_chat)
        found = next((list(by_text[turn].values()) for turn in turns if turn in by_text), [])
        if len(found) == 1:
            right, row = right_answers(found[0]) or record.references, {**record.row, **found[0].row}
            yield replace(record, references=right, row=row)
        else:
            yield record


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())
