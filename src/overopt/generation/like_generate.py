"""Sampling with the options of transformers' `generate`: in our own loop where it can follow them."""

import itertools
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, GenerationMixin
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from overopt.base import seeds
from overopt.generation.generator import draw, noise_for
from overopt.models.caches import cache_name, context_of, has_plain_cache, may_pad_left
from overopt.models.decoding import Continuation, EncoderOutput, State, advance, complete

# A query's place in the list, and its samples. Each starts as `model.generate`'s rows do, and has no padding.
Samples = Iterator[tuple[int, list[list[int]]]]

# Our loop follows these. Most become logits processors that keep no state per row, so rows can be dropped.
_FOLLOWED = {
    *("do_sample", "temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "sequence_bias", "renormalize_logits"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("min_length", "min_new_tokens", "max_length", "max_new_tokens", "exponential_decay_length_penalty"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "remove_invalid_values"),
}
# These can't change the text that one beam produces.
_IMMATERIAL = {
    *("use_cache", "length_penalty", "early_stopping", "return_dict_in_generate"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
}
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "cache_implementation": "hybrid"}


class TokenQuery(NamedTuple):
    ids: Tensor  # [positions]
    max_new_tokens: int
    seed: int


class _Prepared(NamedTuple):
    """What `model.generate` has made of one query by the time its own loop would start."""

    ids: Tensor  # [1, positions]: the query, or the first token of a seq2seq model's decoder
    processors: Any
    inputs: dict[str, Any]  # an empty cache; maybe a mask and the encoder's output


def from_loop(model: Any, queries: list[TokenQuery], count: int, batch_size: int, options: dict[str, Any]) -> Samples:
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


def from_generate(
    model: Any, queries: list[TokenQuery], count: int, batch_size: int, options: dict[str, Any]
) -> Samples:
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


def _groups(model: Any, queries: list[TokenQuery], size: int) -> list[list[int]]:
    """Places of the queries that run together, longest first."""
    seq2seq = model.config.is_encoder_decoder
    may_pad = seq2seq or may_pad_left(model)
    context = context_of(model)

    def joins(group: list[int], query: TokenQuery) -> bool:
        width = len(queries[group[0]].ids)
        fits = seq2seq or width + query.max_new_tokens <= context
        return len(group) < size and (len(query.ids) == width or (may_pad and fits))

    groups: list[list[int]] = []
    for place in sorted(range(len(queries)), key=lambda place: -len(queries[place].ids)):
        if not groups or not joins(groups[-1], queries[place]):
            groups.append([])
        groups[-1].append(place)
    return groups


def _prepare(model: Any, query: TokenQuery, options: dict[str, Any]) -> _Prepared:
    """`generate` checks the options and builds their processors, then calls `keep` in place of its loop."""

    def keep(_: Any, input_ids: Tensor, logits_processor: Any, **model_kwargs: Any) -> _Prepared:
        return _Prepared(input_ids, logits_processor, model_kwargs)

    options = options | {"max_new_tokens": query.max_new_tokens, "use_cache": True}
    return model.generate(query.ids[None], custom_generate=keep, **options)


def _read(model: Any, group: list[TokenQuery], prepared: list[_Prepared]) -> State:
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
    source = EncoderOutput(
        type(first["encoder_outputs"])(last_hidden_state=states), pad_sequence(masks, batch_first=True)
    )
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
    return draw(logits, noise_for(logits, [row.stream for row in rows]))


def merged_options(model: Any, config: Any, keywords: dict[str, Any], sample_size: int) -> dict[str, Any]:
    """Keyword arguments for `model.generate`, all but the length."""
    if "max_new_tokens" in keywords:
        raise ValueError("length_sampler sets max_new_tokens. For a fixed length, use length_sampler=lambda: 32.")
    keywords = dict(keywords)
    options = _given(keywords.pop("generation_config", config)) | keywords
    if options.pop("max_new_tokens", None) is not None:
        warnings.warn("length_sampler overrides the generation config's max_new_tokens.", stacklevel=3)
    if options.get("num_return_sequences") not in (None, 1):
        raise ValueError("sample_size and n_candidates take the place of num_return_sequences. Leave it out.")
    if sample_size > 1 and "do_sample" not in options and not model.generation_config.do_sample:
        warnings.warn("Decoding is greedy, so a query's samples are all the same. Pass do_sample=True.", stacklevel=3)
    if isinstance(top_k := options.get("top_k"), float) and top_k.is_integer():
        options["top_k"] = int(top_k)
    return options | {"num_return_sequences": 1, "return_dict_in_generate": False}


def in_effect(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """With what the checkpoint ships for the options that the caller left unset."""
    return {name: value for name, value in (_given(model.generation_config) | options).items() if value is not None}


def loop_can_follow(model: Any, options: dict[str, Any]) -> bool:
    """Only what is known to work counts, so an option or a model that is new to us is slower but never wrong."""
    others = {name: value for name, value in in_effect(model, options).items() if name not in _FOLLOWED | _IMMATERIAL}
    return _is_ordinary(model) and all(name in _NEUTRAL and value == _NEUTRAL[name] for name, value in others.items())


def _is_ordinary(model: Any) -> bool:
    """An attention model that leaves generation to transformers' common code."""
    for name in ("generate", "prepare_inputs_for_generation"):
        if getattr(type(model), name, None) is not getattr(GenerationMixin, name):
            return False
    if is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model):  # ranks must take their steps together
        return False
    return has_plain_cache(model)


def stop_ids(model: Any, options: dict[str, Any]) -> set[int]:
    ids = in_effect(model, options).get("eos_token_id", [])
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    return {ids} if isinstance(ids, int) else set(ids)


def _given(config: Any) -> dict[str, Any]:
    if config is None:
        return {}
    if not isinstance(config, GenerationConfig):
        raise TypeError(f"generation_config must be a transformers.GenerationConfig, not {type(config).__name__}.")
    return {
        name: value
        for name, value in vars(config).items()
        if value is not None and not name.startswith("_") and name != "transformers_version"
    }
