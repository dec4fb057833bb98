"""A causal language model, and its log-probabilities on answer tokens."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from overopt.base import ranks
from overopt.base.errors import UserError
from overopt.models.adapters import apply_adapter
from overopt.models.batches import in_batches, padded
from overopt.models.caches import FastPath, takes
from overopt.models.checkpoints import Checkpoint
from overopt.models.checks import check_policy
from overopt.models.formats import adapter_tensors
from overopt.models.loading import device, language_model_class, load_model
from overopt.models.roles import Role
from overopt.models.shared_prompts import Masked, can_share, plan_batches, read

Tokens = TypeVar("Tokens", bound=Masked)


class Prediction(NamedTuple):
    """One entry per answer token, row after row."""

    distributions: Tensor  # [tokens, vocabulary], log-probabilities. No gradient; the backward pass uses them up
    logprobs: Tensor  # [tokens], of the tokens that are there
    states: Tensor  # [tokens, hidden], from which they were predicted


class _LogSoftmax(torch.autograd.Function):
    """log_softmax and gather in one, whose backward pass works in place: these are by far the largest tensors."""

    @staticmethod
    def forward(context: Any, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        distributions = logits.log_softmax(-1)
        context.save_for_backward(distributions, tokens)
        context.mark_non_differentiable(distributions)
        context.set_materialize_grads(False)
        return distributions, distributions.gather(1, tokens[:, None]).squeeze(1)

    @staticmethod
    def backward(context: Any, _: None, gradient: Tensor) -> tuple[Tensor, None]:
        distributions, tokens = context.saved_tensors
        column = gradient[:, None]
        return distributions.exp_().mul_(-column).scatter_add_(1, tokens[:, None], column), None


class Policy(nn.Module):
    def __init__(self, model: Any, vocabulary_size: int, temperature: float) -> None:
        super().__init__()
        self.model, self.shares_prompts = model, can_share(model)
        self.vocabulary_size, self.temperature = vocabulary_size, temperature

    def forward(self, rows: Sequence[Masked]) -> Prediction:
        if len(rows) > 1 and not takes(self.model, FastPath.PADDING):
            return Prediction(*map(torch.cat, zip(*(self.forward([row]) for row in rows), strict=True)))
        inputs, predicts_answer = self._read(rows)
        run = self._at_answers if takes(self.model, FastPath.ANSWER_POSITIONS) else self._everywhere
        logits, states = run(inputs, predicts_answer)
        tokens = inputs["input_ids"][predicts_answer.roll(1, dims=1)]
        distributions, logprobs = _LogSoftmax.apply(self.tempered(logits), tokens)
        return Prediction(distributions, logprobs, states)

    def states(self, rows: Sequence[Masked]) -> Tensor:
        """A `Prediction`'s states, where possible without the cost of the output layer."""
        if not takes(self.model, FastPath.STATES):
            return self.forward(rows).states
        inputs, predicts_answer = self._read(rows)
        return self.model.base_model(**inputs).last_hidden_state[predicts_answer]

    def _at_answers(self, inputs: dict[str, Any], predicts_answer: Tensor) -> tuple[Tensor, Tensor]:
        states = []

        # The output layer dwarfs the rest, so it gets answer positions only. Selecting them in a hook keeps
        # whatever the architecture does to its logits afterwards.
        def select(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            states.append(inputs[0][predicts_answer])
            return states[0].unsqueeze(0)

        with self.model.get_output_embeddings().register_forward_pre_hook(select):
            return self.model(**inputs).logits.squeeze(0), states[0]

    def _everywhere(self, inputs: dict[str, Any], predicts_answer: Tensor) -> tuple[Tensor, Tensor]:
        """The model runs untouched. Its states are the last that can be seen on their way to the logits."""
        seen, head = [], self.model.get_output_embeddings()
        with ExitStack() as hooks:
            for part in (self.model.get_input_embeddings(), self.model.base_model):
                if part is not self.model:
                    hooks.enter_context(part.register_forward_hook(lambda _, __, output: seen.append(output)))
            if head is not None:
                hooks.enter_context(head.register_forward_pre_hook(lambda _, given: seen.extend(given[:1])))
            logits = self.model(**inputs).logits
        tensors = (each if isinstance(each, Tensor) else each[0] for each in reversed(seen))
        states = next(each for each in tensors if each.shape[:-1] == predicts_answer.shape)
        return logits[predicts_answer], states[predicts_answer]

    def _read(self, rows: Sequence[Masked]) -> tuple[dict[str, Any], Tensor]:
        reading = read(self.model, rows, 0, self.shares_prompts)
        is_answer = padded([row.loss_mask[start:] for row, start in zip(rows, reading.starts, strict=True)])
        return reading.inputs, is_answer.bool().roll(-1, dims=1)

    def tempered(self, logits: Tensor) -> Tensor:
        """The logits of the distribution that is sampled, trained and measured. It alters `logits` in place."""
        logits = logits.float()
        if self.temperature != 1:
            logits = logits / self.temperature
        # Rows past the tokenizer spell nothing. Their probability becomes exactly zero, so they get no gradient
        # and autograd need not see this write. Not -inf, which would make 0 * log 0 undefined.
        logits.detach()[..., self.vocabulary_size :] = -1e30
        return logits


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
    is_of_wrapper = any("language_model" in name for name in adapter_tensors(checkpoint.source))
    policy = load_policy(initial, temperature, dtype, keep_wrapper=is_of_wrapper)
    policy.model = apply_adapter(policy.model, checkpoint.source, initial.model, "model.path", dtype == torch.float32)
    return policy


def token_logprobs(policy: Policy, rows: Sequence[Masked], batch_tokens: int) -> list[np.ndarray]:
    return per_token(lambda batch: policy(batch).logprobs, rows, batch_tokens, policy.shares_prompts)


def per_token(
    measure: Callable[[list[Tokens]], Tensor], rows: Sequence[Tokens], batch_tokens: int, shares_prompts: bool
) -> list[np.ndarray]:
    """Run `measure`, which gives an entry per answer token, without gradients. Returns each row's entries."""

    def split(batch: list[Tokens]) -> list[np.ndarray]:
        with torch.no_grad():
            parts = measure(batch).float().cpu().split([sum(row.loss_mask) for row in batch])
        return [part.numpy() for part in parts]

    return ranks.divided(
        lambda share: in_batches(split, share, plan_batches([[row] for row in share], batch_tokens, shares_prompts)),
        rows,
    )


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
        own, initial = policy(batch), reference(batch)
        # Their tables may differ in rows that spell nothing, as when a trainer has added a pad token.
        p, q = (prediction.distributions[:, : policy.vocabulary_size] for prediction in (own, initial))
        kl = q.neg_().add_(p).mul_(p.exp_()).sum(-1).clamp(min=0)  # only rounding can make it negative
        return torch.stack([kl, own.logprobs - initial.logprobs], dim=1)

    compared = per_token(compare, rows, batch_tokens, policy.shares_prompts and reference.shares_prompts)
    return np.array([tokens.sum(axis=0) for tokens in compared], dtype=float).T
