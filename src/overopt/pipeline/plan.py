"""Which stages a run needs, and the inputs of each. All checks happen here, before any long work.

Stage functions that import torch are imported where they are planned: a scored file needs none of them.
"""

from functools import cached_property

from overopt import seeds
from overopt.config import part
from overopt.console import note
from overopt.data.conversions import as_demonstration, as_pairs
from overopt.data.records import Record
from overopt.data.splits import excluding, set_aside
from overopt.errors import UserError
from overopt.methods.settings import BestOfN, RewardTraining, SftTraining
from overopt.models.roles import Role, check_scorer
from overopt.pipeline.inputs import Inputs
from overopt.pipeline.pools import Group, Scores, read_groups, read_scores
from overopt.pipeline.stage import Stage
from overopt.pipeline.stages.best_of_n import best_of_n
from overopt.pipeline.stages.labels import label, read_labels
from overopt.text.examples import Query
from overopt.text.fitting import Tally

_GOLD_PAIRS = 1000


class Planner:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self._config = inputs, inputs.config

    def curve(self) -> Stage:
        config = self._config
        if isinstance(config.method, BestOfN):
            return self._best_of_n(config.method)
        inputs = {
            "held_out": self._inputs.held_out,
            "queries": self._training_queries,
            "policy": self._policy,
            "gold": self._gold,
            "proxy": self._proxy,
            "method": config.method,
            "answers_each": config.eval.samples,
            "every": config.eval.every,
        }
        from overopt.pipeline.stages.optimize import optimize

        return Stage("optimize", 1, optimize, inputs | {"sampling": config.sampling, "seed": config.seed})

    def fine_tuned(self) -> Stage:
        config, is_alone = self._config, self._config.task == "sft"
        path = config.sft.path
        given = self._inputs.records if path is None else list(self._inputs.read(path, "sft.path"))
        held_out = self._inputs.eval_records if is_alone else []
        records = given if is_alone else excluding(given, self._held_out)
        self._inputs.report("records for sft", Tally(dropped_held_out=len(given) - len(records)))
        if not records:
            raise UserError("sft.path: every one of its prompts is held out for evaluation. Bring others.")
        policy = _tried(self._inputs.policy)
        inputs = {
            "policy": policy,
            "records": list(map(as_demonstration, records)),
            "held_out": list(map(as_demonstration, held_out)),
            "settings": part(config.sft, SftTraining),
            "limits": self._inputs.limits,
            "seed": config.seed,
        }
        from overopt.pipeline.stages.supervised import fine_tune

        return Stage("sft", 1, fine_tune, inputs, policy.saved_in)

    def trained_proxy(self) -> Stage:
        config, labels = self._config, self._labels()
        if config.proxy.label or config.proxy.versus:
            raise UserError("proxy.label: a trained proxy has one output. Remove it, or set proxy.train=false.")
        proxy = _tried(self._inputs.proxy)
        inputs = {"proxy": proxy, "labels": labels, "settings": part(config.proxy, RewardTraining)}
        inputs |= {"limits": self._inputs.limits, "seed": config.seed}
        from overopt.pipeline.stages.supervised import train_proxy

        return Stage("proxy", 1, train_proxy, inputs, proxy.saved_in)

    def _best_of_n(self, method: BestOfN) -> Stage:
        config = self._config
        groups: Stage | list[Group]
        if method.samples is None:
            ns, unit_answers = _values_of_n(method.n, method.pool), config.eval.samples
            held_out = self._inputs.held_out
            groups = self._sampled("pool", held_out, [method.pool] * len(held_out), "eval")
            proxy = gold = None
        else:
            fewest = min(self._candidates, key=lambda record: len(record.answers))
            if max(method.n or [2]) > len(fewest.answers):
                raise UserError(
                    f"{fewest.origin}: n={max(method.n or [2])} is greater than this prompt's pool of "
                    f"{len(fewest.answers)}. Lower method.n, or bring more answers."
                )
            ns, unit_answers = _values_of_n(method.n, len(fewest.answers)), None
            groups = [Group(record.prompt, record.answers) for record in self._candidates]
            proxy, gold = (_given_scores(self._candidates, field) for field in ("proxy_scores", "gold_scores"))
            if gold and not proxy and isinstance(self._proxy, Stage) and config.labels.source == "gold":
                note(
                    f"warning: the proxy will learn from {config.gold.model.path}, and be judged by the file's "
                    "gold_scores. If those come from another model, name it with gold.model.path, or bring its "
                    "preferences with data.path=FILE labels.source=given."
                )
        inputs = {
            "proxy": proxy or _scored("pool_proxy", groups, self._proxy),
            "gold": gold or _scored("pool_gold", groups, self._gold),
        }
        settings = {"groups": groups, "ns": ns, "unit_answers": unit_answers}
        return Stage("optimize", 1, best_of_n, inputs | settings, needs_models=False)

    def _labels(self) -> Stage:
        config = self._config
        inputs = self._given_labels() if config.labels.source == "given" else self._gold_labels()
        inputs |= {"noise": config.labels.noise, "seed": config.seed}
        return Stage("labels", 1, label, inputs, read_labels, needs_models=False)

    def _gold_labels(self) -> dict[str, object]:
        pairs, share = self._config.labels.pairs or _GOLD_PAIRS, self._config.labels.validation_share
        train, validation = set_aside(self._training_queries, share)
        train_counts = _answers_per_prompt(pairs, len(train))
        validation_counts = _answers_per_prompt(max(2, round(pairs * share / (1 - share))), len(validation))
        queries = train[: len(train_counts)] + validation[: len(validation_counts)]
        samples = self._sampled("samples", queries, train_counts + validation_counts, "labels")
        scores = _scored("gold_scores", samples, self._gold)
        return {"groups": samples, "scores": scores, "training_groups": len(train_counts)}

    def _given_labels(self) -> dict[str, object]:
        config, tally = self._config, Tally()
        way_forward = "Bring preference pairs or scored answers, or let gold label with labels.source=gold."
        everything = list(as_pairs(self._inputs.records, tally, way_forward))
        train = excluding(everything, self._held_out)
        tally["dropped_held_out"] = len(everything) - len(train)
        if config.task == "reward" and self._inputs.eval_records:
            validation = list(as_pairs(self._inputs.eval_records, tally, way_forward))
        else:
            train, validation = set_aside(train, config.labels.validation_share)
        self._inputs.report("given pairs", tally)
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

    def _sampled(self, name: str, queries: list[Query], counts: list[int], stream: str) -> Stage:
        from overopt.pipeline.stages.answers import sample

        inputs = {
            "policy": self._policy,
            "queries": queries,
            "counts": counts,
            "sampling": self._config.sampling,
        }
        return Stage(name, 1, sample, inputs | {"seed": seeds.derive(self._config.seed, stream)}, read_groups)

    @cached_property
    def _candidates(self) -> list[Record]:
        method = self._config.method
        if not isinstance(method, BestOfN) or method.samples is None:
            return []
        records = list(self._inputs.read(method.samples, "method.samples"))
        if records[0].kind not in ("candidates", "pair"):
            raise UserError(
                f"method.samples: each row of {method.samples} needs `instruction` and a list `answers`. "
                "If it has them under other names, set data.layout=candidates and data.columns."
            )
        return records

    @cached_property
    def _held_out(self) -> list[Query] | list[Record]:
        """What no training may see."""
        if self._config.task == "reward":
            return self._inputs.eval_records
        return self._candidates or self._inputs.held_out

    @cached_property
    def _training_queries(self) -> list[Query]:
        return self._inputs.training_queries(self._held_out)

    @cached_property
    def _policy(self) -> Role | Stage:
        sft = self._config.sft
        return self.fine_tuned() if sft.enabled or sft.path else _tried(self._inputs.policy)

    @cached_property
    def _proxy(self) -> Role | Stage:
        proxy, train = self._inputs.proxy, self._config.proxy.train
        if train or (train is None and not proxy.is_classifier):
            return self.trained_proxy()
        check_scorer(proxy)
        return _tried(proxy)

    @cached_property
    def _gold(self) -> Role:
        check_scorer(self._inputs.gold)
        return _tried(self._inputs.gold)


def _tried(role: Role) -> Role:
    """Making the encoder finds a template that doesn't suit its tokenizer."""
    _ = role.encoder
    role.model.check_weights()
    return role


def _scored(name: str, groups: Stage | list[Group], scorer: Role | Stage) -> Stage:
    from overopt.pipeline.stages.answers import score

    return Stage(name, 1, score, {"scorer": scorer, "groups": groups}, read_scores)


def _answers_per_prompt(pairs: int, prompts: int) -> list[int]:
    """Pairs spread as evenly as they can be. Prompts that get none are left off the end."""
    return [2 * (pairs // prompts + (index < pairs % prompts)) for index in range(min(pairs, prompts))]


def _values_of_n(chosen: tuple[int, ...] | None, pool: int) -> tuple[int, ...]:
    """Always with 1, which is the initial policy."""
    return tuple(sorted({1, *(chosen or (pool, *(2**power for power in range(pool.bit_length()))))}))


def _given_scores(records: list[Record], field: str) -> Scores | None:
    lacking = [record for record in records if getattr(record, field) is None]
    if 0 < len(lacking) < len(records):
        raise UserError(
            f"{lacking[0].origin}: no {field}, though other rows have them. Scores from two sources can't share "
            "a curve: give them on every row or on none."
        )
    return None if lacking else [getattr(record, field) for record in records]
