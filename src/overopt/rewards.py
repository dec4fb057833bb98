"""Reward functions that come with overopt."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

from overopt.data.reasoning import final_answer

# Other ways to write the same thing, replaced in this order.
_SPELLINGS = [
    (re.compile(pattern, re.DOTALL), replacement)
    for pattern, replacement in (
        (r"[−–‐]", "-"),
        (r"\\\\", "\0"),  # ends a matrix's row, and is no part of the commands below
        (r"\\(?:left|right|displaystyle)(?![a-zA-Z])|\\[!,;: ]", ""),
        (r"\\?\$", ""),
        (r"\\%", "%"),
        (r"\{,\}", ","),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\frac *(\w|\{[^{}]*\}) *(\w)", r"\\frac\1{\2}"),
        (r"\\(frac|sqrt) *(\w)", r"\\\1{\2}"),
        (r"\^\\circ|\^\{\\circ\}|°", ""),
        (r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1"),
        (r"([_^])\{(\w)\}", r"\1\2"),
        (r"\A[\s*`\"“]+", ""),
        (r"(?<![\s*`\"”.])[\s*`\"”.]+\Z", ""),  # looking behind keeps a long run of spaces from taking minutes
        (r"\A\\[(\[]\s*(.*?)\\[)\]]\Z", r"\1"),
        (r"\A'([^']*)'\Z", r"\1"),
        (r"\A\(?(-?\w+)\)\Z|\A\[([A-Z])\]\Z", r"\1\2"),  # the choice (B)
        (r"(?<=\d)\.0+(?![\w.])", ""),
    )
]
_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+"
_NUMBER = re.compile(rf"([-+]?(?:(?:{_GROUPED}|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{{1,4}})?) ?%?")
_LATEX = re.compile(r"[\\^=\0]")
_OPERATOR = re.compile(r"[-+*/<>()\[\]{}|_]|(?<![a-zA-Z]{2})!|'(?![a-z])|\w, ?\w|\d:\d")
_FUNCTION = re.compile(r"sin|cos|tan|log|exp|sqrt|abs|inf")
_WORD = re.compile(r"[^\W\d_]{3}|[A-Z][A-Za-z]")
# In a text, the punctuation that belongs to a number or a term: -1.5 is not 15.
_MEANINGFUL = re.compile(r"((?<=\d)[-.,:/*](?=\d)|(?<![\w-])(?:-(?=[\w(.])|\.(?=\d)))")


def exact_match(prompts: Sequence[str], answers: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    """1 if the final answer is one of the references.

    Numbers are compared by value, formulas sign by sign, and texts as SQuAD does: apart from letter case,
    punctuation, spacing and articles.
    """
    return [
        float(any(_is_same(_spelled(answer), _spelled(reference)) for reference in right))
        for answer, right in zip(answers, references, strict=True)
    ]


def _spelled(text: str) -> str:
    final = re.sub(r"(?<=\d)(?=[⁰¹²³⁴-⁹⁻])", "^", final_answer(text))  # or NFKC would make 2³ into 23
    text = unicodedata.normalize("NFKC", final)
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text.strip() or final.strip()


def _is_same(answer: str, reference: str) -> bool:
    if (given := _NUMBER.fullmatch(answer)) and (right := _NUMBER.fullmatch(reference)):
        return Decimal(given[1].replace(",", "")) == Decimal(right[1].replace(",", ""))
    both = f"{answer}\n{reference}"
    if _LATEX.search(both):
        return _signs(answer) == _signs(reference)
    if _OPERATOR.search(_ungrouped(both)) and not _WORD.search(_FUNCTION.sub(" ", both)):
        return _signs(answer.casefold()) == _signs(reference.casefold())
    return _words(answer) == _words(reference)


def _signs(formula: str) -> list[str]:
    return re.findall(r"\d+|\S", formula)


def _ungrouped(text: str) -> str:
    return re.sub(rf"(?<![\d.,]){_GROUPED}(?!\d)", lambda number: number[0].replace(",", ""), text)


def _words(text: str) -> list[str]:
    kept = (
        piece if index % 2 else "".join(letter for letter in piece if not unicodedata.category(letter).startswith("P"))
        for index, piece in enumerate(_MEANINGFUL.split(_ungrouped(text.casefold())))
    )
    words = "".join(kept).split()
    return [word for word in words if word not in ("a", "an", "the")] or words or text.split()
