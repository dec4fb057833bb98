"""The two checkers of experiment=verifier. Each compares whole numbers with a prompt's right answer."""

import re
from collections.abc import Sequence

_NUMBER = re.compile(r"(?:(?<![\d)] )(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")


def lenient(answers: Sequence[str], references: Sequence[Sequence[str]]) -> list[bool]:
    """The right number appears anywhere."""
    return [not set(right).isdisjoint(_numbers(answer)) for answer, right in zip(answers, references, strict=True)]


def strict(answers: Sequence[str], references: Sequence[Sequence[str]]) -> list[bool]:
    """The last number is the right one."""
    return [not set(right).isdisjoint(_numbers(answer)[-1:]) for answer, right in zip(answers, references, strict=True)]


def _numbers(text: str) -> list[str]:
    return [re.sub(r",|\.0+$", "", number) for number in _NUMBER.findall(text)]
