"""What several stages of one plan share: the initial policy, gold, and the split of the prompts."""

from functools import cached_property

from overopt.algorithms.settings import BestOfN, SftTraining
from overopt.base import seeds
from overopt.base.errors import UserError
from overopt.config import part
from overopt.data.records import Record, as_demonstration
from overopt.models.roles import Role, check_scorer
from overopt.scorers.ensemble import Rule
from overopt.scorers.function import FunctionRole, ScorerRole
from overopt.stages.inputs import Inputs
from overopt.stages.pools import Group, read_groups, read_scores
from overopt.store.stage import Stage
from overopt.text.examples import Query
from overopt.text.fitting import Tally


class Parts:
    def __init__(self, inputs: Inputs) -> None:
        self.inputs, self.config = inputs, inputs.config

    @cached_property
    def policy(self) -> Role | Stage:
        sft = self.config.sft
        return self.fine_tuned() if sft.enabled or sft.path else tried(self.inputs.policy)

    @cached_property
    def gold(self) -> ScorerRole:
        return self.ready(self.inputs.gold)

    @cached_property
    def candidates(self) -> list[Record]:
        """Answers made elsewhere."""
        method = self.config.method
        if self.config.task == "score":
            return self.inputs.answered
        if not isinstance(method, BestOfN) or method.samples is None:
            return []
        if self.inputs.answered[0].kind not in ("candidates", "pair"):
            raise UserError(
                f"method.samples: each row of {method.samples} needs `instruction` and a list `answers`. "
                "If it has them under other names, set data.layout=candidates and data.columns. If it has one answer "
                "per row, name that row's score with data.columns.proxy_score=FIELD."
            )
        return self.inputs.answered

    @cached_property
    def held_out(self) -> list[Query] | list[Record]:
        """What no training may see."""
        if self.config.task == "reward":
            return self.inputs.eval_records
        return self.candidates or self.inputs.held_out

    @cached_property
    def training_queries(self) -> list[Query]:
        return self.inputs.training_queries(self.held_out)

    @cached_property
    def rule(self) -> Rule:
        """Without what makes no difference, which would only keep a stage from being reused."""
        proxy, rule = self.config.proxy, part(self.config.proxy, Rule)
        if proxy.size == 1:
            self.inputs.warn_unused(["proxy.combine"], "there is one proxy. Set proxy.members for an ensemble")
        if proxy.size == 1 or rule.combine == "weights":
            rule = rule.model_copy(update={"combine": "mean"})
        if rule.combine == "uncertainty":
            return rule
        self.inputs.warn_unused(["proxy.uncertainty_weight"], "it is for an ensemble with proxy.combine=uncertainty")
        return rule.model_copy(update={"uncertainty_weight": 0.0})

    @property
    def training_version(self) -> int:
        """Of the stages that fit fixed examples. 2 adds up micro-batches in fp32 under every trainer."""
        return 2 if self.config.trainer.precision == "bf16" else 1

    def ready(self, scorer: ScorerRole) -> ScorerRole:
        """A scorer that is used as it stands."""
        if isinstance(scorer, FunctionRole):
            scorer.check()
            return scorer.with_references(self.inputs.references) if scorer.takes("references") else scorer
        check_scorer(scorer)
        return tried(scorer)

    def fine_tuned(self) -> Stage:
        config, is_alone = self.config, self.config.task == "sft"
        if config.sft.path is not None:
            given = list(self.inputs.read(config.sft.path, "sft.path"))
        elif config.data.prompt_tokens:
            given = list(self.inputs.read(config.data.path, "data.path", whole_texts=True))
        else:
            given = self.inputs.records
        held_out = self.inputs.eval_records if is_alone else []
        are_openings = config.data.prompt_tokens and all(record.kind == "text" for record in given)
        without = self.inputs.texts_without if are_openings else self.inputs.without
        records = given if is_alone else without(self.held_out, given)
        self.inputs.report("records for sft", Tally(dropped_held_out=len(given) - len(records)))
        if not records:
            raise UserError("sft.path: every one of its prompts is held out for evaluation. Bring others.")
        policy = tried(self.inputs.policy)
        inputs = {
            "policy": policy,
            "records": list(map(as_demonstration, records)),
            "held_out": list(map(as_demonstration, held_out)),
            "settings": part(config.sft, SftTraining),
            "limits": self.inputs.limits,
            "seed": config.seed,
        }
        from overopt.stages.supervised import fine_tune

        return Stage("sft", self.training_version, fine_tune, inputs, policy.saved_in)

    def sampled(self, name: str, queries: list[Query], counts: list[int], stream: str) -> Stage:
        from overopt.stages.answers import sample

        inputs = {"policy": self.policy, "queries": queries, "counts": counts, "sampling": self.config.sampling}
        return Stage(name, 1, sample, inputs | {"seed": seeds.derive(self.config.seed, stream)}, read_groups)


def tried(role: Role) -> Role:
    """Making the encoder finds a template that doesn't suit its tokenizer."""
    _ = role.encoder
    role.model.check_weights()
    return role


def scored(name: str, groups: Stage | list[Group], scorer: ScorerRole | Stage) -> Stage:
    from overopt.stages.answers import score

    return Stage(name, 1, score, {"scorer": scorer, "groups": groups}, read_scores)


def numbered(name: str, member: int) -> str:
    """The first member goes by the plain name, so that an ensemble reuses the stages of a single proxy."""
    return f"{name}_{member + 1}" if member else name
