"""All settings of a run, typed and checked. Their defaults and meanings are in `conf/`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from overopt.algorithms.settings import METHODS, BestOfN, Direct, Method, RewardTraining, SftTraining, Share
from overopt.base.files import Row
from overopt.base.settings import Filled, Settings
from overopt.data.settings import Audit, Cleaning, ReadSettings
from overopt.functions.modules import is_target
from overopt.models.settings import ReaderSettings, Sampling, ScorerSettings
from overopt.reporting.settings import Dashboard, Report, Tracking
from overopt.scorers.settings import (
    Calling,
    FunctionSettings,
    LocalJudgeSettings,
    RemoteJudgeSettings,
    Rule,
    ServerSettings,
)
from overopt.text.settings import Limits
from overopt.training.settings import Trainer

Part = TypeVar("Part", bound=Settings)

_MOST_MEMBERS = 256


class Data(ReadSettings, Cleaning, Limits):
    path: Filled | None
    eval_path: Filled | None
    prompt_tokens: PositiveInt | None = None


class Labels(Settings):
    source: Literal["gold", "given"]
    pairs: PositiveInt | None
    noise: Share
    validation_share: Annotated[float, Field(gt=0, le=0.5)]


class Evaluation(Settings):
    prompts: Annotated[int, Field(ge=2)] | None
    samples: PositiveInt
    every: PositiveInt
    keep_policies: bool | None
    stop_on_fall: bool
    slice_by: Filled | None


class Gold(Settings):
    budget: PositiveInt | None = None
    when: Literal["during", "after", "later"]

    @field_validator("when")
    @classmethod
    def _a_budget_needs_all_answers(cls, when: str, info: ValidationInfo) -> str:
        return "after" if when == "during" and info.data.get("budget") else when


class ModelGold(ScorerSettings, Gold):
    pass


class FunctionGold(FunctionSettings, Gold):
    pass


class ServerGold(ServerSettings, Gold):
    pass


class RemoteJudgeGold(RemoteJudgeSettings, Gold):
    pass


class LocalJudgeGold(LocalJudgeSettings, Gold):
    pass


class NoGold(Gold):
    kind: Literal["none"] = "none"
    on_missing: Literal["stop", "skip"] = "stop"  # for a logged column, or a sheet

    @property
    def title(self) -> str:
        return "none"

    @field_validator("when")
    @classmethod
    def _can_only_come_later(cls, _: str) -> str:
        return "later"


Called = FunctionSettings | ServerSettings | RemoteJudgeSettings
Metric = ScorerSettings | Called | LocalJudgeSettings
AnyGold = ModelGold | FunctionGold | ServerGold | RemoteJudgeGold | LocalJudgeGold | NoGold


class Proxy(Rule):
    members: int | tuple[Filled | Called, ...]

    @property
    def size(self) -> int:
        return self.members if isinstance(self.members, int) else len(self.members)

    @property
    def is_asked_for(self) -> bool:
        """Whether these settings make sense only with a reward model, and not with an implicit reward."""
        return self.members != 1 or self.length_penalty > 0

    @field_validator("members", mode="before")
    @classmethod
    def _a_count_or_a_list(cls, value: Any) -> Any:
        count = len(value) if isinstance(value, list | tuple) else value
        if not isinstance(count, int) or not 1 <= count <= _MOST_MEMBERS:
            raise ValueError(f"give a number from 1 to {_MOST_MEMBERS}, or a list of scorers: 'proxy.members=[A,B]'")
        return value

    @model_validator(mode="after")
    def _weights_a_sum(self) -> Self:
        if self.coefficients is not None and (self.combine != "sum" or len(self.coefficients) != self.size):
            raise ValueError(f"coefficients need proxy.combine=sum, and one number for each of its {self.size} members")
        if self.combine == "weights" and self.size > 1 and not isinstance(self, ModelProxy):
            raise ValueError("combine=weights averages the weights of models. For a weighted sum, set combine=sum")
        return self


class ModelProxy(ScorerSettings, RewardTraining, Proxy):
    train: bool | None
    shared_head: bool

    @property
    def is_asked_for(self) -> bool:
        return super().is_asked_for or bool(self.train)

    @model_validator(mode="after")
    def _can_average(self) -> Self:
        if self.combine == "weights" and self.size > 1 and not (isinstance(self.members, int) and self.shared_head):
            raise ValueError(
                "combine=weights averages members that were trained from one start. "
                "Give proxy.members a number, and set proxy.shared_head=true"
            )
        return self


class SingleProxy(Proxy):
    @model_validator(mode="after")
    def _is_alone(self) -> Self:
        if self.members != 1:
            raise ValueError("this is one scorer. Remove proxy.members, or list all there: 'proxy.members=[A,B]'")
        return self


class FunctionProxy(FunctionSettings, SingleProxy):
    pass


class ServerProxy(ServerSettings, SingleProxy):
    pass


class RemoteJudgeProxy(RemoteJudgeSettings, SingleProxy):
    pass


class LocalJudgeProxy(LocalJudgeSettings, SingleProxy):
    pass


AnyProxy = ModelProxy | FunctionProxy | ServerProxy | RemoteJudgeProxy | LocalJudgeProxy | Proxy

# Each kind of scorer: as a metric or a member, as gold, and as the proxy.
_KINDS: dict[str, tuple[type[Settings], ...]] = {
    "model": (ScorerSettings, ModelGold, ModelProxy),
    "function": (FunctionSettings, FunctionGold, FunctionProxy),
    "server": (ServerSettings, ServerGold, ServerProxy),
    "remote judge": (RemoteJudgeSettings, RemoteJudgeGold, RemoteJudgeProxy),
    "local judge": (LocalJudgeSettings, LocalJudgeGold, LocalJudgeProxy),
}


class Probe(Settings):
    answers: Literal["auto", "policy", "data"]


class Sft(SftTraining):
    enabled: bool
    path: Filled | None


class Score(Settings):
    proxy: bool
    sheet: Filled | None


class Prune(Settings):
    days: NonNegativeFloat | None
    confirm: bool

    @model_validator(mode="after")
    def _names_an_age(self) -> Self:
        if self.confirm and self.days is None:
            raise ValueError("say what to remove with prune.days=N")
        return self


class Preview(Settings):
    limit: PositiveInt


class Tokenize(Settings):
    format: Literal["npy", "hdf5"]
    dtype: Literal["uint16", "int16", "uint32", "int32", "int64"]
    inverse_mask: bool


class Config(ReaderSettings):
    task: Literal[
        "curve",
        "sft",
        "reward",
        "score",
        "audit",
        "probe",
        "preview",
        "lengths",
        "tokenize",
        "report",
        "dashboard",
        "store",
    ]
    seed: NonNegativeInt
    store: Filled
    dry_run: bool
    trainer: Trainer
    method: Method
    score: Score  # these two can take gold's place, so they come before it
    audit: Audit
    proxy: AnyProxy
    gold: AnyGold
    metrics: dict[str, Metric]
    data: Data
    sampling: Sampling
    labels: Labels
    eval: Evaluation
    sft: Sft
    probe: Probe
    prune: Prune
    preview: Preview
    tokenize: Tokenize
    report: Report
    dashboard: Dashboard
    wandb: Tracking

    @property
    def called(self) -> dict[str, Calling]:
        """The functions, judges and servers, by their keys."""
        members = self.proxy.members if isinstance(self.proxy.members, tuple) else ()
        named: dict[str, object] = {"proxy": self.proxy, "gold": self.gold}
        named |= {f"proxy.members.{number}": member for number, member in enumerate(members)}
        named |= {f"metrics.{name}": metric for name, metric in self.metrics.items()}
        return {key: scorer for key, scorer in named.items() if isinstance(scorer, Calling)}

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        if self.dry_run and self.task in ("preview", "lengths", "tokenize", "report", "dashboard", "store"):
            raise ValueError(f"dry_run lists stages, and task={self.task} has none. Run it without")
        is_function = not isinstance(self.proxy, ModelProxy)
        if self.task == "reward" and (is_function or self.proxy.members != 1):
            raise ValueError("task=reward trains one model. Remove proxy.members and proxy._target_, and sweep seed")
        if self.task == "curve" and isinstance(self.method, Direct) and (is_function or self.proxy.is_asked_for):
            raise ValueError(
                f"method={self.method.name} has no reward model, so proxy.members, proxy.length_penalty, proxy.train "
                "and proxy._target_ would do nothing. Remove them, or choose bon, ppo, grpo or rloo"
            )
        if self.eval.stop_on_fall and self.gold.when != "during":
            raise ValueError(
                "eval.stop_on_fall needs gold as the run goes on. Name a gold, with gold.when=during and no gold.budget"
            )
        if self.audit.gold and self.task != "audit":
            raise ValueError("audit.gold names a column of a log. Set task=audit")
        if (
            self.task == "score"
            and isinstance(self.gold, NoGold)
            and not (self.metrics or self.gold.budget or self.score.sheet)
        ):
            raise ValueError("task=score has nothing to score with. Name a gold, or metrics")
        if self.task == "score" and not isinstance(self.method, BestOfN):
            raise ValueError("task=score optimizes nothing. Remove method=…")
        return self

    @field_validator("method", mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Method:
        if isinstance(value, dict) and "loss" in value and "rollouts" not in value:  # also a user's own, by any name
            return Direct.model_validate(value)
        if isinstance(value, dict) and "rollouts" in value and value.get("name") not in ("ppo", "grpo", "rloo"):
            raise ValueError("an RL method keeps the name of the one that it changes: ppo, grpo or rloo")
        if not isinstance(value, dict) or value.get("name") not in METHODS:
            raise ValueError(f"choose one of {', '.join(METHODS)}")
        return METHODS[value["name"]].model_validate(value)

    @field_validator("proxy", "gold", mode="before")
    @classmethod
    def _by_kind(cls, value: Any, info: ValidationInfo) -> Settings:
        if not isinstance(value, dict):
            raise ValueError(f"choose an entry of conf/{info.field_name}")
        if info.field_name == "gold":
            is_unnamed = not (value["kind"] or value["url"] or value["arguments"] or value["model"]["path"])
            is_none = (value["kind"] == "none" or is_unnamed) and not value["_target_"]
            is_logged = info.data.get("task") == "audit" and getattr(info.data.get("audit"), "gold", None)
            if not (is_none or is_logged or getattr(info.data.get("score"), "sheet", None)):
                return _scorer("gold", value, 1)
            return NoGold(when="later", budget=value["budget"], on_missing=value["on_missing"])
        if isinstance(value["members"], list):
            value = value | {"members": [_member(value, i) for i in range(len(value["members"]))]}
            if not any(isinstance(each, str) for each in value["members"]) and _kind("proxy", value) == "model":
                return Proxy.model_validate({key: value[key] for key in keys_of(Proxy)})
        return _scorer("proxy", value, 2)

    @field_validator("metrics", mode="before")
    @classmethod
    def _each_by_kind(cls, value: Any) -> dict[str, Settings]:
        if not isinstance(value, dict) or not all(isinstance(each, dict) for each in value.values()):
            raise ValueError("add one with +metrics.NAME._target_=MODULE.FUNCTION or +gold@metrics.NAME=ENTRY")
        if odd := [
            name for name in value if not re.fullmatch(r"\w+(?<!_se)(?<!_raw)(?<!_missing)(?<!_skipped)", str(name))
        ]:
            raise ValueError(
                f"rename {odd[0]}: use letters, digits and _, and don't end in _se, _raw, _missing or _skipped"
            )
        return {name: _inner(f"metrics.{name}", each, name) for name, each in value.items()}


def _kind(name: str, value: Row) -> str:
    """A `_target_` takes the model's place."""
    kind, url, path = value.get("kind"), value.get("url"), (value.get("model") or {}).get("path")
    if kind not in (None, "judge", "server") and not (kind == "none" and value.get("_target_")):
        raise ValueError(f"kind={kind} is no kind of scorer here. Choose judge or server, or null")
    if value.get("_target_") and (url or kind in ("judge", "server")):
        raise ValueError("it is named twice: by `_target_`, and as a judge or a server. Remove one")
    if kind == "judge" and bool(url) == bool(path):
        raise ValueError(f"name the judge either with {name}.model.path, or with {name}.url and {name}.served_model")
    if url and not kind:
        raise ValueError(f"`url` is for a judge or a reward server. Choose {name}=judge or {name}=server")
    found = (
        "function" if value.get("_target_") else f"{'remote' if url else 'local'} judge" if kind == "judge" else kind
    )
    if value.get("arguments") and found in (None, "local judge"):
        raise ValueError(f"arguments are for a function. Name it with {name}._target_=MODULE.FUNCTION")
    return found or "model"


def _scorer(name: str, value: Row, role: int) -> Settings:
    """Without the keys of the other kinds, which all share one list of defaults."""
    kind = _KINDS[_kind(name, value)][role]
    unused = {key for kinds in _KINDS.values() for key in keys_of(kinds[role])} - keys_of(kind)
    return kind.model_validate({key: item for key, item in value.items() if key not in unused})


def _member(proxy: Row, number: int) -> Any:
    """A function among the members is called as the proxy's own keys say, unless it has others."""
    member = proxy["members"][number]
    if isinstance(member, str) and is_target(member):
        member = {"_target_": member}
    if not isinstance(member, dict):
        return member
    shared = {key: proxy[key] for key in keys_of(FunctionSettings) - {"_target_", "arguments"}}
    if not (member.get("_target_") or member.get("url")):
        raise ValueError(f"member {number + 1} needs `_target_` or `url`. Name a reward model by its path alone")
    return _inner("proxy", shared | member | {"on_missing": proxy["on_missing"]}, "members", number)


def _inner(name: str, value: Row, *place: str | int) -> Settings:
    """A scorer inside a list or a dict. Its errors say which."""
    try:
        return _scorer(name, value, 0)
    except ValidationError as error:
        problems: Any = [each | {"loc": (*place, *each["loc"])} for each in error.errors()]
        raise ValidationError.from_exception_data(error.title, problems) from None


def keys_of(kind: type[Settings]) -> set[str]:
    return {field.alias or name for name, field in kind.model_fields.items()}


def part(settings: Settings, kind: type[Part]) -> Part:
    """Only the settings that `kind` declares, so that the others stay out of a stage's key."""
    return kind(**{name: getattr(settings, name) for name in kind.model_fields})


@dataclass(frozen=True)
class Run:
    folder: Path
    overrides: tuple[str, ...] = ()  # as typed, less their secrets
    sweep: str | None = None  # the name that a sweep's jobs share
    template_keys: dict[str, set[str]] = field(default_factory=dict)  # per role, those that the user chose
    swept_keys: frozenset[str] = frozenset()
    warnings: tuple[Row, ...] = ()  # about how it was started; each has a code and a message
    callables: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # proxy and gold, from `overopt.run`

    @property
    def differences(self) -> list[str]:
        """The overrides that tell it from the other jobs of its sweep. Alone, all of them."""
        swept = [override for override in self.overrides if override.partition("=")[0] in self.swept_keys]
        return swept or list(self.overrides)

    @property
    def variant(self) -> str:
        """What the seeds of one setting share."""
        return " ".join(override for override in self.differences if not override.startswith("seed=")) or "default"

    def typed(self, *groups: str) -> list[str]:
        """The keys on the command line that are one of these, or lie under one."""
        keys = map(key_of, self.overrides)
        return [key for key in keys if any(key == group or key.startswith(f"{group}.") for group in groups)]


def key_of(override: str) -> str:
    return override.lstrip("+").partition("=")[0].rpartition("@")[2]
