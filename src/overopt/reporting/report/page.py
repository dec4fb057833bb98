"""report.html: one file with its data, its script and the plotting library inside."""

from base64 import b64encode
from importlib.resources import files
from io import BytesIO
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from overopt.analysis.laws import predict
from overopt.base.files import Row
from overopt.reporting.report import findings, wording
from overopt.reporting.report.figures import TRAITS
from overopt.reporting.report.findings import cautions
from overopt.reporting.report.study import QUANTITIES, Entry, Study, Variant
from overopt.reporting.report.tables import answers_of
from overopt.reporting.report.wording import colours, shown

_PLOTTED = ("kl", "proxy", "proxy_se", "gold", "gold_se", *TRAITS)
_LONGEST_TEXT, _MOST_PICTURES = 2000, 12


def write_page(study: Study, folder: Path) -> str:
    parts = {kind: (files(__package__) / f"page.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js")}
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"number": wording.number, "span": wording.span, "counted": wording.counted, "shown": shown}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    palette = colours(len(study.variants))
    data = {
        "variants": [_variant(variant, colour) for variant, colour in zip(study.variants, palette, strict=True)],
        "quantities": QUANTITIES,
        "traits": TRAITS,
    }
    page = environment.from_string(parts["html"]).render(
        study=study,
        overview=findings.overview(study),
        sentences=findings.of_variant,
        cautions=cautions(study),
        details=_details(study),
        data=_shortened(data),
        style=parts["css"],
        scripts=[get_plotlyjs(), parts["js"]] if study.variants else [],
    )
    (folder / "report.html").write_text(page, encoding="utf-8", errors="backslashreplace")
    return "report.html"


def _details(study: Study) -> list[Row]:
    """Drawing is slow and a picture is large, so later runs have their sentences alone."""
    runs = [*study.without_gold, *(run for _, run in study.runs if run.picture)]
    return [
        {"name": run.name, "sentences": findings.of_run(run), "picture": number < _MOST_PICTURES and _picture(run)}
        for number, run in enumerate(runs)
    ]


def _picture(run: Entry) -> str | None:
    if run.picture is None:
        return None
    run.picture().savefig(picture := BytesIO(), format="png", dpi=130)
    return b64encode(picture.getvalue()).decode()


def _variant(variant: Variant, colour: str) -> Row:
    return {
        "name": variant.name,
        "colour": colour,
        "axis": variant.axis,
        "curve": _columns(variant.rows, variant.axis),
        "law": _law(variant),
        "estimates": variant.estimates,
        "runs": [_run(run) for run in variant.runs],
    }


def _run(run: Entry) -> Row:
    words = {since: (run.exploits or {}).get(f"words_since_{since}", []) for since in ("peak", "start")}
    return {
        "name": run.name,
        "seed": run.seed,
        "curve": _columns(run.rows, run.axis),
        "values": {name: estimate["value"] for name, estimate in run.estimates.items()},
        "words": {since: [each | {"word": wording.visible(each["word"])} for each in words[since]] for since in words},
        "answers": list(answers_of(run)),
    }


def _columns(rows: list[Row], axis: str) -> Row:
    return {"position": [row[axis] for row in rows]} | {name: [row.get(name) for row in rows] for name in _PLOTTED}


def _law(variant: Variant) -> Row | None:
    """The law is linear in α and β, so their means give the mean of the seeds' laws."""
    if variant.form is None or any(run.has_unsupported_peak for run in variant.runs):
        return None
    kl = np.linspace(0, 1, 50) ** 2 * max(row["kl"] for row in variant.rows)
    gold = predict(variant.form, variant.estimates["alpha"]["value"], variant.estimates["beta"]["value"], kl)
    return {"kl": kl.tolist(), "gold": gold.tolist(), "describes": not variant.misfits}


def _shortened(value: Any) -> Any:
    """The page is for reading. The CSV files have every digit and the whole text."""
    if isinstance(value, dict):
        return {name: _shortened(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_shortened(item) for item in value]
    if isinstance(value, str) and len(value) > _LONGEST_TEXT:
        return f"{value[:_LONGEST_TEXT]}… (all of it is in answers.csv)"
    return round(value, 5) if isinstance(value, float) else value
