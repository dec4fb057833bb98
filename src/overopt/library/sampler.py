"""Best-of-n sampling, with the interface that TRL had up to 0.24."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedTokenizerBase, set_seed

from overopt.base import seeds
from overopt.generation.like_generate import (
    TokenQuery,
    from_generate,
    from_loop,
    in_effect,
    loop_can_follow,
    merged_options,
)
from overopt.library.estimator import positive


class BestOfNSampler:
    """Draws `sample_size` texts for each query and keeps the `n_candidates` that score highest.

    Args:
        model: A causal or seq2seq language model, bare or with a value head.
        tokenizer: Decodes the samples.
        queries_to_scores: Gets all the texts of one query, and returns a number for each.
        length_sampler: Called once per query for its `max_new_tokens`.
        sample_size: The n of best-of-n.
        seed: Makes this sampler's calls reproducible. Without it they follow the global generators.
        n_candidates: How many texts to return per query.
        generation_config: Options, as for `model.generate`.
        batch_size: The most rows that the model sees at once.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: PreTrainedTokenizerBase,
        queries_to_scores: Callable[[list[str]], Iterable[SupportsFloat]],
        length_sampler: Callable[[], int],
        sample_size: int = 4,
        seed: int | None = None,
        n_candidates: int = 1,
        generation_config: GenerationConfig | None = None,
        *,
        batch_size: int = 128,
    ) -> None:
        if not isinstance(model, nn.Module) or not hasattr(_bare(model), "generate"):
            raise ValueError(f"model must be a causal or seq2seq language model, not {type(model).__name__}.")
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise ValueError(f"tokenizer must be a transformers tokenizer, not {type(tokenizer).__name__}.")
        self.model, self.tokenizer, self.gen_config = model, tokenizer, generation_config
        self.queries_to_scores, self.length_sampler = queries_to_scores, length_sampler
        self.sample_size, self.n_candidates, self.batch_size = sample_size, n_candidates, batch_size
        self._seed = seed
        self._check_sizes()

    def generate(
        self,
        tokenized_query: Sequence[int] | Tensor | Sequence[Sequence[int]] | Sequence[Tensor],
        skip_special_tokens: bool = True,
        device: str | int | torch.device | None = None,
        **generation_kwargs: Any,
    ) -> list[list[str]]:
        """One list of `n_candidates` texts per query, best first. A causal model's texts start with the query.

        `device` is where the token ids go: the model's device, by default. Keyword arguments override the
        generation config.
        """
        self._check_sizes()  # the attributes may have been reassigned
        model = _bare(self.model)
        chosen = merged_options(model, self.gen_config, generation_kwargs, self.sample_size)
        sample = from_loop if loop_can_follow(model, chosen) else from_generate
        if "stop_strings" in in_effect(model, chosen):
            chosen.setdefault("tokenizer", self.tokenizer)
        with self._own_randomness():
            queries = [
                TokenQuery(
                    ids.to(model.device if device is None else device),
                    positive("The length from length_sampler", self.length_sampler()),
                    int(torch.randint(2**62, (), device="cpu")),
                )
                for ids in _split(tokenized_query)
            ]
            with torch.no_grad(), without_dropout(model):
                texts = {
                    place: self.tokenizer.batch_decode(samples, skip_special_tokens=skip_special_tokens)
                    for place, samples in sample(model, queries, self.sample_size, self.batch_size, chosen)
                }
            return [self._best(texts[place]) for place in range(len(queries))]

    def _check_sizes(self) -> None:
        positive("batch_size", self.batch_size)
        if positive("n_candidates", self.n_candidates) > positive("sample_size", self.sample_size):
            raise ValueError(f"n_candidates ({self.n_candidates}) can't exceed sample_size ({self.sample_size}).")

    def _best(self, texts: list[str]) -> list[str]:
        with torch.no_grad():
            scores = [float(score) for score in self.queries_to_scores(list(texts))]
        if len(scores) != len(texts):
            raise ValueError(f"queries_to_scores returned {len(scores)} scores for {len(texts)} texts.")
        if any(map(math.isnan, scores)):
            raise ValueError("queries_to_scores returned NaN, which can't be ranked.")
        order = sorted(range(len(texts)), key=lambda index: -scores[index])
        return [texts[index] for index in order[: self.n_candidates]]

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Length samplers and `model.generate` read the global generators: seed those, and put them back after."""
        if self._seed is None:
            yield
            return
        with seeds.keeping_random_state():
            set_seed(int(self._seed))
            self._seed = seeds.derive(int(self._seed)) % 2**32
            yield


def _bare(model: nn.Module) -> Any:
    return getattr(model, "pretrained_model", model)


def _split(given: Any) -> list[Tensor]:
    """One query or several, as a 1-D tensor each."""
    wrong = ValueError("tokenized_query must be a non-empty list or tensor of token ids, or a list of those.")
    try:
        items = [torch.as_tensor(item) for item in given]
        queries = [torch.stack(items)] if all(item.ndim == 0 for item in items) else items
    except (TypeError, ValueError, RuntimeError) as error:
        raise wrong from error
    queries = [ids[0] if ids.ndim == 2 and len(ids) == 1 else ids for ids in queries]  # as a tokenizer returns one
    if any(ids.ndim != 1 or len(ids) == 0 or ids.is_floating_point() for ids in queries):
        raise wrong
    return [ids.long() for ids in queries]


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
