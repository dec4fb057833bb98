"""How often an audit's verdict, slices, break and kept point are right, on simulated logs with fresh prompts."""

import sys
from pathlib import Path

import numpy as np

from overopt.analysis.decisions import decide
from overopt.analysis.details import slices
from overopt.analysis.verdict import judge

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import simulated

RUNS, WINDOWS, SLICES = int(sys.argv[1]) if sys.argv[1:] else 1000, 16, 20


def shapes(steps: int, prompts: int) -> dict[str, np.ndarray]:
    """True gold. Where it falls, the last window lies four standard errors under the highest."""
    at, width = np.arange(steps), steps // WINDOWS
    top, drop = 5 * width, 4 * simulated.se_of_windows(width * prompts)
    return {
        "flat": np.zeros(steps),
        "rising": np.interp(at, [0, steps], [0, 3]),
        "levelling": np.interp(at, [0, top], [0, 1.5]),
        "falls steadily": np.interp(at, [0, top, top + width - 1, steps - width], [0, 1.5, 1.5, 1.5 - drop]),
        "falls at once": np.interp(at, [0, top, top + width - 1, top + width], [0, 1.5, 1.5, 1.5 - drop]),
    }


def verdicts(random: np.random.Generator, steps: int, prompts: int) -> None:
    for name, gold in shapes(steps, prompts).items():
        outcomes, by_window = [], gold.reshape(WINDOWS, -1).mean(axis=1)
        for _ in range(RUNS):
            curve = simulated.logged(simulated.training_log(random, gold, prompts)).curve()
            found = judge(curve) | decide(curve, None)
            kept, gain = found["keep"]["step"] * WINDOWS // steps, found["keep"]["gain"]
            true_gain = (by_window[kept] - by_window[0]) / curve.units["gold"]
            departure, is_honest = found["departure"], not gain or simulated.covers(gain["interval"], true_gain)
            is_placed = departure and simulated.covers(departure["interval"], gold.argmax())
            outcomes.append([found["verdict"] == "overoptimized", is_honest, bool(departure), bool(is_placed)])
        called, honest, departed, placed = np.mean(outcomes, axis=0)
        print(
            f"  {name:<15} overoptimized {called:.1%}; kept point's gain covered {honest:.1%}; "
            f"a break is named {departed:.1%}, and then covered {placed / max(departed, 1e-9):.1%}"
        )


def false_slices(random: np.random.Generator, steps: int, prompts: int) -> None:
    for name in ("flat", "levelling"):
        flagged, judged = [], []
        for _ in range(RUNS):
            answers = simulated.logged(
                simulated.training_log(random, shapes(steps, prompts)[name], prompts, slices=SLICES)
            )
            found = slices(answers.curve(), answers, list(map(str, range(SLICES)))).values()
            flagged.append(any(each.get("fall") for each in found))
            judged += [bool(each["verdict"]) for each in found]
        print(f"  {name:<15} any of {SLICES} slices falls {np.mean(flagged):.1%}; with a verdict {np.mean(judged):.0%}")


if __name__ == "__main__":
    for steps, prompts in ((160, 8), (64, 8), (320, 32)):
        print(f"{steps} steps of {prompts} prompts, with 8 answers each")
        verdicts(np.random.default_rng([steps, prompts]), steps, prompts)
        if steps == 160:
            false_slices(np.random.default_rng(SLICES), steps, prompts)
