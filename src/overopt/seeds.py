"""Independent random streams, named by what they are for."""

import hashlib

import numpy as np


def derive(*name: int | str) -> int:
    """A seed that depends on the name alone, such as `(seed, "rollout", step)`, and on no earlier draw."""
    return int.from_bytes(hashlib.sha256(repr(name).encode()).digest()[:8]) >> 1


def generator(*name: int | str) -> np.random.Generator:
    return np.random.default_rng(derive(*name))
