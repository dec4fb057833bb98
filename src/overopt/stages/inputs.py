"""What a run's settings name, found and checked: its models, its records and its split of the prompts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from overopt.algorithms.settings import Pooled
from overopt.base.console import note
from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.base.settings import Settings
from overopt.config import Config, Run, part
from overopt.data.cleaning import cleaned
from overopt.data.logs.prompts import Prompts
from overopt.data.readers import read_records
from overopt.data.records import Prompt, Record, prompt_of_fields, question, with_data_fields
from overopt.data.settings import ReadSettings
from overopt.data.slicing import Slicer
from overopt.data.splits import BUILT_IN, QUESTIONS, HasPrompt, Item, distinct, excluding
from overopt.models.roles import Role, check_scorer, find_role
from overopt.models.settings import ReaderSettings, ScorerSettings
from overopt.scorer_kinds import ModelProxy, NoGold, keys_of
from overopt.scorers.calls import CalledRole
from overopt.scorers.endpoint import check_client
from overopt.scorers.function import FunctionRole
from overopt.scorers.judge import JudgeRole
from overopt.scorers.judge.rubric import Rubric
from overopt.scorers.server import ServerRole
from overopt.scorers.settings import (
    Calling,
    FunctionSettings,
    Judging,
    NamedRule,
    RemoteJudgeSettings,
    Rule,
    ServedSampling,
    ServerSettings,
)
from overopt.stages.scorer_data import DataForScorers
from overopt.stages.served import ServedPolicy, ServersPrompter
from overopt.store.stage import Stage
from overopt.text.examples import Prompter, Query
from overopt.text.fitting import Tally, describe
from overopt.text.settings import Limits

ScorerRole = Role | CalledRole

_MOST_HELD_OUT = 128
_FEWEST_FOR_TRAINING = 2  # one to train the proxy on, and one to validate it
_RAISE_THE_LIMIT = " Prompts that are equal once cut count as one: raise data.max_prompt_length."


class Inputs:
    """Everything is found when first asked for, so a task pays only for what it uses."""

    def __init__(self, config: Config, run: Run) -> None:
        self.config, self._run = config, run
        self.limits = part(config.data, Limits)
        self.counts: dict[str, Tally] = {}
        self.warnings: list[Row] = []
        self.templates: dict[str, Row] = {}  # by role, as they are in effect
        self.identities: dict[str, str] = {}  # see `identities.identified`
        self.start: Role | Stage[Role] | None = None  # see `sft.initial_policy`
        self.for_scorers = DataForScorers(self, run)
        self.baselines: dict[str, Stage[Any]] = {}  # initial answers that pairwise judges and shaping compare with
        for warning in run.warnings:
            self.warn(**warning)

    @cached_property
    def policy(self) -> Role:
        return self._role("policy", self.config)

    @cached_property
    def served(self) -> ServedPolicy | None:
        """The policy, if a server has it."""
        if not isinstance(self.config.sampling, ServedSampling):
            return None
        check_client("sampling")
        limits = [f"data.{key}" for key in ("max_prompt_length", "truncation")]
        self.warn_unused(["template", *limits], "the server at sampling.url formats the prompts itself")
        return ServedPolicy(settings=self.config.sampling)

    @cached_property
    def proxies(self) -> list[ScorerRole]:
        """One per member."""
        settings = self.config.proxy

        def member(named: str | Calling) -> ScorerRole:
            if isinstance(named, Calling):
                return replace(self._called("proxy", named), may_abstain=settings.combine == "sum")
            assert isinstance(settings, ModelProxy)
            model = settings.model.model_copy(update={"path": named})
            return self._role("proxy", settings.model_copy(update={"model": model}))

        if isinstance(settings.members, int):
            return [self._scorer("proxy", settings)] * settings.size
        return list(map(member, settings.members))

    @cached_property
    def gold(self) -> ScorerRole:
        return self._scorer("gold", self.config.gold)

    @property
    def has_gold(self) -> bool:
        return not isinstance(self.config.gold, NoGold)

    @cached_property
    def metrics(self) -> dict[str, ScorerRole]:
        """Ready, by their names on the curve."""
        return {column: self.ready(scorer) for column, scorer in self.unready_metrics.items()}

    @cached_property
    def unready_metrics(self) -> dict[str, ScorerRole]:
        return {f"metric_{name}": self._scorer(f"metrics.{name}", own) for name, own in self.config.metrics.items()}

    @cached_property
    def ready_gold(self) -> ScorerRole:
        return self.ready(self.gold)

    def ready(self, scorer: ScorerRole) -> ScorerRole:
        """Check and prepare a scorer that is used without training."""
        if isinstance(scorer, CalledRole):
            if isinstance(scorer, JudgeRole) and scorer.model:
                tried(scorer.model)
            return scorer.prepared(self.for_scorers)
        check_scorer(scorer)
        return tried(scorer)

    @cached_property
    def rule(self) -> Rule:
        """How the members combine. Settings that have no effect are reset, so that they change no stage's key."""
        proxy, rule = self.config.proxy, part(self.config.proxy, Rule)
        if isinstance(proxy.members, tuple) and (
            rule.combine == "sum" or not all(isinstance(each, str) for each in proxy.members)
        ):
            rule = NamedRule(**dict(rule), names=_names(proxy.members))
        if proxy.size == 1 and rule.combine != "sum":
            self.warn_unused(["proxy.combine"], "there is one proxy. Set proxy.members for an ensemble")
        if (proxy.size == 1 and rule.combine != "sum") or rule.combine == "weights":
            rule = rule.model_copy(update={"combine": "mean"})
        if rule.combine == "uncertainty":
            return rule
        self.warn_unused(["proxy.uncertainty_weight"], "it is for an ensemble with proxy.combine=uncertainty")
        return rule.model_copy(update={"uncertainty_weight": 0.0})

    def read(self, source: str | None, setting: str, whole_texts: bool = False) -> Iterator[Record]:
        tally = self.counts.setdefault(f"rows of {setting}", Tally())
        records = (cleaned(record, self.config.data) for record in self.read_raw(source, setting, tally))
        if not self.config.data.prompt_tokens or whole_texts or not setting.startswith("data."):
            return records
        return records if self.config.task in ("sft", "score") else map(self._opening, records)

    def read_raw(self, source: str | None, setting: str, tally: Tally) -> Iterator[Record]:
        """No source means the built-in questions, to which a mapping meant for the user's file doesn't apply."""
        settings = part(self.config.data, ReadSettings)
        if source is None:
            unmapped = settings.columns.model_copy(update=dict.fromkeys(settings.columns.model_dump()))
            settings = settings.model_copy(update={"columns": unmapped, "layout": None})
            return read_records(QUESTIONS, settings, keeps_rows=self.keeps_rows)
        if settings.layout == "prompts" and not setting.startswith("data."):  # such files are read for their answers
            settings = settings.model_copy(update={"layout": None})
        needs_prompts = setting.startswith("data.") and self.config.task not in ("sft", "lengths", "tokenize")
        needs_prompts &= not self.config.data.prompt_tokens
        return read_records(BUILT_IN.get(source, source), settings, setting, tally, needs_prompts, self.keeps_rows)

    @property
    def keeps_rows(self) -> bool:
        return bool(self.config.called) and self.config.task in ("curve", "reward", "score", "audit", "probe")

    @cached_property
    def records(self) -> list[Record]:
        return list(self.read(self.config.data.path, "data.path"))

    @cached_property
    def eval_records(self) -> list[Record]:
        path = self.config.data.eval_path
        return [] if path is None else list(self.read(path, "data.eval_path"))

    @cached_property
    def answers_source(self) -> tuple[str, str]:
        """The path of answers made elsewhere, and the setting that names it."""
        method, path = self.config.method, self.config.data.path
        if isinstance(method, Pooled) and method.samples is not None:
            return method.samples, "method.samples"
        if path is None:
            raise UserError("data.path is not set. Name the run folder, or the file of answers, to score.")
        return path, "data.path"

    @cached_property
    def answered(self) -> list[Record]:
        return list(self.read(*self.answers_source))

    @cached_property
    def candidates(self) -> list[Record]:
        """Answers made elsewhere."""
        method = self.config.method
        if self.config.task == "score":
            return self.answered
        if not isinstance(method, Pooled) or method.samples is None:
            return []
        if self.answered[0].kind not in ("candidates", "pair"):
            raise UserError(
                f"method.samples: each row of {method.samples} needs `instruction` and a list `answers`. "
                "If it has them under other names, set data.layout=candidates and data.columns. If it has one answer "
                "per row, name that row's score with data.columns.proxy_score=FIELD."
            )
        return self.answered

    @cached_property
    def held_out(self) -> list[Query]:
        wanted = self.config.eval.prompts
        if self.config.data.eval_path is not None:
            found = self._queries(self.eval_records, "data.eval_path")
            if len(found) < (wanted or 2):
                raise UserError(
                    f"data.eval_path has {len(found)} distinct prompts, and evaluation needs {wanted or 2}. "
                    + ("Lower eval.prompts, or bring more." if wanted else "Bring more.")
                )
            return found[:wanted]
        found = self._all_queries
        count = wanted or max(2, min(len(found) // 4, _MOST_HELD_OUT))
        if len(found) - count < _FEWEST_FOR_TRAINING:
            most = len(found) - _FEWEST_FOR_TRAINING
            raise UserError(
                f"data.path has {len(found)} distinct prompts: too few to hold out {count} and train on the rest.\n"
                + (f"Set eval.prompts={most} or lower, " if most >= 2 else "Bring more prompts, ")
                + "or name a file of held-out ones with data.eval_path=FILE."
                + _RAISE_THE_LIMIT * bool(self._prompter.cut)
            )
        return found[:count]

    @cached_property
    def unseen(self) -> list[Query] | list[Record]:
        """What no training may see."""
        return self.eval_records if self.config.task == "reward" else self.candidates or self.held_out

    def without(self, held_out: Sequence[HasPrompt], items: Sequence[Item]) -> list[Item]:
        """The items whose prompt is not held out, and doesn't become a held-out one when it is cut to fit."""
        rest = excluding(items, held_out)
        if not (asked := [query for query in held_out if isinstance(query, Query)]):
            return rest
        twins = self._prompter.twins(asked, (item.prompt for item in rest if item.prompt))
        return [item for item in rest if item.prompt not in twins]

    def texts_without(self, held_out: Sequence[HasPrompt], texts: Sequence[Record]) -> list[Record]:
        """The texts whose first data.prompt_tokens tokens are no held-out prompt."""
        opened = [replace(self._opening(text), answers=text.answers) for text in texts]
        return [replace(text, kind="text", prompt=()) for text in self.without(held_out, opened)]

    def hand_to_scorers(self, prompts: Prompts) -> None:
        """A log's prompts take the place of a file of answers."""
        self.answered = prompts.records(self.eval_records if self.keeps_rows else ())
        if doubt := prompts.doubt():
            self.warn("repeated_prompts", doubt)

    def check_slices(self) -> None:
        """Check eval.slice_by before any work, on the prompts that the curve will be measured on."""
        if field := self.config.eval.slice_by:
            slicer = Slicer(field)
            for each in self.candidates or self.held_out:
                slicer.number(self._fields.get(each.prompt, {}))
            note(f"eval.slice_by: {len(slicer.names)} slices")

    def with_fields(self, sample: Row) -> Row:
        """A row of samples.jsonl, with the other fields of its prompt's record."""
        prompt = prompt_of_fields(sample)
        return with_data_fields(sample, self._fields[prompt]) if prompt in self._fields else sample

    @cached_property
    def training_queries(self) -> list[Query]:
        rest = self.without(self.unseen, self._all_queries)
        if len(rest) < _FEWEST_FOR_TRAINING:
            raise UserError(
                f"data.path has {len(rest)} prompts that are not used for evaluation, and training needs "
                f"{_FEWEST_FOR_TRAINING}. Bring prompts that differ from the held-out ones."
                + _RAISE_THE_LIMIT
                * bool(self._prompter.cut)
            )
        note(f"{len(rest):,} of {len(self._all_queries):,} prompts are for training; {len(self.unseen):,} are held out")
        return rest

    def warn(self, code: str, message: str) -> None:
        """A reason to doubt the result, said now and kept for the summary."""
        if (warning := {"code": code, "message": message}) not in self.warnings:
            self.warnings.append(warning)
            note(f"warning: {message}")

    def warn_unused(self, groups: Sequence[str], reason: str) -> None:
        """Warn of typed keys that have no effect. It is no error, since they may apply to other jobs of a sweep."""
        if keys := self._run.typed(*groups):
            note(f"warning: no effect from {', '.join(keys)}: {reason}.")

    def report(self, subject: str, tally: Tally) -> None:
        if +tally:
            self.counts[subject] = +tally
            note(f"{subject}: {describe(tally)}")

    def _scorer(self, name: str, settings: Settings) -> ScorerRole:
        others = {key for kind in (ScorerSettings, FunctionSettings, RemoteJudgeSettings) for key in keys_of(kind)}
        idle = [f"{name}.{key}" for key in sorted(others - keys_of(type(settings)))]
        kind = "function" if isinstance(settings, FunctionSettings) else getattr(settings, "kind", "reward model")
        self.warn_unused(idle, f"{name} is a {kind}")
        if isinstance(settings, Calling):
            return self._called(name, settings)
        assert isinstance(settings, ScorerSettings)
        return self._role(name, settings)

    def _called(self, name: str, settings: Calling) -> CalledRole:
        if isinstance(settings, FunctionSettings):
            return FunctionRole.of(name, settings, self._run.callables.get(name))
        if isinstance(settings, ServerSettings):
            return ServerRole(name=name, settings=settings)
        assert isinstance(settings, Judging)
        rubric = Rubric.of(name, settings)
        model = self._role(name, settings) if isinstance(settings, ReaderSettings) else None
        return JudgeRole(name=name, settings=settings, rubric=rubric, model=model)

    def _role(self, name: str, settings: ReaderSettings) -> Role:
        continues = bool(self.config.data.prompt_tokens) and not isinstance(settings, Judging)
        role = find_role(name, settings, self._run.template_keys.get(name, set()), continues)
        self.templates.setdefault(name, role.template.model_dump(mode="json"))
        if role.passed_over:
            key = "template" if name == "policy" else f"template@{name}.template"
            own = role.passed_over if continues and name == "policy" else "auto"
            self.warn(
                "template",
                f"The {name} is read through the {role.template.name} template, but {role.model.path} has its own: "
                f"{role.passed_over}. Unless you mean that, set {key}={own}.",
            )
        if self.config.trainer.precision == "bf16" and role.config.get("model_type") == "gpt_neox":
            note(
                f"warning: the {name} is of Pythia's kind, whose activations can be too large for bf16: up to "
                "pythia-160m, log-probabilities are off by 0.3 to 2 nats per token. Prefer trainer.precision=fp32."
            )
        return role

    def _opening(self, record: Record) -> Record:
        if record.kind != "text" or not self.config.data.prompt_tokens:
            raise UserError(
                f"{record.origin}: data.prompt_tokens makes prompts of plain text, and this is a {record.kind}.\n"
                "Name a file of texts with data.path=FILE, and their field with data.columns.text=FIELD "
                "data.layout=text. Or set data.prompt_tokens=null."
            )
        text = self.policy.encoder.beginning(record.answers[0], self.config.data.prompt_tokens)
        return replace(record, kind="prompt", prompt=question(text), answers=())

    @cached_property
    def _prompter(self) -> Prompter | ServersPrompter:
        if self.served:
            return ServersPrompter()
        return Prompter(self.policy.encoder, self.limits, self.config.sampling.max_new_tokens)

    @cached_property
    def _fields(self) -> dict[Prompt, Row]:
        """For each prompt that a curve is measured on, the other fields of its first record."""
        if isinstance(self.config.method, Pooled) and (self.config.method.samples or self.config.task == "score"):
            records = self.answered
        else:
            records = self.eval_records or self.records
        return {record.prompt: dict(record.fields) for record in reversed(records) if record.fields}

    @cached_property
    def _all_queries(self) -> list[Query]:
        return self._queries(self.records, "data.path")

    def _queries(self, records: list[Record], setting: str) -> list[Query]:
        if records[0].kind == "text":
            raise UserError(
                f"{setting} holds plain text, and a curve needs prompts. If each line is one, set "
                "data.layout=prompts. To continue each from its start, set data.prompt_tokens=N. To fine-tune on it "
                "first, name it with sft.path."
            )
        prompts = distinct(record.prompt for record in records)
        tally = Tally(dropped_duplicate=len(records) - len(prompts))
        found = self._prompter.queries(prompts, tally)
        if not found:
            raise UserError(
                f"no prompt of {setting} is left: {describe(tally)}. Check data.min_length and data.max_prompt_length."
            )
        self.report(f"prompts of {setting}", tally)
        return found


def _names(members: Sequence[str | Calling]) -> tuple[str, ...]:
    """A function's own name, or the last part of a model's. Those that several share are numbered."""

    def short(member: str | Calling) -> str:
        if isinstance(member, FunctionSettings):
            return re.split(r"[.:]", member.title)[-1]
        return Path(member if isinstance(member, str) else member.title.partition("?")[0]).name

    titles = list(map(short, members))
    return tuple(
        f"{title}_{number}" if titles.count(title) > 1 or title in ("", "missing") else title
        for number, title in enumerate(titles, start=1)
    )


def tried(role: Role) -> Role:
    """Check a model while planning: that its template suits its tokenizer, and that it has weights."""
    _ = role.encoder
    role.model.check_weights()
    return role
