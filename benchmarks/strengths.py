"""Chooses each mitigation's strength for sweeps/study/mitigations.yaml, with the same effort for each.

Each gets three candidates on a seed that the study doesn't use. The one with the highest mean of peak gold and
final gold wins. Arguments are further overrides, such as experiment=chat, and the names of the mitigations if you
want only some. All of them take a little over an hour on one core.
"""

import sys
from statistics import fmean

SEEDS = (100,)  # more would choose better
RL = "eval.every=7"  # measuring is half of a run's time
CANDIDATES = {
    "clip": (f"{RL} proxy.shaping=clip", "proxy.clip_at", (0.5, 1, 1.5)),
    "logsigmoid": (f"{RL} proxy.shaping=logsigmoid", "proxy.steepness", (0.3, 1, 3)),
    "par": (f"{RL} proxy.shaping=par", "proxy.steepness", (0.3, 1, 3)),
    "gradient-penalty": (RL, "method.gradient_penalty", (3e-5, 1e-4, 5e-4)),
    "kl-penalty": (RL, "method.kl_coef", (0.05, 0.2, 0.5)),
    "reset": (f"{RL} method.reset_reference_every=10", "method.kl_coef", (0.05, 0.2, 0.5)),
    "dpo": (f"{RL} method=dpo", "method.beta", (0.03, 0.1, 0.3)),
    "chipo": (f"{RL} method=chipo", "method.beta", (0.03, 0.1, 0.3)),
    "reweighted": (f"{RL} iterate.rounds=2 iterate.labels=reweighted", "iterate.weight_power", (0.001, 0.01, 0.1)),
    "iterated": (f"{RL} iterate.rounds=2", "iterate", ("{data:all}", "{data:last}", "{start:last}")),
    "soft-bon": ("method=soft-bon", "method.sharpness", (1, 3, 10)),
    "regularized-bon": ("method=regularized-bon", "method.beta", (0.003, 0.01, 0.03)),
}


def merit(*overrides):
    import overopt

    curves = [overopt.run(*overrides, f"seed={seed}", "wandb.mode=disabled").curve for seed in SEEDS]
    return fmean(max(row["gold"] for row in curve) + curve[-1]["gold"] for curve in curves) / 2


if __name__ == "__main__":
    names = [argument for argument in sys.argv[1:] if argument in CANDIDATES]
    overrides = [argument for argument in sys.argv[1:] if argument not in CANDIDATES]
    lines = []
    for name in names or CANDIDATES:
        fixed, key, values = CANDIDATES[name]
        merits = {value: merit(*fixed.split(), f"{key}={value}", *overrides) for value in values}
        tried = ", ".join(f"{value}: {found:+.2f}" for value, found in merits.items())
        lines.append(f"{name}: {key}={max(merits, key=merits.get)} ({tried})")
    print(*lines, sep="\n")
