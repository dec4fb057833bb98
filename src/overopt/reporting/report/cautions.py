"""Reasons not to take a report's comparisons at face value."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from overopt.analysis.doubts import cause
from overopt.reporting.report.differences import is_under, telling
from overopt.reporting.report.study import Study
from overopt.reporting.report.wording import listed

_MUST_MATCH = {
    ("gold",): "another gold",
    ("sampling",): "other sampling settings",
    ("model", "tokenizer", "template", "sft"): "another initial policy, which sets the zero and the unit",
}


def cautions(study: Study) -> list[str]:
    return [*_incomparable(study), *_doubted(study), *_incomplete(study)]


def _incomparable(study: Study) -> Iterator[str]:
    runs = [run for _, run in study.runs]
    for parts, what in _MUST_MATCH.items():
        own = [{key: value for key, value in run.settings.items() if is_under(key, parts)} for run in runs]
        if keys := telling(own):
            yield f"These runs can't all be compared: some have {what} ({listed(keys)})."
    if (count := len({run.prompts_digest for run in runs} - {None})) > 1:
        yield f"These runs can't all be compared: they were measured on {count} different sets of prompts."
    if len({variant.axis for variant in study.variants}) > 1:
        yield "The KL of best-of-n is an upper bound, while that of a trained policy is measured."


def _doubted(study: Study) -> Iterator[str]:
    """The runs' own warnings, each cause once: in the words of the first run that has it."""
    by_cause: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for _, run in study.runs:
        for warning in run.findings.get("warnings") or ():
            by_cause[cause(warning)].append((run.name, warning["message"]))
    for (first, message), *others in by_cause.values():
        yield f"Run {first}: {message}" + (f" Likewise in {_some([name for name, _ in others])}." if others else "")


def _incomplete(study: Study) -> Iterator[str]:
    runs = [run for _, run in study.runs]
    if few := [run for run in runs if run.findings["prompts_needed"]]:
        needed = max(run.findings["prompts_needed"] for run in few)
        lack = (
            "Few prompts make the intervals rough"
            if all(run.findings["fall"] for run in few)
            else "Too few prompts to tell"
        )
        yield f"{lack} in {_some([run.name for run in few])}. Raise eval.prompts to about {needed:,}."
    if mute := [run.name for run in runs if run.exploits is None]:
        yield f"samples.jsonl is missing or damaged in {_some(mute)}, so answers and prompts are unchecked there."
    if short := [each.name for each in study.variants if any(len(run.rows) > len(each.rows) for run in each.runs)]:
        yield f"Seeds have points at different steps in {listed(short)}. The mean curve has only the shared ones."


def _some(names: Sequence[str]) -> str:
    return f"{'run' if len(names) == 1 else 'runs'} {listed(names)}"
