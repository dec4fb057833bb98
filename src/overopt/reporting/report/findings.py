"""What a study shows, and the reasons not to take that at face value, in plain sentences."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from overopt.analysis.doubts import cause
from overopt.analysis.laws import FEWEST_POINTS, FORMULAS
from overopt.base.files import Row
from overopt.reporting.conclusions import (
    ADD_GOLD,
    NO_GOLD,
    OUTCOMES,
    grown,
    no_rise,
    of_labels,
    of_metric,
    of_rates,
    outcome,
    reach,
)
from overopt.reporting.report.study import QUANTITIES, Entry, Study, Variant
from overopt.reporting.report.wording import counted, is_under, listed, number, telling, visible, with_interval

_MOST_CHANGES, _MOST_WORDS = 3, 3

_MUST_MATCH = {
    ("gold",): "another gold",
    ("sampling",): "other sampling settings",
    ("model", "tokenizer", "template", "sft"): "another initial policy, which sets the zero and the unit",
}


def overview(study: Study) -> list[str]:
    """The first sentence can stand alone."""
    runs = [run for _, run in study.runs]
    sentences = [f"Gold {_outcomes(runs, 'run')}.", *_comparison(study), *_forecast_error(runs)] if runs else []
    if study.without_gold:
        sentences += [f"{counted(len(study.without_gold), 'run')} had no gold. {NO_GOLD}", ADD_GOLD]
    labelled = {name for run in [*runs, *study.without_gold] for name in run.findings.get("model_labelled", ())}
    sentences += of_labels({"model_labelled": sorted(labelled)})
    if study.left_out:
        sentences.append(f"Left out as failed, unfinished or repeated: {counted(len(study.left_out), 'run')}.")
    return sentences


def of_variant(variant: Variant) -> list[str]:
    return [f"Gold {_outcomes(variant.runs, 'seed')}.", _peak(variant), *_words(variant), _law(variant)]


def of_run(run: Entry) -> list[str]:
    """What it measured beside proxy and gold, or in place of gold."""
    metrics = [of_metric(name, each, run.rows) for name, each in run.findings.get("metrics", {}).items()]
    if run.findings["verdict"]:
        return [*of_rates(run.rows), *metrics]
    names = {
        "kl": "KL",
        "proxy": "proxy",
        "length": "length",
        "repetition": "repetition",
        "disagreement": "disagreement",
    }
    first, last = run.rows[0], run.rows[-1]
    known = [name for name in names if first.get(name) is not None]
    moves = [f"{names[name]} from {number(first[name])} to {number(last[name])}" for name in known]
    words = (
        [f"Words that grew, in uses per answer: {grown(run.exploits['words_since_start'])}."] if run.exploits else []
    )
    return [f"Along the curve, these went: {listed(moves, len(names))}.", *words, *metrics]


def forecast_errors(runs: list[Entry]) -> Row:
    """Over the runs whose gold peaked, and had not yet fallen in the early part."""
    forecasts = [run.findings["forecast"] for run in runs]
    fair = [each for each in forecasts if each and each["observed"] and not each["saw_the_fall"]]
    errors = [each["error"] for each in fair if each["error"]]
    factors = [max(error["kl_ratio"], 1 / max(error["kl_ratio"], 1e-12)) for error in errors]
    return {
        "runs": len(fair),
        "foresaw_a_peak": len(errors),
        "median_kl_factor": median(factors) if errors else None,
        "median_gold_error": median(abs(error["gold"]) for error in errors) if errors else None,
    }


def _outcomes(runs: list[Entry], unit: str) -> str:
    ends = {name: [run.rows[-1] for run in runs if outcome(run.findings) == name] for name in OUTCOMES}
    found, total = {OUTCOMES[name] + reach(name, own): len(own) for name, own in ends.items() if own}, len(runs)
    if len(found) == 1:
        return next(iter(found)) + {1: "", 2: f" in both {unit}s"}.get(total, f" in all {total} {unit}s")
    first, *rest = (f"{words} in {count}" for words, count in found.items())
    return listed([f"{first} of {total} {unit}s", *rest], most=len(OUTCOMES))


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
    moved = [(variant, clear) for variant, changes in tested.items() if (clear := _clear_changes(changes))]
    sentences += [
        f"Going from “{baseline.name}” to “{each.name}” changes {listed(clear)}."
        for each, clear in moved[:_MOST_CHANGES]
    ]
    if moved[_MOST_CHANGES:]:
        sentences.append(f"fits.json has the clear changes of {counted(len(moved) - _MOST_CHANGES, 'more setting')}.")
    if same := [f"“{each.name}”" for each, changes in tested.items() if not _clear_changes(changes)]:
        sentences.append(f"No change is clear between “{baseline.name}” and {listed(same)}.")
    if len(tested) < len(study.changes):
        sentences.append("Where a setting has one seed, a difference may be chance. Sweep seed=0,1,2 to tell.")
    return sentences


def _clear_changes(changes: Row) -> list[str]:
    return [
        f"{QUANTITIES[name]} by {with_interval(change, signed=True)}"
        for name, change in changes.items()
        if change["clear"]
    ]


def _forecast_error(runs: list[Entry]) -> list[str]:
    found = forecast_errors(runs)
    if not found["runs"]:
        return []
    later = f"{counted(found['runs'], 'run')} that peaked later"
    sentence = f"From the early points alone, the law foresaw a peak in {found['foresaw_a_peak']} of the {later}"
    if found["foresaw_a_peak"]:
        kl, gold = number(found["median_kl_factor"]), number(found["median_gold_error"])
        sentence += f", with a median miss of a factor of {kl} in KL and of {gold} in gold"
    return [f"{sentence}."]


def _peak(variant: Variant) -> str:
    estimates, (run, *others) = variant.estimates, variant.runs
    fell = any(each.findings["fall"] for each in variant.runs)
    if fell and not any(each.findings["gain"]["clear"] for each in variant.runs):
        said = {no_rise(each.findings, each.rows) for each in variant.runs}
        opening = said.pop() if len(said) == 1 else "No clear rise was seen."
        return f"{opening} It dropped by {with_interval(estimates['drop'] if others else run.findings['fall'])}."
    places = [f"KL {with_interval(estimates['peak_kl'])}"] if "peak_kl" in estimates else []
    if not others:
        around = run.findings["peak_interval"] or {}
        position = with_interval({"value": run.findings["peak"][run.axis], "interval": around.get(run.axis)})
        places.append(f"n = {position}" if run.axis == "n" else f"step {position}")
    height = with_interval(estimates["peak_gold"], signed=True) + (f" at {' and '.join(places)}" if places else "")
    if fell and not others and not run.findings["drop"]["clear"]:
        return f"Its highest was {height}, and it ended {with_interval(run.findings['fall'])} under its start."
    if fell:
        return f"It peaked at {height}, then dropped by {with_interval(estimates['drop'])}."
    return f"Its highest was {height}."


def _words(variant: Variant) -> list[str]:
    """Since the peak where gold fell. A word may have taken over before that, so otherwise since the start."""
    for since in ("peak", "start"):
        runs = [
            run for run in variant.runs if since == "start" or (run.findings["fall"] and run.findings["gain"]["value"])
        ]
        lists = [run.exploits[f"words_since_{since}"] for run in runs if run.exploits]
        growth: Counter[str] = Counter()
        for word in (word for words in lists for word in words if word["clear"]):
            growth[word["word"]] += word["after"] - word["before"]
        if growth:
            words = [f"“{visible(word)}”" for word, _ in growth.most_common(_MOST_WORDS)]
            return [f"What grew most in the answers since the {since}: {listed(words)}."]
    return []


def _law(variant: Variant) -> str:
    if unsupported := sum(run.has_unsupported_peak for run in variant.runs):
        scope = f" in {unsupported} of {len(variant.runs)} seeds" if variant.runs[1:] else ""
        return f"The law doesn't describe the data{scope}: its peak lies where no measurement supports it."
    if variant.form is None:
        return f"No law was fitted: that takes two prompts, and {FEWEST_POINTS} points with a KL above zero."
    fits, formula = [run.findings["fit"] for run in variant.runs], FORMULAS[variant.form]
    r2 = f"R² {number(median(fit['r2'] for fit in fits))}"
    if variant.misfits:
        scope = f" in {variant.misfits} of {len(fits)} seeds" if len(fits) > 1 else f" ({r2})"
        return f"The law {formula} doesn't describe the data{scope}."
    alpha, beta = (with_interval(variant.estimates[name]) for name in ("alpha", "beta"))
    sentence = f"The data are consistent with the law {formula} ({r2}), with α = {alpha} and β = {beta}."
    if len(fits) == 1 and fits[0]["extrapolates"]:
        peak = fits[0]["peak_kl"]
        further = f"a peak beyond the measured range, at KL {with_interval(peak)}"
        sentence += f" It predicts {'no peak' if peak['value'] is None else further}."
    return sentence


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
    if mute := [run.name for run in runs if run.exploits is None]:
        yield f"samples.jsonl is missing or damaged in {_some(mute)}, so answers and prompts are unchecked there."
    if short := [each.name for each in study.variants if any(len(run.rows) > len(each.rows) for run in each.runs)]:
        yield f"Seeds have points at different steps in {listed(short)}. The mean curve has only the shared ones."


def _some(names: Sequence[str]) -> str:
    return f"{'run' if len(names) == 1 else 'runs'} {listed(names)}"
