"""Telling scores that differ from scores that were only rounded differently. The rule needs just their mean and
spread, so that a stored curve is judged like the answers that it came from.
"""

_FP32, _FP64 = 5e-7, 1e-15  # a few roundings, as a share of the number
_LARGEST_FP32 = 1e4  # a larger score is taken to be exact up to fp64: it is a count, or has an offset
_REMAINDERS = (1e-19, 4e-15)  # what sums like 0.1 + 0.2 − 0.3 leave of a zero
_REACH = 8  # from a standard deviation to the furthest score


def is_rounding(spread: float, level: float) -> bool:
    """Whether scores around `level` with this standard deviation are all one score."""
    return spread <= _relative(level) or _REMAINDERS[0] < spread < _REMAINDERS[1]


def tolerance(level: float) -> float:
    """How far rounding alone may take one score from `level`."""
    return _REACH * max(_relative(level), _REMAINDERS[1])


def _relative(level: float) -> float:
    return max(_FP32 * min(abs(level), _LARGEST_FP32), _FP64 * abs(level))
