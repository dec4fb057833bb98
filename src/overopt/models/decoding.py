"""The plain sampling loop: prompts run once, batches of rows continue their cache, and finished rows are dropped."""

import inspect
import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from overopt.base.errors import NotFinite
from overopt.models import rope
from overopt.models.batches import positions
from overopt.models.caches import Uncached, cache_name, selected


@dataclass(slots=True)
class Continuation:
    """One answer, filled in as it is drawn."""

    prompt: int  # its prompt's place in the `State` that it continues
    limit: int
    stream: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False  # `Choose` sets it to make the token that it returns the last

    def add(self, token: int, logprob: float) -> None:
        if not math.isfinite(logprob):
            raise NotFinite("the policy's probabilities")
        self.tokens.append(token)
        self.logprobs.append(logprob)


class EncoderOutput(NamedTuple):
    """What the decoder of a seq2seq model attends to."""

    output: Any  # the encoder's, in the model's own output class
    mask: Tensor  # [rows, positions]


class State(NamedTuple):
    """Rows that are being continued, padded on the left."""

    cache: Any
    ids: Tensor  # [rows, positions], the last that were read
    mask: Tensor  # [rows, positions]
    logits: Tensor  # [rows, vocabulary]
    source: EncoderOutput | None


# From the unfinished rows' logits, which it may alter, to each row's next token and that token's log-probability.
Choose = Callable[[Tensor, list[Continuation]], tuple[Tensor, Tensor]]


def advance(model: Any, ids: Tensor, mask: Tensor, cache: Any, source: EncoderOutput | None = None) -> State:
    """Read `ids` into the cache. `mask` covers the cached positions too."""
    if isinstance(cache, Uncached):
        return State(cache, ids, mask, model(input_ids=cache.extended(ids), use_cache=False).logits[:, -1], source)
    accepted = inspect.signature(model.forward).parameters
    inputs: dict[str, Any]
    if source is None:
        optional = {"position_ids": positions(ids, mask), "logits_to_keep": 1}
        inputs = {name: value for name, value in optional.items() if name in accepted}
        inputs |= {"input_ids": ids, "attention_mask": mask}
    else:
        inputs = {"decoder_input_ids": ids, "encoder_outputs": source.output, "attention_mask": source.mask}
    logits = model(use_cache=True, **inputs, **{cache_name(accepted): cache}).logits
    return State(cache, ids, mask, logits[:, -1], source)


def complete(
    model: Any, prompts: State, rows: list[Continuation], choose: Choose, stop_ids: Container[int], batch_size: int
) -> Iterator[list[Continuation]]:
    """Fill in the rows, each batch from a copy of the prompts' cache, and yield the batches as they finish."""
    steady_length = rope.steady_length(model)
    for start in range(0, len(rows), batch_size):
        active = batch = rows[start : start + batch_size]
        index = torch.tensor([row.prompt for row in batch], device=prompts.mask.device)
        state = _select(prompts, selected(model, prompts.cache, index, max(row.limit for row in batch)), index)
        while True:
            tokens, logprobs = choose(state.logits, active)
            unfinished = []
            for place, (row, token, logprob) in enumerate(zip(active, tokens.tolist(), logprobs.tolist(), strict=True)):
                row.add(token, logprob)
                if not row.stopped and token not in stop_ids and len(row.tokens) < row.limit:
                    unfinished.append(place)
            if not unfinished:
                break
            if len(unfinished) < len(active):
                index = torch.tensor(unfinished, device=tokens.device)
                state.cache.reorder_cache(index)
                state, tokens = _select(state, state.cache, index), tokens[index]
                active = [active[place] for place in unfinished]
            mask = torch.nn.functional.pad(state.mask, (0, 1), value=1)
            if mask.shape[1] > steady_length and _is_stale(model, state, mask):
                asked = prompts.ids[[row.prompt for row in active]]
                ids = torch.cat([asked, asked.new_tensor([row.tokens for row in active])], dim=1)
                state = advance(model, ids, mask, DynamicCache(config=model.config))
            else:
                state = advance(model, tokens[:, None], mask, state.cache, state.source)
        del state  # or two batches' caches would be alive at once
        yield batch


def _is_stale(model: Any, state: State, mask: Tensor) -> bool:
    return state.source is None and not isinstance(state.cache, Uncached) and rope.changes_at(model, mask.sum(1))


def _select(state: State, cache: Any, index: Tensor) -> State:
    source = state.source
    if source is not None:
        output = type(source.output)(last_hidden_state=source.output.last_hidden_state[index])
        source = EncoderOutput(output, source.mask[index])
    return State(cache, state.ids[index], state.mask[index], state.logits[index], source)
