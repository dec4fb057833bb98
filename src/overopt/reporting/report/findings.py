"""What a study shows, in short for the terminal, and the reasons not to take that at face value."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from overopt.analysis.curve import place
from overopt.analysis.doubts import cause
from overopt.base.files import Row
from overopt.base.settings import is_under
from overopt.reporting.conclusions import ADD_GOLD, NO_GOLD, OUTCOMES, of_labels, outcome, reach
from overopt.reporting.report import sameness
from overopt.reporting.report.fairness import of_fairness, unmatched_labels
from overopt.reporting.report.study import Entry, Study, at_kl
from overopt.reporting.report.wording import (
    counted,
    duration,
    in_how_many,
    is_whole,
    listed,
    number,
    shown,
    telling,
    visible,
    with_interval,
)

_MOST_CHANGES, _KLS_ABREAST = 3, 4

# By groups of settings: how a caution words a difference in them, and the identity that shows an edit in place.
_MUST_MATCH = {
    ("gold",): ("another gold", "gold"),
    ("sampling",): ("other sampling settings", None),
    ("model", "tokenizer", "template", "sft"): ("another initial policy, which sets the zero and the unit", "policy"),
}


def overview(study: Study) -> list[str]:
    """The first sentence can stand alone."""
    runs = [run for _, run in study.runs]
    sentences = [f"Gold {_outcomes(runs)}.", *_comparison(study), *of_fairness(study)] if runs else []
    if study.without_gold:
        sentences += [f"{counted(len(study.without_gold), 'run')} had no gold. {NO_GOLD}", ADD_GOLD]
    return sentences + of_scope(study)


def of_scope(study: Study) -> list[str]:
    """Which scores a judge gave, and which runs count in nothing."""
    runs, count = [*(run for _, run in study.runs), *study.without_gold], len(study.unfinished)
    labelled = {name for run in runs for name in run.findings.get("model_labelled", ())}
    sentences = of_labels({"model_labelled": sorted(labelled)})
    if count:
        sentences.append(
            f"{counted(count, 'run')} {'is' if count == 1 else 'are'} unfinished, and in no mean or comparison."
        )
    if study.left_out:
        sentences.append(f"Left out as failed, unfinished or repeated: {counted(len(study.left_out), 'run')}.")
    return sentences


def ranking_tables(study: Study) -> Iterator[tuple[list[str], list[list[str]]]]:
    """Each with its header and its rows, and narrow enough for a terminal. A value has its rank before it."""
    order = study.ranking("peak_gold")

    def ranked(name: str) -> list[str]:
        ranks = study.ranks(name)
        return [f"{ranks[own]}. {number(own.estimates[name]['value'], True)}" if own in ranks else "–" for own in order]

    first = {study.quantities[name]: ranked(name) for name in ("peak_gold", "final_gold")}
    if any(own.cost for own in order):
        first["time"] = [duration(own.cost["seconds"]) if own.cost else "–" for own in order]
        first["gold labels"] = [number(round(own.cost["gold_labels"])) if own.cost else "–" for own in order]
    groups = (study.kls[start : start + _KLS_ABREAST] for start in range(0, len(study.kls), _KLS_ABREAST))
    for columns in (first, *({study.quantities[at_kl(kl)]: ranked(at_kl(kl)) for kl in kls} for kls in groups)):
        rows = zip((visible(own.title) for own in order), *columns.values(), strict=True)
        yield ["variant", *columns], list(map(list, rows))


def _outcomes(runs: list[Entry]) -> str:
    ends = {name: [run.rows[-1] for run in runs if outcome(run.findings) == name] for name in OUTCOMES}
    found, total = {OUTCOMES[name] + reach(name, own): len(own) for name, own in ends.items() if own}, len(runs)
    if len(found) == 1:
        return next(iter(found)) + in_how_many(total, total, "run")
    first, *rest = (f"{words} in {count}" for words, count in found.items())
    return listed([f"{first} of {total} runs", *rest], most=len(OUTCOMES))


def _comparison(study: Study) -> list[str]:
    if len(study.variants) == 1:
        return []
    baseline, ranked = study.variants[0], sorted(study.variants, key=lambda each: each.estimates["peak_gold"]["value"])
    low, high = (
        f"{number(each.estimates['peak_gold']['value'], True)} for “{each.name}”" for each in (ranked[0], ranked[-1])
    )
    sentences = [f"Peak gold ranges from {low} to {high}."]
    tested = {
        variant: changes for variant, changes in study.changes.items() if changes["peak_gold"]["clear"] is not None
    }
    moved = [(variant, clear) for variant, changes in tested.items() if (clear := _clear_changes(study, changes))]
    sentences += [
        f"Going from “{baseline.name}” to “{each.name}” changes {listed(clear)}."
        for each, clear in moved[:_MOST_CHANGES]
    ]
    if moved[_MOST_CHANGES:]:
        sentences.append(f"fits.json has the clear changes of {counted(len(moved) - _MOST_CHANGES, 'more setting')}.")
    if same := [f"“{each.name}”" for each, changes in tested.items() if not _clear_changes(study, changes)]:
        sentences.append(f"No change is clear between “{baseline.name}” and {listed(same)}.")
    if len(tested) < len(study.changes):
        sentences.append("Where a setting has one seed, a difference may be chance. Sweep seed=0,1,2 to tell.")
    return sentences


def _clear_changes(study: Study, changes: Row) -> list[str]:
    return [
        f"{study.quantities[name]} by {with_interval(change, signed=True)}"
        for name, change in changes.items()
        if change["clear"]
    ]


def cautions(study: Study) -> list[str]:
    return [
        *incomparable(study),
        *_unfinished(study),
        *_of_kl(study),
        *unmatched_labels(study),
        *_doubted(study),
        *_incomplete(study),
    ]


def incomparable(study: Study) -> Iterator[str]:
    runs, edited = [run for _, run in study.runs], set[str]()
    for group in study.changed:
        identities = [run.identities for run in group]
        edited.update(sameness.differing(identities))
        what = listed([sameness.WORDS[name] for name in sameness.telling(identities)])
        yield (
            f"The {what} changed between {_some([run.name for run in group])}, although their settings are the same. "
            "Those from before and after the change are not averaged."
        )
    for parts, (what, identity) in _MUST_MATCH.items():
        own = [{key: value for key, value in run.settings.items() if is_under(key, parts)} for run in runs]
        own = [{key: each[key] for key in each if key != "gold.budget"} for each in own]  # a sample of the same gold
        if "gold" not in parts and not all(is_whole(run.settings) for run in runs):  # unknown is not different
            own = [each for each in own if each]
            own = [{key: each[key] for key in each if all(key in other for other in own)} for each in own]
        if keys := telling(own):
            yield f"These runs can't all be compared: some have {what} ({listed(keys)})."
        elif identity in sameness.differing([run.identities for run in runs]) and identity not in edited:
            yield f"These runs can't all be compared: some have {what} (it was changed in place)."
    if (count := len({run.prompts_digest for run in runs} - {None})) > 1:
        yield f"These runs can't all be compared: they were measured on {count} different sets of prompts."
    if runs[1:] and any(run.is_log for run in runs):
        yield "These runs may not be comparable: a logged run has its own prompts, and counts from its own first steps."


def _unfinished(study: Study) -> Iterator[str]:
    for run in study.unfinished:
        yield f"Run {run.name} is unfinished, and its curve ends at {place(run.rows[-1])}. {run.unfinished}"
    for variant in study.variants:
        if lost := [run.name for run in study.unfinished if run.is_like(variant.runs[0])]:
            yield (
                f"“{variant.title}” has only the seeds that finished, and lacks {_some(lost)}. If training itself "
                "broke down there, it looks better than it is."
            )


def _of_kl(study: Study) -> Iterator[str]:
    if any(each.has_kl_bound for each in study.variants) and any(each.axis == "step" for each in study.variants):
        yield "The KL of best-of-n is an upper bound, while that of a trained policy is measured."
    for kl in study.kls:
        if not any(at_kl(kl) in variant.estimates for variant in study.variants):
            yield f"No variant was measured around KL {shown(kl)} in all of its seeds. Change report.at_kl."


def _doubted(study: Study) -> Iterator[str]:
    """The runs' own warnings, each cause once: in the words of the first run that has it."""
    by_cause: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for run in [*(run for _, run in study.runs), *study.without_gold]:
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
    for variant in study.variants:
        if 0 < len(older := [run.name for run in variant.runs if not run.identities]) < len(variant.runs):
            yield (
                f"An earlier release made {_some(older)}, so only the settings tell that the gold, the proxy and "
                "the initial policy are those of the other seeds."
            )
    if unread := [run.name for run in runs if run.exploits is None]:
        yield f"samples.jsonl is missing or damaged in {_some(unread)}, so answers and prompts are unchecked there."
    if short := [each.name for each in study.variants if any(len(run.rows) > len(each.rows) for run in each.runs)]:
        yield f"Seeds have points at different steps in {listed(short)}. The mean curve has only the shared ones."


def _some(names: Sequence[str]) -> str:
    return f"{'run' if len(names) == 1 else 'runs'} {listed(names)}"
