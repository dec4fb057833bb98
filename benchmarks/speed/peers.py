"""The peer's side of each case: no gradient checkpointing, fused AdamW, fused attention, and no logging to disk."""

import sys
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from unittest.mock import patch

import torch
import transformers
import trl
import workload as w
from datasets import Dataset
from laps import exact, sampled, serve
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.generation.continuous_batching.requests import RequestState


def load(work, path, kind=AutoModelForCausalLM):
    return kind.from_pretrained(path, dtype=work.dtype).to(work.device)


def rows_per_pass(work):
    """For training. A GPU is fastest with as many as fit, and the CPU with few."""
    if not work.on_gpu:
        return 4
    return 16 if torch.cuda.get_device_properties(0).total_memory > 70e9 else 8


def end_as_planned(work, model, each):
    """Makes `generate` draw `END` as the last token of each answer, and nowhere else. Returns that token."""
    end, generate = work.tokenizer().convert_tokens_to_ids(w.END), model.generate
    lengths = {prompt: cycle(own) for prompt, own in work.lengths(each).items()}

    def ending(input_ids, attention_mask, **options):
        prompts = [
            tuple(ids[mask.bool()].tolist()) for ids, mask in zip(input_ids.cpu(), attention_mask.cpu(), strict=True)
        ]
        last = torch.tensor([next(lengths[prompt]) for prompt in prompts], device=work.device) + input_ids.shape[1] - 1

        def force(ids, scores):
            scores[:, end] = torch.where(last == ids.shape[1], 1e4, -torch.inf)
            return scores

        forcing = transformers.LogitsProcessorList([force])
        return generate(input_ids=input_ids, attention_mask=attention_mask, logits_processor=forcing, **options)

    model.generate, model.generation_config.eos_token_id = ending, end
    return end


@contextmanager
def requests_ending_as_planned(work, each):
    """The same for `generate_batch`, whose own limit would be one for all the answers that fork from a prompt."""
    lengths, update = {p: cycle(own) for p, own in work.lengths(each).items()}, RequestState.update_and_check_completion

    def ending(state, *drawn):
        if getattr(state, "planned_for", None) != state.request_id:  # a fork has its parent's attributes
            state.planned_for, state._eos_token_ids = state.request_id, set()
            state._new_tokens_limit = next(lengths[tuple(state.initial_tokens)])
        return update(state, *drawn)

    with patch.object(RequestState, "update_and_check_completion", ending):
        yield


def batching(work, model):
    """A cache with room for every answer. Flash attention is used if it is installed or can be downloaded."""
    page = 256 if work.on_gpu else 16
    pages = (3 * work.size.prompt_tokens + work.size.new_tokens) // page + 2
    options = {"page_size": page, "num_blocks": 2 * pages * work.size.answers, "auto_switch_to_flash": False}
    if not work.on_gpu:
        return options | {"max_batch_tokens": 512}
    for attention in ("flash_attention_3", "flash_attention_2"):
        try:
            model.set_attn_implementation(attention)
        except Exception as error:  # a missing package, network or kernel each raise their own
            print(f"No {attention}: {error}")
        else:
            break
    return options


def generate(work, each, lap):
    model, tokenizer = load(work, work.policy), work.tokenizer()
    end, texts = end_as_planned(work, model, each), [text for text in work.prompts(each) for _ in range(each)]
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(work.device)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": work.size.new_tokens}

    def check(rows):
        return work.check_answers(each, list(map(work.ids, texts)), [row[: row.index(end) + 1] for row in rows])

    while True:  # `num_return_sequences` would repeat the prompts in the same way
        rows = model.generate(**inputs, **options)[:, inputs.input_ids.shape[1] :].tolist()
        lap(partial(check, rows), settings="sdpa")


def generate_batch(work, each, lap):
    model, prompts = load(work, work.policy), list(map(list, work.lengths(each)))
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": work.size.new_tokens, "num_return_sequences": each}
    configs = transformers.GenerationConfig(**options), transformers.ContinuousBatchingConfig(**batching(work, model))
    with requests_ending_as_planned(work, each):
        while True:  # a manager that persists keeps its cache and its CUDA graphs
            found = model.generate_batch(prompts, *configs, persistent_manager=True).values()
            rows = [own.prompt_ids for own in found], [own.generated_tokens for own in found]
            lap(partial(work.check_answers, each, *rows), settings=model.config._attn_implementation)


@torch.inference_mode()
def scoring(work, lap):
    model, size = load(work, work.reward, AutoModelForSequenceClassification), 64 if work.on_gpu else 4
    rows = [torch.tensor(prompt + answer) for prompt, answer in work.answered()]
    while True:  # padded on the right, a causal model needs no mask, and its attention is fastest without one
        order = torch.tensor([len(row) for row in rows]).argsort()
        batches = [[rows[index] for index in indices] for indices in order.split(size)]
        padded = [torch.nn.utils.rnn.pad_sequence(batch, True, model.config.pad_token_id) for batch in batches]
        scores = torch.cat([model(ids.to(work.device), use_cache=False).logits[:, 0] for ids in padded])
        lap(partial(w.check_scores, scores.float().cpu()[order.argsort()].tolist()), settings=f"{size} rows a pass")


class Lapping(transformers.TrainerCallback):
    def __init__(self, lap, check):
        self.lap, self.check = lap, check

    def on_log(self, *_, logs, **__):
        self.lap(partial(self.check, logs))


def training(work, examples, per_pass):
    """The settings of one optimizer step on all the examples."""
    return {
        "output_dir": str(work.folder / "peer"),
        "per_device_train_batch_size": per_pass,
        "gradient_accumulation_steps": examples // per_pass,
        "learning_rate": w.RATE,
        "bf16": work.on_gpu,
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "max_steps": 999,
        "logging_steps": 1,
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
    }


def dpo(work, lap):
    """The pairs come sorted by length, so that a pass has little padding."""
    pairs = sorted(
        work.pairs(), key=lambda row: max(len(work.ids(row["prompt"] + row[side])) for side in ("chosen", "rejected"))
    )
    size = rows_per_pass(work)
    settings = trl.DPOConfig(beta=w.BETA, train_sampling_strategy="sequential", **training(work, len(pairs), size // 2))

    def check(logs):
        return exact(tokens=logs["num_tokens"], loss=logs["loss"], grad_norm=logs["grad_norm"])

    trl.DPOTrainer(
        model=w.moved(load(work, work.policy)),
        ref_model=load(work, work.policy),
        args=settings,
        train_dataset=Dataset.from_list(pairs),
        processing_class=work.tokenizer(),
        callbacks=[Lapping(partial(lap, settings=f"{size} rows a pass"), check)],
    ).train()


def grpo(work, lap, continuous=False):
    model, tokenizer, seen, size = load(work, work.policy), work.tokenizer(), [], rows_per_pass(work)
    end_as_planned(work, model, w.GROUP)
    tokenizer.eos_token = w.END
    options = {"num_generations": w.GROUP, "max_completion_length": work.size.new_tokens}
    if continuous:
        options["use_transformers_continuous_batching"] = True
        options["transformers_continuous_batching_config"] = batching(work, model)

    def rewards(completions, **_):
        seen[:] = map(w.reward, completions)
        return seen

    def check(logs):
        return exact(tokens=round(work.size.answers * logs["completions/mean_length"])) | sampled(reward=seen)

    trainer = trl.GRPOTrainer(
        model=model,
        reward_funcs=rewards,
        args=trl.GRPOConfig(**options, **training(work, work.size.answers, size)),
        train_dataset=Dataset.from_list([{"prompt": text} for text in work.prompts(w.GROUP)]),
        processing_class=tokenizer,
        callbacks=[Lapping(partial(lap, settings=f"{size} rows a pass, {model.config._attn_implementation}"), check)],
    )
    with requests_ending_as_planned(work, w.GROUP):
        trainer.train()


def cases(work):
    return {
        "sampling_1 by generate": partial(generate, work, 1),
        "sampling_1 by generate_batch": partial(generate_batch, work, 1),
        "sampling_8 by generate": partial(generate, work, w.GROUP),
        "sampling_8 by generate_batch": partial(generate_batch, work, w.GROUP),
        "grpo by TRL": partial(grpo, work),
        "grpo by TRL with generate_batch": partial(grpo, work, continuous=True),
        "dpo by TRL": partial(dpo, work),
        "scoring by a sorted, padded batch": partial(scoring, work),
    }


if __name__ == "__main__":
    found = cases(w.Work(*sys.argv[1:]))
    serve(found, keeps_memory=found)
