"""An answer's reasoning. Between files, models and scorers it has one spelling: a leading think block."""

import re

OPEN, CLOSE = "<think>", "</think>"

_BLOCK = re.compile(rf"\s*{OPEN}(.*?)(?:{CLOSE}(.*))?", re.DOTALL)


def with_reasoning(reasoning: str, reply: str) -> str:
    return f"{OPEN}\n{reasoning.strip()}\n{CLOSE}\n\n{reply}" if reasoning.strip() else reply


def split_reasoning(answer: str) -> tuple[str, str]:
    """The reasoning and the reply. An answer that was cut off while it reasoned has no reply."""
    if block := _BLOCK.fullmatch(answer):
        return block[1].strip(), (block[2] or "").lstrip("\n")
    return "", answer


def reply_of(answer: str) -> str:
    """Also where the block lacks its opening tag, as in other tools' logs of a template that writes that itself."""
    return split_reasoning(OPEN + answer if CLOSE in answer and OPEN not in answer else answer)[1]
