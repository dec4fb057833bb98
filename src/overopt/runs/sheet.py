"""A sheet on which people give the gold scores. It is shuffled, and shows neither the step nor the proxy."""

import csv
import os
import shlex
from pathlib import Path

import numpy as np

from overopt.analysis.answers import Answers
from overopt.base import seeds
from overopt.base.errors import UserError
from overopt.base.files import Row, write_json
from overopt.config import Config, part
from overopt.data.containers import entries_of, format_of
from overopt.data.limits import LARGEST_SCORE
from overopt.data.nested import plain
from overopt.data.reading import Reading
from overopt.data.records import prompt_of_fields
from overopt.data.rows import Row as Cells
from overopt.data.settings import ReadSettings
from overopt.reporting.conclusions import as_text_cell
from overopt.reporting.result import Measured, read_up_to
from overopt.scorer_kinds import NoGold
from overopt.scorers.background import text_of
from overopt.store.keys import digest

SHEET_FILE, KEY_FILE, FORMAT = "sheet.csv", "sheet-key.json", 1


def offer_sheet(measured: Measured, config: Config, folder: Path) -> bool:
    """If there is a budget, and no gold to spend it. A sheet that exists may hold people's work, so it stays."""
    if not config.gold.budget or "gold" in measured.curve.units or not isinstance(config.gold, NoGold):
        return False
    if (folder / SHEET_FILE).exists():
        raise UserError(f"{folder / SHEET_FILE} exists, and may hold scores. Move it, or set another hydra.run.dir.")
    chances = Answers.of(measured.samples(), measured.curve).chosen_for_gold(config.gold.budget, config.seed)
    chosen = {_id(row, each): (row, each) for row, each in enumerate(measured.samples()) if not np.isnan(chances[row])}
    with (folder / SHEET_FILE).open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(["id", "prompt", "answer", "score"])
        for name in seeds.generator(config.seed, "sheet").permutation(sorted(chosen)):
            sample = chosen[name][1]
            turns = prompt_of_fields(sample)
            prompt = "\n\n".join(f"{turn.role}: " * (len(turns) > 1) + text_of(turn) for turn in turns)
            writer.writerow([name, as_text_cell(prompt), as_text_cell(sample["answer"]), ""])
    write_json(
        folder / KEY_FILE, {"format": FORMAT, "rows": {name: [row, chances[row]] for name, (row, _) in chosen.items()}}
    )
    place = os.path.relpath(folder)
    print(f"Have people give each of the {len(chosen):,} rows of {Path(place, SHEET_FILE)} a score. Then run:")
    print(shlex.join(["overopt", "task=score", f"data.path={place}", f"score.sheet={Path(place, SHEET_FILE)}"]))
    return True


def read_sheet(config: Config, sheet: Path, folder: Path | None) -> dict[int, tuple[float, float | None]]:
    """By the row of samples.jsonl: the chance with which it was drawn, and its score."""
    if folder is None or not (folder / KEY_FILE).is_file():
        raise UserError(f"score.sheet: data.path must be the run folder that the sheet came from, with its {KEY_FILE}.")
    if not sheet.is_file() or format_of(sheet.name) in (None, ".txt"):
        raise UserError(f"score.sheet: {sheet} is no CSV file. Save the sheet as CSV UTF-8, and name that.")
    key, scores = read_up_to(FORMAT, folder / KEY_FILE)["rows"], dict[str, float | None]()
    reading = Reading(str(sheet), part(config.data, ReadSettings), "score.sheet")

    def rows() -> list[Cells]:
        entries = entries_of(sheet, sheet.name, reading)
        named = (each._replace(values={plain(name): cell for name, cell in each.values.items()}) for each in entries)
        return [Cells(entry, {"score": ("score",)}, reading) for entry in named]

    reading.all_rows = rows
    for row in rows():
        name, origin = str(row.entry.values.get("id", "")).strip().lower(), row.entry.origin
        if name not in key or "score" not in row.entry.values:
            raise UserError(
                f"{origin}: this is no row of the run's sheet. Keep its columns `id` and `score` as they were."
            )
        if name in scores:
            raise UserError(f"{origin}: the id {name} is there twice. Keep one row, with the mean of its scores.")
        cell = row.entry.values["score"]
        scores[name] = score = row.optional_number("score", cell)
        if (score is None and str(cell or "").strip()) or abs(score or 0) > LARGEST_SCORE:
            raise UserError(f"{origin}: the score is {cell!r:.40}. Write a number, the higher the better.")
    blank = [name for name in key if scores.get(name) is None]
    if blank and getattr(config.gold, "on_missing", "") != "skip":
        raise UserError(
            f"{sheet.name}: {len(blank):,} of the {len(key):,} answers have no score, such as {blank[0]}. "
            "Fill them in, or set gold.on_missing=skip."
        )
    return {row: (chance, scores.get(name)) for name, (row, chance) in key.items()}


def _id(row: int, sample: Row) -> str:
    """It begins with a letter, or a spreadsheet would take some for numbers."""
    return f"r{digest([row, sample['instruction'], sample['answer']])[:12]}"
