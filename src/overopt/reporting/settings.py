"""Settings of Weights & Biases, the report and the dashboard."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from overopt.base.settings import Filled, OneOrMore, Settings


class Tracking(Settings):
    mode: Literal["auto", "online", "offline", "disabled"]
    project: str
    entity: str | None
    name: str | None


class Report(Settings):
    runs: Annotated[tuple[Filled, ...], OneOrMore]
    early_share: Annotated[float, Field(gt=0, lt=1)]
    examples: PositiveInt
    at_kl: Annotated[tuple[PositiveFloat, ...], OneOrMore] | None = None
    label: Filled | None = None
    baseline: Filled | None = None


class Dashboard(Settings):
    name: Filled
    by: Filled | None
    group: Filled | None
