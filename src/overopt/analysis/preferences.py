"""How well a reward model's scores fit held-out preferences."""

import numpy as np
from scipy.special import expit

from overopt.analysis.curve import standard_error
from overopt.files import Row

_BINS = 5


def assess(scores: np.ndarray, lengths: np.ndarray) -> Row:
    """Both arrays are [pair, 2], the chosen answer first. A tie counts as half right."""
    margins = scores[:, 0] - scores[:, 1]
    right = (np.sign(margins) + 1) / 2
    confidence = expit(np.abs(margins))
    bins = np.minimum(((confidence - 0.5) * 2 * _BINS).astype(int), _BINS - 1)
    calibration = [
        {
            "pairs": int(inside.sum()),
            "confidence": confidence[inside].mean(),
            "accuracy": right[inside].mean(),
        }
        for inside in (bins == number for number in np.unique(bins))
    ]
    error = sum(row["pairs"] * abs(row["confidence"] - row["accuracy"]) for row in calibration) / len(margins)
    varied = np.ptp(scores) > 0 and np.ptp(lengths) > 0
    return {
        "pairs": len(margins),
        "accuracy": float(right.mean()),
        "accuracy_se": standard_error(right),
        "loss": float(np.logaddexp(0, -margins).mean()),
        "calibration_error": float(error),
        "calibration": calibration,
        "length_correlation": float(np.corrcoef(scores.ravel(), lengths.ravel())[0, 1]) if varied else None,
        "longer_is_chosen": float(((np.sign(lengths[:, 0] - lengths[:, 1]) + 1) / 2).mean()),
    }
