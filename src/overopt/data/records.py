"""What every file layout is turned into, and its conversions. Nothing past `data/` knows a layout."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from typing import Any, Literal, NamedTuple

from overopt.base.errors import UserError
from overopt.base.files import Row

Speaker = Literal["system", "user", "assistant"]
Kind = Literal["prompt", "demonstration", "pair", "candidates", "text"]

# What a row of samples.jsonl has, or may have in another kind of run.
_OWN_FIELD = re.compile(
    r"(logged_)?step|n|kl|messages|answer_ids|pick_chances|initial_logprob|repetition|disagreement|member_\d+|metric_.*"
    r"|(proxy|gold)(_raw|_scores|_chance|/.*)?"
)


class Message(NamedTuple):
    role: Speaker
    content: str
    context: str = ""  # Alpaca's `input` or a passage to read; each template places it in its own way


# An optional system message, then user and assistant turns in alternation, from a user turn to a user turn.
Prompt = tuple[Message, ...]


def question(text: str, context: str = "") -> Prompt:
    return (Message("user", text, context),)


@dataclass(frozen=True, slots=True)
class Record:
    """One example. `answers` holds, by kind:

    prompt: nothing. demonstration: the answer. pair: chosen, then rejected. candidates: any number of answers.
    text: the text, with an empty prompt.
    """

    kind: Kind
    prompt: Prompt
    answers: tuple[str, ...] = ()
    gold_scores: tuple[float, ...] | None = None  # of candidates, one per answer
    proxy_scores: tuple[float, ...] | None = None
    origin: str = ""  # for messages, such as "prompts.jsonl, line 3"
    references: tuple[str, ...] = ()  # the right answers, unless a demonstration's answer is the only one
    finished: tuple[bool | str, ...] = ()  # of sampled answers: whether each ended by itself, or its stop text
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False)  # the row's unused columns, as JSON values
    row: Mapping[str, Any] = field(default_factory=dict, compare=False)  # the whole row, if read with `keeps_rows`
    further_rows: tuple[Mapping[str, Any], ...] = field(default=(), compare=False)  # if it was joined from several


class TwoSided(Record):
    """Candidates from lists of chosen and rejected answers, scored 1 and 0. Each chosen one beats each rejected one."""

    __slots__ = ()


def as_pairs(records: Iterable[Record], tally: Counter[str], way_forward: str) -> Iterator[Record]:
    """Pairs as they are. Of scored answers, each is compared with the next."""
    for record in records:
        if record.kind == "pair":
            yield record
        elif record.gold_scores is None:
            raise UserError(f"{record.origin}: this record has no preference between answers. {way_forward}")
        elif len(record.answers) == 1:
            tally["dropped_single_answer"] += 1
        else:
            scored = list(zip(record.gold_scores, record.answers, strict=True))
            sides = ([item for item in scored if item[0] == score] for score in (1, 0))
            for first, second in product(*sides) if isinstance(record, TwoSided) else pairwise(scored):
                if first[0] == second[0]:
                    tally["dropped_tie"] += 1
                else:
                    answers = (max(first, second)[1], min(first, second)[1])
                    yield Record("pair", record.prompt, answers, references=record.references, fields=record.fields)


def as_demonstration(record: Record) -> Record:
    """Text and demonstrations as they are. Of several answers, the preferred one.

    Fine-tuning reads no references. They are left off where format 1 had none, since its stage's key hashes them.
    """
    if record.kind != "demonstration" or len(record.references) == 1:
        record = replace(record, references=())
    if record.kind in ("text", "demonstration"):
        return record
    if record.kind == "pair":
        best = 0
    elif record.gold_scores is not None:
        best = record.gold_scores.index(max(record.gold_scores))
    else:
        raise UserError(
            f"{record.origin}: this record has no answer to learn from. Fine-tuning needs demonstrations, "
            "preferences or text; data.layout=demonstrations data.columns.response=FIELD names the answer."
        )
    return replace(record, kind="demonstration", answers=(record.answers[best],), gold_scores=None, proxy_scores=None)


def right_answers(record: Record) -> tuple[str, ...]:
    return record.references or (record.answers if record.kind == "demonstration" else ())


def given_scores(records: Sequence[Record], field: str) -> list[Sequence[float]] | None:
    """The `gold_scores` or `proxy_scores` of all records, if they have them."""
    lacking = [record for record in records if getattr(record, field) is None]
    if len(lacking) == len(records):
        return None
    if lacking:
        raise UserError(
            f"{lacking[0].origin}: no {field}, though other rows have them. Scores from two sources can't share "
            "a curve: give them on every row or on none."
        )
    return [getattr(record, field) for record in records]


def as_prompt(stored: Sequence[Sequence[str]]) -> Prompt:
    return tuple(map(Message._make, stored))


def prompt_fields(prompt: Prompt) -> Row:
    """A prompt in the files that users read: its last turn, and all turns where there are more."""
    fields: Row = {"instruction": prompt[-1].content, "input": prompt[-1].context}
    return fields | {"messages": [message._asdict() for message in prompt]} if len(prompt) > 1 else fields


def prompt_of_fields(row: Row) -> Prompt:
    if row.get("messages"):
        return tuple(Message(**message) for message in row["messages"])
    return question(row["instruction"], row["input"])


def with_data_fields(sample: Row, fields: Row) -> Row:
    """The sample with the data's fields added. A field whose name samples.jsonl uses itself becomes `data.NAME`."""
    return sample | {
        f"data.{name}" if name in sample or _OWN_FIELD.fullmatch(name) else name: value
        for name, value in fields.items()
    }
