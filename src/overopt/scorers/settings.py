"""Settings of the scorers that are called, and of how several scorers become one reward."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_serializer, model_validator

from overopt.base.settings import Filled, Settings
from overopt.functions import secrets
from overopt.functions.rewards import ConventionName
from overopt.models.settings import ReaderSettings, Sampling

MAY_HOLD_SECRETS = ("arguments", "api_key", "url")
MOST_AT_ONCE = 1000  # requests; the `openai` client opens no more connections

Grade = Annotated[int, Field(ge=0, le=100)]


class Rule(Settings):
    combine: Literal["mean", "worst", "uncertainty", "weights", "sum"] = "mean"
    uncertainty_weight: NonNegativeFloat = 0.5
    normalize: bool = True
    length_penalty: NonNegativeFloat = 0.0
    coefficients: tuple[float, ...] | None = None
    on_missing: Literal["stop", "skip"] = "stop"


class NamedRule(Rule):
    names: tuple[str, ...] = ()  # of the members, where their own scores or parts are shown


class Shaping(Settings):
    shaping: Literal["none", "clip", "logsigmoid", "par"] = "none"
    clip_at: PositiveFloat = 1.0
    steepness: PositiveFloat = 1.0
    shaping_answers: Annotated[int, Field(ge=2, le=1000)] = 5


class Calling(Settings):
    """What functions, judges and servers share."""

    arguments: dict[str, Any] = Field(default_factory=dict, repr=False)
    reasoning: Literal["show", "hide"] | None = None
    on_missing: Literal["stop", "skip"] = "stop"
    keep_scores: bool = True
    answers_per_call: PositiveInt | None = None
    concurrency: Annotated[int, Field(ge=1, le=MOST_AT_ONCE)] | None = None
    timeout: PositiveFloat | None = None

    @property
    def title(self) -> str:
        raise NotImplementedError

    @property
    def private(self) -> dict[str, Any]:
        """The settings in which a secret may stand."""
        return {name: getattr(self, name) for name in MAY_HOLD_SECRETS if name in type(self).model_fields}

    @field_serializer(*MAY_HOLD_SECRETS, check_fields=False)
    def _without_secrets(self, value: Any, info: Any) -> Any:
        return secrets.shown({info.field_name: value})[info.field_name]


class FunctionSettings(Calling):
    target: Filled = Field(alias="_target_")
    convention: ConventionName | None = None

    @property
    def title(self) -> str:
        return self.target


class EndpointSettings(Calling):
    url: Any = Field(default=None, repr=False)
    served_model: Filled | None = None
    api_key: Any = Field(default=None, repr=False)
    retries: Annotated[int, Field(ge=0, le=100)] = 5

    @property
    def title(self) -> str:
        return self.served_model or secrets.counted({"url": self.url})["url"]

    @model_validator(mode="after")
    def _has_an_address(self) -> Self:
        address, key = urlsplit(str(secrets.revealed(self.url))), secrets.revealed(self.api_key)
        if address.scheme not in ("http", "https") or not address.hostname or address.port == 0:
            raise ValueError("there is no default address. Give `url` one that starts with http:// or https://")
        if key is not None and not (str(key).strip().isascii() and str(key).strip().isprintable()):
            raise ValueError("`api_key` holds a line break or a character outside ASCII. Copy the key again")
        return self


class ServerSettings(EndpointSettings):
    kind: Literal["server"]


class ServedSampling(Sampling, EndpointSettings):
    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if self.served_model is None:
            raise ValueError("set `served_model` to the name that the server knows the policy by")
        return self

    @model_validator(mode="after")
    def _gives_whole_pools(self) -> Self:
        if self.arguments.get("seed") is not None:
            raise ValueError("one `arguments.seed` would make all answers to a prompt the same. Set the run's seed=…")
        if self.on_missing == "skip":
            raise ValueError("a pool needs all of its answers. Remove `on_missing`")
        return self


class Judging(Calling):
    kind: Literal["judge"]
    rubric: Filled = "helpfulness"
    mode: Literal["score", "pairwise"] = "score"
    scale: tuple[Grade, Grade] | None = None
    explain: bool = False
    max_tokens: PositiveInt | None = None

    @property
    def reply_tokens(self) -> int:
        return self.max_tokens or (1024 if self.explain else 16)

    @model_validator(mode="after")
    def _scale_rises(self) -> Self:
        if self.scale and self.scale[0] >= self.scale[1]:
            raise ValueError("write `scale` as [LOWEST,HIGHEST]")
        return self


class RemoteJudgeSettings(Judging, EndpointSettings):
    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if self.served_model is None:
            raise ValueError("set `served_model` to the name that the server knows the judge by")
        return self


class LocalJudgeSettings(Judging, ReaderSettings):
    @property
    def title(self) -> str:
        return self.model.path
