"""Runs, gathered into variants: the seeds of one setting."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import median
from typing import TYPE_CHECKING, NamedTuple, Self

from overopt.analysis.curve import AUDIT, Curve
from overopt.analysis.equal_kl import gold_at_kl, shared_kls
from overopt.analysis.uncertainty import difference, mean_estimate, mean_rows
from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.base.settings import is_under
from overopt.reporting.report import sameness
from overopt.reporting.report.sameness import Identities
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
    """One run that has a curve."""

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
    identities: Identities = field(default_factory=dict)  # those that its summary has
    kls: Sequence[float] = ()  # where it is compared with the others
    label: str | None = None  # its report.label
    cost: Row = field(default_factory=dict)  # `seconds` and `gold_labels`, if overopt itself did the optimizing

    @property
    def unfinished(self) -> str | None:
        """The cause."""
        return (self.findings.get("unfinished") or {}).get("cause")

    @property
    def known_by(self) -> Identities:
        return {**self.identities, **({sameness.ASKED: self.prompts_digest} if self.prompts_digest else {})}

    def is_like(self, other: "Entry") -> bool:
        """Whether they differ at most in their seeds."""
        return not differing([self.settings, other.settings]) and not sameness.differing(
            [self.known_by, other.known_by]
        )

    @property
    def axis(self) -> str:
        return self.points.axis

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
    def has_kl_bound(self) -> bool:
        return self.runs[0].points.method in ("bon", "regularized-bon")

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
        return {name: mean_estimate(each[name], 0 if name == "peak_kl" else -math.inf) for name in shared}

    @cached_property
    def cost(self) -> Row:
        """The medians over seeds, since one run may have shared its machine with other work."""
        names = [name for name in self.runs[0].cost if all(name in run.cost for run in self.runs)]
        return {name: median(run.cost[name] for run in self.runs) for name in names}

    def by_seed(self, quantity: str) -> dict[int, Row]:
        return {run.seed: run.estimates[quantity] for run in self.runs}


@dataclass(frozen=True)
class Study:
    variants: list[Variant]  # the baseline first, and then in the order of their settings' values
    differing: list[str]
    left_out: list[LeftOut]
    without_gold: list[Entry] = field(default_factory=list)  # they belong to no variant, since nothing ranks them
    kls: Sequence[float] = ()  # where the variants are compared
    unfinished: list[Entry] = field(default_factory=list)  # in no variant either: they may still peak or fall
    changed: list[list[Entry]] = field(default_factory=list)  # runs with equal settings but different identities

    @classmethod
    def of(
        cls,
        entries: Sequence[Entry],
        left_out: Sequence[LeftOut],
        kls: Sequence[float] | None = None,
        baseline: str | None = None,
    ) -> Self:
        omitted = list(left_out)
        with_paths = sameness.with_first_paths([(run.settings, run.identities) for run in entries])
        entries = [replace(run, settings=own) for run, own in zip(entries, with_paths, strict=True)]
        finished = [run for run in entries if not run.unfinished]
        unfinished = _never_finished([run for run in entries if run.unfinished], finished, omitted)
        without_gold = [run for run in finished if not run.findings["verdict"]]
        judged = [run for run in finished if run.findings["verdict"]]
        settings = [run.settings for run in judged]
        every_key, keys = differing(settings), naming(settings)
        groups: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
        # Of two runs with one seed the first is kept, so those from an earlier release, without identities, come last.
        for run in sorted(judged, key=lambda run: (order(run.settings, keys), run.seed, not run.identities)):
            groups[tuple(shown(run.settings.get(key)) for key in every_key)].append(run)
        labels = _labels(list(groups.values()), keys)
        variants = [
            Variant(label + suffix, _independent([runs[index] for index in same], omitted))
            for label, runs in zip(labels, groups.values(), strict=True)
            for suffix, same in sameness.parted([run.known_by for run in runs]).items()
        ]
        variants = _with_first(variants, baseline) if baseline else variants
        if any(len(variant.name) > _LONGEST_NAME for variant in variants):
            variants = [replace(variant, number=number) for number, variant in enumerate(variants, start=1)]
        kls = _comparable_kls(variants) if kls is None else sorted(set(kls))
        changed = [runs for runs in groups.values() if sameness.differing([run.identities for run in runs])]
        variants = [_measured_at(variant, kls) for variant in variants]
        return cls(variants, every_key, omitted, without_gold, kls, unfinished, changed)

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
        return {variant: _changes(variant, baseline, len(others)) for variant in others}

    @cached_property
    def with_equal_labels(self) -> dict[Variant, tuple[Variant, Row] | None]:
        """For each variant that asked gold again: one that had as many labels at once, and the changes from that."""
        found: dict[Variant, tuple[Variant, Row] | None] = {}
        iterated = [each for each in self.variants if each.cost and _is_all_by_gold(each.settings)]
        for variant in iterated:
            rival = next((other for other in self.variants if _spends_alike(variant, other)), None)
            found[variant] = (rival, _changes(variant, rival, len(iterated))) if rival else None
        return found

    @property
    def ranked_quantities(self) -> list[str]:
        return ["peak_gold", "final_gold", *map(at_kl, self.kls)]

    def ranking(self, quantity: str) -> list[Variant]:
        """Those that have it, with the most first. Neighbours need not differ clearly."""
        known = [variant for variant in self.variants if quantity in variant.estimates]
        return sorted(known, key=lambda variant: -variant.estimates[quantity]["value"])

    def ranks(self, quantity: str) -> dict[Variant, int]:
        return {variant: rank for rank, variant in enumerate(self.ranking(quantity), start=1)}

    def lead(self, quantity: str) -> Lead | None:
        """The leader is known only afterwards, so the margin's interval holds for all pairs at once."""
        if len(known := self.ranking(quantity)) < 2:
            return None
        leader, *others = known
        leads = [
            Lead(leader, other, difference(leader.by_seed(quantity), other.by_seed(quantity), math.comb(len(known), 2)))
            for other in others
        ]
        return next((lead for lead in leads if not lead.margin["clear"]), leads[0])


def _labels(groups: Sequence[list[Entry]], keys: Sequence[str]) -> list[str]:
    """A label that several variants share is followed by the settings that tell those apart."""
    labels = [next(filter(None, (run.label for run in runs)), None) for runs in groups]
    found = names([runs[0].settings for runs in groups], keys)
    for label in set(filter(None, labels)):
        indices = [index for index, own in enumerate(labels) if own == label]
        settings = [groups[index][0].settings for index in indices]
        for index, name in zip(indices, names(settings, naming(settings)), strict=True):
            found[index] = f"{label}, {name}" if indices[1:] else label
    return found


def _with_first(variants: list[Variant], name: str) -> list[Variant]:
    if not (named := [each for each in variants if name.casefold() in (each.name.casefold(), each.title.casefold())]):
        choices = ", ".join(f"“{each.name}”" for each in variants) or "none that finished with gold"
        raise UserError(f"report.baseline: no variant is named “{name}”. There are {choices}.")
    return named[:1] + [each for each in variants if each is not named[0]]


def _changes(variant: Variant, baseline: Variant, choices: int) -> Row:
    return {
        name: difference(variant.by_seed(name), baseline.by_seed(name), choices)
        for name in variant.estimates
        if name in baseline.estimates and (name not in ("alpha", "beta") or _share_a_law(variant, baseline))
    }


def _is_all_by_gold(settings: Row) -> bool:
    return settings.get("iterate.labels") == settings.get("labels.source") == "gold"


def _spends_alike(iterated: Variant, other: Variant) -> bool:
    """Whether `other` is the same but for having all of its labels in one round."""
    if "iterate.rounds" in other.settings or not other.cost:
        return False
    is_same = all(is_under(key, ("iterate", "labels.pairs")) for key in differing([iterated.settings, other.settings]))
    return is_same and math.isclose(iterated.cost["gold_labels"], other.cost["gold_labels"], rel_tol=0.05)


def _measured_at(variant: Variant, kls: Sequence[float]) -> Variant:
    return replace(variant, runs=[replace(run, kls=kls) for run in variant.runs])


def _comparable_kls(variants: Sequence[Variant]) -> list[float]:
    kls = shared_kls([variant.furthest_kl for variant in variants])
    measured = [_measured_at(variant, kls) for variant in variants]
    return [kl for kl in kls if sum(at_kl(kl) in variant.estimates for variant in measured) > 1]


def _share_a_law(one: Variant, other: Variant) -> bool:
    return one.form == other.form and not one.misfits and not other.misfits


def _never_finished(runs: list[Entry], finished: list[Entry], left_out: list[LeftOut]) -> list[Entry]:
    """Of several attempts at one run, the one that got furthest."""
    kept: list[Entry] = []
    for run in sorted(runs, key=lambda run: (-len(run.rows), not run.findings["verdict"])):
        if twin := next((other for other in (*finished, *kept) if other.seed == run.seed and other.is_like(run)), None):
            how = "got at least as far" if twin.unfinished else "finished"
            left_out.append(LeftOut(run.name, f"It is unfinished, and {twin.name} is the same run, which {how}."))
        else:
            kept.append(run)
    return [run for run in runs if run in kept]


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
