"""Answers from an OpenAI-compatible server. They are asked for, retried and kept as a judge's replies are."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

from overopt.base import seeds
from overopt.base.console import timed
from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.data.reasoning import OPEN, with_reasoning
from overopt.data.records import Prompt
from overopt.data.splits import prompt_key
from overopt.functions import secrets
from overopt.scorers.background import Data, text_of
from overopt.scorers.calls import CalledRole, CalledScorer, Ledger, Outcome
from overopt.scorers.endpoint import Endpoint, Failed, address
from overopt.scorers.scorer import Answered, Written
from overopt.scorers.settings import ServedSampling
from overopt.text.examples import Query
from overopt.text.fitting import Tally
from overopt.training.settings import Trainer

_SEEDS = 2**31  # some servers take no larger one
_BROKEN_OFF = ("abort", "error")  # such a reply holds a part of an answer, with the status 200


class ServersPrompter:
    """In place of a `Prompter`. The server has the tokenizer, so nothing is counted or cut here."""

    cut = frozenset[str]()

    def queries(self, prompts: Sequence[Prompt], tally: Tally) -> list[Query]:
        return [Query(prompt, []) for prompt in prompts]

    def twins(self, held_out: Iterable[Query], prompts: Iterable[Prompt]) -> set[Prompt]:
        return set()


@dataclass(frozen=True, kw_only=True)
class ServedPolicy(CalledRole):
    settings: ServedSampling
    name: str = "sampling"

    def prepared(self, data: Data) -> Self:
        return self

    def scorer(self, ledger: Ledger, trainer: Trainer) -> "ServedSampler":
        return ServedSampler(self, ledger)

    @property
    def options(self) -> Row:
        """top_p is always sent, since many servers have another default than 1."""
        own = self.settings
        options = {"model": own.served_model, "max_tokens": own.max_new_tokens, "temperature": own.temperature}
        stop = list(own.stop_texts) or None
        return options | {"top_p": own.top_p or 1, "top_k": own.top_k, "stop": stop}

    @property
    def source(self) -> Row:
        return {"policy": address(self.settings), "options": self.options}


class ServedSampler(CalledScorer):
    """A request is for one answer, with a seed of its own. So a larger pool repeats none, and no server limits `n`."""

    owns_its_client = True

    def __init__(self, role: ServedPolicy, ledger: Ledger) -> None:
        super().__init__(role, ledger)
        self._endpoint: Endpoint = Endpoint(role.name, role.settings, self.spent)
        self._options: Row = role.options | secrets.revealed(role.settings.arguments)
        self.concurrency, self.activity = self._endpoint.concurrency, "sampling"

    def draw(self, asked: Sequence[tuple[Query, int]], seed: int) -> Iterator[list[tuple[str, int | None, bool]]]:
        """For each prompt, so many answers: the text, its tokens if the server counts them, and whether it ended."""
        # Calls are made by `score`, which takes answers. So each request poses as one, with its seed as the text.
        blanks = [
            Written(query.prompt, str((seeds.derive(seed, prompt_key(query.prompt).hex()) + number) % _SEEDS))
            for query, count in asked
            for number in range(count)
        ]
        with timed("sampling"):
            parts = self.score(blanks).parts
        answers = zip(*(parts[f"sampling/{name}"] for name in ("text", "tokens", "finished")), strict=True)
        return (list(islice(answers, count)) for _, count in asked)

    def calls(self, answer: Answered) -> list[Any]:
        messages = [{"role": turn.role, "content": text_of(turn)} for turn in answer.prompt]
        return [{"messages": messages, "seed": int(answer.text)}]

    async def ask(self, calls: list[Any]) -> list[Outcome]:
        body = {name: value for name, value in (calls[0] | self._options).items() if value is not None}
        try:
            reply = await self._endpoint.post(self._endpoint.chat_url, body)
            return [Outcome(0, self._answer(reply))]
        except Failed as failure:
            return [failure.outcome]
        except (LookupError, TypeError, AttributeError):
            return [self._endpoint.unreadable(reply)]

    def _answer(self, reply: Row) -> Row:
        choice, tokens = self._endpoint.choice(reply), (reply.get("usage") or {}).get("completion_tokens")
        if choice.get("finish_reason") in _BROKEN_OFF:
            raise Failed(f"the server broke it off, with finish_reason={choice['finish_reason']}")
        message, is_finished = choice["message"], choice.get("finish_reason") != "length"
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        text = message.get("content") or ""
        if not isinstance(text, str):
            raise TypeError
        text = f"{OPEN}\n{reasoning}" if reasoning and not (text or is_finished) else with_reasoning(reasoning, text)
        return {"text": text, "tokens": tokens, "finished": is_finished}

    def _refusal(self, answer: Answered, outcome: Outcome) -> UserError:
        return UserError(
            f"sampling.url: no answer to {answer.prompt[-1].content[:60]!r}: {outcome.problem}.\n"
            "The answers so far are kept, so the same command goes on from here. If the server refuses a field, "
            "leave it out with +sampling.arguments.FIELD=null."
        )
