"""A judge whose weights are loaded here. It replies as a server would at temperature 0."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from overopt.data.records import question
from overopt.generation.generator import Answer, Generator, Request
from overopt.models.policy import per_token
from overopt.scorers.calls import Ledger, Outcome
from overopt.scorers.judge import Judge, JudgeRole
from overopt.scorers.judge.replies import ALTERNATIVES, Reply, Token, expectation, score_tokens
from overopt.training.loader import Loader
from overopt.training.settings import Trainer

_BATCH = 32
_TOKENS = 2048  # at most, in a pass whose distributions are in memory whole


class LocalJudge(Judge):
    def __init__(self, role: JudgeRole, ledger: Ledger, trainer: Trainer) -> None:
        assert role.model is not None
        super().__init__(role, ledger, {"precision": trainer.precision})
        self.batch_size = role.settings.answers_per_call or _BATCH
        self._tokens = min(trainer.micro_batch_tokens, _TOKENS)
        self._encoder, self._policy = role.model.encoder, Loader(trainer).whole_policy(role.model, 1.0)
        self._generator = Generator(self._encoder, role.settings.reply_tokens, self.batch_size, top_k=1)

    def ask(self, calls: list[Any]) -> list[Outcome]:
        prompts = [encoded.ids for encoded in self._encoder.prompts([question(text) for text in calls])]
        room = self._encoder.context - self._generator.max_new_tokens
        fitting = {index: ids for index, ids in enumerate(prompts) if len(ids) <= room}
        found = self._at_once(fitting)
        rest = [index for index in fitting if index not in found]
        drawn = [own[0] for own in self._generator.sample(self._policy, [Request(prompts[i], 1, 0) for i in rest])]
        for index, answer, tokens in zip(rest, drawn, self._likeliest(drawn), strict=True):
            found[index] = self.outcome(Reply(answer.text, tokens, not answer.finished))
        self.spent["prompt_tokens"] += sum(map(len, fitting.values()))
        self.spent["completion_tokens"] += len(fitting) - len(rest) + sum(answer.length for answer in drawn)
        # A cut would hide a part of the answer or of the rubric.
        too_long = Outcome(None, problem=f"the judge's prompt is longer than the {room:,} tokens that it can read")
        return [found.get(index, too_long) for index in range(len(prompts))]

    def _at_once(self, prompts: dict[int, list[int]]) -> dict[int, Outcome]:
        """Where a reply would most likely begin with its score, one pass over the prompt is enough."""
        values = score_tokens(self.role.rubric.scale)
        if self.role.rubric.explain or not values:
            return {}
        openings = [Answer(ids, [0], np.zeros(1), "", False) for ids in prompts.values()]
        expected = (expectation(tokens[0], values) for tokens in self._likeliest(openings))
        return {
            index: each
            for index, each in zip(prompts, expected, strict=True)
            if each and each.parts["missing_mass"] < 0.5
        }

    def _likeliest(self, answers: list[Answer]) -> list[list[Token]]:
        def top(batch: list[Answer]) -> Tensor:
            distributions = self._policy.distributions(batch)
            logprobs, ids = distributions.topk(min(ALTERNATIVES, distributions.shape[1]))
            return torch.stack([ids.float(), logprobs], dim=-1)

        decode = self._encoder.vocabulary.decode
        return [
            [
                Token(
                    decode([own], answer.prompt_ids), [(decode([int(other)]), float(logprob)) for other, logprob in row]
                )
                for own, row in zip(answer.answer_ids, rows, strict=True)
            ]
            for answer, rows in zip(answers, per_token(top, answers, self._tokens, self._policy), strict=True)
        ]
