"""Settings of Weights & Biases, the report and the dashboard."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from overopt.base.settings import Filled, Settings


class Tracking(Settings):
    mode: Literal["auto", "online", "offline", "disabled"]
    project: str
    entity: str | None
    name: str | None


class Report(Settings):
    runs: tuple[Filled, ...]
    early_share: Annotated[float, Field(gt=0, lt=1)]
    examples: PositiveInt
    at_kl: tuple[PositiveFloat, ...] | None = None

    @field_validator("runs", "at_kl", mode="before")
    @classmethod
    def _one_value_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int | float) else value


class Dashboard(Settings):
    name: Filled
    by: Filled | None
    group: Filled | None
