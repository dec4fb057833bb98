"""Random answer lengths."""

import numpy as np


class LengthSampler:
    """Each call returns one of `min_value` … `max_value` − 1, uniformly, from NumPy's global generator."""

    def __init__(self, min_value: int, max_value: int) -> None:
        self.values = list(range(min_value, max_value))
        if not self.values:
            raise ValueError(
                f"max_value ({max_value}) is never drawn, so it must be above min_value ({min_value}). "
                f"For one fixed length, use LengthSampler({min_value}, {min_value + 1})."
            )

    def __call__(self) -> int:
        return int(np.random.choice(self.values))
