"""The training step that a logged answer belongs to. Answers of different steps come from different policies."""

import re

from overopt.data.rows import Row

Step = int | str  # a checkpoint may have a name and no number

_WORDS = "step|iteration|iter|checkpoint|ckpt|epoch"
_IN_A_VALUE = re.compile(rf"(?:.*(?:{_WORDS})[_ =-]?)?(\d{{1,15}})(?:[.,]0+|_hf)?/?", re.IGNORECASE)
_IN_A_NAME = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?<![a-z])(?:{_WORDS})s?[_ =-]?(\d+)",
        r"(?:^|/|(?<![a-z])(?:eval|val|validation|rollouts?|completions|generations)[_-]?)(\d+)[./]",
    )
]


def step_of(row: Row) -> Step | None:
    if "step" in row.reading.names.unwanted:
        return None
    if row.has("step") and (value := row.get("step")) not in (None, ""):
        number = _IN_A_VALUE.fullmatch(str(value).strip())
        return int(number[1]) if number else str(value)
    return next((int(found[1]) for pattern in _IN_A_NAME if (found := pattern.search(row.entry.file))), None)


def step_source(row: Row) -> str:
    return f"the column '{row.placed['step'][0]}'" if row.has("step") else "the files' names"


NOT_STEPS = "If these are no steps of a training run, ignore them with data.columns.step="
