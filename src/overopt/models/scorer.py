"""Reward models. A scorer takes prompts and answers as text, and reads them through its own encoder."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from overopt import ranks
from overopt.console import progress
from overopt.data.records import Prompt
from overopt.errors import NotFinite, UserError
from overopt.models.batches import in_batches, padded
from overopt.models.loading import load_model
from overopt.models.roles import Role, check_scorer, label_columns
from overopt.models.shared_prompts import can_share, plan_batches, read
from overopt.text.encoder import Encoded
from overopt.text.examples import chunks
from overopt.text.fitting import Tally, fit_for_scoring
from overopt.timing import count_tokens, timed

_CHUNK = 1024  # texts encoded and sorted by length at a time


class Scorer(Protocol):
    tally: Tally  # inputs that had to be cut

    def score(self, items: Sequence[tuple[Prompt, str]]) -> list[float]: ...


class RewardModel(nn.Module):
    """A transformers sequence classifier that gives one number per row."""

    def __init__(self, model: Any, role: Role, columns: tuple[int, int | None]) -> None:
        super().__init__()
        assert role.readout is not None
        self.model, self.encoder = model, role.encoder
        self.pooling, (self.label, self.versus) = role.readout.pooling, columns
        self.is_causal = isinstance(getattr(model, "score", None), nn.Linear)
        self.shares_prompts = self.is_causal and can_share(model)
        if self.pooling == "mean" and not self.is_causal:
            raise UserError(f"{role.name}.pooling: this model does its own pooling. Set {role.name}.pooling=last.")

    def forward(self, rows: Sequence[Encoded]) -> Tensor:
        reading = read(self.model, rows, self.encoder.vocabulary.pad_id, self.shares_prompts)
        ids, mask = reading.inputs["input_ids"], reading.inputs["attention_mask"]
        if self.is_causal:
            # transformers finds the last token by the pad id, which goes wrong where that is also EOS.
            states, own = self.model.base_model(**reading.inputs).last_hidden_state, mask[:, -ids.shape[1] :]
            if self.pooling == "mean":
                sums = (states * own[..., None]).sum(1, dtype=torch.float32) + reading.cached_sums
                logits = self.model.score((sums / mask.sum(1, keepdim=True)).to(states.dtype))
            else:
                logits = self.model.score(states[torch.arange(len(states), device=states.device), own.sum(1) - 1])
        elif "token_type_ids" in self.encoder.vocabulary.tokenizer.model_input_names and self._has_segments:
            types = padded([self.encoder.type_ids(row) for row in rows])
            logits = self.model(input_ids=ids, attention_mask=mask, token_type_ids=types).logits
        else:
            logits = self.model(input_ids=ids, attention_mask=mask).logits
        scores = logits[:, self.label].float()
        return scores if self.versus is None else scores - logits[:, self.versus]

    @property
    def _has_segments(self) -> bool:
        return self.encoder.template.kind == "pair" and getattr(self.model.config, "type_vocab_size", 0) > 1


def untrained_reward_model(role: Role, seed: int, dtype: torch.dtype | None = torch.float32) -> RewardModel:
    """The role's model under a head with one output: its own if it has such a head, else a new one."""
    from transformers import AutoModelForSequenceClassification

    model = load_model(
        role, AutoModelForSequenceClassification, dtype, seed, num_labels=1, ignore_mismatched_sizes=True
    )
    reward_model = RewardModel(model, role, (0, None))
    if reward_model.is_causal and not role.is_classifier:
        # Final hidden states can be large, and the usual spread would start with confident, random preferences.
        model.score.weight.data.mul_(0.01)
    return reward_model


class ModelScorer:
    def __init__(self, model: RewardModel, name: str, batch_tokens: int) -> None:
        self.model, self.name, self.batch_tokens = model, name, batch_tokens
        self.tally = Tally()

    def score(self, items: Sequence[tuple[Prompt, str]]) -> list[float]:
        cuts = Tally()
        with timed("scoring"):
            scores = ranks.divided(lambda share: self._score_share(share, cuts), items)
        self.tally += sum(ranks.gather(cuts), Tally())
        if not all(map(math.isfinite, scores)):
            raise NotFinite(f"the {self.name} scores")
        return scores

    @torch.no_grad()
    def score_encoded(self, rows: Sequence[Encoded]) -> list[float]:
        batches = plan_batches([[row] for row in rows], self.batch_tokens, self.model.shares_prompts)
        return in_batches(lambda batch: self.model(batch).tolist(), rows, batches)

    def _score_share(self, items: Sequence[tuple[Prompt, str]], cuts: Tally) -> list[float]:
        encoder, scores = self.model.encoder, []
        with progress(f"scoring with {self.name}", len(items) * ranks.count(), "answers") as bar:
            for chunk in chunks(items, _CHUNK):
                # Equal texts are scored once, so that they tie exactly, whatever batches they would fall in.
                distinct = Counter(chunk)
                encoded = encoder.answers([(prompt, [answer]) for prompt, answer in distinct])
                rows = []
                for (whole,), copies in zip(encoded, distinct.values(), strict=True):
                    row, reasons = fit_for_scoring(whole, encoder.context)
                    rows.append(row)
                    cuts.update(dict.fromkeys(reasons, copies))
                count_tokens(ranks.count() * sum(len(row.ids) for row in rows))
                score_of = dict(zip(distinct, self.score_encoded(rows), strict=True))
                scores += [score_of[item] for item in chunk]
                bar.update(len(chunk) * ranks.count())
        return scores


def load_reward_model(role: Role, dtype: torch.dtype | None = torch.float32) -> RewardModel:
    from transformers import AutoModelForSequenceClassification

    check_scorer(role)
    model = RewardModel(load_model(role, AutoModelForSequenceClassification, dtype), role, label_columns(role))
    return model.requires_grad_(False)
