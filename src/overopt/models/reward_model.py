"""A sequence classifier that gives one number for each text."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from overopt.base.errors import UserError
from overopt.models import formats
from overopt.models.batches import indices, padded
from overopt.models.caches import FastPath, takes
from overopt.models.checks import check_reward_model
from overopt.models.loading import load_model, set_pad_id
from overopt.models.packing import padded_pass, pass_over
from overopt.models.roles import Role, check_scorer, label_columns
from overopt.text.encoder import Encoded

_SCORE_FIELDS = ("logits", "score", "scores", "reward", "rewards")  # as models with their own code name them


class RewardModel(nn.Module):
    """A transformers sequence classifier that gives one number per row."""

    def __init__(self, model: Any, role: Role, columns: tuple[int, int | None] | None = None) -> None:
        """Without `columns`, the role's labels choose among the logits that the model turns out to give."""
        super().__init__()
        assert role.readout is not None and role.readout.pooling is not None
        self.model, self.encoder, self._source = model, role.encoder, role.model
        self.pooling, self._skipped_id = role.readout.pooling, role.skipped_id
        self.is_causal = isinstance(getattr(model, "score", None), nn.Linear)
        # Code that came with the model may do anything with any text, which no few tokens can rule out.
        is_known = type(model).__module__.startswith("transformers.")
        width = check_reward_model(self, role, may_pool=self.is_causal and (is_known or self.pooling != "last"))
        self.label, self.versus = columns or label_columns(role, width)
        if self.pooling != "last" and not takes(model, FastPath.POOLING):
            raise UserError(f"{role.name}.pooling: this model does its own pooling. Set {role.name}.pooling=last.")

    def forward(self, rows: Sequence[Encoded]) -> Tensor:
        if len(rows) > 1 and not takes(self.model, FastPath.PADDING):
            return torch.cat([self.forward([row]) for row in rows])
        if takes(self.model, FastPath.POOLING):
            logits = self.pooled_logits(rows, self.pooling, self._skipped_id)
        else:
            logits = self.own_logits(rows)
        scores = logits[:, self.label].float()
        return scores if self.versus is None else scores - logits[:, self.versus]

    def own_logits(self, rows: Sequence[Encoded]) -> Tensor:
        """[rows, labels], from the model's own forward pass."""
        pad_id, vocabulary = getattr(self.model.config.get_text_config(), "pad_token_id", -1), self.encoder.vocabulary
        pad_id = pad_id if pad_id in range(vocabulary.size) else vocabulary.pad_id
        inputs = padded_pass(self.model, [row.ids for row in rows], pad_id).inputs
        if "token_type_ids" in vocabulary.tokenizer.model_input_names and self._has_segments:
            inputs["token_type_ids"] = padded([self.encoder.type_ids(row) for row in rows])
        output = self.model(**inputs)
        if isinstance(output, Mapping):
            output = next((output[name] for name in _SCORE_FIELDS if output.get(name) is not None), None)
        logits = output[0] if isinstance(output, tuple | list) else output
        if not isinstance(logits, Tensor):
            raise UserError(
                f"{self._source.setting}: the forward pass of {self._source.path} returns none of "
                f"{', '.join(_SCORE_FIELDS)}.\n"
                f"Call it from a function of your own, named by {self._source.setting.partition('.')[0]}._target_=…"
            )
        return logits.reshape(len(rows), -1)

    def pooled_logits(self, rows: Sequence[Encoded], pooling: str, skipped_id: int | None) -> Tensor:
        """[rows, labels], from the head on the mean state, or on that of the last token that isn't `skipped_id`."""
        ids, pad_id = [row.ids for row in rows], self.encoder.vocabulary.pad_id
        inputs, places = pass_over(self.model, ids, pad_id)
        states = self.model.base_model(**inputs | {"use_cache": False}).last_hidden_state.flatten(0, 1)
        if pooling == "mean":
            starts = indices([np.cumsum([0, *map(len, ids[:-1])])])
            means = nn.functional.embedding_bag(indices(places), states.float(), starts, mode="mean")
            return self.model.score(means.to(states.dtype))
        ends = (next((i for i in reversed(range(len(own))) if own[i] != skipped_id), 0) for own in ids)
        lasts = indices([[own[end] for own, end in zip(places, ends, strict=True)]])
        return self.model.score(states.index_select(0, lasts))

    @property
    def _has_segments(self) -> bool:
        return self.encoder.template.kind == "pair" and getattr(self.model.config, "type_vocab_size", 0) > 1


def untrained_reward_model(role: Role, seed: int, dtype: torch.dtype | None = torch.float32) -> RewardModel:
    """The role's model under a head with one output: its own if it has such a head, else a new one."""
    model = load_model(role, _classifier_class(role), dtype, seed, num_labels=1, ignore_mismatched_sizes=True)
    set_pad_id(model, role)
    reward_model = RewardModel(model, role, (0, None))
    if reward_model.is_causal and not role.is_classifier:
        # Final hidden states can be large, and the usual spread would start with confident, random preferences.
        model.score.weight.data.mul_(0.01)
    return reward_model


def load_reward_model(role: Role, dtype: torch.dtype | None = torch.float32) -> RewardModel:
    check_scorer(role)
    return RewardModel(load_model(role, _classifier_class(role), dtype), role).requires_grad_(False)


def _classifier_class(role: Role) -> Any:
    from transformers import AutoModel, AutoModelForSequenceClassification

    is_auto_model = role.is_classifier and role.has_own_code and formats.own_class(role.config) == "AutoModel"
    return AutoModel if is_auto_model else AutoModelForSequenceClassification
