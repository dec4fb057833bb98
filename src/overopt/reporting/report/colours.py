"""One colour per variant, the same on the page and in the figures."""

from matplotlib import colormaps
from matplotlib.colors import to_hex

# Okabe and Ito's, which the colour-blind can tell apart, less their yellow.
DISTINCT = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222", "#8C6D31")


def colours(count: int) -> list[str]:
    """More than can be told apart become a scale, in the order of the settings."""
    if count <= len(DISTINCT):
        return list(DISTINCT[:count])
    return [to_hex(colormaps["viridis"](0.9 * index / (count - 1))) for index in range(count)]
