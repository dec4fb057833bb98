"""The parts of an answer: its reasoning, its reply, and the final answer that a worked solution states.

Between files, models and scorers, reasoning has one spelling: a leading think block.
"""

import re

OPEN, CLOSE = "<think>", "</think>"

_BLOCK = re.compile(rf"\s*{OPEN}(.*?)(?:{CLOSE}(.*))?", re.DOTALL)

_AFTER_HASHES = re.compile(r"(?<!#)####[ \t]*(\$?[-+−]?\$?\.?\d[\d,./]*%?)[^\S\n]*$", re.MULTILINE)
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # \{ is a character, and opens no group


def with_reasoning(reasoning: str, reply: str) -> str:
    return f"{OPEN}\n{reasoning.strip()}\n{CLOSE}\n\n{reply}" if reasoning.strip() else reply


def split_reasoning(answer: str) -> tuple[str, str]:
    """The reasoning and the reply. An answer that was cut off while it reasoned has no reply."""
    if block := _BLOCK.fullmatch(answer):
        return block[1].strip(), (block[2] or "").lstrip("\n")
    return "", answer


def reply_of(answer: str) -> str:
    """The answer without its reasoning. The opening tag may be missing, as when a template put it in the prompt."""
    return split_reasoning(OPEN + answer if CLOSE in answer and OPEN not in answer else answer)[1]


def final_answer(text: str) -> str:
    """The first number that ends a line after `####`, unless a box follows; or else what the last box holds; or else
    all but the reasoning. A base model often runs on into another question, and GSM8K's own rule takes the first too.
    """
    reply = reply_of(text)
    stated, boxes = _AFTER_HASHES.search(reply), list(_BOX.finditer(reply))
    if stated and not (boxes and boxes[-1].start() > stated.start()):
        return stated[1].rstrip(".")
    return (boxes[-1][1] or _group(reply[boxes[-1].end() :]) or reply) if boxes else reply


def _group(text: str) -> str:
    """Up to the brace that closes an open group. Nothing if the text was cut off before it."""
    depth = 1
    for brace in _BRACE.finditer(text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[: brace.start()].strip()
    return ""
