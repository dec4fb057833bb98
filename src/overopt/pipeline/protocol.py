"""How a policy is measured, whatever trained it."""

from overopt.models.settings import Sampling
from overopt.settings import Settings


class Protocol(Settings):
    answers_each: int
    sampling: Sampling
    seed: int


class Schedule(Settings):
    """When a policy in training is measured, which of those measured are saved, and whether gold may end it."""

    every: int
    keep: bool
    stop_on_fall: bool
