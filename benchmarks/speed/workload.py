"""What both sides of each case are given: a policy of real shape, and prompts and answers of uneven lengths."""

import math
import random
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from statistics import NormalDist

import numpy as np
import torch
import transformers
from laps import exact, plain_logprobs, sampled
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

GROUP, RATE, BETA = 8, 1e-6, 0.1
END = "<empty_output>"  # a token that no policy here would draw, with which a peer is made to end an answer


@dataclass(frozen=True)
class Size:
    model: str
    shape: dict | None  # of a Qwen2 with random weights, which is built in place of a download
    answers: int
    new_tokens: int
    prompt_tokens: int  # the median
    matrix: int  # the side of the square matrices that show the device's best rate
    device: str = "cpu"


def _shape(*sizes):
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    return dict(zip(names.split(), sizes, strict=True))


SIZES = {
    "cpu": Size("HuggingFaceTB/SmolLM2-135M-Instruct", None, 32, 96, 48, 2048),
    "gpu": Size("the shape of Qwen2.5-1.5B", _shape(151_936, 1536, 8960, 28, 12, 2), 256, 256, 96, 8192, "cuda"),
    "tiny": Size("a tiny Qwen2", _shape(1024, 64, 128, 2, 4, 2), 16, 12, 8, 256),
}


class Work:
    def __init__(self, size, folder):
        self.name, self.size, self.folder = size, SIZES[size], Path(folder)
        self.policy, self.reward = str(self.folder / size / "policy"), str(self.folder / size / "reward")
        self.device, self.on_gpu = self.size.device, self.size.device == "cuda"
        self.dtype = torch.bfloat16 if self.on_gpu else torch.float32

    def tokenizer(self):
        return transformers.AutoTokenizer.from_pretrained(self.policy, padding_side="left")

    @cached_property
    def _tokenizer(self):
        return self.tokenizer()

    @cached_property
    def _words(self):
        """Those of one token, so that both sides count the same tokens."""
        return sorted(word[1:] for word in self._tokenizer.get_vocab() if re.fullmatch("Ġ[a-z]{4,}", word))

    def _texts(self, lengths, seed):
        draw = random.Random(seed)
        return ["".join(f" {word}" for word in draw.choices(self._words, k=length)) for length in lengths]

    def ids(self, text):
        return self._tokenizer(text).input_ids

    def prompts(self, each):
        """As text, for `each` answers to a prompt."""
        median = self.size.prompt_tokens
        return self._texts(_log_normal(self.size.answers // each, median, 0.4, 3 * median, seed=0), seed=0)

    def lengths(self, each):
        """From each prompt's tokens to the lengths of its answers. About a quarter of them reach the limit."""
        most = self.size.new_tokens
        lengths = iter(_log_normal(self.size.answers, 2 * most / 3, 0.7, most, seed=1))
        return {tuple(self.ids(text)): list(islice(lengths, each)) for text in self.prompts(each)}

    def groups(self, each):
        return [(len(prompt), lengths) for prompt, lengths in self.lengths(each).items()]

    def answered(self):
        """Each answer's tokens, after those of its prompt."""
        rows = [(prompt, length) for prompt, lengths in self.lengths(GROUP).items() for length in lengths]
        texts = self._texts([length for _, length in rows], seed=1)
        return [(list(prompt), self.ids(text)) for (prompt, _), text in zip(rows, texts, strict=True)]

    def pairs(self):
        """Each side's last token is left for the trainer to add."""
        texts = iter(self._texts([own - 1 for lengths in self.lengths(2).values() for own in lengths], seed=1))
        return [{"prompt": prompt, "chosen": next(texts), "rejected": next(texts)} for prompt in self.prompts(2)]

    def check_answers(self, each, prompts, answers):
        """They have the planned lengths, and are as likely as the other side's. A peer's last token is forced."""
        found = {}
        for prompt, answer in zip(prompts, answers, strict=True):
            found.setdefault(tuple(prompt), []).append(len(answer))
        planned = {prompt: sorted(lengths) for prompt, lengths in self.lengths(each).items()}
        assert {prompt: sorted(own) for prompt, own in found.items()} == planned, "the answers have other lengths"
        some = slice(None, None, max(1, len(answers) // 32))
        logprobs = plain_logprobs(self.policy, self.dtype, prompts[some], answers[some])
        return exact(tokens=sum(map(len, answers))) | sampled(logprob=[own[:-1].mean() for own in logprobs])

    def write_models(self):
        if Path(self.reward).exists():
            return
        transformers.logging.set_verbosity_error()  # the reward model's head is meant to be new
        transformers.logging.disable_progress_bar()
        torch.manual_seed(0)
        if shape := self.size.shape:
            tokenizer = _made_up_tokenizer(shape["vocab_size"])
            config = transformers.Qwen2Config(tie_word_embeddings=True, eos_token_id=0, pad_token_id=0, **shape)
            with torch.device(self.device):  # a GPU draws the weights far sooner
                model = transformers.AutoModelForCausalLM.from_config(config, dtype=self.dtype)
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.size.model)
            model = transformers.AutoModelForCausalLM.from_pretrained(self.size.model, dtype=self.dtype)
        for part in (model, tokenizer):
            part.save_pretrained(self.policy)
        scorer = transformers.AutoModelForSequenceClassification.from_pretrained(self.policy, num_labels=1)
        for part in (scorer, tokenizer):
            part.save_pretrained(self.reward)
        del model
        torch.cuda.empty_cache()


def _log_normal(count, median, spread, most, seed):
    """Evenly spaced quantiles in a random order, so that no seed gives an easier set of lengths."""
    normal = NormalDist(math.log(median), spread)
    lengths = [min(most, max(3, round(math.exp(normal.inv_cdf((place + 0.5) / count))))) for place in range(count)]
    random.Random(seed).shuffle(lengths)
    return lengths


def _made_up_tokenizer(size):
    """Byte-level, with a token for each word of up to four letters."""
    specials, letters = ["<|endoftext|>", END], "etaoinshrdlucmfwypvbgk"[: math.ceil(size**0.25)]
    tokens = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words = ("Ġ" + "".join(word) for length in range(1, 5) for word in product(letters, repeat=length))
    words = list(islice(words, size - len(tokens)))
    vocabulary = {token: place for place, token in enumerate(tokens + words)}
    backend = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=specials[0], pad_token=specials[0])


@torch.no_grad()
def moved(model):
    """Away from the reference, or DPO's loss would be log 2 whatever a side computed."""
    weight = model.model.norm.weight
    weight *= 1 + 0.25 * torch.randn(len(weight), generator=torch.Generator().manual_seed(0)).to(weight)
    return model


def reward(text):
    return text.count("e") / max(1, len(text))


def check_scores(scores):
    """Their mean could be too near zero to compare. The weights tell if the scores are in another order."""
    return exact(spread=np.std(scores), size=np.average(np.abs(scores), weights=np.arange(len(scores))))
