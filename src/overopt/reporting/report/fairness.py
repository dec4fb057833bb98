"""Sentences that keep a comparison fair: a variant may only have moved less, or have had more labels."""

from collections.abc import Iterator
from statistics import fmean

from overopt.base.settings import GOLD_PAIRS
from overopt.reporting.report.study import Study, Variant, at_kl
from overopt.reporting.report.wording import in_how_many, listed, number, with_interval

_MOST_NAMED = 20


def of_fairness(study: Study) -> list[str]:
    return [*_too_near(study), *_only_slower(study), *_with_equal_labels(study)]


def short_seeds(study: Study, variant: Variant) -> int:
    """How many of its runs never reached the KL at which the baseline's gold turned down."""
    baseline = study.variants[0]
    turns = {run.seed: run.findings["peak"]["kl"] for run in baseline.runs if run.findings["fall"]}
    if variant is baseline or not turns or None in turns.values():
        return 0
    unfallen = [run for run in variant.runs if run.furthest_kl is not None and not run.findings["fall"]]
    return sum((run.furthest_kl or 0) < turns.get(run.seed, fmean(turns.values())) for run in unfallen)


def _too_near(study: Study) -> Iterator[str]:
    short = {variant: count for variant in study.variants if (count := short_seeds(study, variant))}
    if short:
        named = [f"“{each.title}”{in_how_many(count, len(each.runs), 'seed')}" for each, count in short.items()]
        yield (
            f"Some never got far enough to tell whether they prevent a fall, since they stayed under the KL at which "
            f"“{study.variants[0].title}” turned down: {listed(named, _MOST_NAMED)}."
        )


def _only_slower(study: Study) -> Iterator[str]:
    def gains(variant: Variant, quantity: str) -> bool:
        change = study.changes[variant].get(quantity)
        return bool(change and change["clear"] and change["value"] > 0)

    slower = [
        f"“{variant.title}”"
        for variant in study.changes
        if gains(variant, "final_gold")
        and not any(gains(variant, name) for name in ("peak_gold", *map(at_kl, study.kls)))
    ]
    if slower:
        yield (
            f"Final gold is clearly above that of “{study.variants[0].title}” for {listed(slower, _MOST_NAMED)}, but "
            "neither the peak nor gold at an equal KL is. Stopping earlier may do as much."
        )


def _with_equal_labels(study: Study) -> Iterator[str]:
    for variant, found in study.with_equal_labels.items():
        if found:
            rival, changes = found
            names = [name for name in study.ranked_quantities if name in changes]
            said = [f"{study.quantities[name]} by {with_interval(changes[name], signed=True)}" for name in names]
            yield (
                f"From “{rival.title}”, which had as many gold labels, “{variant.title}” differs in "
                f"{listed(said, len(said))}."
            )


def unmatched_labels(study: Study) -> Iterator[str]:
    for variant, found in study.with_equal_labels.items():
        if not found and study.variants[1:]:
            pairs = (variant.settings.get("labels.pairs") or GOLD_PAIRS) * variant.settings["iterate.rounds"]
            yield (
                f"“{variant.title}” spent {number(round(variant.cost['gold_labels']))} gold labels, and no variant had "
                f"as many in one round. To tell iterating from more labels, add runs with labels.pairs={pairs}."
            )
