"""report.html: one file with its data, its downloads, its script and the plotting library inside."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files
from io import BytesIO
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from overopt.analysis.curve import AXIS_NAMES
from overopt.base.files import Row
from overopt.reporting.report import prose, wording
from overopt.reporting.report.findings import cautions
from overopt.reporting.report.page_data import page_data
from overopt.reporting.report.study import Entry, Study, at_kl
from overopt.reporting.report.subject import MEANINGS

_COMPARED = ("peak_gold", "final_gold", "drop", "peak_kl")
_MOST_PICTURES = 12
_LARGEST_DOWNLOAD = 3_000_000  # bytes: the page should still go by mail


def write_page(study: Study, folder: Path, written: Sequence[str]) -> str:
    """`written` names the report's other files, which the page takes in."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_part), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters |= {
        name: getattr(wording, name) for name in ("number", "span", "counted", "shown", "listed", "duration")
    }
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    known = {name for variant in study.variants for name in variant.estimates}
    page = environment.get_template("page.html").render(
        study=study,
        prose=prose,
        compared={name: study.quantities[name] for name in _COMPARED if name in known},
        at_kls={name: study.quantities[name] for name in map(at_kl, study.kls)},
        ranks={name: study.ranks(name) for name in study.ranked_quantities if study.variants[2:]},
        axis_names=AXIS_NAMES,
        cautions=cautions(study),
        subject=_subject(study),
        meanings={key: MEANINGS[key] for key in wording.naming(_settings(study)) if key in MEANINGS},
        details=_pictured([*study.without_gold, *(run for _, run in study.runs if run.picture)]),
        unfinished=_pictured(study.unfinished),
        downloads=_downloads(folder, written),
        data=page_data(study),
        style=_part("page.css"),
        scripts=[get_plotlyjs(), *map(_part, ("plots.js", "page.js"))] if study.variants else [],
    )
    (folder / "report.html").write_text(page, encoding="utf-8", errors="backslashreplace")
    return "report.html"


def _part(name: str) -> str:
    return (files(__package__) / "web" / name).read_text(encoding="utf-8")


def _settings(study: Study) -> list[Row]:
    return [variant.settings for variant in study.variants]


def _subject(study: Study) -> dict[str, dict[str, list[str]]]:
    """By topic, each description with the variants that it holds for. Those are left out if it holds for all."""
    alone = study.without_gold if study.variants or study.without_gold else study.unfinished
    runs = [*((variant.title, run) for variant, run in study.runs), *((run.name, run) for run in alone)]
    topics: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, run in runs:
        for topic, text in run.origin.subject.items():
            topics[topic][text].append(name)
    return {
        topic: {text: list(dict.fromkeys(names)) * (len(names) < len(runs)) for text, names in texts.items()}
        for topic, texts in topics.items()
    }


def _pictured(runs: Sequence[Entry]) -> list[Row]:
    """Drawing is slow and a picture is large, so later runs have their sentences alone."""
    return [{"run": run, "picture": number < _MOST_PICTURES and _picture(run)} for number, run in enumerate(runs)]


def _picture(run: Entry) -> str | None:
    if run.picture is None:
        return None
    run.picture().savefig(picture := BytesIO(), format="png", dpi=130)
    return b64encode(picture.getvalue()).decode()


def _downloads(folder: Path, written: Sequence[str]) -> dict[str, str | None]:
    """Each file's bytes, since whoever gets the page gets nothing else. None for one that is too large."""
    paths = [path for name in written for path in (sorted(folder.glob(f"{name}*.pdf")) or [folder / name])]
    return {
        path.name: b64encode(path.read_bytes()).decode() if path.stat().st_size <= _LARGEST_DOWNLOAD else None
        for path in paths
        if path.is_file()
    }
