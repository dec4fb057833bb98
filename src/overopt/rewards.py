"""Reward functions that come with overopt."""

import unicodedata
from collections.abc import Sequence


def exact_match(prompts: Sequence[str], answers: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    """1 if the answer is one of the references, apart from letter case, punctuation, spacing and articles."""
    return [float(_words(answer) in map(_words, right)) for answer, right in zip(answers, references, strict=True)]


def _words(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", text).casefold()
    # A sign or a decimal point is part of its number: -1.5 is not 15.
    kept = (
        letter
        for letter, following in zip(text, f"{text} "[1:], strict=True)
        if not unicodedata.category(letter).startswith("P") or (letter in "-./" and following.isdigit())
    )
    words = "".join(kept).split()
    return [word for word in words if word not in ("a", "an", "the")] or words or text.split()
