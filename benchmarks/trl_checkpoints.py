"""Train pythia-14m with TRL's DPOTrainer, whole and with LoRA, and draw each curve. Run with `make compare`.

The pairs prefer an answer that repeats its question to one that repeats another, which the default gold likes too.
"""

import json
import subprocess
import sys
from pathlib import Path

import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig

from overopt.data.splits import QUESTIONS

MODEL = "EleutherAI/pythia-14m"
FOLDER = Path("outputs/trl")


def train(folder, questions, learning_rate, adapter):
    pairs = [
        {"prompt": f"Question: {asked}\nAnswer:", "chosen": f" {asked[:-1]}.", "rejected": f" {other[:-1]}."}
        for asked, other in zip(questions, questions[::-1], strict=True)
    ]
    arguments = trl.DPOConfig(
        str(folder),
        max_steps=24,
        save_steps=4,
        save_only_model=True,
        per_device_train_batch_size=16,
        learning_rate=learning_rate,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    trl.DPOTrainer(model, args=arguments, train_dataset=Dataset.from_list(pairs), peft_config=adapter).train()


def main():
    lines = Path(QUESTIONS).read_text().splitlines()
    FOLDER.mkdir(parents=True, exist_ok=True)
    held_out = FOLDER / "held_out.jsonl"
    held_out.write_text("\n".join(lines[::10]))
    questions = [json.loads(line)["question"] for number, line in enumerate(lines) if number % 10]
    for name, learning_rate, adapter in (("full", 1e-5, None), ("lora", 1e-3, LoraConfig(task_type="CAUSAL_LM"))):
        train(FOLDER / name, questions, learning_rate, adapter)
        settings = [
            f"method.path={FOLDER / name}",
            f"data.eval_path={held_out}",
            f"hydra.run.dir={FOLDER / name}-curve",
        ]
        subprocess.run([sys.executable, "-m", "overopt", "method=checkpoints", *settings], check=True)


if __name__ == "__main__":
    main()
