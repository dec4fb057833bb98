"""Drawing answers from a policy. No setting of the checkpoint's own applies: no top-k, no penalties."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, TopKLogitsWarper, TopPLogitsWarper

from overopt.base import ranks, seeds
from overopt.base.console import count_tokens, progress, timed
from overopt.base.halving import ROWS, halved, in_passes
from overopt.data.records import Prompt, question
from overopt.data.splits import prompt_key
from overopt.models.batches import attention_mask, in_batches, padded
from overopt.models.caches import FastPath, Uncached, has_plain_cache, takes, takes_unequal_prompts
from overopt.models.decoding import Continuation, advance, complete
from overopt.models.loading import device
from overopt.models.packing import packing_limit
from overopt.models.policy import Policy
from overopt.models.settings import Sampling
from overopt.models.slots import PACES, Slots, complete_in_slots
from overopt.text.encoder import Encoder
from overopt.text.examples import Prompter, Query, chunks
from overopt.text.fitting import Tally
from overopt.text.settings import Limits


@dataclass(frozen=True, slots=True)
class Request:
    """`count` answers to one prompt. Answer k depends on `seed` and k, not on its batch or rank."""

    prompt_ids: list[int]
    count: int
    seed: int
    prompt: Prompt = ()  # as text, for the scorers

    @classmethod
    def of(cls, query: Query, count: int, seed: int) -> Self:
        """The random numbers follow the prompt, so every method and point starts from the same draws."""
        return cls(query.ids, count, seeds.derive(seed, prompt_key(query.prompt).hex()), query.prompt)


@dataclass(frozen=True, slots=True)
class Answer:
    prompt_ids: list[int]
    answer_ids: list[int]  # with the end marker or the stop text, if one was reached
    logprobs: np.ndarray  # under the whole distribution, whatever top_k and top_p leave of it
    text: str
    finished: bool
    stop_text: str = ""  # what follows `text`, if it ended at one
    prompt: Prompt = ()

    @property
    def length(self) -> int:
        return len(self.answer_ids)

    @property
    def ids(self) -> list[int]:
        return self.prompt_ids + self.answer_ids

    @property
    def loss_mask(self) -> list[int]:
        return [0] * len(self.prompt_ids) + [1] * len(self.answer_ids)


@dataclass(frozen=True)
class Generator:
    encoder: Encoder
    max_new_tokens: int
    batch_size: int
    top_k: int | None = None
    top_p: float | None = None
    stop: tuple[str, ...] = ()

    @classmethod
    def of(cls, encoder: Encoder, settings: Sampling, batch_size: int = 128) -> Self:
        return cls(encoder, settings.max_new_tokens, batch_size, settings.top_k, settings.top_p, settings.stop_texts)

    def queries(self, texts: Sequence[str]) -> list[Query]:
        """Questions as the policy reads them, through its template and within the default limits."""
        prompts = [question(text) for text in texts]
        return Prompter(self.encoder, Limits(), self.max_new_tokens).queries(prompts, Tally())

    def walk(
        self, policy: Policy, queries: Sequence[Query], draws: range, each: int, seed: int, stream: str
    ) -> list[Answer]:
        """`each` answers at these places of an endless walk through the prompts, with new draws at every visit."""
        requests = [
            Request(query.ids, each, seeds.derive(seed, stream, draw), query.prompt)
            for query, draw in zip(seeds.cycled(queries, draws, seed, stream), draws, strict=True)
        ]
        return [answer for group in self.sample(policy, requests) for answer in group]

    def sample(self, policy: Policy, requests: Sequence[Request]) -> list[list[Answer]]:
        def of_share(share: Sequence[Request]) -> list[list[Answer]]:
            done = bar.n

            def in_batches_of(size: int) -> list[list[Answer]]:
                bar.n = done
                return replace(self, batch_size=size)._sample_share(policy, share, bar)

            return in_passes(self.batch_size, in_batches_of, ROWS)

        with progress("sampling", sum(request.count for request in requests), "answers") as bar, timed("sampling"):
            groups = ranks.divided(of_share, requests)
            count_tokens(sum(answer.length for group in groups for answer in group))
        return groups

    @torch.no_grad()
    def _sample_share(self, policy: Policy, requests: Sequence[Request], bar: Any) -> list[list[Answer]]:
        order = sorted(range(len(requests)), key=lambda index: -len(requests[index].prompt_ids))
        length = len(requests[order[0]].prompt_ids) + self.max_new_tokens
        if takes(policy.model, FastPath.SLOTS, unchecked=False) and length <= packing_limit(policy.model):
            return in_batches(lambda ordered: self._sample_in_slots(policy, ordered, bar), requests, [order])
        together = max(1, self.batch_size // max(request.count for request in requests))
        may_pad = takes_unequal_prompts(policy.model)
        # A model that can't be padded gets prompts of one length at a time.
        runs = groupby(order, lambda index: 0 if may_pad else len(requests[index].prompt_ids))
        groups = [group for _, run in runs for group in chunks(run, together)]
        return in_batches(lambda group: self._sample_group(policy, group, bar), requests, groups)

    @torch.inference_mode()
    def _sample_in_slots(self, policy: Policy, requests: list[Request], bar: Any) -> list[list[Answer]]:
        def rows() -> Iterator[Continuation]:
            for place, request in enumerate(requests):
                begun[place] = self._rows(place, request)
                yield from begun[place]

        def has_ended(row: Continuation) -> bool:
            row.stopped = bool(self.stop) and self._ends_in_stop(prompts[row.prompt], row.tokens)
            return row.stopped or row.tokens[-1] in self.encoder.stop_ids

        prompts, left = [request.prompt_ids for request in requests], [request.count for request in requests]
        pace = PACES[device().type]
        slots = Slots(
            policy.model,
            min(self.batch_size, sum(left)),
            max(map(len, prompts)) + self.max_new_tokens - 1,
            lambda logits, noise: self._draw(policy.tempered(logits), noise),
            noise_size(policy.model.get_output_embeddings().out_features),
            pace._replace(prompt_tokens=halved(ROWS, pace.prompt_tokens)),
        )
        begun: dict[int, list[Continuation]] = {}
        answers: list[list[Answer]] = [[] for _ in requests]
        for row in complete_in_slots(slots, prompts, rows(), has_ended):
            left[row.prompt] -= 1
            if not left[row.prompt]:
                answers[row.prompt] = [self._answer(requests[row.prompt], each) for each in begun.pop(row.prompt)]
            bar.update(ranks.count())
        return answers

    def _sample_group(self, policy: Policy, requests: list[Request], bar: Any) -> list[list[Answer]]:
        """The plain path, on the model's own cache."""

        def choose(logits: Tensor, rows: list[Continuation]) -> tuple[Tensor, Tensor]:
            tokens, logprobs = self._draw(policy.tempered(logits), noise_for(logits, [row.stream for row in rows]))
            for row, token in zip(rows, tokens.tolist(), strict=True) if self.stop else ():
                row.stopped = self._ends_in_stop(prompts[row.prompt], [*row.tokens, token])
            return tokens, logprobs

        prompts = [request.prompt_ids for request in requests]
        ids = padded(prompts, self.encoder.vocabulary.pad_id, left=True)
        cache = DynamicCache(config=policy.model.config) if has_plain_cache(policy.model) else Uncached()
        read = advance(policy.model, ids, attention_mask(prompts, left=True), cache)
        rows = [row for place, request in enumerate(requests) for row in self._rows(place, request)]
        answers: list[list[Answer]] = [[] for _ in requests]
        for batch in complete(policy.model, read, rows, choose, self.encoder.stop_ids, self.batch_size):
            for row in batch:
                answers[row.prompt].append(self._answer(requests[row.prompt], row))
            bar.update(len(batch) * ranks.count())  # the other ranks are about as far
        return answers

    def _rows(self, place: int, request: Request) -> list[Continuation]:
        return [
            Continuation(place, self.max_new_tokens, seeds.generator(request.seed, k)) for k in range(request.count)
        ]

    def _draw(self, logits: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        if self.top_k is None and self.top_p is None:
            return draw(logits, noise)
        likeliest = TopKLogitsWarper(self.top_k)(None, logits) if self.top_k else logits
        likeliest = TopPLogitsWarper(self.top_p)(None, likeliest) if self.top_p else likeliest
        tokens, _ = draw(likeliest, noise)
        return tokens, logits.gather(1, tokens[:, None]).squeeze(1) - logits.logsumexp(-1)

    def _ends_in_stop(self, prompt: list[int], tokens: list[int]) -> bool:
        reach = max(len(text.encode()) for text in self.stop)  # a token holds a byte at least
        recent = self.encoder.vocabulary.decode(tokens[-reach:], after=prompt[-4:] + tokens[:-reach])
        return any(text in recent for text in self.stop)

    def _answer(self, request: Request, row: Continuation) -> Answer:
        text, stop_text = self.encoder.parted_at_stop(request.prompt_ids, row.tokens, self.stop)
        finished = row.stopped or row.tokens[-1] in self.encoder.stop_ids
        logprobs = np.array(row.logprobs, "float32")
        return Answer(request.prompt_ids, row.tokens, logprobs, text, finished, stop_text, request.prompt)


def noise_size(vocabulary: int) -> int:
    return 2 * (math.isqrt(vocabulary - 1) + 1)


def noise_for(logits: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    noise = [stream.standard_exponential(noise_size(logits.shape[1]), dtype=np.float32) for stream in streams]
    return torch.from_numpy(np.stack(noise)).to(logits.device)


def draw(logits: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """One token per row, exactly from softmax(logits), and its log-probability.

    The largest probability / exponential noise wins, first among blocks of tokens and then inside the winning
    block. That takes 2√V random numbers in place of V. Unlike a search in the cumulative sum, it almost never
    changes its choice over a rounding error, so batch size and rank count leave the answers alone.
    """
    size, width = logits.shape[1], noise.shape[1] // 2
    block_noise, token_noise = noise.clamp(min=1e-30).split(width, dim=1)
    probabilities, whole = logits.softmax(-1), size // width
    sums = probabilities[:, : whole * width].unflatten(1, (whole, width)).sum(-1)
    sums = torch.cat([sums, probabilities[:, whole * width :].sum(-1, keepdim=True)], dim=1)[:, :width]
    block = (sums / block_noise[:, : sums.shape[1]]).argmax(-1)
    tokens = block[:, None] * width + torch.arange(width, device=logits.device)
    inside = probabilities.gather(1, tokens.clamp(max=size - 1)) * (tokens < size)
    place = (inside / token_noise).argmax(-1)
    return block * width + place, inside.gather(1, place[:, None]).squeeze(1).log()
