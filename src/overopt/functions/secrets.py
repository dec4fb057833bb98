"""Secrets among a function's arguments: which they are, and what stands for them in keys, files and messages.

A secret is never shown and is no part of a key. A value that only might be a secret is shown as a fingerprint, and is
part of keys: if it were an ordinary setting, leaving it out would give two different rewards the same key.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from typing import Any
from urllib.parse import quote, quote_plus

from overopt.base.files import Row
from overopt.functions.conventions import words_of

HIDDEN = "(hidden)"

_SECRET_NOUN = re.compile(
    r"(password|passwd|passphrase|secret|credential|authori[sz]ation|authentication|bearer|cookie|jwt)s?$"
    r"|^(o?auth|basicauth|cred|pwd)s?$"
)
_DOUBTFUL_NOUN = re.compile(r"(api|access|auth)(key|token)|passw(or)?d")  # anywhere in a name, as in api_key_eu
_KEY_OR_TOKEN = re.compile(r"(.*)(key|token)s?")
_OF_ACCESS = re.compile(
    r"(api|access|auth|bearer|secret|private|session|refresh|client|account|license|subscription|signing"
    r"|hf|hub|huggingface|openai|anthropic|azure|gemini|google|openrouter|github|wandb)$"
)
_OF_CONTENT = re.compile(
    r"(rubric|answer|question|prompt|response|completion|reference|solution|truth|label|score|reward|metric|text"
    r"|content|column|field|sort|group|json|input|output|result|target|task|max|min|num|new|total|budget|stop|start"
    r"|end|eos|bos|pad|sep|cls|unk|mask|special|think|thinking|reasoning|yes|no|good|bad|positive|negative|banned"
    r"|forbidden|allowed|required|step)$"
)
_FILLERS = ("value", "values", "str", "string", "list", "header", "headers", "b", "base")
_ISSUED = r"\b(?:sk-|hf_|gh[pos]_|gsk_|xai-|AIza)(?=[\w-]*[A-Z\d])[\w-]{20,}"  # as the usual services issue them
_EMBEDDED = re.compile(
    r"://(?P<login>[^/?#\s]*:[^/\s]+|[^/?#\s]{8,})@"
    r"|[?&](?P<name>[\w.-]+)=(?P<query>[^&#\s]+)"
    r"|(?<![\w.-])(?P<setting>[\w.-]+)(?:=|[\"']: *[\"'])(?=(?P<assigned>[^;&\s\"']{8,}))"  # Password=…; or JSON
    r"|(?<!\S)--(?P<flag>[\w-]+) (?=(?P<flagged>[^-\s]\S{7,}))"
    r"|(?i:^(?:authorization|x-[\w-]*(?:key|token)|api-key): *)(?P<header>.+)"
    r"|\bBearer +(?P<bearer>(?![a-z]+\b[.,]?(?:\s|$))\S{8,})"
    rf"|(?P<issued>{_ISSUED})"
)
_FINGERPRINTED = re.compile(r"[)}].* #[0-9a-f]{8}$", re.DOTALL)
_SHORTEST_CREDENTIAL = 8


class _Name(IntEnum):
    """What an argument's name suggests about its value."""

    PLAIN = 0
    DOUBTFUL = 1  # some key or token
    SECRET = 2


@dataclass(frozen=True)
class Interpolated:
    """A value that the settings only refer to, as with ${oc.env:NAME}."""

    text: str
    value: Any = field(repr=False)


def with_origins(values: Any, written: Any) -> Any:
    """The values, with those marked that are interpolations in `written`, the same settings as the user wrote them."""
    is_reference = isinstance(written, str) and "${" in written
    if isinstance(values, dict):
        by_name = written if isinstance(written, dict) else dict.fromkeys(values, written if is_reference else None)
        return {name: with_origins(value, by_name.get(name)) for name, value in values.items()}
    if isinstance(values, list):
        is_alike = isinstance(written, list) and len(written) == len(values)
        return list(
            map(with_origins, values, written if is_alike else [written if is_reference else None] * len(values))
        )
    if is_reference:
        return Interpolated(written, values)
    return written if values == HIDDEN and written is not None else values  # format 1 hid more than secrets


def revealed(value: Any) -> Any:
    """What the function gets: a copy, which it may change."""
    if isinstance(value, dict):
        return {name: revealed(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(revealed, value))
    return value.value if isinstance(value, Interpolated) else value


def counted(arguments: Row) -> Row:
    """What a stage's key is made of."""
    return _mapped(arguments, _counted)


def shown(arguments: Row) -> Row:
    """What may be written down."""
    return _mapped(arguments, _shown)


def comparable(saved: Row, written: Any = None) -> Row:
    """The arguments in a summary of any release, safe to show, and equal where only their secrets differ."""

    def compared(value: Any, kind: _Name) -> Any:
        text = revealed(value)
        if isinstance(text, str) and (text == HIDDEN or _FINGERPRINTED.search(text)):
            return text
        is_reference = kind > _Name.PLAIN and isinstance(text, str) and "${" in text
        return HIDDEN if is_reference or _is_secret(value, kind) else _shown(value, kind)

    return _mapped(with_origins(saved, written), compared)


def shown_as_typed(key: str, typed: Any) -> Any:
    """The value of an override, in which interpolations still stand as text."""

    def as_typed(value: Any, kind: _Name) -> Any:
        return _reference(value, kind) if isinstance(value, Interpolated) else _shown(value, kind)

    return _mapped(with_origins(typed, typed), as_typed, max(map(_kind, key.split("."))))


def may_be_secret(key: str) -> bool:
    return "argument" in key or _kind(key) > _Name.PLAIN


def in_the_clear(arguments: Row) -> list[str]:
    """The dotted names of the secrets that the user wrote out."""

    def is_clear(value: Any, kind: _Name) -> bool:
        if isinstance(value, Interpolated):
            is_default = _is_secret(value, kind) and _reference(value, kind) != value.text
            return (is_default and str(value.value) in value.text) or _without_credentials(value.text) != value.text
        if _is_secret(value, kind):
            return not any(isinstance(each, Interpolated) for each in _scalars(value))
        is_likely = kind is _Name.DOUBTFUL and _could_be_issued(value)
        return is_likely or (isinstance(value, str) and _without_credentials(value) != value)

    return [name for name, value, kind in _leaves(arguments) if is_clear(value, kind)]


def scrubbed(text: str, arguments: Row) -> str:
    """A function's error or log text, with the secrets of its arguments and of the environment hidden."""
    found = {
        value for name, value in os.environ.items() if _is_secret_variable(name) and len(value) >= _SHORTEST_CREDENTIAL
    }
    for _, value, kind in _leaves(arguments):
        plain = revealed(value)
        if _is_secret(value, kind) or (isinstance(plain, str) and (kind or isinstance(value, Interpolated))):
            found |= {str(each) for each in _scalars(plain)}
        if isinstance(plain, str):
            found |= {part for each in _credentials(plain) for part in (each[0], *each[0].split(":"))}
    found |= {word for each in found for word in each.split() if _could_be_issued(word)}  # as after "Bearer"
    spellings = (str, quote, quote_plus, lambda each: repr(each)[1:-1], lambda each: json.dumps(each)[1:-1])
    for each in sorted({spell(each) for each in found if len(each) > 3 for spell in spellings}, key=len, reverse=True):
        text = text.replace(each, HIDDEN)
    return _without_credentials(text)


@cache
def _is_secret_variable(name: str) -> bool:
    return bool(_kind(name)) and "PWD" not in name


def _kind(name: object) -> _Name:
    """It goes by the last word, so `api_key` is a secret and `secret_word` is none."""
    words = words_of(str(name))
    while words and words[-1] in _FILLERS:
        words.pop()
    if words and _SECRET_NOUN.search(words[-1]):
        return _Name.SECRET
    if not (match := _KEY_OR_TOKEN.fullmatch("".join(words))):
        is_doubtful = _DOUBTFUL_NOUN.search("".join(words)) or words[-1:] in (["pass"], ["pw"], ["pat"], ["sig"])
        return _Name.DOUBTFUL if is_doubtful else _Name.PLAIN
    if _OF_ACCESS.search(match[1]):
        return _Name.SECRET
    return _Name.PLAIN if any(map(_OF_CONTENT.fullmatch, words[-2:-1])) else _Name.DOUBTFUL


def _is_secret(value: Any, kind: _Name) -> bool:
    """Booleans, floats and small integers are never secrets, whatever their names."""
    plain = revealed(value)
    if kind is _Name.SECRET:
        return any((isinstance(each, str) and each) or (type(each) is int and each > 999) for each in _scalars(plain))
    if kind is _Name.PLAIN or not _could_be_issued(plain):
        return False
    is_from_environment = isinstance(value, Interpolated) and "oc.env" in value.text
    return is_from_environment or bool(re.search(rf"{_ISSUED}|(?=[A-Za-z]*\d)[A-Za-z\d]{{20}}", plain))


def _could_be_issued(value: Any) -> bool:
    return isinstance(value, str) and len(value) >= _SHORTEST_CREDENTIAL and len(value.split()) == 1


def _counted(value: Any, kind: _Name) -> Any:
    if _is_secret(value, kind):
        return HIDDEN
    return _without_credentials(plain) if isinstance(plain := revealed(value), str) else plain


def _shown(value: Any, kind: _Name) -> Any:
    safe = _counted(value, kind)
    if isinstance(value, Interpolated):
        reference = _reference(value, kind)
        return reference if _is_secret(value, kind) else f"{reference} #{_fingerprint(safe)}"
    if kind is _Name.DOUBTFUL and isinstance(safe, str) and safe not in (HIDDEN, ""):
        return f"{HIDDEN} #{_fingerprint(safe)}"
    return safe


def _reference(value: Interpolated, kind: _Name) -> str:
    """Without its default, as in ${oc.env:NAME,DEFAULT}, where that may be a secret too."""
    text = re.sub(r"(\$\{oc\.env: *\w+) *,[^{}]*\}", r"\1}", value.text) if kind else value.text
    return _without_credentials(text)


def _fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]


def _credentials(text: str) -> Iterator[tuple[str, int]]:
    """Those inside a text, such as a URL or a header, each with its position."""
    for match in _EMBEDDED.finditer(text):
        group = str(match.lastgroup)
        found, name = match[group], match["name"] or match["setting"] or match["flag"]
        kind = _kind(name) if name else _Name.SECRET
        if "${" not in found and (kind is _Name.SECRET or (kind and group == "query" and _could_be_issued(found))):
            yield found, match.start(group)


def _without_credentials(text: str) -> str:
    kept, end = [], 0
    for found, start in _credentials(text):
        if start >= end:  # one may lie inside another
            kept.append(text[end:start])
        end = max(end, start + len(found))
    return HIDDEN.join([*kept, text[end:]])


def _mapped(value: Any, change: Callable[[Any, _Name], Any], kind: _Name = _Name.PLAIN) -> Any:
    """What lies under a name is of that name's kind, and a secret is one thing, whatever its parts."""
    if isinstance(value, dict) and kind < _Name.SECRET:
        return {name: _mapped(each, change, max(kind, _kind(name))) for name, each in value.items()}
    if isinstance(value, list) and kind < _Name.SECRET:
        return [_mapped(each, change, kind) for each in value]
    return change(value, kind)


def _leaves(value: Any, key: str = "", kind: _Name = _Name.PLAIN) -> Iterator[tuple[str, Any, _Name]]:
    """What `_mapped` would change, under its dotted name."""
    if isinstance(value, dict | list) and kind < _Name.SECRET:
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(each, f"{key}.{name}" if key else str(name), max(kind, _kind(name)))
    else:
        yield key, value, kind


def _scalars(value: Any) -> list[Any]:
    if isinstance(value, dict | list):
        return [part for each in (value.values() if isinstance(value, dict) else value) for part in _scalars(each)]
    return [value]
