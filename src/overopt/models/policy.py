"""A causal language model, and its log-probabilities on answer tokens."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from overopt.base import ranks
from overopt.base.errors import UserError
from overopt.base.halving import in_passes
from overopt.models import formats
from overopt.models.adapters import apply_adapter
from overopt.models.attention import replacing_forward
from overopt.models.batches import in_batches, indices
from overopt.models.caches import FastPath, takes
from overopt.models.checkpoints import Checkpoint
from overopt.models.checks import check_policy
from overopt.models.loading import device, language_model_class, load_model
from overopt.models.logits import Computed, Deferred, Logits, compared, distributions
from overopt.models.packing import Masked, pass_over, plan_batches
from overopt.models.roles import Role

Tokens = TypeVar("Tokens", bound=Masked)
Found = TypeVar("Found")


class Prediction(NamedTuple):
    """One entry per answer token, row after row."""

    logprobs: Tensor  # [tokens], of the tokens that are there
    states: Tensor  # [tokens, hidden], from which they were predicted


class _AnswerPass(NamedTuple):
    """The model's inputs for a batch of rows, and where their answers are."""

    inputs: dict[str, Any]
    places: Tensor  # among the model's flattened states, of those that predict an answer token
    tokens: Tensor  # the answer tokens themselves

    def picked(self, states: Tensor) -> Tensor:
        return states.flatten(0, 1).index_select(0, self.places)


class Policy(nn.Module):
    def __init__(self, model: Any, vocabulary_size: int, temperature: float) -> None:
        super().__init__()
        self.model, self.vocabulary_size, self.temperature = model, vocabulary_size, temperature

    def forward(self, rows: Sequence[Masked]) -> Prediction:
        if len(rows) > 1 and not takes(self.model, FastPath.PADDING):
            return Prediction(*map(torch.cat, zip(*(self.forward([row]) for row in rows), strict=True)))
        return Prediction(*self.read(rows, lambda logits, tokens: logits.logprobs(tokens)))

    def read(self, rows: Sequence[Masked], measure: Callable[[Logits, Tensor], Found]) -> tuple[Found, Tensor]:
        """One pass: what `measure` makes of the answers' logits and tokens, and the states that predict them."""
        batch, head = self._answer_pass(rows), self.model.get_output_embeddings()
        if takes(self.model, FastPath.BLOCKS, unchecked=False) and type(head) is nn.Linear:
            return self._in_blocks(batch, measure)
        run = self._at_answers if takes(self.model, FastPath.ANSWER_POSITIONS) else self._everywhere
        logits, states = run(batch)
        return measure(Computed(self.tempered(logits[:, : self.vocabulary_size])), batch.tokens), states

    def distributions(self, rows: Sequence[Masked]) -> Tensor:
        """[tokens, vocabulary], all log-probabilities. For a few tokens, and without a gradient."""
        with torch.no_grad():
            batches = [rows] if takes(self.model, FastPath.PADDING) else [[row] for row in rows]
            return torch.cat([self.read(batch, lambda logits, _: distributions(logits))[0] for batch in batches])

    def states(self, rows: Sequence[Masked]) -> Tensor:
        """A `Prediction`'s states, where possible without the cost of the output layer."""
        if not takes(self.model, FastPath.STATES):
            return self.forward(rows).states
        batch = self._answer_pass(rows)
        return batch.picked(self.model.base_model(**batch.inputs).last_hidden_state)

    def tempered(self, logits: Tensor) -> Tensor:
        """The logits of the distribution that is sampled, trained and measured. It alters `logits` in place."""
        logits = logits.float()
        if self.temperature != 1:
            logits = logits / self.temperature
        logits.detach()[..., self.vocabulary_size :].fill_(-torch.inf)  # rows past the tokenizer spell nothing
        return logits

    def _in_blocks(self, batch: _AnswerPass, measure: Callable[[Logits, Tensor], Found]) -> tuple[Found, Tensor]:
        """`measure` takes the output layer's place, since under ZeRO-3 its weights are whole only there."""
        head, seen = self.model.get_output_embeddings(), []
        scale, cap = formats.logit_scale_and_cap(vars(self.model.config.get_text_config(decoder=True)))

        def measured(states: Tensor) -> Found:
            seen.append(batch.picked(states))
            size = min(self.vocabulary_size, head.out_features)
            tempered = scale / self.temperature, cap and cap / self.temperature
            return measure(Deferred(seen[0], head.weight, head.bias, size, *tempered), batch.tokens)

        def keep(_: nn.Module, given: tuple[Tensor, ...], found: Any) -> Tensor:
            seen.append(found)
            return given[0].new_zeros(1, 1, 1)

        with replacing_forward(head, measured), head.register_forward_hook(keep):
            self.model(**batch.inputs)
        states, found = cast(tuple[Tensor, Found], seen)
        return found, states

    def _at_answers(self, batch: _AnswerPass) -> tuple[Tensor, Tensor]:
        states = []

        # The output layer dwarfs the rest, so it gets answer positions only. Selecting them in a hook keeps
        # whatever the architecture does to its logits afterwards.
        def select(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            states.append(batch.picked(inputs[0]))
            return states[0].unsqueeze(0)

        with self.model.get_output_embeddings().register_forward_pre_hook(select):
            return self.model(**batch.inputs).logits.squeeze(0), states[0]

    def _everywhere(self, batch: _AnswerPass) -> tuple[Tensor, Tensor]:
        """The model runs untouched. Its states are the last that can be seen on their way to the logits."""
        seen, head = [], self.model.get_output_embeddings()
        with ExitStack() as hooks:
            for part in (self.model.get_input_embeddings(), self.model.base_model):
                if part is not self.model:
                    hooks.enter_context(part.register_forward_hook(lambda _, __, output: seen.append(output)))
            if head is not None:
                hooks.enter_context(head.register_forward_pre_hook(lambda _, given: seen.extend(given[:1])))
            logits = self.model(**batch.inputs).logits
        tensors = (each if isinstance(each, Tensor) else each[0] for each in reversed(seen))
        states = next(each for each in tensors if each.shape[:-1] == batch.inputs["input_ids"].shape)
        return batch.picked(logits), batch.picked(states)

    def _answer_pass(self, rows: Sequence[Masked]) -> _AnswerPass:
        ids = [row.ids for row in rows]
        inputs, places = pass_over(self.model, ids, pad_id=0, needs_last=False)  # a last token predicts nothing
        predicting = [np.flatnonzero(row.loss_mask[1:]) for row in rows]
        return _AnswerPass(
            inputs | {"use_cache": False},
            indices([own[at] for own, at in zip(places, predicting, strict=True)]),
            indices([np.array(own)[at + 1] for own, at in zip(ids, predicting, strict=True)]),
        )


def load_policy(
    role: Role, temperature: float, dtype: torch.dtype | None = torch.float32, keep_wrapper: bool = False
) -> Policy:
    """`keep_wrapper` loads all of a multimodal model, even where transformers has its language model alone."""
    architectures = role.model.config.get("architectures") or []
    if role.model.config.get("is_encoder_decoder") or any("Masked" in name for name in architectures):
        raise UserError(f"model.path: {role.model.path} is not a causal language model. Name one that is.")
    model = load_model(role, language_model_class(role.model, keep_wrapper), dtype)
    check_policy(Policy(model, role.encoder.vocabulary.size, 1), role)
    return Policy(model, role.encoder.vocabulary.size, temperature)


def load_checkpoint(checkpoint: Checkpoint, initial: Role, temperature: float, dtype: torch.dtype) -> Policy:
    if not checkpoint.is_adapter:
        return load_policy(replace(initial, model=checkpoint.source), temperature, dtype)
    is_of_wrapper = any("language_model" in name for name in formats.adapter_tensors(checkpoint.source))
    policy = load_policy(initial, temperature, dtype, keep_wrapper=is_of_wrapper)
    policy.model = apply_adapter(policy.model, checkpoint.source, initial.model, "model.path", dtype == torch.float32)
    return policy


def token_logprobs(policy: Policy, rows: Sequence[Masked], batch_tokens: int) -> list[np.ndarray]:
    return per_token(lambda batch: policy(batch).logprobs, rows, batch_tokens, policy)


def per_token(
    measure: Callable[[list[Tokens]], Tensor], rows: Sequence[Tokens], batch_tokens: int, *policies: Policy
) -> list[np.ndarray]:
    """Run `measure`, which gives an entry per answer token, without gradients. Returns each row's entries."""

    def split(batch: list[Tokens]) -> list[np.ndarray]:
        with torch.no_grad():
            parts = measure(batch).float().cpu().split([sum(row.loss_mask) for row in batch])
        return [part.numpy() for part in parts]

    def of_share(share: Sequence[Tokens], tokens: int) -> list[np.ndarray]:
        return in_batches(split, share, plan_batches([[row.ids] for row in share], tokens, *models))

    models = [policy.model for policy in policies]
    return ranks.divided(lambda share: in_passes(batch_tokens, partial(of_share, share)), rows)


def joined(arrays: Sequence[np.ndarray]) -> Tensor:
    """Each row's entries, in the layout of a `Prediction`."""
    return torch.from_numpy(np.concatenate(arrays)).to(device(), torch.float32)


def row_sums(values: Tensor, rows: Sequence[Masked]) -> Tensor:
    """From an entry per answer token to one per row."""
    return torch.stack([part.sum() for part in values.split([sum(row.loss_mask) for row in rows])])


def kl_and_log_ratio(policy: Policy, reference: Policy, rows: Sequence[Masked], batch_tokens: int) -> np.ndarray:
    """[2, row], summed along each answer: the exact KL between the two next-token distributions, and
    log(policy / reference) of the tokens that are there.
    """

    def compare(batch: list[Masked]) -> Tensor:
        own, _ = policy.read(batch, lambda logits, _: logits)
        return reference.read(batch, partial(compared, own))[0]

    found = per_token(compare, rows, batch_tokens, policy, reference)
    return np.array([tokens.sum(axis=0) for tokens in found], dtype=float).T
