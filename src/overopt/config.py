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
    ValidationInfo,
    field_validator,
    model_validator,
)

from overopt.algorithms.settings import (
    METHODS,
    Direct,
    Iteration,
    Method,
    Online,
    Pooled,
    RegularizedBestOfN,
    SftTraining,
    Share,
)
from overopt.base.files import Row
from overopt.base.settings import Filled, Settings, is_under
from overopt.data.settings import Audit, Cleaning, ReadSettings
from overopt.models.settings import ReaderSettings, Sampling
from overopt.reporting.settings import Dashboard, Report, Tracking
from overopt.scorer_kinds import AnyGold, AnyProxy, Metric, ModelProxy, NoGold, as_gold, as_metric, as_proxy, keys_of
from overopt.scorers.settings import Calling, EndpointSettings, ServedSampling
from overopt.text.settings import Limits
from overopt.training.settings import Trainer

Part = TypeVar("Part", bound=Settings)

_TASKS_WITH_STAGES = ("curve", "sft", "reward", "score", "audit", "probe")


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
        "upload",
    ]
    seed: NonNegativeInt
    store: Filled
    dry_run: bool
    trainer: Trainer
    method: Method
    score: Score  # score.sheet and audit.gold can replace gold, whose validator therefore must run after theirs
    audit: Audit
    proxy: AnyProxy
    gold: AnyGold
    metrics: dict[str, Metric]
    data: Data
    sampling: ServedSampling | Sampling
    labels: Labels
    iterate: Iteration = Iteration()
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
    def has_stages(self) -> bool:
        return self.task in _TASKS_WITH_STAGES

    @property
    def builds_stages(self) -> bool:
        """Such a run takes its run folder, and ends with a summary."""
        return self.has_stages and not self.dry_run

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
        if self.dry_run and not self.has_stages:
            raise ValueError(f"dry_run lists stages, and task={self.task} has none. Run it without")
        is_function = not isinstance(self.proxy, ModelProxy)
        if self.task == "reward" and (is_function or self.proxy.members != 1):
            raise ValueError("task=reward trains one model. Remove proxy.members and proxy._target_, and sweep seed")
        if self.task == "curve" and isinstance(self.method, Direct) and (is_function or self.proxy.is_asked_for):
            raise ValueError(
                f"method={self.method.name} has no reward model, so proxy.members, proxy.length_penalty, proxy.train "
                "and proxy._target_ would do nothing. Remove them, or choose bon, ppo, grpo or rloo"
            )
        if isinstance(self.sampling, ServedSampling):
            self._check_served()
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
        if self.task == "score" and self.method.name != "bon":
            raise ValueError("task=score optimizes nothing. Remove method=…")
        return self

    @model_validator(mode="after")
    def _mitigations_apply(self) -> Self:
        method, iterate = self.method, self.iterate
        is_shaped, is_rl = self.proxy.shaping != "none", self.task == "curve" and isinstance(method, Online)
        if (is_shaped or iterate.rounds > 1) and not is_rl:
            asked = f"proxy.shaping={self.proxy.shaping}" if is_shaped else f"iterate.rounds={iterate.rounds}"
            other = f"method={method.name}" if self.task == "curve" else f"task={self.task}"
            raise ValueError(
                f"{asked} is for training by RL, and would do nothing with {other}. Remove it, or draw a curve with "
                "method=ppo, grpo or rloo"
            )
        if not isinstance(method, Online):
            return self
        if self.proxy.shaping == "clip" and not self.proxy.normalize:
            raise ValueError("proxy.clip_at is in standard deviations of the proxy. Set proxy.normalize=true")
        goes_on = iterate.rounds > 1 and iterate.start == "last"
        if (method.reset_reference_every or 0) >= method.steps and not goes_on:
            raise ValueError(
                f"method.reset_reference_every={method.reset_reference_every} would do nothing in {method.steps} "
                "steps. Lower it"
            )
        if method.gradient_penalty and self.trainer.precision == "bf16":
            raise ValueError(
                "method.gradient_penalty shifts the weights by less than bf16 can hold. Set trainer.precision=fp32"
            )
        if iterate.rounds > 1:
            self._check_rounds(method)
        return self

    def _check_rounds(self, method: Online) -> None:
        iterate = self.iterate
        if iterate.labels == "gold" and isinstance(self.gold, NoGold):
            raise ValueError("iterate.labels=gold needs a gold. Name one, or set iterate.labels=reweighted")
        if iterate.labels == "reweighted" and iterate.data == "last":
            raise ValueError("iterate.data=last would do nothing: iterate.labels=reweighted makes no pairs. Remove it")
        if self.eval.stop_on_fall:
            raise ValueError(
                "with eval.stop_on_fall, gold on the held-out prompts would choose what the next round learns from. "
                "Remove it, and shorten the rounds with method.steps"
            )
        if iterate.start == "last" and method.kl_budget:
            raise ValueError(
                "method.kl_budget counts from the initial policy, so with iterate.start=last a later round would begin "
                "past it. Remove one of them"
            )

    def _check_served(self) -> None:
        is_picking = isinstance(self.method, Pooled) and not isinstance(self.method, RegularizedBestOfN)
        needs = {
            f"method={self.method.name}": self.task == "curve" and not is_picking,
            "fine-tuning": self.task == "sft" or self.sft.enabled or self.sft.path,
            "data.prompt_tokens": self.data.prompt_tokens,
            f"task={self.task}": self.task in ("lengths", "tokenize"),
        }
        if need := next((name for name, is_so in needs.items() if is_so), None):
            way = "Set method=bon, soft-bon or pessimism" if need.startswith("method") else "Do without that"
            raise ValueError(
                f"{need} needs the policy itself, and sampling.url has only its answers. {way}, or remove sampling.url"
            )

    @field_validator("sampling", mode="before")
    @classmethod
    def _here_or_served(cls, value: Any) -> Sampling:
        if not isinstance(value, dict):
            raise ValueError("set its keys one by one, as in sampling.temperature=0.7")
        if value.get("url") or value.get("served_model"):
            return ServedSampling.model_validate(value)
        return Sampling.model_validate(
            {key: each for key, each in value.items() if key not in keys_of(EndpointSettings)}
        )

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
        if info.field_name == "proxy":
            return as_proxy(value)
        is_logged = info.data.get("task") == "audit" and getattr(info.data.get("audit"), "gold", None)
        return as_gold(value, bool(is_logged or getattr(info.data.get("score"), "sheet", None)))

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
        return {name: as_metric(name, each) for name, each in value.items()}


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
    has_hydra_files: bool = True  # `overopt.run` saves none
    take_folder: Callable[[], None] = lambda: None  # removes an earlier run's files, once this run's plan stands

    @property
    def differences(self) -> list[str]:
        """The overrides that tell it from the other jobs of its sweep. Alone, all of them."""
        swept = [override for override in self.overrides if override.partition("=")[0] in self.swept_keys]
        return swept or list(self.overrides)

    @property
    def variant(self) -> str:
        """What the seeds of one setting share."""
        return " ".join(override for override in self.differences if not override.startswith("seed=")) or "default"

    @property
    def labels(self) -> Row:
        """What W&B names and groups it by. The summary keeps them for a later upload."""
        return {"overrides": self.differences, "sweep": self.sweep}

    def name(self, given: str | None) -> str | None:
        """In W&B. `given` is wandb.name."""
        return " ".join(filter(None, [given, *(self.differences if self.sweep or not given else ())])) or None

    def typed(self, *groups: str) -> list[str]:
        """The keys on the command line that are one of these, or lie under one."""
        keys = map(key_of, self.overrides)
        return [key for key in keys if is_under(key, groups)]


def key_of(override: str) -> str:
    return override.lstrip("+").partition("=")[0].rpartition("@")[2]
