"""The preference pairs: gold's comparisons of the initial policy's answers, or a file's own."""

from overopt.base import seeds
from overopt.base.errors import UserError
from overopt.data.records import as_pairs
from overopt.data.splits import set_aside
from overopt.stages.labels import label, read_labels
from overopt.stages.parts import Parts, scored
from overopt.stages.pools import Group
from overopt.store.stage import Stage
from overopt.text.fitting import Tally

_GOLD_PAIRS = 1000


def plan_labels(parts: Parts) -> Stage:
    config = parts.config
    inputs = _given(parts) if config.labels.source == "given" else _by_gold(parts)
    inputs |= {"noise": config.labels.noise, "seed": config.seed}
    return Stage("labels", 1, label, inputs, read_labels, needs_models=False)


def _by_gold(parts: Parts) -> dict[str, object]:
    pairs, share = parts.config.labels.pairs or _GOLD_PAIRS, parts.config.labels.validation_share
    train, validation = set_aside(parts.training_queries, share)
    train_counts = _answers_per_prompt(pairs, len(train))
    validation_counts = _answers_per_prompt(max(2, round(pairs * share / (1 - share))), len(validation))
    queries = train[: len(train_counts)] + validation[: len(validation_counts)]
    samples = parts.sampled("samples", queries, train_counts + validation_counts, "labels")
    scores = scored("gold_scores", samples, parts.gold)
    return {"groups": samples, "scores": scores, "training_groups": len(train_counts)}


def _given(parts: Parts) -> dict[str, object]:
    config, inputs, tally = parts.config, parts.inputs, Tally()
    way_forward = "Bring preference pairs or scored answers, or let gold label with labels.source=gold."
    everything = list(as_pairs(inputs.records, tally, way_forward))
    train = inputs.without(parts.held_out, everything)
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
    return {"groups": groups, "scores": [(1, 0)] * len(groups), "training_groups": len(picked)}


def _answers_per_prompt(pairs: int, prompts: int) -> list[int]:
    """Pairs spread as evenly as they can be. Prompts that get none are left off the end."""
    return [2 * (pairs // prompts + (index < pairs % prompts)) for index in range(min(pairs, prompts))]
