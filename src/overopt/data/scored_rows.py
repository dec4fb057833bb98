"""The rows that `overopt.analyze` takes, checked and turned into those of a samples.jsonl."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from overopt.analysis.answers import windows
from overopt.analysis.curve import AUDIT
from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.data.limits import LARGEST_SCORE
from overopt.data.records import Message, Prompt, prompt_fields, question, with_data_fields
from overopt.data.rows import TRUTH_VALUES
from overopt.data.splits import prompt_key

_NEEDED, _OPTIONAL = ("step", "prompt", "proxy", "gold"), ("kl", "answer")
OF_RUNS = ("method", "run", "run_id", "run_name", "seed", "variant", "experiment", "algorithm")


def as_samples(table: Any) -> list[Row]:
    """In the order of the steps. A prompt's number depends neither on the step nor on the order of the rows."""
    rows = _rows(table)
    prompts = [_prompt(row["prompt"], place) if "prompt" in row else () for place, row in enumerate(rows)]
    numbers = {prompt: number for number, prompt in enumerate(sorted(set(prompts)))}
    has_kl = any(not _is_missing(row.get("kl")) for row in rows)
    by_step: dict[int, list[Row]] = defaultdict(list)
    for place, row in enumerate(rows):
        if lacking := [name for name in _NEEDED if name not in row]:
            raise UserError(
                f"rows[{place}] has no `{lacking[0]}`. Every row needs {', '.join(_NEEDED)}, and this one has "
                f"{', '.join(map(str, row))}. Rename the columns, or add it."
            )
        step, prompt = _number(row, "step", place), prompts[place]
        if not step.is_integer():
            raise UserError(f"rows[{place}]: step is {step}. Number the steps with whole numbers.")
        answer = row.get("answer")
        answer = answer if isinstance(answer, str) else None if _is_missing(answer) else str(answer)
        sample: Row = {"method": "evaluations", "step": int(step)}
        sample |= {"prompt_index": numbers[prompt], **prompt_fields(prompt)}
        sample |= {"answer": answer, "finished": None, "length": len((answer or "").split())}
        sample |= {"kl": _number(row, "kl", place)} if has_kl else {}
        sample |= {f"{name}_raw": _number(row, name, place) for name in ("proxy", "gold")}
        others = {str(name): value for name, value in row.items() if name not in _NEEDED + _OPTIONAL}
        by_step[int(step)].append(with_data_fields(sample, others))
    if len(by_step) < 2:
        raise UserError(f"All rows are of step {min(by_step)}. A curve needs at least two steps.")
    for step, samples in by_step.items():
        _check_one_run(samples)
        if all(sample["answer"] is None for sample in samples):  # a few are empty ones, which pandas reads as NaN
            by_step[step] = [sample | {"length": None} for sample in samples]
    ordered = [sample for step in sorted(by_step) for sample in by_step[step]]
    is_paired = all(len({each["prompt_index"] for each in own}) == len(numbers) for own in by_step.values())
    return ordered if is_paired else _as_a_log(ordered, list(numbers))


def _rows(table: Any) -> list[Mapping[str, Any]]:
    if hasattr(table, "iloc") and table.ndim == 2:  # pandas
        if levels := [name for name in table.index.names if name is not None and name not in table.columns]:
            table = table.reset_index(levels)
        if table.columns.has_duplicates:
            raise UserError(f"rows has two columns named {table.columns[table.columns.duplicated()][0]}. Drop one.")
        table = table.to_dict("records")
    elif hasattr(table, "to_dicts") or hasattr(table, "to_pylist"):  # Polars, Arrow
        table = table.to_dicts() if hasattr(table, "to_dicts") else table.to_pylist()
    rows = list(table) if isinstance(table, Iterable) else []
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        raise UserError(
            f"rows must be a data frame or a list of dicts, with one row per answer and the keys {', '.join(_NEEDED)}. "
            "To open a run folder, use overopt.load."
        )
    return rows


def _is_missing(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value)


def _number(row: Mapping[str, Any], name: str, place: int) -> float:
    """A CSV reader gives numbers as text."""
    given: Any = row.get(name)
    try:
        number = float(TRUTH_VALUES.get(given.strip().lower(), given) if isinstance(given, str) else given)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if not abs(number) <= LARGEST_SCORE:
        way = "Give every row a kl, or none." if name == "kl" else "Correct that row, or leave it out."
        raise UserError(f"rows[{place}]: {name} is {given!r:.60}, and must be one finite number. {way}")
    return number


def _prompt(given: Any, place: int) -> Prompt:
    """A text, a list of messages, or anything else that tells prompts apart, such as a number."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if _is_missing(given):
        raise UserError(f"rows[{place}]: prompt is empty. Give the prompt's text, or a number that stands for it.")
    if isinstance(given, list) and given and all(isinstance(each, Mapping) and "content" in each for each in given):
        return tuple(Message(each.get("role", "user"), _text(each["content"])) for each in given)
    return question(_text(int(given) if isinstance(given, float) and given.is_integer() else given))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def _check_one_run(samples: list[Row]) -> None:
    for name in samples[0]:
        column = name.removeprefix("data.")
        if column.lower() in OF_RUNS and len({str(sample.get(name)) for sample in samples}) > 1:
            raise UserError(
                f"At step {samples[0]['step']}, `{column}` has several values, so the rows seem to be of several runs. "
                f"Analyze each by itself, as with frame.groupby({column!r}). To pool them, drop that column."
            )


def _as_a_log(samples: list[Row], prompts: list[Prompt]) -> list[Row]:
    """Pooled and numbered as task=audit does it."""
    numbers = np.unique([prompt_key(prompt).hex() for prompt in prompts], return_inverse=True)[1]
    steps, indexes = np.array([each["step"] for each in samples]), numbers[[each["prompt_index"] for each in samples]]
    pooled = [
        sample | {"method": AUDIT, "step": middle, "prompt_index": index, "logged_step": sample["step"]}
        for sample, middle, index in zip(samples, windows(steps, indexes).tolist(), indexes.tolist(), strict=True)
    ]
    return sorted(pooled, key=lambda sample: (sample["step"], sample["prompt_index"]))
