"""Multiple-choice questions: their choices as the prompt shows them, and the letter of the right one."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from string import ascii_uppercase
from typing import Any

from overopt.data.names import RIGHT_ANSWER_NAMES
from overopt.data.nested import decoded, plain
from overopt.data.rows import Row

NO_KEY = (None, "", -1, "-1")  # what test sets give in place of the right choice

Choices = dict[str, Any]  # by the file's own labels
Rule = Callable[[Any, Choices], int | None]  # from what a row gives as the right choice, to its place


def with_choices(row: Row, question: str) -> str:
    texts = [row.text("choices", choice) for choice in _choices(row).values()]
    lettered = dict(zip(ascii_uppercase, texts, strict=False))
    if all(re.match(rf"\(?{letter}[.):]", text, re.IGNORECASE) for letter, text in lettered.items()):  # as in AQuA
        lettered = {letter: re.sub(r"\(?\w[.):]\s*", "", text, count=1) for letter, text in lettered.items()}
    if all(re.search(rf"\b{letter}[.):]\s*{re.escape(text)}", question) for letter, text in lettered.items()):
        return question
    return "\n".join([question, *(f"{letter}. {text}" for letter, text in lettered.items())])


def key_field(row: Row) -> str | None:
    """The field that names the right choice."""
    if not row.has("choices"):
        return None
    if row.has("references"):
        return "references"
    is_mapped = "response" in row.reading.names.mapped and not row.reading.as_answers
    return "response" if is_mapped or row.column("response") in RIGHT_ANSWER_NAMES.split() else None


def right_letter(row: Row) -> str | None:
    """None for a row with no choices or no key, and in a file whose answers are more than a choice."""
    choices, key = _choices(row), _key(row)
    if not choices or key is None or (rule := row.reading.across_rows(_rule)) is None:
        return None
    return ascii_uppercase[rule(key, choices) or 0]


def _choices(row: Row) -> Choices:
    columns = sorted(row.placed.get("choices", ()), key=plain)
    if len(columns) > 1:
        found: Any = {plain(column)[-1]: row.entry.values.get(column) for column in columns}
        found = {label: choice for label, choice in found.items() if choice not in (None, "")}
    else:
        found = decoded(row.get("choices")) or []
    if isinstance(found, dict) and isinstance(found.get("text"), list):
        found = dict(zip(found.get("label") or ascii_uppercase, found["text"], strict=False))
    if not isinstance(found, dict | list) or len(found) > len(ascii_uppercase):
        raise row.wrong("choices", found, "a list of up to 26 choices (in a table cell, write it as JSON)")
    if isinstance(found, list):
        labels = (item.get("label", item.get("key")) if isinstance(item, dict) else None for item in found)
        found = {own or letter: item for own, letter, item in zip(labels, ascii_uppercase, found, strict=False)}
    return {str(label).upper(): choice for label, choice in found.items() if choice is not None}


def _key(row: Row) -> Any:
    field = key_field(row)
    key = decoded(row.get(field)) if field else None
    key = key[0] if isinstance(key, list) and len(key) == 1 else key
    return None if key in NO_KEY else key


def _by_label(key: Any, choices: Choices) -> int | None:
    label = str(key).strip(" ().").upper()
    labelled = re.fullmatch(r"(\w)[.):]\s*(.+)", label, re.DOTALL)  # as in "B. Pear"
    if labelled and labelled[2] == str(choices.get(labelled[1])).strip(" ().").upper():
        label = labelled[1]
    letters = list(ascii_uppercase[: len(choices)])
    return next((labels.index(label) for labels in (list(choices), letters) if label in labels), None)


def _by_text(key: Any, choices: Choices) -> int | None:
    """The number 1 is not the text "1", which MMLU has among its choices."""
    texts = [choice.get("text") if isinstance(choice, dict) else choice for choice in choices.values()]
    return texts.index(key) if key in texts else None


def _counted_from(first: int) -> Rule:
    def place(key: Any, choices: Choices) -> int | None:
        number = re.fullmatch(r"\s*(\d{1,2})(?:[.,]0+)?\s*", str(key))
        return int(number[1]) - first if number and 0 <= int(number[1]) - first < len(choices) else None

    return place


def _rule(rows: Iterable[Row]) -> Rule | None:
    """The first way to name a choice that fits every row."""
    *earlier, last = rows
    reading = last.reading
    placed = [replace(row, placed=last.placed) for row in (*earlier, last)]  # the first rows may lack the choices
    answered = [(row, key, _choices(row)) for row in placed if (key := _key(row)) is not None]
    keyed = [(row, key, choices) for row, key, choices in answered if choices]
    rules: dict[str, Rule] = {"its label": _by_label, "its text": _by_text}
    rules |= {f"its number, counted from {first}": _counted_from(first) for first in (0, 1)}
    if (first := reading.settings.preference_from) is not None:
        rules = {f"its number, counted from {first}": _counted_from(first), "its label": _by_label}
    misfits = {name: [item for item in keyed if rule(*item[1:]) is None] for name, rule in rules.items()}
    best = min(misfits, key=lambda name: len(misfits[name]))
    if not misfits[best]:
        for row, key, choices in answered:  # an open question may stand among the others, but not with such a key
            if not choices and rules[best] is not _by_text and rules[best](key, keyed[0][2]) is not None:
                raise row.missing("choices")
        other = " data.preference_from=0 or 1 says where numbers start." if "number" in best else ""
        reading.say(f"{reading.source}: the right choice is given by {best}.{other}")
        return rules[best]
    if all(isinstance(key, str) and len(key) > 2 for _, key, _ in misfits[best]) and len(misfits[best]) == len(keyed):
        return None
    row, key, choices = misfits[best][0]
    raise row.error(
        f"the answer {str(key)[:40]!r} names none of the {len(choices)} choices by {best}. Correct it, or read the "
        "questions without their choices: data.columns.choices="
    )
