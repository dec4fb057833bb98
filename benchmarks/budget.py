"""Gold on a tenth of the answers: how often its 95% intervals hold the value that gold gives on all of them.

    python benchmarks/budget.py [RUN_FOLDER or POOL.jsonl]…

A pool has `proxy_scores` and `gold_scores` in each row. Without arguments, the answers are simulated.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from overopt.analysis.answers import Answers
from overopt.base.files import read_jsonl

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import simulated

DRAWS = int(os.environ.get("DRAWS", "1000"))


def made_up() -> Iterator[tuple[str, Answers]]:
    """Gold rises and falls. The proxy explains four fifths of its variance up to the peak, and nothing at the end."""
    random = np.random.default_rng(0)
    for prompts in (128, 1280):
        noise, trend = simulated.prompt_effects(random, 15, prompts), np.interp(range(15), [0, 5, 14], [0, 2, 0])
        agreement = np.interp(range(15), [5, 14], [0.9, 0])[:, None]
        proxy = agreement * noise + np.sqrt(1 - agreement**2) * random.normal(size=noise.shape)
        places = {"step": np.arange(15).repeat(prompts), "prompt_index": np.tile(np.arange(prompts), 15)}
        for kind, gold in {"scores": noise + trend[:, None], "pass or fail": noise + trend[:, None] > 1}.items():
            scores = {"proxy_raw": (proxy + np.arange(15)[:, None]).ravel(), "gold_raw": gold.ravel().astype(float)}
            yield f"simulated {kind}, {prompts} prompts", Answers("ppo", list(range(15)), places | scores)
    yield (
        "a simulated log",
        simulated.logged(simulated.training_log(random, np.interp(range(160), [0, 50, 159], [0, 2, 0]))),
    )


def read(path: Path) -> Answers:
    if path.is_dir():
        return Answers.of(read_jsonl(path / "samples.jsonl"))
    return Answers.of(
        {"method": "bon", "prompt_index": index, "proxy_raw": proxy, "gold_raw": gold}
        for index, row in enumerate(read_jsonl(path))
        for proxy, gold in zip(row["proxy_scores"], row["gold_scores"], strict=True)
    )


def column(rows: list[list[dict]], name: str) -> np.ndarray:
    return np.array([[row[name] for row in own] for own in rows])


def measure(name: str, answers: Answers) -> None:
    truth, helped, alone = [answers.curve().rows()], [], []
    for seed in range(DRAWS):
        sampled = simulated.on_a_budget(answers, len(answers) // 10, seed)
        helped.append(sampled.curve().rows())
        cells, gold = list(sampled.cells()), np.nan_to_num(sampled.columns["gold_raw"])
        alone.append([np.average(gold[cell.rows], weights=sampled.gold_weights(cell)) for cell in cells])
    misses = {key: column(helped, key) - column(truth, key) for key in ("gold_raw", "gold")}
    raw, normalized = ((abs(misses[key]) <= 1.96 * column(helped, f"{key}_se")).mean(axis=0) for key in misses)
    saved = 1 - (misses["gold_raw"] ** 2).mean(axis=0) / ((alone - column(truth, "gold_raw")) ** 2).mean(axis=0)
    bias = abs(misses["gold_raw"].mean(axis=0) / column(helped, "gold_raw_se").mean(axis=0)).max()
    print(f"{name}: {len(answers) // 10} of {len(answers)} answers; the largest bias is {bias:.2f} standard errors")
    for label, shares in {"covered, raw": raw, "covered, normalized": normalized, "variance saved": saved}.items():
        print(f"  {label:<20} lowest {shares.min():.1%}; by point:", *(f"{each:.0%}" for each in shares))


if __name__ == "__main__":
    for each in [(path, read(Path(path))) for path in sys.argv[1:]] or made_up():
        measure(*each)
