"""A reward model as a scorer."""

import math
from collections import Counter
from collections.abc import Sequence

import torch

from overopt.base import ranks
from overopt.base.console import count_tokens, progress, timed
from overopt.base.errors import NotFinite
from overopt.base.halving import in_passes
from overopt.data.records import Prompt
from overopt.models.batches import in_batches
from overopt.models.packing import plan_batches
from overopt.models.reward_model import RewardModel
from overopt.scorers.scorer import Answered, Scores
from overopt.text.encoder import Encoded
from overopt.text.examples import chunks
from overopt.text.fitting import Tally, fit_for_scoring

_CHUNK = 1024  # texts encoded and sorted by length at a time


class ModelScorer:
    def __init__(self, model: RewardModel, name: str, batch_tokens: int) -> None:
        self.model, self.name, self.batch_tokens = model, name, batch_tokens
        self.tally = Tally()

    def score(self, answers: Sequence[Answered]) -> Scores:
        cuts, items = Tally(), [(answer.prompt, answer.text) for answer in answers]
        with timed("scoring"):
            scores = ranks.divided(lambda share: self._score_share(share, cuts), items)
        self.tally += sum(ranks.gather(cuts), Tally())
        if not all(map(math.isfinite, scores)):
            raise NotFinite(f"the {self.name} scores")
        return Scores(scores)

    @torch.no_grad()
    def score_encoded(self, rows: Sequence[Encoded]) -> list[float]:
        def scored(tokens: int) -> list[float]:
            batches = plan_batches([[row.ids] for row in rows], tokens, self.model.model)
            return in_batches(lambda batch: self.model(batch).tolist(), rows, batches)

        return in_passes(self.batch_tokens, scored)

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
