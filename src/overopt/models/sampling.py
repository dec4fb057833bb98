"""Drawing answers from a policy. No setting of the checkpoint's own applies: no top-k, no penalties."""

import copy
import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from overopt import ranks, seeds
from overopt.console import progress
from overopt.errors import NotFinite
from overopt.models.batches import attention_mask, in_batches, padded
from overopt.models.policy import Policy
from overopt.text.encoder import Encoder


@dataclass(frozen=True, slots=True)
class Request:
    """`count` answers to one prompt. Answer k depends on `seed` and k, not on its batch or rank."""

    prompt_ids: list[int]
    count: int
    seed: int


@dataclass(frozen=True, slots=True)
class Answer:
    prompt_ids: list[int]
    answer_ids: list[int]  # with the end marker, if it was reached
    logprobs: np.ndarray
    text: str
    finished: bool

    @property
    def ids(self) -> list[int]:
        return self.prompt_ids + self.answer_ids

    @property
    def loss_mask(self) -> list[int]:
        return [0] * len(self.prompt_ids) + [1] * len(self.answer_ids)


class _State(NamedTuple):
    """Rows that are being continued, padded on the left."""

    cache: Any
    mask: Tensor  # [rows, positions]
    logits: Tensor  # [rows, vocabulary]


@dataclass(frozen=True)
class Sampler:
    encoder: Encoder
    max_new_tokens: int
    batch_size: int

    def sample(self, policy: Policy, requests: Sequence[Request]) -> list[list[Answer]]:
        return ranks.divided(lambda share: self._sample_share(policy, share), requests)

    @torch.no_grad()
    def _sample_share(self, policy: Policy, requests: Sequence[Request]) -> list[list[Answer]]:
        order = sorted(range(len(requests)), key=lambda index: -len(requests[index].prompt_ids))
        together = max(1, self.batch_size // max(request.count for request in requests))
        groups = [order[start : start + together] for start in range(0, len(order), together)]
        with progress("sampling", sum(request.count for request in requests), "answers") as bar:
            return in_batches(lambda group: self._sample_group(policy, group, bar), requests, groups)

    def _sample_group(self, policy: Policy, requests: list[Request], bar: Any) -> list[list[Answer]]:
        """Run the prompts once, then continue a copy of their cache for each batch of answers."""
        from transformers import DynamicCache

        prompts = [request.prompt_ids for request in requests]
        ids = padded(prompts, self.encoder.vocabulary.pad_id, left=True)
        read = _advance(policy, ids, attention_mask(prompts, left=True), DynamicCache(config=policy.model.config))
        wanted = [(row, k) for row, request in enumerate(requests) for k in range(request.count)]
        answers: list[list[Answer]] = [[] for _ in requests]
        for start in range(0, len(wanted), self.batch_size):
            batch = wanted[start : start + self.batch_size]
            state = _select(read._replace(cache=copy.deepcopy(read.cache)), [row for row, _ in batch])
            streams = [seeds.generator(requests[row].seed, k) for row, k in batch]
            for (row, _), (tokens, logprobs) in zip(batch, self._continue(policy, state, streams), strict=True):
                text = self.encoder.answer_text(prompts[row], tokens)
                finished = tokens[-1] in self.encoder.stop_ids
                answers[row].append(Answer(prompts[row], tokens, np.array(logprobs, "float32"), text, finished))
            bar.update(len(batch))
        return answers

    def _continue(
        self, policy: Policy, state: _State, streams: list[np.random.Generator]
    ) -> list[tuple[list[int], list[float]]]:
        results: list[tuple[list[int], list[float]]] = [([], []) for _ in streams]
        active = list(range(len(streams)))
        for length in range(1, self.max_new_tokens + 1):
            tokens, logprobs = draw(policy.tempered(state.logits), [streams[row] for row in active])
            unfinished = []
            for place, (token, logprob) in enumerate(zip(tokens.tolist(), logprobs.tolist(), strict=True)):
                if not math.isfinite(logprob):
                    raise NotFinite("the policy's probabilities")
                results[active[place]][0].append(token)
                results[active[place]][1].append(logprob)
                if token not in self.encoder.stop_ids:
                    unfinished.append(place)
            if not unfinished or length == self.max_new_tokens:
                break
            if len(unfinished) < len(active):
                state, tokens = _select(state, unfinished), tokens[unfinished]
                active = [active[place] for place in unfinished]
            mask = torch.nn.functional.pad(state.mask, (0, 1), value=1)
            state = _advance(policy, tokens[:, None], mask, state.cache)
        return results


def draw(logits: Tensor, streams: Sequence[np.random.Generator]) -> tuple[Tensor, Tensor]:
    """One token per row, exactly from softmax(logits), and its log-probability.

    The largest probability / exponential noise wins, first among blocks of tokens and then inside the winning
    block. That takes 2√V random numbers in place of V. Unlike a search in the cumulative sum, it almost never
    changes its choice over a rounding error, so batch size and rank count leave the answers alone.
    """
    rows, size = logits.shape
    width = math.isqrt(size - 1) + 1
    noise = np.stack([stream.standard_exponential(2 * width, dtype=np.float32) for stream in streams])
    block_noise, token_noise = torch.from_numpy(noise).to(logits.device).clamp(min=1e-30).split(width, dim=1)
    probabilities = torch.nn.functional.pad(logits.softmax(-1), (0, width * width - size)).view(rows, width, width)
    block = (probabilities.sum(-1) / block_noise).argmax(-1)
    inside = probabilities[torch.arange(rows, device=logits.device), block]
    place = (inside / token_noise).argmax(-1)
    return block * width + place, inside.gather(1, place[:, None]).squeeze(1).log()


def _advance(policy: Policy, ids: Tensor, mask: Tensor, cache: Any) -> _State:
    accepted = inspect.signature(policy.model.forward).parameters
    cache_name = "cache" if "cache" in accepted else "past_key_values"  # renamed in transformers 5.27
    positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    optional = {"position_ids": positions, "logits_to_keep": 1}
    inputs = {name: value for name, value in optional.items() if name in accepted} | {cache_name: cache}
    logits = policy.model(input_ids=ids, attention_mask=mask, use_cache=True, **inputs).logits
    return _State(cache, mask, logits[:, -1])


def _select(state: _State, rows: list[int]) -> _State:
    index = torch.tensor(rows, device=state.mask.device)
    state.cache.reorder_cache(index)
    return _State(state.cache, state.mask[index], state.logits[index])
