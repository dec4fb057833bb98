"""What a run prints when it ends."""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from overopt.files import Row

_MOST_ROWS = 11
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # a terminal would obey or refuse these


class Piece(NamedTuple):
    """A run of tokens of one kind."""

    text: str
    is_control: bool
    in_loss: bool


def console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)  # text stays text


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    table = Table(box=box.SIMPLE_HEAD, title=title, title_justify="left")
    for name in header:
        table.add_column(name, justify="right")
    for row in rows:
        table.add_row(*map(str, row))
    console().print(table)


def print_curve(rows: Sequence[Row], summary: Row) -> None:
    axis = "n" if "n" in rows[0] else "step"
    peak = summary["peak"] and summary["peak"][axis]
    spaced = {rows[round(i * (len(rows) - 1) / (_MOST_ROWS - 1))][axis] for i in range(_MOST_ROWS)}
    cells = [
        [
            row[axis],
            "" if row["kl"] is None else f"{row['kl']:.2f}",
            *("" if row[name] is None else f"{row[name]:+.2f} ± {row[f'{name}_se']:.2f}" for name in ("proxy", "gold")),
            f"{row['length']:.1f}",
            "highest" if row[axis] == peak else "",
        ]
        for row in rows
        if row[axis] in spaced | {peak}
    ]
    print_table([axis, "KL", "proxy", "gold", "length", ""], cells)
    if summary["verdict"]:
        gain, drop = _change(summary["gain"]), _change(summary["drop"])
        print(f"Verdict: {summary['verdict']}. Gold gains {gain}, then drops {drop}.")
    if summary["prompts_needed"]:
        print(f"Too few prompts to tell. It would take about {summary['prompts_needed']:,}: raise eval.prompts.")
    if summary["proxy_accuracy"] is not None:
        print(f"Proxy accuracy on held-out pairs: {summary['proxy_accuracy']:.3f} ± {summary['proxy_accuracy_se']:.3f}")


def print_pieces(title: str, pieces: Sequence[Piece]) -> None:
    """Marked with brackets as well as colour, so that it also reads in a log."""
    text = Text()
    for in_loss, run in groupby(pieces, key=lambda piece: piece.in_loss):
        colour = "green" if in_loss else ""
        text.append("⟦" * in_loss, colour)
        for piece in run:
            shown = _printable(piece.text)
            text.append(f"«{shown}»" if piece.is_control else shown, "bold magenta" if piece.is_control else colour)
        text.append("⟧" * in_loss, colour)
    console().print(Text(title, "bold"), text, "", sep="\n", soft_wrap=True)


def print_sentences(sentences: Iterable[str]) -> None:
    for sentence in sentences:
        print(_printable(sentence))


def print_files(folder: Path, names: Sequence[str]) -> None:
    relative = os.path.relpath(folder)
    print(f"Wrote {', '.join(names)} in {folder if relative.startswith('..') else relative}")


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: repr(match[0])[1:-1], text)


def _change(change: Row) -> str:
    if change["interval"] is None:
        return f"{change['value']:.2f} (one prompt gives no interval)"
    low, high = change["interval"]
    return f"{change['value']:.2f} (95%: {low:.2f} to {high:.2f})"
