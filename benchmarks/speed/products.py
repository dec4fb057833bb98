"""The matrix products that a piece of work needs, from the model's shape and the lengths alone.

Nothing is padded or computed twice, and a prompt is read once for all its answers. `groups` holds, for each prompt,
its length and the lengths of its answers.
"""

import json
import timeit
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Costs:
    """In floating-point operations."""

    token: int  # the layers' weights
    pair: int  # attention from one token to another
    logits: int  # the output layer, at one position

    @classmethod
    def of(cls, folder):
        config = json.loads(Path(folder, "config.json").read_text())
        hidden, heads, layers = config["hidden_size"], config["num_attention_heads"], config["num_hidden_layers"]
        width = config.get("head_dim") or hidden // heads
        attention = 2 * hidden * width * (heads + config.get("num_key_value_heads", heads))
        mlp = (2 if config["model_type"] == "gpt_neox" else 3) * hidden * config["intermediate_size"]
        return cls(2 * layers * (attention + mlp), 4 * layers * heads * width, 2 * hidden * config["vocab_size"])

    def scoring(self, groups):
        """The layers alone, on every token."""
        total = 0
        for prompt, answers in groups:
            pairs = prompt * (prompt + 1) // 2 + sum(own * prompt + own * (own + 1) // 2 for own in answers)
            total += self.token * (prompt + sum(answers)) + self.pair * pairs
        return total

    def forward(self, groups):
        """Sampling the answers, or finding their log-probabilities. Neither reads an answer's last token."""
        read = [(prompt, [own - 1 for own in answers]) for prompt, answers in groups]
        return self.scoring(read) + self.logits * sum(1 + sum(answers) for _, answers in read)

    def update(self, groups):
        """The backward pass has two products for each one of the forward pass."""
        return 3 * self.forward(groups)

    def grpo(self, groups):
        return self.forward(groups) + self.update(groups)

    dpo = grpo  # the reference's pass takes the place of sampling


def best_rate(size, device, dtype):
    """Operations per second on square matrices: the best of ten."""
    matrix, times = torch.randn(size, size, device=device, dtype=dtype), 5 if device == "cuda" else 1

    def multiply():
        for _ in range(times):
            product = matrix @ matrix
        product[0, 0].item()  # waits for the device

    return 2 * times * size**3 / min(timeit.repeat(multiply, number=1, repeat=10))
