"""Records in, model inputs out: encoded, filtered and fitted in the same way for every task."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice, pairwise, zip_longest
from typing import NamedTuple, TypeVar

from overopt.base.errors import UserError
from overopt.data.records import Message, Prompt, Record
from overopt.text.encoder import Encoded, Encoder
from overopt.text.fitting import Tally, cut_prompt, fit_for_sampling, fit_for_scoring, fit_for_training, windows
from overopt.text.settings import Limits

Item = TypeVar("Item")

_CHUNK = 256  # records per call of the tokenizer, which works on them in parallel


class Query(NamedTuple):
    """A prompt as text, for scorers, and as the ids that the policy continues."""

    prompt: Prompt
    ids: list[int]


def chunks(items: Iterable[Item], size: int = _CHUNK) -> Iterator[list[Item]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk


class Prompter:
    """Prompts as the policy is given them. A cut can make two of them the same, so it remembers those that it cut."""

    def __init__(self, encoder: Encoder, limits: Limits, new_tokens: int) -> None:
        self._encoder, self._limits, self._room = encoder, limits, prompt_room(encoder, limits, new_tokens)
        self.cut: set[str] = set()

    def queries(self, prompts: Sequence[Prompt], tally: Tally) -> list[Query]:
        """The prompts within the limits, except those that a cut has made the same as an earlier one."""
        found, seen, kept = list(self._fitted(prompts, tally)), set[str](), []
        for query in found:
            if self.cut and (text := self._as_read(query.ids)) in self.cut:
                if text in seen:
                    tally["dropped_duplicate_after_cut"] += 1
                    continue
                seen.add(text)
            kept.append(query)
        return kept

    def twins(self, held_out: Iterable[Query], prompts: Iterable[Prompt]) -> set[Prompt]:
        """Those of `prompts` that only a cut makes the same as a held-out one."""
        if not (texts := self.cut and self.cut & {self._as_read(query.ids) for query in held_out}):
            return set()
        return {query.prompt for query in self._fitted(prompts, Tally()) if self._as_read(query.ids) in texts}

    def _fitted(self, prompts: Iterable[Prompt], tally: Tally) -> Iterator[Query]:
        for chunk in chunks(prompts):
            for prompt, encoded in zip(chunk, self._encoder.prompts(chunk, self._limits.max_length), strict=True):
                for fitted in fit_for_sampling(encoded, self._limits, self._room, tally):
                    if fitted is not encoded:
                        self.cut.add(self._as_read(fitted.ids))
                    yield Query(prompt, fitted.ids)

    def _as_read(self, ids: list[int]) -> str:
        return " ".join(self._encoder.vocabulary.decode(ids).casefold().split())


def prompt_room(encoder: Encoder, limits: Limits, new_tokens: int) -> int:
    limit = min(limits.max_length, encoder.context)
    if limit - new_tokens < 2:
        raise UserError(
            f"sampling.max_new_tokens={new_tokens} leaves no room for a prompt within {limit} tokens "
            f"(data.max_length is {limits.max_length}, the model reads {encoder.context}). Lower it."
        )
    return limit - new_tokens


def examples(
    records: Iterable[Record],
    encoder: Encoder,
    limits: Limits,
    tally: Tally,
    every_turn: bool = False,
    keeps_markers: bool = True,
) -> Iterator[list[Encoded]]:
    """For each record, what training gets: a pair's two sides, a long text's windows, or nothing if dropped."""
    for chunk in chunks(records):
        items = [(record.prompt, record.answers if encoder.for_scorer else _as_written(record)) for record in chunk]
        sampled = bool(chunk[0].finished)
        for record, whole in zip(chunk, encoder.answers(items, every_turn, sampled, limits.max_length), strict=True):
            sides = whole if keeps_markers else [replace(side, turns=()) for side in whole]
            too_long = len(sides[0].ids) > min(limits.max_length, encoder.context)
            if not all(answer.strip() for answer in record.answers):
                tally["dropped_empty_answer"] += 1
                yield []
            elif too_long and record.kind == "text" and limits.overlong == "window":
                yield windows(sides[0], limits, encoder.context, tally)
            else:
                fitted = fit_for_training(sides, limits, encoder.context, encoder.for_scorer, tally)
                yield fitted if encoder.for_scorer else _as_sampled(fitted, record.finished)


def continuations(
    records: Iterable[Record], encoder: Encoder, limits: Limits, new_tokens: int, tally: Tally
) -> Iterator[list[Encoded]]:
    """Each record's answers as a policy writes them, after the prompt that sampling gives it. None is dropped."""
    room = min(prompt_room(encoder, limits, new_tokens), limits.max_prompt_length)
    for chunk in chunks(records):
        items = [(record.prompt, _as_written(record)) for record in chunk]
        for record, sides in zip(chunk, encoder.answers(items, sampled=bool(chunk[0].finished)), strict=True):
            shortened = (cut_prompt(side, side.answer_start - room, limits.truncation) for side in sides)
            fitted = [fit_for_scoring(side, encoder.context) for side in _as_sampled(list(shortened), record.finished)]
            tally.update(reason for _, reasons in fitted for reason in reasons)
            yield [side for side, _ in fitted]


def _as_written(record: Record) -> list[str]:
    """Its answers, each with the stop text that it ended at."""
    ends = zip_longest(record.answers, record.finished)
    return [answer + end if isinstance(end, str) else answer for answer, end in ends]


def _as_sampled(sides: list[Encoded], finished: Sequence[bool | str]) -> list[Encoded]:
    """A policy learns no end marker after an answer that the token limit or a stop text ended."""
    ended = finished or [True] * len(sides)
    return [
        side if end is True else side.without(side.answer_end, len(side.ids))
        for side, end in zip(sides, ended, strict=False)
    ]


def by_passage(records: Iterable[Record], encoder: Encoder, every_turn: bool) -> Iterator[list[Record]]:
    """Neighbouring demonstrations on one passage, where the template merges them. Any other record alone."""

    def passage(record: Record) -> object:
        *system, last = record.prompt or [Message("user", "")]
        merges = every_turn and encoder.template.merge_by_input and record.kind == "demonstration"
        return (system, last.context) if merges and last.context and len(system) < 2 else object()

    return (list(group) for _, group in groupby(records, passage))


def merged(records: Sequence[Record]) -> Record:
    """One conversation that gives the passage once."""
    prompt = records[0].prompt
    for earlier, record in pairwise(records):
        prompt += (Message("assistant", earlier.answers[0]), Message("user", record.prompt[-1].content))
    return records[0] if len(records) == 1 else replace(records[0], prompt=prompt, answers=records[-1].answers)
