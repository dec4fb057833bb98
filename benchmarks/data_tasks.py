"""Time and peak memory of task=lengths and task=tokenize as whole commands, and lengths beside a plain loop.

Run it on an idle machine. It needs about 5 GB of free space for the largest array.
"""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = (10_000, 100_000)
QUESTIONS = Path(__file__).parents[1] / "src/overopt/data/questions.jsonl"


def write_pairs(path: Path, count: int) -> None:
    """Prompts of 10 to 150 words and answers of 20 to 200, all different."""
    words = [word for line in QUESTIONS.read_text().splitlines() for word in json.loads(line)["question"].split()]
    draw = random.Random(0)
    sizes = {"prompt": (10, 150), "chosen": (20, 200), "rejected": (20, 200)}
    with path.open("w") as file:
        for _ in range(count):
            row = {name: " ".join(draw.choices(words, k=draw.randint(*size))) for name, size in sizes.items()}
            file.write(json.dumps(row) + "\n")


def row_by_row(path: str) -> None:
    """The peer: render and tokenize each row with transformers. Prints each table row's mean and maximum."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    counts: dict[str, list[int]] = {"prompt": [], "chosen": [], "rejected": []}
    with Path(path).open() as file:
        for row in map(json.loads, file):
            prompt = [{"role": "user", "content": row["prompt"]}]
            for name, found in counts.items():
                chat = prompt if name == "prompt" else [*prompt, {"role": "assistant", "content": row[name]}]
                text = tokenizer.apply_chat_template(chat, tokenize=False)
                found.append(len(tokenizer(text, add_special_tokens=False).input_ids))
    print(json.dumps({f"{name}_tokens": [round(sum(v) / len(v), 1), max(v)] for name, v in counts.items()}))


def measure(*arguments: str) -> tuple[float, float, str]:
    """Seconds, peak megabytes and output of one Python process."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(arguments)}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024, output


def main() -> None:
    print(f"{'pairs':>8} {'case':<11} {'seconds':>8} {'peak MB':>8}")
    for size in SIZES:
        with TemporaryDirectory() as folder:
            data = Path(folder, "pairs.jsonl")
            write_pairs(data, size)
            ours = ["-m", "overopt", f"model.path={MODEL}", "template=chat", f"data.path={data}"]
            results = {
                task: measure(*ours, f"task={task}", f"hydra.run.dir={folder}") for task in ("lengths", "tokenize")
            }
            results["row by row"] = measure(__file__, str(data))
            table = json.loads(Path(folder, "lengths.json").read_text())["train"]
            for name, expected in json.loads(results["row by row"][2]).items():
                if [table[name]["mean"], table[name]["max"]] != expected:
                    sys.exit(f"{name} differs: {table[name]} against {expected}")
            for name, (seconds, megabytes, _) in results.items():
                print(f"{size:>8,} {name:<11} {seconds:>8.1f} {megabytes:>8.0f}")
            print(
                f"{size:>8,} lengths is {results['row by row'][0] / results['lengths'][0]:.2f} times as fast",
                flush=True,
            )


if __name__ == "__main__":
    row_by_row(sys.argv[1]) if len(sys.argv) > 1 else main()
