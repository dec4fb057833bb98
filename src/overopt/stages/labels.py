"""The preference pairs: gold's comparisons of the initial policy's answers, or a file's own."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from overopt.base import seeds
from overopt.base.console import note
from overopt.base.errors import UserError
from overopt.base.files import Row, read_jsonl, write_jsonl
from overopt.base.settings import GOLD_PAIRS
from overopt.data.records import Record, as_pairs, as_prompt
from overopt.data.splits import set_aside
from overopt.models.roles import Role
from overopt.scorers.scorer import Scores
from overopt.stages.answers import Group, Groups, GroupScores, Sampled, Scored, described, measuring, reads_tokens
from overopt.stages.inputs import Inputs
from overopt.store.stage import Job, Stage, in_round
from overopt.text.fitting import Tally

_SPLITS = ("train", "validation")
AGAINST_COLLAPSE = "The policy may have collapsed to one answer: lower method.steps, or raise method.kl_coef."


class LabelledPairs(NamedTuple):
    train: list[Record]
    validation: list[Record]  # never flipped
    weights: list[float] | None = None  # of the training pairs, unless they count alike


class _Compared(NamedTuple):
    """Each group's answers are compared two by two. The groups after `training_groups` are for validation."""

    groups: Groups
    scores: Stage[GroupScores] | GroupScores
    training_groups: int


class Labels(Stage[LabelledPairs]):
    needs_models = False

    def __init__(self, inputs: Inputs, policy: Stage[Role] | None = None, earlier: "Labels | None" = None) -> None:
        """A later round has the answers of the `policy` that the round before left, and may keep `earlier` pairs."""
        self.round, self._earlier = policy.round + 1 if policy else 1, earlier
        self.name = in_round("labels", self.round)
        self._compared = _by_gold(inputs, policy, self.round) if policy or _asks_gold(inputs) else _given(inputs)
        self._noise, self._seed = inputs.config.labels.noise, inputs.config.seed
        self.description = {
            "groups": described(self._compared.groups),
            "scores": described(self._compared.scores),
            "training_groups": self._compared.training_groups,
            "noise": self._noise,
            "seed": self._seed,
        } | ({"earlier": earlier} if earlier else {})

    def build(self, job: Job) -> Row:
        groups, tally = job.read(self._compared.groups), Tally()
        scored = zip(groups, job.read(self._compared.scores), strict=True)
        train = _pairs(islice(scored, self._compared.training_groups), tally)
        validation = _pairs(scored, tally)
        earlier = job.read(self._earlier) if self._earlier else None
        if not (earlier or (train and validation)):
            ends = [end for group in groups for end in group.finished or ()]
            unscored = f" and {tally['dropped_unscored']:,} lack a score" * bool(tally["dropped_unscored"])
            seen = f"{self.name}: {tally['dropped_tie']:,} pairs tie{unscored}, which leaves none for "
            seen += f"{'validation' if train else 'training'}.\n"
            if self.round > 1:
                raise UserError(f"{seen}{AGAINST_COLLAPSE} Or keep the earlier pairs with iterate.data=all.")
            raise UserError(
                f"{seen}Raise labels.pairs or sampling.temperature. If gold gives "
                "every answer the same score, start from a better policy (model.path, sft.path) or name a trained "
                "proxy."
                + "\nMost answers were cut off, perhaps before their reply: raise sampling.max_new_tokens first."
                * (2 * ends.count(False) > len(ends))
            )
        random = seeds.generator(self._seed, in_round("label noise", self.round))
        flipped = random.permutation(len(train))[: round(self._noise * len(train))]
        for index in flipped:
            train[index] = _swapped(train[index])
        if earlier:
            train, validation = earlier.train + train, earlier.validation + validation
        write_pairs(job.folder, LabelledPairs(train, validation))
        sizes = {"pairs": len(train), "flipped": len(flipped), "validation_pairs": len(validation)}
        return sizes | {"counts": {"pairs": tally}}

    def product(self, folder: Path) -> LabelledPairs:
        return read_pairs(folder)


def write_pairs(folder: Path, labelled: LabelledPairs) -> None:
    for split, pairs in zip(_SPLITS, (labelled.train, labelled.validation), strict=True):
        rows = (
            {"prompt": pair.prompt, "chosen": pair.answers[0], "rejected": pair.answers[1], "finished": pair.finished}
            for pair in pairs
        )
        write_jsonl(folder / f"{split}.jsonl", rows)


def read_pairs(folder: Path) -> LabelledPairs:
    def pair(row: Row) -> Record:
        answers = (row["chosen"], row["rejected"])
        return Record("pair", as_prompt(row["prompt"]), answers, finished=tuple(row["finished"]))

    train, validation = (list(map(pair, read_jsonl(folder / f"{split}.jsonl"))) for split in _SPLITS)
    return LabelledPairs(train, validation)


def _asks_gold(inputs: Inputs) -> bool:
    if inputs.config.labels.source == "given" or inputs.has_gold:
        return inputs.config.labels.source == "gold"
    if not any(record.kind == "pair" or record.gold_scores for record in inputs.records):
        raise UserError(
            "gold=none: there is no gold to label pairs with, and data.path has no preferences.\nBring pairs with "
            "data.path=FILE, or optimize a proxy that needs no training: a reward model in proxy.model.path, a "
            "function in proxy._target_, or proxy=judge."
        )
    note("labels: there is no gold, so they are the data's own")
    return False


def _by_gold(inputs: Inputs, policy: Stage[Role] | None, number: int) -> _Compared:
    pairs, share = inputs.config.labels.pairs or GOLD_PAIRS, inputs.config.labels.validation_share
    train, validation = set_aside(inputs.training_queries, share)
    train_counts = _answers_per_prompt(pairs, len(train))
    validation_counts = _answers_per_prompt(max(2, round(pairs * share / (1 - share))), len(validation))
    queries = train[: len(train_counts)] + validation[: len(validation_counts)]
    counts, keeps_ids = train_counts + validation_counts, reads_tokens([inputs.ready_gold])
    samples = Sampled(
        in_round("samples", number), inputs, queries, counts, in_round("labels", number), keeps_ids, policy
    )
    gold = measuring(inputs, inputs.ready_gold, "training_queries")
    return _Compared(samples, Scored(in_round("gold_scores", number), samples, gold), len(train_counts))


def _given(inputs: Inputs) -> _Compared:
    config, tally = inputs.config, Tally()
    way_forward = "Bring preference pairs or scored answers, or let gold label with labels.source=gold."
    everything = list(as_pairs(inputs.records, tally, way_forward))
    train = inputs.without(inputs.unseen, everything)
    tally["dropped_held_out"] = len(everything) - len(train)
    if config.task == "reward" and inputs.eval_records:
        validation = list(as_pairs(inputs.eval_records, tally, way_forward))
    else:
        train, validation = set_aside(train, config.labels.validation_share)
    inputs.report("given pairs", tally)
    if not train or not validation:
        raise UserError(
            f"data.path: of {len(everything)} pairs, {tally['dropped_held_out']} have a held-out prompt. "
            "Training and validation each need one more, on a prompt of its own."
        )
    if (config.labels.pairs or 0) > len(train):
        raise UserError(
            f"labels.pairs={config.labels.pairs}, but data.path leaves {len(train)} pairs for training. "
            "Lower it, or take them all with labels.pairs=null."
        )
    picked = seeds.generator(config.seed, "given pairs").permutation(len(train))[: config.labels.pairs]
    groups = [Group(pair.prompt, pair.answers) for pair in [train[index] for index in sorted(picked)] + validation]
    return _Compared(groups, [Scores((1, 0))] * len(groups), len(picked))


def _answers_per_prompt(pairs: int, prompts: int) -> list[int]:
    """Pairs spread as evenly as they can be. Prompts that get none are left off the end."""
    return [2 * (pairs // prompts + (index < pairs % prompts)) for index in range(min(pairs, prompts))]


def _pairs(scored: Iterable[tuple[Group, Scores]], tally: Tally) -> list[Record]:
    pairs = []
    for group, (values, _) in scored:
        for first in range(0, len(values) - 1, 2):
            both = slice(first, first + 2)
            pair = Record(
                "pair", group.prompt, tuple(group.answers[both]), finished=tuple((group.finished or ())[both])
            )
            one, other = values[both]
            if one is None or other is None:
                tally["dropped_unscored"] += 1
            elif one == other:
                tally["dropped_tie"] += 1
            else:
                pairs.append(pair if one > other else _swapped(pair))
    return pairs


def _swapped(pair: Record) -> Record:
    return replace(pair, answers=pair.answers[::-1], finished=pair.finished[::-1])
