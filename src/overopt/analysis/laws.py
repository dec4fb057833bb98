"""The scaling laws of Gao, Schulman and Hilton (arXiv 2210.10760): gold as a function of d = √KL.

Both forms are linear in α and β, so every bootstrap draw is fitted at once by least squares.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import xlogy

from overopt.analysis.curve import Curve, standard_error
from overopt.analysis.uncertainty import NO_CHANGE, TAILS, percentiles, resampled_means
from overopt.base.files import Row

FORMULAS = {"bon": "d(α − β d)", "rl": "d(α − β ln d)"}
FEWEST_POINTS = 3  # one more than the coefficients, or any curve would fit
_AT_THE_START = 1e-3  # the share of the curve's largest KL that still counts as none
_MISFIT_LEVEL = 0.01
_CLOSE_ENOUGH = 0.95  # R²: enough prompts expose a misfit that is too small to matter
_FARTHEST_KL = 1e6  # nats: a peak beyond this is none
_NEAR_KL, _NEAR_GOLD = 4, 0.75  # a point supports a peak from within this factor of its KL, at this share of its gold


def predict(form: str, alpha: float, beta: float, kl: ArrayLike) -> np.ndarray:
    return _terms(form, np.sqrt(kl)) @ [alpha, beta]


def fit_law(curve: Curve) -> Row | None:
    """None without gold, KL, two prompts or three distinct KL values above zero. The points' order plays no part.

    Also None if the first point is already on its way: gains count from there, and the laws count them from KL 0.
    """
    kl = curve.kl_by_prompt
    if "gold" not in curve.units or kl is None or kl.shape[1] < 2 or len(set(kl.mean(axis=1)) - {0}) < FEWEST_POINTS:
        return None
    if kl[0].mean() > max(3 * standard_error(kl[0]), _AT_THE_START * kl.mean(axis=1).max()):
        return None
    form, gold = "bon" if curve.axis != "step" else "rl", curve.by_prompt("gold")
    kls, gains = _measured_and_drawn(kl).clip(0), _measured_and_drawn(gold - gold[0])
    terms = _terms(form, np.sqrt(kls))  # [draw, point, coefficient]
    coefficients = np.linalg.pinv(terms.mT @ terms, hermitian=True) @ terms.mT @ gains[..., None]
    alpha, beta = coefficients[..., 0].T
    peak_kl, peak_gold = _peak(form, alpha, beta)
    is_beyond = bool(peak_kl[0] > kls[0].max())
    is_unsupported = not is_beyond and not _is_supported(peak_kl[0], peak_gold[0], kls[0], gains)
    quality = _quality(gains[0], gains - (terms @ coefficients)[..., 0])
    return {
        "form": form,
        "alpha": _estimate(alpha),
        "beta": _estimate(beta),
        "peak_kl": _estimate(peak_kl),
        "peak_gold": _estimate(peak_gold),
        "extrapolates": is_beyond or is_unsupported,
        "peak_unsupported": is_unsupported,
        **quality,
        "describes": quality["describes"] and not is_unsupported,
    }


def forecast(curve: Curve, judgement: Row, early_share: float) -> Row | None:
    """The peak that the first points predict and, where gold did peak, how far off that is."""
    count = max(FEWEST_POINTS, int(early_share * (len(curve.points) - 1)))
    early = replace(curve, points=curve.points[: count + 1])
    fit = fit_law(early) if count < len(curve.points) - 1 else None
    if fit is None or fit["peak_unsupported"]:
        return None
    last, peak = early.points[-1].position, judgement["peak"]
    kl, gold = fit["peak_kl"]["value"], fit["peak_gold"]["value"]
    peaked = judgement["verdict"] == "overoptimized" and peak["kl"] > 0
    return {
        "until": last,
        **{name: fit[name] for name in ("peak_kl", "peak_gold")},
        "observed": {"kl": peak["kl"], "gold": peak["gold"]} if peaked else None,
        "error": {"kl_ratio": kl / peak["kl"], "gold": gold - peak["gold"]} if peaked and kl is not None else None,
        "saw_the_fall": peaked and peak[curve.axis] < last,
    }


def _measured_and_drawn(by_prompt: np.ndarray) -> np.ndarray:
    """[draw, point], where draw 0 is the curve as it was measured."""
    return np.vstack([by_prompt.mean(axis=1), resampled_means(by_prompt)])


def _terms(form: str, d: np.ndarray) -> np.ndarray:
    return np.stack([d, -(d * d if form == "bon" else xlogy(d, d))], axis=-1)


def _peak(form: str, alpha: np.ndarray, beta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """KL and gold at the law's highest point. Infinite where it never turns down."""
    with np.errstate(all="ignore"):
        d = np.maximum(alpha, 0) / (2 * beta) if form == "bon" else np.exp(alpha / beta - 1)
        kl, gold = d * d, beta * (d * d if form == "bon" else d)
    turns = (beta > 0) & (kl < _FARTHEST_KL)
    return np.where(turns, kl, np.inf), np.where(turns, gold, np.inf)


def _is_supported(peak_kl: float, peak_gold: float, kl: np.ndarray, gains: np.ndarray) -> bool:
    """Whether any point was measured near the law's peak. Between distant points, a law can rise to any height."""
    is_near = (kl <= peak_kl * _NEAR_KL) & (peak_kl <= kl * _NEAR_KL)
    highest_plausible = np.quantile(gains[1:], TAILS[1], axis=0)
    return bool((is_near & (highest_plausible + NO_CHANGE >= _NEAR_GOLD * peak_gold)).any())


def _estimate(values: np.ndarray) -> Row:
    return {"value": float(values[0]) if np.isfinite(values[0]) else None, "interval": percentiles(values[1:])}


def _quality(gains: np.ndarray, residuals: np.ndarray) -> Row:
    """How the residuals vary from draw to draw is how large they would be if the law held."""
    missed, total = float((residuals[0] ** 2).sum()), float(((gains - gains.mean()) ** 2).sum())
    by_chance = ((residuals[1:] - residuals[0]) ** 2).sum(axis=1)
    p = float((1 + (by_chance >= missed).sum()) / (1 + len(by_chance)))
    r2 = 1 - missed / total if total else 1.0
    rmse = (missed / (len(gains) - 1)) ** 0.5
    return {"r2": r2, "rmse": rmse, "misfit_p": p, "describes": p >= _MISFIT_LEVEL or r2 >= _CLOSE_ENOUGH}
