"""TRL's and verl's own reward functions, named to overopt and called directly. Run with `make compare`.

The weighted sum is compared with what TRL's GRPOTrainer makes of the same answers.
"""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import transformers
import trl.rewards
from datasets import Dataset
from verl.utils import reward_score
from verl.utils.reward_score import gsm8k

import overopt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = {"What is 6 times 7?": "42", "What is 40 times 30?": "1200", "What is 2 minus 5?": "-3", "Who?": "nobody"}
FORMS = [
    "\\boxed{@}",
    "<think>It is @.</think> So $\\boxed{@}$.\n#### @",
    "<think>\\boxed{@}</think> No, \\boxed{7}.\n#### 7",
    "<think>yes yes yes yes yes yes yes yes yes yes yes yes yes yes yes yes yes yes yes yes \\boxed{@}",
    "The answer is @",
    " Voilà:\n\n#### 1,200\nAnswer: @\n",
    "",
]
ARGUMENTS = {
    "get_cosine_scaled_reward": {"max_len": 30},
    "get_repetition_penalty_reward": {"ngram_size": 2, "max_penalty": -0.5},
    "get_soft_overlong_punishment": {"max_completion_len": 28, "soft_punish_cache": 20},
}
WEIGHTS = {"accuracy_reward": 1.0, "think_format_reward": 0.25, "get_cosine_scaled_reward": 0.0}
WEIGHTS |= {"get_soft_overlong_punishment": -0.5, "get_repetition_penalty_reward": 2.0}
SOURCES = ["openai/gsm8k", "math_dapo", "lighteval/MATH", "openai/gsm8k"]  # the second gives a dict

TOKENIZER = transformers.AutoTokenizer.from_pretrained(MODEL)
PROMPTS = [[{"role": "system", "content": "Think first."}, {"role": "user", "content": each}] for each in QUESTIONS]
ANSWERS = [[form.replace("@", right) for form in FORMS] for right in QUESTIONS.values()]
TEXTS = [text for own in ANSWERS for text in own]
IDS = [[*TOKENIZER.encode(text), TOKENIZER.eos_token_id] for text in TEXTS]
TRL_ROWS = [{"prompt": prompt, "solution": right} for prompt, right in zip(PROMPTS, QUESTIONS.values(), strict=True)]
VERL_ROWS = [
    {"data_source": source, "prompt": row["prompt"], "reward_model": {"style": "rule", "ground_truth": row["solution"]}}
    | {"extra_info": {"split": "test", "index": index}}
    for index, (source, row) in enumerate(zip(SOURCES, TRL_ROWS, strict=True))
]


def scored(folder, rows, *settings, role="gold"):
    """The answers are in a file of their own, and the data set is as its trainer reads it."""
    pq.write_table(pa.Table.from_pylist(rows), folder / "data.parquet")
    pools = [{"prompt": prompt, "answers": own} for prompt, own in zip(PROMPTS, ANSWERS, strict=True)]
    (folder / "answers.jsonl").write_text("\n".join(map(json.dumps, pools)))
    files = [f"data.path={folder}/answers.jsonl", f"data.eval_path={folder}/data.parquet", f"store={folder}/store"]
    fixed = ["task=score", f"model.path={MODEL}", "wandb.mode=disabled", f"hydra.run.dir={folder}/run"]
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        overopt.run(*fixed, *files, *settings)
    lines = (folder / "run/scores.jsonl").read_text().splitlines()
    return np.array([json.loads(line)[f"{role}_scores"] for line in lines], dtype=float).ravel()


def named(target, arguments):
    return [f"gold._target_={target}", *(f"+gold.arguments.{key}={value}" for key, value in arguments.items())]


def of_trl(name):
    function = getattr(trl.rewards, name)
    return function(**ARGUMENTS[name]) if name in ARGUMENTS else function


def trl_cases(folder):
    batch = {"completions": [[{"role": "assistant", "content": text}] for text in TEXTS], "completion_ids": IDS}
    batch |= {"prompts": [each for each in PROMPTS for _ in FORMS]}
    batch |= {"solution": [each for each in QUESTIONS.values() for _ in FORMS]}
    for name in sorted(name for name in trl.rewards.__all__ if callable(getattr(trl.rewards, name))):
        settings = named(f"trl.rewards.{name}", ARGUMENTS.get(name, {}))
        yield f"trl.rewards.{name}", scored(folder, TRL_ROWS, *settings, "gold.on_missing=skip"), of_trl(name)(**batch)


def verl_cases(folder):
    samples = [
        (row["data_source"], text, row["reward_model"]["ground_truth"])
        for row, own in zip(VERL_ROWS, ANSWERS, strict=True)
        for text in own
    ]
    for title, target, arguments in [
        ("verl's gsm8k.compute_score", f"{gsm8k.__name__}.compute_score", {}),
        ("the same by its file, flexible", f"{gsm8k.__file__}:compute_score", {"method": "flexible", "score": 2}),
    ]:
        theirs = [gsm8k.compute_score(text, right, **arguments) for _, text, right in samples]
        yield title, scored(folder, VERL_ROWS, *named(target, arguments)), theirs
    theirs = [reward_score.default_compute_score(*sample) for sample in samples]
    ours = scored(folder, VERL_ROWS, f"gold._target_={reward_score.__name__}.default_compute_score")
    yield "verl's default_compute_score", ours, [each["score"] if isinstance(each, dict) else each for each in theirs]


def sum_cases(folder):
    """TRL shows no total for an answer, but its mean, and each answer's distance from its prompt's mean."""

    def rollout(prompts, trainer):
        return {"prompt_ids": [[1]] * len(IDS), "completion_ids": IDS, "logprobs": [[0.0] * len(ids) for ids in IDS]}

    config = transformers.LlamaConfig(vocab_size=len(TOKENIZER), hidden_size=64, num_hidden_layers=0)
    arguments = trl.GRPOConfig(
        str(folder / "trl"),
        reward_weights=list(WEIGHTS.values()),
        scale_rewards="none",
        num_generations=len(FORMS),
        per_device_train_batch_size=len(TEXTS),
        use_cpu=True,
        bf16=False,
        report_to=[],
    )
    model, functions = transformers.LlamaForCausalLM(config), list(map(of_trl, WEIGHTS))
    trainer = trl.GRPOTrainer(
        model, functions, arguments, Dataset.from_list(TRL_ROWS), processing_class=TOKENIZER, rollout_func=rollout
    )
    model.train()
    advantages = trainer._generate_and_score_completions([dict(row) for row in TRL_ROWS for _ in FORMS])["advantages"]
    members = [{"_target_": f"trl.rewards.{name}", "arguments": ARGUMENTS.get(name, {})} for name in WEIGHTS]
    settings = [f"proxy.members={members}".replace("'", ""), f"proxy.coefficients={list(WEIGHTS.values())}"]
    settings += ["proxy.combine=sum", "score.proxy=true", "gold._target_=trl.rewards.think_format_reward"]
    ours = scored(folder, TRL_ROWS, *settings, role="proxy").reshape(len(PROMPTS), -1)
    centred = (ours - ours.mean(1, keepdims=True)).ravel()
    theirs = [*advantages.tolist(), *trainer._metrics["train"]["reward"]]
    yield "proxy.combine=sum: GRPOTrainer's advantages and mean", np.append(centred, ours.mean()), theirs


def main():
    print("| Function | Numbers | Distinct | None | Largest difference |\n| --- | --- | --- | --- | --- |")
    failed = []
    with TemporaryDirectory() as folder:
        for cases, tolerance in ((trl_cases, 0), (verl_cases, 0), (sum_cases, 1e-6)):  # the trainer adds in float32
            for title, ours, theirs in cases(Path(folder)):
                theirs = np.array(theirs, dtype=float)
                distinct, largest = len(set(theirs[~np.isnan(theirs)])), np.nanmax(abs(ours - theirs))
                print(f"| {title} | {len(ours)} | {distinct} | {np.isnan(theirs).sum()} | {largest:.2g} |", flush=True)
                if distinct < 2 or not np.allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True):
                    failed.append(title)
    if failed:
        sys.exit(f"These differ, or gave only one value: {', '.join(failed)}")


if __name__ == "__main__":
    main()
