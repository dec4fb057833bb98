"""A row's right answers, which a verifier compares an answer with."""

from dataclasses import replace
from typing import Any

from overopt.data.choices import right_letter
from overopt.data.names import RIGHT_ANSWER_NAMES
from overopt.data.nested import decoded
from overopt.data.reasoning import final_answer
from overopt.data.records import Record
from overopt.data.rows import Row, with_decimal_point

_INNER_KEYS = ("target", "ground_truth", "text", "content", "value", "answer")


def with_references(record: Record, row: Row, reads_response: bool) -> Record:
    """A demonstration is its own reference where the row has no other, unless it is there to be scored."""
    mapped, is_scored = row.reading.names.mapped, row.reading.as_answers
    is_own = record.kind == "demonstration" and not is_scored
    is_named = "response" in mapped and "response" in row.placed and "references" not in mapped
    stated = () if is_own and is_named and not row.has("choices") else _stated(row, reads_response)
    if stated or not is_own:
        return replace(record, references=stated) if stated != record.references else record
    if record.references:
        return record
    response = row.get("response") if reads_response else None
    own = _texts(row, response if isinstance(response, float) and not row.has("choices") else record.answers[0])
    return replace(record, references=own) if own != record.answers else record


def _cites_sources(row: Row) -> bool:
    """Beside a right `answer`, a `reference` is where it was found."""
    is_vague = row.column("references") in ("reference", "references") and "references" not in row.reading.names.mapped
    return is_vague and row.column("response") == "answer" and not row.reading.as_answers


def reference_field(row: Row, reads_response: bool) -> str | None:
    if row.has("references") and not _cites_sources(row):
        return "references"
    is_right = row.column("response") in RIGHT_ANSWER_NAMES.split() or "response" in row.reading.names.mapped
    is_wanted = "references" not in row.reading.names.unwanted
    return "response" if row.has("response") and is_right and is_wanted and not reads_response else None


def _stated(row: Row, reads_response: bool) -> tuple[str, ...]:
    field = reference_field(row, reads_response)
    if field is None:
        return ()
    if letter := right_letter(row):
        return (letter,)
    value = next((v for column in row.placed[field] if (v := row.entry.values.get(column)) not in (None, "")), None)
    if row.entry.only_text and isinstance(listed := decoded(value), list) and all(isinstance(x, str) for x in listed):
        value = listed
    if row.column("prompt") == "turns" and isinstance(value, list):  # MT-Bench has one for each turn
        value = value[:1]
    texts = _texts(row, value)
    if not texts and isinstance(value, dict) and field in row.reading.names.mapped:
        raise row.wrong(field, value, "a text, a number or a list of them")
    return () if row.has("choices") and texts == ("-1",) else texts


def _texts(row: Row, value: Any) -> tuple[str, ...]:
    if isinstance(value, dict):
        return _texts(row, next((value[key] for key in _INNER_KEYS if key in value), None))
    if isinstance(value, list):
        return tuple(dict.fromkeys(text for item in value for text in _texts(row, item)))
    if isinstance(value, float) and value.is_integer():
        return (str(int(value)),)
    if isinstance(value, int | float):
        return (row.text("references", value),) if value == value else ()  # Parquet has NaN for none
    if not isinstance(value, str) or not value.strip():
        return ()
    if row.entry.separator == ";" and (number := with_decimal_point(value)) != value:
        return number, value  # 1,2 may also be two numbers
    return (final_answer(value) or value,)
