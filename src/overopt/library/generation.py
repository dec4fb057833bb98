"""Token ids for the samples of each query: from our sampling loop, or else from `model.generate`."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from overopt import seeds
from overopt.library.options import in_effect, stop_ids
from overopt.models.caches import cache_name, context_of, may_pad_left
from overopt.models.decoding import Continuation, Source, State, advance, complete, draw


class Query(NamedTuple):
    ids: Tensor  # [positions]
    max_new_tokens: int
    seed: int


# A query's place in the list, and its samples. Each starts as `model.generate`'s rows do, and has no padding.
Samples = Iterator[tuple[int, list[list[int]]]]


class _Prepared(NamedTuple):
    """What `model.generate` has made of one query by the time its own loop would start."""

    ids: Tensor  # [1, positions]: the query, or the first token of a seq2seq model's decoder
    processors: Any
    inputs: dict[str, Any]  # an empty cache; maybe a mask and the encoder's output


def from_loop(model: Any, queries: list[Query], count: int, batch_size: int, options: dict[str, Any]) -> Samples:
    greedy = not in_effect(model, options).get("do_sample")
    distinct = 1 if greedy else count
    for places in _groups(model, queries, max(1, batch_size // distinct)):
        group = [queries[place] for place in places]
        prepared = [_prepare(model, query, options) for query in group]
        rows = [
            Continuation(index, query.max_new_tokens, seeds.generator(query.seed, k))
            for index, query in enumerate(group)
            for k in range(distinct)
        ]
        choose = partial(_choose, prepared, greedy)
        starts = [own.ids[0].tolist() for own in prepared]
        samples: list[list[list[int]]] = [[] for _ in group]
        for batch in complete(model, _read(model, group, prepared), rows, choose, stop_ids(model, options), batch_size):
            for row in batch:
                samples[row.prompt] += [starts[row.prompt] + row.tokens] * (count // distinct)
        yield from zip(places, samples, strict=True)


def from_generate(model: Any, queries: list[Query], count: int, batch_size: int, options: dict[str, Any]) -> Samples:
    settings, ends = in_effect(model, options), stop_ids(model, options)
    together = max(1, batch_size // settings.get("num_beams", 1))
    for place, query in enumerate(queries):
        start = 1 if model.config.is_encoder_decoder else len(query.ids)
        samples = []
        for done in range(0, count, together):
            ids = query.ids.repeat(min(together, count - done), 1)
            for row in model.generate(ids, max_new_tokens=query.max_new_tokens, **options).tolist():
                samples.append(_unpadded(row, start, ends, settings.get("pad_token_id")))
        yield place, samples


def _unpadded(row: list[int], start: int, ends: set[int], pad_id: int | None) -> list[int]:
    for place in range(start, len(row)):
        if row[place] in ends:
            return row[: place + 1]
    while len(row) > start and row[-1] == pad_id:  # a stopping criterion ended the row
        row.pop()
    return row


def _groups(model: Any, queries: list[Query], size: int) -> list[list[int]]:
    """Places of the queries that run together, longest first."""
    seq2seq = model.config.is_encoder_decoder
    may_pad = seq2seq or may_pad_left(model)
    context = context_of(model)

    def joins(group: list[int], query: Query) -> bool:
        width = len(queries[group[0]].ids)
        fits = seq2seq or width + query.max_new_tokens <= context
        return len(group) < size and (len(query.ids) == width or (may_pad and fits))

    groups: list[list[int]] = []
    for place in sorted(range(len(queries)), key=lambda place: -len(queries[place].ids)):
        if not groups or not joins(groups[-1], queries[place]):
            groups.append([])
        groups[-1].append(place)
    return groups


def _prepare(model: Any, query: Query, options: dict[str, Any]) -> _Prepared:
    """`generate` checks the options and builds their processors, then calls `keep` in place of its loop."""

    def keep(_: Any, input_ids: Tensor, logits_processor: Any, **model_kwargs: Any) -> _Prepared:
        return _Prepared(input_ids, logits_processor, model_kwargs)

    options = options | {"max_new_tokens": query.max_new_tokens, "use_cache": True}
    return model.generate(query.ids[None], custom_generate=keep, **options)


def _read(model: Any, group: list[Query], prepared: list[_Prepared]) -> State:
    masks = [
        torch.ones_like(query.ids) if (mask := own.inputs.get("attention_mask")) is None else mask[0]
        for query, own in zip(group, prepared, strict=True)
    ]
    first = prepared[0].inputs
    cache = first[cache_name(first)]
    ids = pad_sequence([own.ids[0] for own in prepared], batch_first=True, padding_side="left")
    if not model.config.is_encoder_decoder:
        return advance(model, ids, pad_sequence(masks, batch_first=True, padding_side="left"), cache)
    states = pad_sequence([own.inputs["encoder_outputs"].last_hidden_state[0] for own in prepared], batch_first=True)
    source = Source(type(first["encoder_outputs"])(last_hidden_state=states), pad_sequence(masks, batch_first=True))
    return advance(model, ids, torch.ones_like(ids), cache, source)


def _choose(prepared: list[_Prepared], greedy: bool, logits: Tensor, rows: list[Continuation]) -> tuple[Tensor, Tensor]:
    logits, start = logits.float(), 0
    # Query by query, since processors count from their query's length and must not see the batch's padding.
    for prompt, run in itertools.groupby(rows, lambda row: row.prompt):
        own, answers = prepared[prompt], [row.tokens for row in run]
        if own.processors:
            ids = torch.cat([own.ids.expand(len(answers), -1), own.ids.new_tensor(answers)], dim=1)
            logits[start : start + len(answers)] = own.processors(ids, logits[start : start + len(answers)])
        start += len(answers)
    if greedy:
        best, tokens = logits.max(-1)
        return tokens, best * 0  # certain, unless the logits are not finite
    return draw(logits, [row.stream for row in rows])
