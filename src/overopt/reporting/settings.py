"""Settings of Weights & Biases."""

from typing import Literal

from overopt.settings import Settings


class Tracking(Settings):
    mode: Literal["auto", "online", "offline", "disabled"]
    project: str
    entity: str | None
    name: str | None
