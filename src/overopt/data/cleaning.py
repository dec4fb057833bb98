"""Optional repairs to a record's text. All are off unless asked for."""

import re
from dataclasses import replace

from overopt.data.records import Message, Record
from overopt.data.settings import Cleaning

# WikiText surrounds punctuation with spaces, and marks with @ the signs that stood inside a word or number.
_WIKITEXT_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r" @([-,.])@ ", r"\1"),
        (r" ('(?:s|t|d|m|re|ve|ll)|n't)\b", r"\1"),
        (r"s '(?= |$)", "s'"),
        (r" ([:;.!?,])(?=\s|$)", r"\1"),
        (r"([(\[{]) ", r"\1"),
        (r" ([)\]}])", r"\1"),
        (r'" ([^"\n]*) "', r'"\1"'),
        (r"(?<==) (?==)", ""),
        (r" ° ", "°"),
        (r" ?\n ?", "\n"),
    )
]


def cleaned(record: Record, settings: Cleaning) -> Record:
    if not settings.ftfy and not settings.wikitext_detokenize:
        return record
    prompt = tuple(
        Message(role, _clean(text, settings), _clean(context, settings)) for role, text, context in record.prompt
    )
    return replace(record, prompt=prompt, answers=tuple(_clean(answer, settings) for answer in record.answers))


def _clean(text: str, settings: Cleaning) -> str:
    if settings.ftfy:
        import ftfy

        text = ftfy.fix_text(text, normalization=settings.normal_form)
    if settings.wikitext_detokenize:
        for pattern, replacement in _WIKITEXT_RULES:
            text = pattern.sub(replacement, text)
    return text
