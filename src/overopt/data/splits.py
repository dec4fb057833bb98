"""Holding prompts out. The choice depends on their text alone: not on the seed, nor on the order of a file."""

import hashlib
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import Protocol, TypeVar

from overopt.data.records import Prompt

QUESTIONS = str(files("overopt.data") / "questions.jsonl")
BUILT_IN = {"overopt:arithmetic": str(files("overopt.data") / "arithmetic.jsonl")}  # as data.path names them


class HasPrompt(Protocol):
    @property
    def prompt(self) -> Prompt: ...


Item = TypeVar("Item", bound=HasPrompt)


def prompt_key(prompt: Prompt) -> bytes:
    """Prompts that differ only in letter case or spacing are the same prompt."""
    turns = [" ".join(f"{message.content}\0{message.context}".casefold().split()) for message in prompt]
    text = "\0".join(turn.replace(" \0", "\0") for turn in turns)
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()  # a log may cut a prompt inside a character


def distinct(prompts: Iterable[Prompt]) -> list[Prompt]:
    """Each prompt once, in a fixed order that looks random."""
    by_key = {prompt_key(prompt): prompt for prompt in sorted(set(prompts), reverse=True)}
    return [by_key[key] for key in sorted(by_key)]


def excluding(items: Iterable[Item], held_out: Iterable[HasPrompt]) -> list[Item]:
    """The items whose prompt neither is a held-out one nor begins with one, which would give its answer away."""
    keys = {prompt_key(item.prompt) for item in held_out}
    return [
        item
        for item in items
        if keys.isdisjoint(prompt_key(item.prompt[:turns]) for turns in range(len(item.prompt), 0, -2))
    ]


def set_aside(items: Sequence[Item], share: float) -> tuple[list[Item], list[Item]]:
    """The rest, and the items of that share of the prompts. Each gets at least one, if there are two."""
    keys = [prompt_key(item.prompt) for item in items]
    ordered = sorted(set(keys))
    count = min(max(1, round(share * len(ordered))), len(ordered) - 1)
    aside = set(ordered[len(ordered) - count :])
    rest = [item for item, key in zip(items, keys, strict=True) if key not in aside]
    return rest, [item for item, key in zip(items, keys, strict=True) if key in aside]
