"""Argument checks that the public names share."""

from numbers import Integral
from typing import Any


def positive(name: str, value: Any) -> int:
    """`value` as a plain int, since NumPy's and torch's integers are welcome too."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, Integral) or int(number) < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(number)
