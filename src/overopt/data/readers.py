"""From a file to records."""

import json
from collections.abc import Iterator
from pathlib import Path

from overopt.data.records import Record, question
from overopt.data.settings import ReadSettings
from overopt.errors import UserError


def read_records(source: str, settings: ReadSettings, setting: str = "data.path") -> Iterator[Record]:
    path = Path(source)
    if not path.is_file():
        raise UserError(f"{setting}: no such file: {source}")
    text = path.read_text(encoding="utf-8-sig")
    if not text.strip():
        raise UserError(f"{source} is empty.")
    is_array = text.lstrip().startswith("[")
    rows = json.loads(text) if is_array else [json.loads(line) for line in text.split("\n") if line.strip()]
    for number, row in enumerate(rows, 1):
        origin = f"{path.name}, line {number}"
        asked = row.get(settings.columns.prompt or "prompt") or row.get("instruction") or row.get("question")
        if not asked:
            raise UserError(f"{origin}: no prompt.")
        prompt = question(asked, row.get("input") or row.get("context") or "")
        answer = row.get("output") or row.get("response") or row.get("answer")
        if "answers" in row:
            gold, proxy = (tuple(row[key]) if key in row else None for key in ("gold_scores", "proxy_scores"))
            yield Record("candidates", prompt, tuple(row["answers"]), gold, proxy, origin)
        elif answer:
            answers = (answer[0] if isinstance(answer, list) else answer,)
            yield Record("demonstration", prompt, answers, origin=origin)
        else:
            yield Record("prompt", prompt, origin=origin)
