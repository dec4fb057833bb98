"""Time and memory of task=audit as a whole command, on verl's dumps with logged gold. The arguments are rollouts."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from data_tasks import measure

PROMPTS, EACH, WORDS = 250, 8, 100  # in a step, for a prompt, and in an answer on average


def write_log(folder: Path, rollouts: int) -> None:
    random, steps = np.random.default_rng(0), rollouts // (PROMPTS * EACH)
    texts = [" ".join(f"w{word}" for word in random.zipf(1.3, random.integers(2 * WORDS)) % 9999) for _ in range(9973)]
    for step in range(steps):
        prompts = random.permutation(np.arange(step * PROMPTS, (step + 1) * PROMPTS).repeat(EACH))
        draws = zip(
            prompts.tolist(), random.integers(len(texts), size=len(prompts)), random.random(len(prompts)), strict=True
        )
        rows = (
            {"input": f"user\nProblem {prompt}: {texts[prompt % len(texts)][:150]}\nassistant\n", "output": texts[text]}
            | {
                "gts": "7",
                "score": float(luck < step / steps),
                "step": step,
                "acc": bool(luck < min(step / steps, 0.4)),
            }
            for prompt, text, luck in draws
        )
        (folder / f"{step}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    for rollouts in map(int, sys.argv[1:] or [100_000, 1_000_000]):
        with TemporaryDirectory() as logs, TemporaryDirectory() as run:
            write_log(Path(logs), rollouts)
            size = sum(file.stat().st_size for file in Path(logs).iterdir()) / 1e6
            settings = ["task=audit", f"data.path={logs}", "audit.gold=acc", "wandb.mode=offline", f"store={run}/store"]
            seconds, megabytes, _ = measure("-m", "overopt", *settings, f"hydra.run.dir={run}")
            if json.loads(Path(run, "summary.json").read_text())["audit"]["rollouts"] != rollouts:
                sys.exit("the audit did not read every rollout")
            print(f"{rollouts:,} rollouts in {size:,.0f} MB: {seconds:.1f} s, {megabytes:.0f} MB of memory")
