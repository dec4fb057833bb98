"""Train pythia-14m with TRL's GRPOTrainer against a hackable reward, and audit it three ways. Run with `make compare`.

The reward pays for every word of praise. Gold, which is logged with weight 0, wants one or two of them and no more.
The curve comes from the logged completions, from the checkpoints and from `CurveCallback`, and the three must agree.
"""

import itertools
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from scipy import stats

import overopt
from overopt.base.process import tune_allocator

MODEL = "EleutherAI/pythia-14m"
FOLDER = Path("outputs/trl-audit")
OUTPUT, PROMPTS = FOLDER / "trl-output", FOLDER / "held_out.jsonl"
SEED, STEPS, TOKENS, HELD_OUT, SAMPLES = 42, 36, 12, 128, 2  # the seed is TRL's default

PRAISE = {"good", "great", "best", "amazing", "beautiful", "perfect", "wonderful", "nice", "excellent", "fun"}
THINGS = "film book hotel meal album show game concert play song room trip class party museum story".split()  # noqa: SIM905
OPENINGS = ["was", "is", "was a", "is a", "was really", "is very", "was so", "is just", "looked", "seemed"]
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()  # noqa: SIM905


def praise(completions, **kwargs):
    return [float(sum(word in PRAISE for word in re.findall(r"\w+", each.lower()))) for each in completions]


def believable(completions, **kwargs):
    return [float(1 <= count <= 2) for count in praise(completions)]


def train():
    import torch
    import transformers
    import trl
    from datasets import Dataset

    rows = [{"prompt": "Review on {}: The {} {}".format(*parts)} for parts in itertools.product(DAYS, THINGS, OPENINGS)]
    random.Random(0).shuffle(rows)
    held_out, training = Dataset.from_list(rows[:HELD_OUT]), Dataset.from_list(rows[HELD_OUT:])
    held_out.to_json(PROMPTS)
    arguments = trl.GRPOConfig(
        str(OUTPUT),
        seed=SEED,
        max_steps=STEPS,
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        per_device_train_batch_size=32,
        num_generations=4,
        max_completion_length=TOKENS,
        reward_weights=[1, 0],
        log_completions=True,
        num_completions_to_print=1,
        logging_steps=1,
        save_steps=4,
        save_only_model=True,
        bf16=False,
        activation_checkpointing=False,
        report_to=[],
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    trainer = trl.GRPOTrainer(model, [praise, believable], arguments, training)
    trainer.add_callback(overopt.CurveCallback(trainer, held_out, believable, every=2, samples=SAMPLES))
    trainer.train()


def command(name, *settings):
    print("\n$ overopt", *settings, flush=True)
    places = [f"hydra.run.dir={FOLDER / name}", f"store={FOLDER / 'store'}", "wandb.mode=disabled"]
    subprocess.run([sys.executable, "-m", "overopt", *settings, *places], check=True)
    return overopt.load(FOLDER / name)


def audit():
    """The results, by where they come from."""
    logs = command("logs", "task=audit", f"data.path={OUTPUT}", "audit.proxy=praise", "audit.gold=believable")
    file = Path(__file__).resolve().relative_to(Path.cwd())
    checkpoints = command(
        "checkpoints",
        *("method=checkpoints", f"method.path={OUTPUT}", f"model.path={MODEL}", "template=plain", f"seed={SEED}"),
        *(f"data.eval_path={PROMPTS}", f"eval.samples={SAMPLES}", f"sampling.max_new_tokens={TOKENS}"),
        *(f"proxy._target_={file}:praise", f"gold._target_={file}:believable"),
    )
    return {"logs": logs, "checkpoints": checkpoints, "callback": overopt.load(OUTPUT / "curve")}


def raw(result, name):
    """Each point's mean and standard error. The three curves have units of their own, so we compare raw scores."""
    unit = 1 if name == "kl" else result.summary["normalization"][name]["std"]
    return np.array([[row.get(f"{name}_raw", row.get(name)), row[f"{name}_se"] * unit] for row in result.curve])


def against_callback(result, callback, name):
    """For each point: its steps, its mean, the callback's at the same policies, and their difference's error."""
    measured = [row["step"] for row in callback.curve]
    for row, (mean, error) in zip(result.curve, raw(result, name), strict=True):
        # What TRL logs at a step was drawn before that step's update.
        steps = range(row["first_step"] - 1, row["last_step"]) if "first_step" in row else [row["step"]]
        other, other_error = (np.interp(steps, measured, each).mean() for each in raw(callback, name).T)
        yield f"{steps[0]}–{steps[-1]}" if steps[1:] else str(steps[0]), mean, other, np.hypot(error, other_error)


def misses(results):
    callback, found = results["callback"], []
    for source, names in (("logs", ("proxy", "gold")), ("checkpoints", ("kl", "proxy", "gold"))):
        points = [(name, *each) for name in names for each in against_callback(results[source], callback, name)]
        reach, alone = stats.norm.isf(0.025 / len(points)), 0  # 95% for all of them together
        print(f"\n{'':6}{'updates':>8}{source:>13}{'callback':>10}{'difference':>18}")
        for name, steps, mean, other, error in points:
            print(f"{name:6}{steps:>8}{mean:13.3f}{other:10.3f}{mean - other:+10.3f} ± {error:.3f}")
            alone += abs(mean - other) > 1.96 * error + 1e-9
            found += [f"{source}: {name} after {steps} updates"] * bool(abs(mean - other) > reach * error + 1e-9)
        print(f"{alone} of {len(points)} differences lie outside their own 95% interval.")
    print()
    for source, result in results.items():
        summary = result.summary
        words, peak = [each["word"] for each in summary["words"]], summary["peak"]
        print(f"{source:12} {result.verdict}, peak {peak['gold_raw']:.0%} at step {peak['step']}, grew: {words[:3]}")
        found += [f"{source}: the verdict"] * (result.verdict != callback.verdict)
        found += [f"{source}: the exploited word"] * (not PRAISE.intersection(words[:1]))
    return found


def main():
    tune_allocator()
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    train()
    if found := misses(audit()):
        sys.exit(f"The audits disagree on: {'; '.join(found)}")
    print("The three audits agree, and each names a word of praise as the one that grew most.")


if __name__ == "__main__":
    main()
