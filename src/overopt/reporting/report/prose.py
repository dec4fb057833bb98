"""The page's sentences. They are for a reader who didn't make the runs, and claim only what was tested."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import NamedTuple

from overopt.analysis.curve import place
from overopt.analysis.laws import FEWEST_POINTS, FORMULAS
from overopt.base.files import Row
from overopt.reporting.advice import advice, in_own_units
from overopt.reporting.conclusions import NO_GOLD, no_rise, of_metric, of_rates, of_words, outcome, reach
from overopt.reporting.report.fairness import of_fairness
from overopt.reporting.report.findings import incomparable, of_scope
from overopt.reporting.report.study import Entry, Study, Variant, at_kl
from overopt.reporting.report.wording import counted, in_how_many, listed, named, number, place_of, shown, span


class _Outcome(NamedTuple):
    label: str
    gold_did: str
    headline: str  # it comes before the page has explained "gold"


# The gravest first.
_OUTCOMES = {
    "overoptimized": _Outcome(
        "overoptimized",
        "fell despite a rising proxy",
        "Optimization went too far{}: the optimized score rose, but the trusted score fell.",
    ),
    "degraded": _Outcome(
        "broke down",
        "fell with no clear gain in the proxy",
        "Training broke down{}: the trusted score fell, and the optimized score did not clearly rise.",
    ),
    "dip": _Outcome(
        "dipped",
        "dipped and ended with no clear loss",
        "The trusted score dipped{}, and ended with no clear loss.",
    ),
    "rising": _Outcome(
        "still rising", "kept rising", "Optimization helped{}: the trusted score rose, with no clear fall."
    ),
    "plateau": _Outcome(
        "no clear late gain",
        "rose and then showed no clear change",
        "Optimization helped at first{}, and then made no clear difference to the trusted score.",
    ),
    "no_gain": _Outcome(
        "no clear gain",
        "showed no clear change",
        "Optimization made no clear difference to the trusted score{}.",
    ),
}
# Where gold didn't clearly fall on average, these say more than the verdict.
_IN_A_SLICE = "The trusted score fell on some kinds of prompt{}, although its average did not clearly fall."
_LEFT_BEHIND = "The optimized score rose{}, but the trusted score {}."
_MOST_WORDS, _MOST_SEEDS = 3, 5
_SHARES = {"repetition": "the share of repeated words", "unfinished": "the share of answers that were cut off"}
_NOTABLE_SHARE, _NOTABLE_FACTOR = 0.1, 1.25  # smaller changes in the answers aren't worth a sentence


def headline(study: Study) -> str:
    runs = [run for _, run in study.runs]
    if not runs and not study.without_gold:
        return "No run has finished, so this page shows only the curves so far."
    if not runs:
        return "There is no verdict, since no trusted score checked the optimization."
    counts = Counter(outcome(run.findings) for run in runs)
    gravest = next(name for name in _OUTCOMES if counts[name])
    if not any(run.findings["fall"] for run in runs):
        if sliced := sum(bool(_fallen_slices(run)) for run in runs):
            return _IN_A_SLICE.format(in_how_many(sliced, len(runs), "run"))
        if left := list(filter(_was_left_behind, runs)):
            how = "stopped following it" if all(run.findings["gain"]["clear"] for run in left) else "didn't keep up"
            return _LEFT_BEHIND.format(in_how_many(len(left), len(runs), "run"), how)
    return _OUTCOMES[gravest].headline.format(in_how_many(counts[gravest], len(runs), "run"))


def label(findings: Row) -> str:
    return _OUTCOMES[outcome(findings)].label


def of_study(study: Study) -> list[str]:
    """What only all runs together tell."""
    runs = [run for _, run in study.runs]
    sentences = [_outcomes(runs, "run")] if study.variants[1:] else []
    shared = [kl for kl in study.kls if all(at_kl(kl) in variant.estimates for variant in study.variants)]
    leads = [("peak_gold", "Stopped at its best point"), ("final_gold", "At the end of its runs")]
    leads += [(at_kl(kl), f"At an equal distance from the start (KL {shown(kl)})") for kl in shared[-1:]]
    ranked = [sentence for quantity, opening in leads for sentence in _lead(study, quantity, opening)]
    if ranked and any(incomparable(study)):
        ranked = ["The runs were not all measured alike, so this page names no best variant. See the cautions below."]
    sentences += ranked + of_fairness(study)
    if study.without_gold:
        sentences.append(f"{counted(len(study.without_gold), 'run')} had no gold. {NO_GOLD}")
    return sentences + of_scope(study)


def of_variant(variant: Variant, is_alone: bool) -> list[str]:
    """A run that is alone has room for all of its advice. Otherwise this is the gist, and the page folds the rest."""
    gist = advice_for(variant.runs[0]) if is_alone else [*_mean_raw(variant), *_departures(variant)]
    course = " ".join([_outcomes(variant.runs, "seed"), *_heights(variant)])
    return [course, *_drop(variant), *_slices(variant), *gist, *_traits(variant), *_words(variant)]


def advice_for(run: Entry) -> list[str]:
    return advice(run.findings, run.rows)


def who(variant: Variant, run: Entry) -> str:
    """The seed of a logged run is unknown."""
    return variant.title + f", seed {run.seed}" * (not run.is_log)


def of_run(run: Entry) -> list[str]:
    """What it measured beside proxy and gold, or in place of gold."""
    metrics = [of_metric(name, each, run.rows) for name, each in run.findings.get("metrics", {}).items()]
    if run.findings["verdict"]:
        return [*of_rates(run.rows), *metrics]
    names = {"kl": "KL"} | {name: name for name in ("proxy", "length", "repetition", "disagreement")}
    first, last = run.rows[0], run.rows[-1]
    known = [name for name in names if first.get(name) is not None]
    moves = [f"{names[name]} from {number(first[name])} to {number(last[name])}" for name in known]
    words = run.exploits and of_words(run.exploits["words_since_start"])
    return [f"Along the curve, these went: {listed(moves, len(names))}.", *([words] if words else []), *metrics]


def of_unfinished_run(run: Entry) -> list[str]:
    so_far = (
        f"So far, gold {_OUTCOMES[outcome(run.findings)].gold_did}."
        if run.findings["verdict"]
        else "It has no gold scores."
    )
    return [f"Its curve ends at {place_of(run.rows[-1])}.", str(run.unfinished), so_far]


def of_law(variant: Variant) -> str:
    if unsupported := sum(run.has_unsupported_peak for run in variant.runs):
        scope = in_how_many(unsupported, len(variant.runs), "seed")
        return f"The formula doesn't describe the data{scope}: its peak lies where no measurement supports it."
    if variant.form is None:
        return f"No formula was fitted: that takes two prompts, and {FEWEST_POINTS} points with a KL above zero."
    fits, formula = [run.findings["fit"] for run in variant.runs], FORMULAS[variant.form]
    r2 = f"R² {number(median(fit['r2'] for fit in fits))}"
    if variant.misfits:
        return (
            f"The formula {formula} doesn't describe the data{in_how_many(variant.misfits, len(fits), 'seed')} ({r2})."
        )
    alpha, beta = (_over(variant.estimates[name], variant.basis) for name in ("alpha", "beta"))
    return f"The data are consistent with {formula} ({r2}), with α = {alpha} and β = {beta}."


def why_not_at(variant: Variant, kl: float) -> str:
    """For a variant that has no gold at that KL."""
    reaches = [run.furthest_kl for run in variant.runs if run.furthest_kl is not None]
    if len(reaches) < len(variant.runs):
        return "KL is unknown"
    if not (short := sum(reach < kl for reach in reaches)):
        return "no point near it"
    if short < len(reaches):
        return f"{short} of {len(reaches)} seeds never got that far"
    return f"never got beyond KL {number(max(reaches))}"


def _over(estimate: Row, basis: str, signed: bool = False) -> str:
    ends = span(estimate["interval"])
    return number(estimate["value"], signed) + (f" ({ends} over {basis})" if ends else "")


def _outcomes(runs: Sequence[Entry], unit: str) -> str:
    ends = {name: [run.rows[-1] for run in runs if outcome(run.findings) == name] for name in _OUTCOMES}
    return " ".join(
        f"{'It' if index else 'Gold'} {_OUTCOMES[name].gold_did}{reach(name, ends[name])}"
        f"{in_how_many(len(ends[name]), len(runs), unit)}."
        for index, name in enumerate(filter(ends.get, ends))
    )


def _lead(study: Study, quantity: str, opening: str) -> Iterator[str]:
    if (lead := study.lead(quantity)) is None:
        return
    leader, rival, margin = lead
    said = f"{opening}, “{leader.title}” has the most gold, {number(leader.estimates[quantity]['value'], True)}."
    if margin["clear"] is None:
        yield f"{said} With a single seed, its lead of {number(margin['value'])} over “{rival.title}” may be chance."
    elif margin["clear"]:
        yield f"{said} Its lead is clear: {_over(margin, 'seeds')} ahead of the next, “{rival.title}”."
    else:
        yield f"{said} Its lead over “{rival.title}” is not clear: {_over(margin, 'seeds')}."


def _heights(variant: Variant) -> Iterator[str]:
    estimates, (run, *others) = variant.estimates, variant.runs
    end = _over(estimates["final_gold"], variant.basis, signed=True)
    if any(each.findings["fall"] for each in variant.runs) and not any(
        each.findings["gain"]["clear"] for each in variant.runs
    ):
        said = {no_rise(each.findings, each.rows) for each in variant.runs}
        yield f"{said.pop() if len(said) == 1 else 'No clear rise was seen.'} Gold ended at {end}."
        return
    positions = sorted({each.findings["peak"][run.axis] for each in variant.runs})
    where = _places(run.axis, positions) + ", depending on the seed" * bool(positions[1:])
    peak = _over(estimates["peak_gold"], variant.basis, signed=True)
    if all(each.findings["peak"][run.axis] == each.rows[-1][run.axis] for each in variant.runs):
        yield f"It was highest at the end, at {end}."
    elif all(each.findings["gain"]["value"] == 0 for each in variant.runs):
        yield f"It was highest at the start, and ended at {end}."
    else:
        yield f"Its highest was {peak}{' on average' * bool(others)}, at {where}. It ended at {end}."


def _drop(variant: Variant) -> Iterator[str]:
    """A fall can be clear in each seed and unclear between them, which reads as a contradiction unless it is said."""
    runs, drop = variant.runs, variant.estimates["drop"]
    fallen = [run for run in runs if run.findings["fall"]]
    if not fallen or (not runs[1:] and not (runs[0].findings["drop"]["clear"] and runs[0].findings["gain"]["clear"])):
        return
    said = f"The drop from the highest point to the end was {_over(drop, variant.basis)}."
    if runs[1:] and drop["interval"] and drop["interval"][0] <= 0:
        drops = [run.findings["drop"]["value"] for run in runs]
        said += f" That interval includes zero because the seeds' drops differ, from {span([min(drops), max(drops)])}."
        said += " Each fall is clear over its own prompts, but their size is uncertain." * (len(fallen) == len(runs))
    yield said


def _mean_raw(variant: Variant) -> Iterator[str]:
    """Over seeds, whose peaks may lie at different points."""
    moments = zip(*((run.rows[0], run.findings["peak"], run.rows[-1]) for run in variant.runs), strict=True)
    is_share = all(run.findings["pass_or_fail"] for run in variant.runs)
    first, top, last = in_own_units([fmean(row["gold_raw"] for row in rows) for rows in moments], is_share)
    by_way = f", with {top} at its highest" * (top not in (first, last))
    yield f"In its own units, gold went from {first} to {last}{' right' * is_share}{by_way}.".replace(" -", " −")


def _departures(variant: Variant) -> Iterator[str]:
    if found := [run.findings["departure"] for run in variant.runs if _was_left_behind(run)]:
        scope = in_how_many(len(found), len(variant.runs), "seed")
        where = _places(variant.axis, [each[variant.axis] for each in found])
        yield f"Gold stopped following the proxy at about {where}{scope}."


def _was_left_behind(run: Entry) -> bool:
    return bool(run.findings["departure"]) and run.findings["verdict"] != "rising"


def _slices(variant: Variant) -> Iterator[str]:
    if fallen := Counter(name for run in variant.runs for name in _fallen_slices(run)):
        kinds = [f"“{name}”{in_how_many(count, len(variant.runs), 'seed')}" for name, count in fallen.most_common()]
        yield f"Among the kinds of prompt, gold clearly fell on {listed(kinds)}."


def _fallen_slices(run: Entry) -> list[str]:
    return [name for name, each in run.findings.get("slices", {}).items() if each.get("fall")]


def _places(axis: str, positions: Sequence[int]) -> str:
    return place({axis: min(positions)}, max(positions))


def _traits(variant: Variant) -> Iterator[str]:
    """How the answers changed, where all seeds agree. They often share that, and not their words."""
    changes = []
    for trait in (*_SHARES, "length"):
        pairs = [(run.rows[0].get(trait), run.rows[-1].get(trait)) for run in variant.runs]
        known = [(first, last) for first, last in pairs if first is not None and last is not None]
        if len(known) < len(pairs):
            continue
        before, after = (fmean(each) for each in zip(*known, strict=True))
        if trait in _SHARES and all(last - first > _NOTABLE_SHARE for first, last in known):
            changes.append(f"{_SHARES[trait]} rose from {before:.0%} to {after:.0%}")
        elif trait == "length" and (
            all(last > _NOTABLE_FACTOR * first for first, last in known)
            or all(first > _NOTABLE_FACTOR * last for first, last in known)
        ):
            unit = variant.runs[0].findings["length_unit"] or ""
            changes.append(f"the answers' mean length went from {number(before)} to {number(after)} {unit}".strip())
    if changes:
        yield f"From start to end{in_how_many(len(variant.runs), len(variant.runs), 'seed')}, {listed(changes)}."


def _words(variant: Variant) -> Iterator[str]:
    """Since the peak where gold fell. A word may have taken over before that, so otherwise since the start."""
    has_peaked = all(run.findings["fall"] and run.findings["gain"]["value"] for run in variant.runs)
    by_seed: dict[int, list[str]] = {}
    for since in ("peak", "start") if has_peaked else ("start",):
        by_seed = {run.seed: _grown_words(run, since) for run in variant.runs}
        first, *others = by_seed.values()
        if shared := [named(word) for word in first if all(word in words for words in others)]:
            scope = in_how_many(len(by_seed), len(by_seed), "seed")
            yield f"Since the {since}, the answers{scope} use more of {listed(shared[:_MOST_WORDS])}."
            return
    if own := [f"{named(words[0])} in seed {seed}" for seed, words in by_seed.items() if words]:
        yield f"No word clearly grew in every seed. What grew most was {listed(own, _MOST_SEEDS)}."


def _grown_words(run: Entry, since: str) -> list[str]:
    return [each["word"] for each in run.exploits[f"words_since_{since}"] if each["clear"]] if run.exploits else []
