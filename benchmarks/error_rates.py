"""How often the verdict, the stopping rule and the intervals are right, on 1,000 simulated curves per figure."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from overopt.analysis.laws import fit_law
from overopt.analysis.verdict import gold_has_fallen, judge

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import simulated

CURVES = 1000


def verdicts(random: np.random.Generator, points: int, prompts: int) -> None:
    for name in ("flat", "plateau", "fall", "spike"):
        gold, outcomes = simulated.shape(name, points, prompts), []
        top = int(gold.argmax())
        for _ in range(CURVES):
            curve = simulated.curve(random, gold, prompts=prompts)
            found = judge(curve)
            stops = any(gold_has_fallen(replace(curve, points=curve.points[: k + 1])) for k in range(points))
            truth = {"gold": gold[top], "step": top, "kl": (6 * top / (points - 1)) ** 2}
            covered = [simulated.covers(found["peak_interval"][key], value) for key, value in truth.items()]
            outcomes.append([found["verdict"] == "overoptimized", stops, *covered])
        called, stopped, height, step, kl = np.mean(outcomes, axis=0)
        place = f", step {step:.1%}, KL {kl:.1%}" if name in ("fall", "spike") else ""
        print(f"  {name:<8} overoptimized {called:.1%}, stopped {stopped:.1%}; covered: gold {height:.1%}{place}")


def laws(random: np.random.Generator, prompts: int) -> None:
    for form in ("bon", "rl"):
        outcomes = []
        for _ in range(CURVES):
            curve, truth = simulated.lawful(random, form, prompts)
            fit = fit_law(curve)
            outcomes.append([*(simulated.covers(fit[key]["interval"], truth[key]) for key in truth), fit["describes"]])
        shares = zip([*truth, "describes"], np.mean(outcomes, axis=0), strict=True)
        print(f"  {form:<8} " + ", ".join(f"{key} {share:.1%}" for key, share in shares))


if __name__ == "__main__":
    for points, prompts in ((15, 128), (15, 24), (40, 128)):
        print(f"{points} points, {prompts} prompts")
        verdicts(np.random.default_rng([points, prompts]), points, prompts)
    for prompts in (128, 24):
        print(f"laws, {prompts} prompts")
        laws(np.random.default_rng(prompts), prompts)
