"""What every file layout is turned into. Nothing past `data/` knows a layout."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Speaker = Literal["system", "user", "assistant"]
Kind = Literal["prompt", "demonstration", "pair", "candidates", "text"]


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
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False)  # the row's other ones, as JSON values


class TwoSided(Record):
    """Candidates from lists of chosen and rejected answers, scored 1 and 0. Each chosen one beats each rejected one."""

    __slots__ = ()
