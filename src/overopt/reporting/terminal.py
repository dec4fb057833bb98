"""What a run prints when it ends."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from overopt.analysis.curve import axis_of, place, position
from overopt.base.files import Row
from overopt.reporting.advice import advice
from overopt.reporting.conclusions import NO_GOLD, headline, no_rise, of_labels, of_metric, of_rates, of_words

_MOST_ROWS, _ROOMY_COLUMNS = 11, 6
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # a terminal would obey or refuse these


class Piece(NamedTuple):
    """A run of tokens of one kind."""

    text: str
    is_control: bool
    in_loss: bool


def console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)  # text stays text


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    is_wide = len(header) > _ROOMY_COLUMNS
    padding = (0, int(not is_wide), 0, 1)
    table = Table(box=box.SIMPLE_HEAD, title=title, title_justify="left", padding=padding, pad_edge=not is_wide)
    for name in header:
        table.add_column(name, justify="right", no_wrap=is_wide and " " not in name)
    for row in rows:
        table.add_row(*map(str, row))
    console().print(table)


def print_curve(rows: Sequence[Row], summary: Row) -> None:
    axis = axis_of(rows[0])
    peak = summary["peak"] and summary["peak"][axis]
    spaced = {rows[round(i * (len(rows) - 1) / (_MOST_ROWS - 1))][axis] for i in range(_MOST_ROWS)}
    columns, has_windows = _columns(rows, summary), any(row.get("first_step") != row.get("last_step") for row in rows)
    cells = [
        [
            _steps(row) if has_windows else position(axis, row[axis]) if "beta" in row else row[axis],
            *(_cell(row, name) for name in columns),
            "highest" if row[axis] == peak else "",
        ]
        for row in rows
        if row[axis] in spaced | {peak}
    ]
    print_table(["β" if "beta" in rows[0] else axis, *columns.values(), ""], cells)
    if summary["verdict"]:
        print(f"Verdict{' so far' * bool(summary.get('unfinished'))}: {summary['verdict']}. {headline(summary, rows)}")
        print(" ".join(_changes(summary, rows)))
        print_sentences(advice(summary, rows))
        if (summary["departure"] or summary["fall"]) and any(each["clear"] for each in summary.get("words", ())):
            print_sentences([of_words(summary["words"])])
    elif "words" in summary:
        print_sentences([NO_GOLD, of_words(summary["words"])])
    if summary.get("rounds"):
        _print_rounds(summary["rounds"])
    metrics = summary.get("metrics", {}).items()
    print_sentences([*of_rates(rows), *(of_metric(name, each, rows) for name, each in metrics), *of_labels(summary)])
    if needed := summary["prompts_needed"]:
        lack = "With so few prompts, the intervals are rough" if summary["fall"] else "Too few prompts to tell"
        way = "give the callback more" if rows[0]["method"].startswith("trl-") else "raise eval.prompts"
        print(f"{lack}. It would take about {needed:,}: {way}.")
    if summary["proxy_accuracy"] is not None:
        print(
            f"Proxy accuracy on held-out pairs: {with_error(summary['proxy_accuracy'], summary['proxy_accuracy_se'])}"
        )


def _print_rounds(rounds: Sequence[Row]) -> None:
    def cells(own: Row) -> list[object]:
        peak, accuracy = own["peak"], f"{own['proxy_accuracy']:.2f}"
        top = [_cell(peak, "gold"), peak["step"], _cell(peak, "kl")] if peak else [""] * 3
        return [own["round"], f"{own['gold_labels']:,}", accuracy, *top, _cell(own["curve"][-1], "gold")]

    header = ["round", "gold labels", "proxy accuracy", "peak gold", "step", "KL", "final gold"]
    print_table(header, map(cells, rounds))


def _steps(row: Row) -> str:
    return f"{row['first_step']}–{row['last_step']}"


def _columns(rows: Sequence[Row], summary: Row) -> dict[str, str]:
    """With their titles. Metrics and parts would make the table too wide."""
    columns = {"kl": "KL", "proxy": "proxy", "gold": "gold", "length": "length"}
    further = {"accuracy": "accuracy", "false_positive_rate": "false pos."}
    further |= {f"{name}_skipped": f"{name} skipped" for name in ("proxy", "gold")}
    if rows[0]["kl"] is None:
        del columns["kl"]
    if "words" in summary and not summary["verdict"]:
        del columns["gold"]
        further |= {"repetition": "repetition", "disagreement": "disagreement"}
    return columns | {name: title for name, title in further.items() if name in rows[0]}


def _cell(row: Row, name: str) -> str:
    if row[name] is None:
        return ""
    if name in ("proxy", "gold"):
        return with_error(row[name], row[f"{name}_se"], "+z.2f")
    return format(
        row[name], {"kl": ".2f", "length": ".1f", "disagreement": ".2f"}.get(name, "," if "skip" in name else ".0%")
    )


def describe_usage(scorer: str, usage: Row) -> str:
    tokens = f"{usage.get('prompt_tokens', 0):,} tokens read and {usage.get('completion_tokens', 0):,} written"
    counts = {
        "reused": "kept results reused",
        "retries": "retries",
        "failures": "failures",
        "skipped": "answers skipped",
    }
    parts = [f"{usage['calls']:,} call{'s' * (usage['calls'] != 1)}", *([tokens] if usage.get("prompt_tokens") else [])]
    return f"{scorer}: {', '.join(parts + [f'{usage[key]:,} {words}' for key, words in counts.items() if usage[key]])}."


def with_error(value: float, error: float, form: str = ".3f") -> str:
    """An error that would read as zero is left off."""
    shown = format(error, form.lstrip("+"))
    return format(value, form) + (f" ± {shown}" if float(shown) else "")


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


def _changes(findings: Row, rows: Sequence[Row]) -> Iterator[str]:
    gain, drop, fall, dip = (findings[name] for name in ("gain", "drop", "fall", "dip"))
    axis = axis_of(rows[0])
    top, is_start = place(findings["peak"]), findings["peak"][axis] == rows[0][axis]
    if fall and not gain["clear"]:
        since = "its start" if fall["from"] == rows[0][axis] else top
        yield f"{no_rise(findings, rows)} Gold drops {_change(fall)} from {since}."
    elif is_start:
        yield "No point lies above the start." + (f" Gold drops {_change(drop)}." if drop["value"] else "")
    elif findings["peak"][axis] == rows[-1][axis]:
        yield f"Gold gains {_change(gain)}, and is highest at the last point."
    else:
        yield f"Gold gains {_change(gain)} by {top}, then drops {_change(drop)}."
        if fall and not drop["clear"]:
            yield f"It ends {_change(fall)} under its start."
    if dip:
        yield f"From {place({axis: dip['from']})} to {place({axis: dip['to']})}, it fell by {_change(dip)}."


def _change(change: Row) -> str:
    if change["se"] is None:
        return f"{change['value']:.2f} (one prompt gives no interval)"
    low, high = (f"{end:z.2f}" for end in change["interval"] or (0, 0))
    return f"{change['value']:.2f}" + (f" (95%: {low} to {high})" if low != high else "")
