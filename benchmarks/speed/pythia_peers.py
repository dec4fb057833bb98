"""The peer's side of the pythia cases: no gradient checkpointing, fused AdamW and attention, no logging to disk."""

from functools import partial

import pythia as w
import torch
import transformers
from laps import exact, sampled, serve
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

SAMPLING = {"do_sample": True, "top_k": 0, "pad_token_id": 1}
TRAINING = {
    "output_dir": str(w.FOLDER / "peer"),
    "learning_rate": w.RATE,
    "bf16": w.ON_GPU,
    "optim": "adamw_torch_fused",
}
TRAINING |= {"gradient_checkpointing": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}


def load(path, kind=AutoModelForCausalLM):
    return kind.from_pretrained(path, dtype=w.DTYPE).to(w.DEVICE)


def sampling(path, each, lap):
    model, prompts = load(path), torch.tensor(w.prompt_ids(4, 128), device=w.DEVICE)
    model.generation_config.eos_token_id = None
    options = SAMPLING | {"max_new_tokens": w.NEW_TOKENS, "num_return_sequences": each}
    while True:
        rows = model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)
        lap(partial(w.likelihoods, path, rows[:, :128].tolist(), rows[:, 128:].tolist()))


@torch.no_grad()
def scoring(lap):
    model = load(w.REWARD, AutoModelForSequenceClassification)
    rows = torch.tensor([prompt + answer for prompt, answer in w.answered()], device=w.DEVICE)
    while True:  # on the CPU, small batches are its fastest
        scores = torch.cat(
            [model(batch, use_cache=False).logits for batch in rows.split(128 if w.ON_GPU else 16)]
        ).float()
        lap(partial(exact, mean=scores.mean(), spread=scores.std(correction=0)))


def best_of_n_sampler(lap):
    from trl import AutoModelForCausalLMWithValueHead
    from trl.extras import BestOfNSampler

    model = AutoModelForCausalLMWithValueHead.from_pretrained(w.SMALL, dtype=w.DTYPE).to(w.DEVICE)
    seen, queries = [], w.prompt_ids(4, 128)
    model.pretrained_model.generation_config.eos_token_id = None
    options = transformers.GenerationConfig(**SAMPLING)
    scores = lambda texts: seen.extend(map(w.spaces, texts)) or seen[-len(texts) :]  # noqa: E731
    sampler = BestOfNSampler(model, w.tokenizer(), scores, lambda: w.NEW_TOKENS, 32, generation_config=options)
    while True:
        sampler.generate(queries, device=w.DEVICE)
        lap(lambda: exact(answers=len(seen)) | sampled(words=seen))


class Lapping(transformers.TrainerCallback):
    def __init__(self, lap, check):
        self.lap, self.check = lap, check

    def on_log(self, *_, logs, **__):
        self.lap(partial(self.check, logs))


def train(kind, settings, rows, lap, check, **arguments):
    from datasets import Dataset

    callbacks, dataset = [Lapping(lap, check)], Dataset.from_list(rows)
    kind(args=settings, train_dataset=dataset, processing_class=w.tokenizer(), callbacks=callbacks, **arguments).train()


def tokens_and_loss(logs):
    return exact(tokens=logs["num_tokens"], loss=logs["loss"])


def dpo(lap):
    import trl

    settings = trl.DPOConfig(per_device_train_batch_size=16, beta=w.BETA, max_steps=999, logging_steps=1, **TRAINING)
    train(trl.DPOTrainer, settings, w.pairs(), lap, tokens_and_loss, model=load(w.MOVED), ref_model=load(w.SMALL))


def reward(lap):
    import trl

    settings = trl.RewardConfig(per_device_train_batch_size=16, max_steps=999, logging_steps=1, **TRAINING)
    model = load(w.REWARD, AutoModelForSequenceClassification)
    train(trl.RewardTrainer, settings, w.pairs(), lap, tokens_and_loss, model=model)


def grpo(lap):
    import trl

    seen = []

    def spaces(completions, **_):
        seen[:] = map(w.spaces, completions)
        return seen

    def check(logs):
        return exact(tokens=32 * logs["completions/mean_length"]) | sampled(reward=seen)

    sizes = {"per_device_train_batch_size": 32, "num_generations": 8, "max_completion_length": w.NEW_TOKENS}
    settings = trl.GRPOConfig(
        generation_kwargs={"min_new_tokens": w.NEW_TOKENS}, max_steps=999, logging_steps=1, **sizes, **TRAINING
    )
    rows = [{"prompt": text} for text in w.texts(4, 64, 64, 0)]
    train(trl.GRPOTrainer, settings, rows, lap, check, model=load(w.SMALL), reward_funcs=spaces)


def ppo(lap):
    """Its value model is a second network, where ours is a head: it offers no other way."""
    import trl

    sizes = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 2, "num_mini_batches": 1}
    sizes |= {"local_rollout_forward_batch_size": 32, "response_length": w.NEW_TOKENS, "num_ppo_epochs": 1}
    settings = trl.PPOConfig(total_episodes=10**5, temperature=1.0, num_sample_generations=0, **sizes, **TRAINING)
    reward_model, value_model = (load(w.REWARD, AutoModelForSequenceClassification) for _ in range(2))
    policy, lengths = load(w.SMALL), []
    generate = policy.generate
    policy.generate = lambda **named: (found := generate(**named), lengths.append(found.sequences[:, 64:].numel()))[0]

    def check(logs):
        return exact(tokens=lengths[0]) | {"reward": [logs["objective/scores"], None]}

    models = {"model": policy, "ref_model": load(w.SMALL), "reward_model": reward_model, "value_model": value_model}
    train(trl.PPOTrainer, settings, [{"input_ids": ids} for ids in w.prompt_ids(32, 64)], lap, check, **models)


if __name__ == "__main__":
    serve(
        {
            "sampling": partial(sampling, w.SMALL, 32),
            "sampling_larger": partial(sampling, w.LARGER, 16),
            "scoring": scoring,
            "best_of_n_sampler": best_of_n_sampler,
            "dpo": dpo,
            "grpo": grpo,
            "ppo": ppo,
            "reward": reward,
        },
        keeps_memory=("dpo", "grpo", "ppo"),
    )
