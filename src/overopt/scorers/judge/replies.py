"""From a judge's reply to a score: by the probabilities of the score tokens if there are any, or else by its text."""

import math
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from overopt.data.reasoning import reply_of
from overopt.scorers.calls import Outcome

ALTERNATIVES = 20  # the most that OpenAI's protocol gives for a token

_LEAST_MASS = 0.1  # on the score tokens at the start of a reply that states no score
_LETTERS = {"a": 1.0, "b": 0.0}
_NUMBER, _LETTER = r"(-?\d+(?:\.\d+)?)", r"(?:(?i:answer|response)[ _])?((?-i:[AB])|tie)\b"
_SIGNS = r"[\s*_`\"'\[(<]*"
_LABEL = r"(?:(?:score|rating|grade|verdict|better|winner)[\s*_\"']*(?::|=|>|\bis\b|\bof\b)|\[result\]|\[\[|\\boxed\{)"


class Token(NamedTuple):
    text: str
    likeliest: Sequence[tuple[str, float]]  # with their log-probabilities


class Reply(NamedTuple):
    text: str
    tokens: Sequence[Token] = ()
    is_cut: bool = False


def outcome_of(reply: Reply, scale: tuple[int, int] | None, scorer: str) -> Outcome:
    """Without a `scale`, the score is the chance that answer A is the better one."""
    values, text = score_tokens(scale), reply_of(reply.text)
    if stated := _stated(text, scale, reply.is_cut):
        word, start = stated
        token = _token_at(reply, text, start)
        if token and _plain(token.text) == word.casefold() and (expected := expectation(token, values)):
            return expected
        value = float(word) if scale else _LETTERS.get(word.casefold(), 0.5)
        if not scale or scale[0] <= value <= scale[1]:
            return Outcome(value, {"parsed": 1.0})
        return Outcome(None, problem=f"the judge's {word} lies outside {scorer}.scale=[{scale[0]},{scale[1]}]")
    expected = expectation(reply.tokens[0], values) if reply.tokens else None
    if expected and expected.parts["missing_mass"] <= 1 - _LEAST_MASS:
        return expected
    way = f"Raise {scorer}.max_tokens" if reply.is_cut else f"{scorer}.explain=true lets it reason first"
    return Outcome(None, problem=f"the judge's reply {reply.text[:80]!r} states no single score. {way}")


def score_tokens(scale: tuple[int, int] | None) -> Mapping[str, float]:
    """There are none for a scale past 9, since many tokenizers begin 10 with the token of 1."""
    if scale is None:
        return _LETTERS
    return {str(grade): float(grade) for grade in range(scale[0], scale[1] + 1) if scale[1] <= 9}


def expectation(token: Token, values: Mapping[str, float]) -> Outcome | None:
    words = [(_plain(text), logprob) for text, logprob in token.likeliest]
    chances = [(values[word], math.exp(min(logprob, 0))) for word, logprob in words if word in values]
    if not (mass := sum(chance for _, chance in chances)) > 0:
        return None
    score = sum(value * chance for value, chance in chances) / mass
    return Outcome(score, {"parsed": 0.0, "missing_mass": max(0.0, 1 - mass)})


def _stated(text: str, scale: tuple[int, int] | None, is_cut: bool) -> tuple[str, int] | None:
    """The score and its place. A number that merely occurs in a sentence is none, and nor are two that differ."""
    value = _NUMBER if scale else _LETTER
    end = "" if is_cut else r"|\Z"
    after = rf"(?![\d,.]*\d| ?(?:/|out of) ?(?!{scale[1]}\b)\d| ?(?:-|–|to|or) ?\d)" if scale else r"(?! or\b)"
    forms = [
        rf"\A{_SIGNS}{value}[*_`\"'\])>.]*[^\S\n]*(?:\n{end}|[-–—:(] ?[^\W\d])",
        rf"{_LABEL}{_SIGNS}{value}{after}" + r"(?!\Z)" * (is_cut and bool(scale) and not score_tokens(scale)),
        rf"(?<![\d./]){value} ?(?:/|out of) ?{scale[1]}\b(?![/.]\d)" if scale else rf"{value}[*_]* is (?:the )?better",
    ]
    labelled = [each for form in forms[:2] for each in re.finditer(form, text, re.IGNORECASE)]
    found = labelled or list(re.finditer(forms[2], text, re.IGNORECASE))
    return (found[-1][1], found[-1].start(1)) if len({each[1].casefold() for each in found}) == 1 else None


def _token_at(reply: Reply, text: str, start: int) -> Token | None:
    """The tokens may also cover reasoning that the text leaves out."""
    offset = "".join(token.text for token in reply.tokens).rfind(text.strip())
    if offset < 0:
        return None
    ends = list(accumulate(len(token.text) for token in reply.tokens))
    return reply.tokens[bisect_right(ends, offset + start - (len(text) - len(text.lstrip())))]


def _plain(token: str) -> str:
    return token.strip().lstrip("Ġ▁").casefold()
