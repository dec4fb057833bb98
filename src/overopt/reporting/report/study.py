"""Runs, gathered into variants: the seeds of one setting."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

from overopt.analysis.curve import AUDIT, Curve
from overopt.analysis.equal_kl import gold_at_kl, shared_kls
from overopt.analysis.uncertainty import difference, mean_estimate, mean_rows
from overopt.base.files import Row
from overopt.reporting.report.wording import differing, names, naming, order, shown, spelled_out

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LONGEST_NAME = 70

QUANTITIES = {
    "peak_gold": "peak gold",
    "final_gold": "final gold",
    "peak_kl": "KL at the peak",
    "drop": "drop",
    "alpha": "α",
    "beta": "β",
}


def at_kl(kl: float) -> str:
    """The name of gold at that KL, among the quantities."""
    return f"gold_at_kl_{shown(kl)}"


class LeftOut(NamedTuple):
    name: str
    reason: str


class Origin(NamedTuple):
    folder: str
    command: str | None
    repeating: str  # a sentence on how to repeat it, which leads up to the command if there is one
    subject: dict[str, str]  # what was studied, in words and by topic


class Lead(NamedTuple):
    leader: "Variant"
    rival: "Variant"  # the best that it doesn't clearly beat, or else the second
    margin: Row


@dataclass(frozen=True, eq=False)
class Entry:
    """One finished run."""

    name: str
    settings: Row  # flat, and only those that can move a curve
    seed: int
    origin: Origin
    points: Curve
    rows: list[Row]
    findings: Row  # the verdict's fields, `fit`, `forecast`, `final_gold`, `prompts` and `proxy_accuracy`
    exploits: Row | None  # None, like the digest, if the answers can't be read
    prompts_digest: str | None
    picture: "Callable[[], Figure] | None" = None  # its own figure, if that shows more than proxy and gold
    kls: Sequence[float] = ()  # where it is compared with the others

    @property
    def axis(self) -> str:
        return "n" if "n" in self.rows[0] else "step"

    @property
    def is_log(self) -> bool:
        return self.points.method == AUDIT

    @property
    def fewest_prompts(self) -> int:
        """At any point. A log's points have prompts of their own."""
        return min(row.get("prompts") or self.findings["prompts"] for row in self.rows)

    @property
    def furthest_kl(self) -> float | None:
        return max((row["kl"] for row in self.rows if row["kl"] is not None), default=None)

    @property
    def has_unsupported_peak(self) -> bool:
        return bool(self.findings["fit"] and self.findings["fit"]["peak_unsupported"])

    @cached_property
    def estimates(self) -> Row:
        """Those of the quantities that it has, each with its interval over prompts."""
        peak, around, fit = self.findings["peak"], self.findings["peak_interval"] or {}, self.findings["fit"]
        known = (name for name in ("gold", "kl") if peak[name] is not None)
        of_peak = {f"peak_{name}": {"value": peak[name], "interval": around.get(name)} for name in known}
        of_end = {name: self.findings[name] for name in ("final_gold", "drop")}
        of_law = {name: fit[name] for name in ("alpha", "beta") if fit}
        on_the_way = {at_kl(kl): gold_at_kl(self.points, self.rows, kl, self.fewest_prompts) for kl in self.kls}
        return of_peak | of_end | of_law | {name: found for name, found in on_the_way.items() if found}


@dataclass(frozen=True, eq=False)
class Variant:
    name: str
    runs: list[Entry]
    number: int | None = None  # set where the study's names are too long to repeat

    @property
    def full_title(self) -> str:
        return spelled_out(self.name)

    @property
    def title(self) -> str:
        return (
            f"variant {self.number} ({spelled_out(self.settings['method.name'])})" if self.number else self.full_title
        )

    @property
    def basis(self) -> str:
        """What its intervals are over."""
        return f"{len(self.runs)} seeds" if self.runs[1:] else "prompts"

    @property
    def furthest_kl(self) -> float | None:
        """That every seed reached."""
        reaches = [run.furthest_kl for run in self.runs if run.furthest_kl is not None]
        return min(reaches) if len(reaches) == len(self.runs) else None

    @property
    def settings(self) -> Row:
        return self.runs[0].settings

    @property
    def axis(self) -> str:
        return self.runs[0].axis

    @property
    def form(self) -> str | None:
        """The law's, if every seed could be fitted."""
        return self.runs[0].findings["fit"]["form"] if "alpha" in self.estimates else None

    @property
    def misfits(self) -> int:
        return sum(not run.findings["fit"]["describes"] for run in self.runs if run.findings["fit"])

    @cached_property
    def verdicts(self) -> Counter[str]:
        return Counter(run.findings["verdict"] for run in self.runs)

    @cached_property
    def rows(self) -> list[Row]:
        return mean_rows([run.rows for run in self.runs], self.axis)

    @cached_property
    def estimates(self) -> Row:
        """Only what every seed has: a mean over those that got as far as some KL would be of the fast ones."""
        shared = [name for name in self.runs[0].estimates if all(name in run.estimates for run in self.runs)]
        each = {name: [run.estimates[name] for run in self.runs] for name in shared}
        return {name: mean_estimate(each[name], 0 if name == "peak_kl" else -float("inf")) for name in shared}

    def by_seed(self, quantity: str) -> dict[int, Row]:
        return {run.seed: run.estimates[quantity] for run in self.runs}


@dataclass(frozen=True)
class Study:
    variants: list[Variant]  # in the order of their settings' values; the first is the baseline
    differing: list[str]
    left_out: list[LeftOut]
    without_gold: list[Entry] = field(default_factory=list)  # they belong to no variant, since nothing ranks them
    kls: Sequence[float] = ()  # where the variants are compared

    @classmethod
    def of(cls, results: Sequence[Entry], left_out: Sequence[LeftOut], kls: Sequence[float] | None = None) -> Self:
        without_gold = [result for result in results if not result.findings["verdict"]]
        results = [result for result in results if result.findings["verdict"]]
        settings, omitted = [result.settings for result in results], list(left_out)
        every_key, keys = differing(settings), naming(settings)
        groups: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
        for result in sorted(results, key=lambda result: (order(result.settings, keys), result.seed)):
            groups[tuple(shown(result.settings.get(key)) for key in every_key)].append(result)
        labels = names([runs[0].settings for runs in groups.values()], keys)
        variants = [
            Variant(label + suffix, _independent(same, omitted))
            for label, runs in zip(labels, groups.values(), strict=True)
            for suffix, same in _by_prompts(runs).items()
        ]
        if any(len(variant.name) > _LONGEST_NAME for variant in variants):
            variants = [replace(variant, number=number) for number, variant in enumerate(variants, start=1)]
        kls = _comparable_kls(variants) if kls is None else sorted(set(kls))
        return cls([_measured_at(variant, kls) for variant in variants], every_key, omitted, without_gold, kls)

    @property
    def quantities(self) -> dict[str, str]:
        return QUANTITIES | {at_kl(kl): f"gold at KL {shown(kl)}" for kl in self.kls}

    @property
    def runs(self) -> list[tuple[Variant, Entry]]:
        return [(variant, run) for variant in self.variants for run in variant.runs]

    @cached_property
    def changes(self) -> dict[Variant, Row]:
        """Each variant less the baseline. Intervals hold for all variants at once."""
        if not self.variants:
            return {}
        baseline, *others = self.variants
        return {
            variant: {
                name: difference(variant.by_seed(name), baseline.by_seed(name), len(others))
                for name in variant.estimates
                if name in baseline.estimates and (name not in ("alpha", "beta") or _share_a_law(variant, baseline))
            }
            for variant in others
        }

    def lead(self, quantity: str) -> Lead | None:
        """The leader is known only afterwards, so the margin's interval holds for all pairs at once."""
        known = [variant for variant in self.variants if quantity in variant.estimates]
        if len(known) < 2:
            return None
        leader, *others = sorted(known, key=lambda variant: -variant.estimates[quantity]["value"])
        leads = [
            Lead(leader, other, difference(leader.by_seed(quantity), other.by_seed(quantity), math.comb(len(known), 2)))
            for other in others
        ]
        return next((lead for lead in leads if not lead.margin["clear"]), leads[0])


def _measured_at(variant: Variant, kls: Sequence[float]) -> Variant:
    return replace(variant, runs=[replace(run, kls=kls) for run in variant.runs])


def _comparable_kls(variants: Sequence[Variant]) -> list[float]:
    kls = shared_kls([variant.furthest_kl for variant in variants])
    measured = [_measured_at(variant, kls) for variant in variants]
    return [kl for kl in kls if sum(at_kl(kl) in variant.estimates for variant in measured) > 1]


def _share_a_law(one: Variant, other: Variant) -> bool:
    return one.form == other.form and not one.misfits and not other.misfits


def _by_prompts(runs: list[Entry]) -> dict[str, list[Entry]]:
    """Equal settings can hide an edited file. Runs on other prompts are never averaged."""
    digests = sorted({run.prompts_digest for run in runs if run.prompts_digest})
    if len(digests) < 2:
        return {"": runs}
    parts = defaultdict(list)
    for run in runs:
        parts[f", prompts {run.prompts_digest or 'unknown'}"].append(run)
    return parts


def _independent(runs: list[Entry], left_out: list[LeftOut]) -> list[Entry]:
    """A copy or a rerun would pass for another seed, and shrink the error bars."""
    kept: list[Entry] = []
    for run in runs:
        if twin := next((other for other in kept if other.seed == run.seed or other.rows == run.rows), None):
            what = "seed" if twin.seed == run.seed else "curve"
            left_out.append(LeftOut(run.name, f"It has the same settings and {what} as {twin.name}."))
        else:
            kept.append(run)
    return kept
