"""The work of the pythia cases. They guard against slowing small models, whose time goes into other things."""

import json
import os
import random
import re
from pathlib import Path

import torch
import transformers
from laps import exact, plain_logprobs, sampled
from products import Costs

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
FOLDER = Path(os.environ.get("BENCH_FOLDER", "."))
SMALL, LARGER, MOVED, REWARD = (str(FOLDER / name) for name in ("small", "larger", "moved", "reward"))
NEW_TOKENS, RATE, BETA = 32, 1e-6, 0.1


def tokenizer(path=SMALL):
    found = transformers.GPTNeoXTokenizerFast.from_pretrained(path)
    found.pad_token = "<|padding|>"
    return found


def texts(count, shortest, longest, seed, path=SMALL):
    """Words of one token each, so that both sides count the same tokens."""
    words = sorted(word[1:] for word in tokenizer(path).get_vocab() if re.fullmatch("Ġ[a-z]{4,}", word))
    draw = random.Random(seed)
    return [
        "".join(f" {word}" for word in draw.choices(words, k=draw.randint(shortest, longest))) for _ in range(count)
    ]


def prompt_ids(count, length):
    return tokenizer()(texts(count, length, length, 0)).input_ids


def answered():
    """4 prompts of 128 tokens, each with 32 answers of 32."""
    answers = iter(tokenizer()(texts(128, 32, 32, 1)).input_ids)
    return [(prompt, next(answers)) for prompt in prompt_ids(4, 128) for _ in range(32)]


def pairs(path=SMALL):
    columns = texts(16, 32, 128, 0, path), texts(16, 8, 64, 1, path), texts(16, 8, 64, 2, path)
    return [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in zip(*columns, strict=True)]


def spaces(text):
    return float(text.count(" "))


def likelihoods(path, prompts, answers):
    found = [own.sum() for own in plain_logprobs(path, DTYPE, prompts, answers)]
    return exact(tokens=sum(map(len, answers))) | sampled(logprob=found)


def prepare(folder, case, on_gpu):
    """Writes the case's models. Returns the policy's name, and the operations that the case needs."""
    name, path = ("70m", folder / "larger") if case == "sampling_larger" else ("14m", folder / "small")
    if not path.exists():
        _write_models(path, name, on_gpu)
    costs, pool = Costs.of(path), [(128, [NEW_TOKENS] * (32 if name == "14m" else 16))] * 4
    words = [[text.count(" ") for text in row.values()] for row in pairs(path)]
    paired, rollouts = [(prompt, [own + 1 for own in sides]) for prompt, *sides in words], [(64, [NEW_TOKENS])] * 32
    operations = {
        "scoring": costs.scoring(pool),
        "dpo": costs.dpo(paired),
        "reward": 3 * costs.scoring(paired),
        "grpo": costs.grpo([(64, [NEW_TOKENS] * 8)] * 4),
        "ppo": 2 * costs.forward(rollouts) + costs.scoring(rollouts) + costs.update(rollouts),
    }
    return "the shape of pythia-1.4b" if on_gpu else f"pythia-{name}", operations.get(case, costs.forward(pool))


def _write_models(path, name, on_gpu):
    """On a GPU they have pythia-1.4b's shape and random weights."""
    found = transformers.AutoTokenizer.from_pretrained("EleutherAI/pythia-14m")
    torch.manual_seed(0)
    if on_gpu:
        shape = {"hidden_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 8192}
        config = transformers.GPTNeoXConfig(vocab_size=50_304, bos_token_id=0, eos_token_id=0, **shape)
        with torch.device("cuda"):  # where the weights are drawn far sooner
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(f"EleutherAI/pythia-{name}", dtype=torch.float32)
    _save(model, found, path)
    if name == "14m":
        model.get_output_embeddings().weight.data += 0.005 * torch.randn_like(model.get_output_embeddings().weight)
        _save(model, found, path.with_name("moved"))
        scorer = transformers.AutoModelForSequenceClassification.from_pretrained(path, num_labels=1, pad_token_id=1)
        _save(scorer, found, path.with_name("reward"))


def _save(model, found, path):
    model.save_pretrained(path)
    found.save_pretrained(path)
    # The older peer knows the rotary settings by other names.
    config = json.loads(Path(path, "config.json").read_text())
    rotary = config["rope_parameters"]
    config |= {"rotary_pct": rotary["partial_rotary_factor"], "rotary_emb_base": rotary["rope_theta"]}
    Path(path, "config.json").write_text(json.dumps(config))
