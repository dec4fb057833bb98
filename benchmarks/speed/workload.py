"""What both sides of each case are given, and how a side reports to `run.py`."""

import ctypes
import json
import os
import random
import re
import resource
import sys
import time
import timeit
from pathlib import Path

import numpy as np
import torch
import transformers

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
FOLDER = Path(os.environ.get("BENCH_FOLDER", "."))
SMALL, LARGER, MOVED, REWARD = (str(FOLDER / name) for name in ("small", "larger", "moved", "reward"))
NEW_TOKENS, RATE, BETA = 32, 1e-6, 0.1
POOL, NS = 12_600, [*(2**power for power in range(13)), 6144, 8192, 12_500]


def tokenizer():
    found = transformers.GPTNeoXTokenizerFast.from_pretrained(SMALL)
    found.pad_token = "<|padding|>"
    return found


def texts(count, shortest, longest, seed):
    """Words of one token each, so that both sides count the same tokens."""
    words = sorted(word[1:] for word in tokenizer().get_vocab() if re.fullmatch("Ġ[a-z]{4,}", word))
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


def pairs():
    columns = texts(16, 32, 128, 0), texts(16, 8, 64, 1), texts(16, 8, 64, 2)
    return [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in zip(*columns, strict=True)]


def pools():
    proxy, noise = np.random.default_rng(0).standard_normal((2, 2, POOL))
    return proxy, proxy + noise


def spaces(text):
    return float(text.count(" "))


def exact(**values):
    return {name: [float(value), 0] for name, value in values.items()}


def sampled(**draws):
    """Two sides draw other answers, so their means need only agree within their errors."""
    return {name: [float(np.mean(own)), float(np.std(own) / np.sqrt(len(own)))] for name, own in draws.items()}


@torch.no_grad()
def likelihoods(path, prompts, answers):
    """Of sampled answers, by a plain forward pass."""
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=DTYPE).to(DEVICE)
    found = []
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = model(torch.tensor([prompt + answer], device=DEVICE), logits_to_keep=len(answer) + 1).logits[0, :-1]
        found.append(logits.float().log_softmax(-1)[range(len(answer)), answer].sum().item())
    return exact(tokens=sum(map(len, answers))) | sampled(logprob=found)


@torch.no_grad()
def matmul_rate():
    """Operations per second on large square matrices: the best of ten."""
    size = 8192 if ON_GPU else 2048
    matrix = torch.randn(size, size, device=DEVICE, dtype=DTYPE)
    return 2 * size**3 / min(timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1, repeat=10))


class Laps:
    """Call it after each unit of work. It reports the time, and waits until the other side has had its turn."""

    def __init__(self):
        self._pipe, self._started, self._is_first = os.fdopen(os.dup(1), "w"), time.perf_counter(), True
        self._counter = None
        os.dup2(2, 1)  # what libraries print stays out of the reports

    def __call__(self, check):
        """`check` gives what the two sides must agree on. Only the first lap, which is the warm-up, is checked."""
        if ON_GPU:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self._started
        peak = (
            torch.cuda.max_memory_allocated() if ON_GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        )
        report = {"seconds": seconds, "bytes": peak, "check": check() if self._is_first else None}
        if self._counter:
            self._counter.stop()
            operations = sum(event.flops for event in self._counter.key_averages() if event.key.endswith("mm"))
            report["ideal_seconds"] = operations / matmul_rate()
        print(json.dumps(report), file=self._pipe, flush=True)
        if not (order := sys.stdin.readline()):
            os._exit(0)
        if order == "count\n":
            self._counter = torch.profiler.profile(with_flops=True)
            self._counter.start()
        self._started, self._is_first = time.perf_counter(), False


def serve(cases):
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(-1, 1 << 30)
        if Path(sys.argv[0]).stem == "peers" and sys.argv[1] in ("dpo", "grpo", "ppo"):
            libc.mallopt(-4, 0)  # with their many large logits, they are faster if all freed memory is kept
        else:  # overopt's allocator settings
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
            libc.mallopt(-3, 32 << 20)
    torch.manual_seed(0)
    cases[sys.argv[1]](Laps())


def write_models():
    """On a GPU they have pythia-1.4b's shape and random weights."""
    found = transformers.AutoTokenizer.from_pretrained("EleutherAI/pythia-14m")
    torch.manual_seed(0)
    for path, name in ((LARGER, "70m"), (SMALL, "14m")):
        if ON_GPU:
            shape = {"hidden_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 8192}
            config = transformers.GPTNeoXConfig(vocab_size=50_304, bos_token_id=0, eos_token_id=0, **shape)
            with torch.device(DEVICE):  # where the weights are drawn far sooner
                model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(f"EleutherAI/pythia-{name}", dtype=DTYPE)
        _save(model, found, path)
    model.get_output_embeddings().weight.data += 0.005 * torch.randn_like(model.get_output_embeddings().weight)
    _save(model, found, MOVED)
    _save(
        transformers.AutoModelForSequenceClassification.from_pretrained(SMALL, num_labels=1, pad_token_id=1),
        found,
        REWARD,
    )


def _save(model, found, path):
    model.save_pretrained(path)
    found.save_pretrained(path)
    # The older peer knows the rotary settings by other names.
    config = json.loads(Path(path, "config.json").read_text())
    rotary = config["rope_parameters"]
    config |= {"rotary_pct": rotary["partial_rotary_factor"], "rotary_emb_base": rotary["rope_theta"]}
    Path(path, "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    write_models()
