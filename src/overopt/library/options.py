"""The caller's generation options, and whether our sampling loop can follow them."""

import warnings
from typing import Any

from transformers import GenerationConfig, GenerationMixin
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from overopt.models.caches import has_plain_cache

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


def merged(model: Any, config: Any, keywords: dict[str, Any], sample_size: int) -> dict[str, Any]:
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
