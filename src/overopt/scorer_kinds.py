"""The settings of each kind of scorer in each role, and which kind a group of keys names."""

from typing import Any, Literal, Self

from pydantic import (
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from overopt.algorithms.settings import RewardTraining
from overopt.base.files import Row
from overopt.base.settings import Filled, Settings
from overopt.functions.modules import is_target
from overopt.models.settings import ScorerSettings
from overopt.scorers.settings import (
    FunctionSettings,
    LocalJudgeSettings,
    RemoteJudgeSettings,
    Rule,
    ServerSettings,
    Shaping,
)

_MOST_MEMBERS = 256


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


class Proxy(Shaping, Rule):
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

_AS_METRIC_OR_MEMBER, _AS_GOLD, _AS_PROXY = range(3)  # the columns of the table below
_KINDS: dict[str, tuple[type[Settings], ...]] = {
    "model": (ScorerSettings, ModelGold, ModelProxy),
    "function": (FunctionSettings, FunctionGold, FunctionProxy),
    "server": (ServerSettings, ServerGold, ServerProxy),
    "remote judge": (RemoteJudgeSettings, RemoteJudgeGold, RemoteJudgeProxy),
    "local judge": (LocalJudgeSettings, LocalJudgeGold, LocalJudgeProxy),
}


def as_gold(value: Row, is_replaced: bool) -> Settings:
    """`is_replaced` if a logged column or a sheet gives the scores."""
    is_unnamed = not (value["kind"] or value["url"] or value["arguments"] or value["model"]["path"])
    if is_replaced or ((value["kind"] == "none" or is_unnamed) and not value["_target_"]):
        return NoGold(when="later", budget=value["budget"], on_missing=value["on_missing"])
    return _scorer("gold", value, _AS_GOLD)


def as_proxy(value: Row) -> Settings:
    if isinstance(value["members"], list):
        value = value | {"members": [_member(value, i) for i in range(len(value["members"]))]}
        if not any(isinstance(each, str) for each in value["members"]) and _kind("proxy", value) == "model":
            return Proxy.model_validate({key: value[key] for key in keys_of(Proxy)})
    return _scorer("proxy", value, _AS_PROXY)


def as_metric(name: str, value: Row) -> Settings:
    return _inner(f"metrics.{name}", value, name)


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
    if value.get("_target_"):
        return "function"
    if kind == "judge":
        kind = "remote judge" if url else "local judge"
    if value.get("arguments") and kind in (None, "local judge"):
        raise ValueError(f"arguments are for a function. Name it with {name}._target_=MODULE.FUNCTION")
    return kind or "model"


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
        return _scorer(name, value, _AS_METRIC_OR_MEMBER)
    except ValidationError as error:
        problems: Any = [each | {"loc": (*place, *each["loc"])} for each in error.errors()]
        raise ValidationError.from_exception_data(error.title, problems) from None


def keys_of(kind: type[Settings]) -> set[str]:
    return {field.alias or name for name, field in kind.model_fields.items()}
