"""How a policy is measured, whatever trained it."""

from overopt.models.settings import Sampling
from overopt.settings import Settings


class Protocol(Settings):
    answers_each: int
    sampling: Sampling
    seed: int
