"""A reward server that speaks OpenRLHF's protocol."""

from dataclasses import dataclass, replace
from typing import Any, Self

from overopt.base.files import Row
from overopt.functions import secrets
from overopt.functions.rewards import OPENRLHF
from overopt.scorers.background import Background, Data
from overopt.scorers.calls import CalledRole, CalledScorer, Ledger, Outcome
from overopt.scorers.endpoint import Endpoint, Failed, address, check_client
from overopt.scorers.returned import Reader
from overopt.scorers.scorer import Answered
from overopt.scorers.settings import ServerSettings
from overopt.training.settings import Trainer

_FIELDS = ("query", "prompts", "labels")


@dataclass(frozen=True, kw_only=True)
class ServerRole(CalledRole):
    settings: ServerSettings

    def prepared(self, data: Data) -> Self:
        check_client(self.name)
        return replace(self, background=Background.of(self.name, OPENRLHF, ["label"], data))

    def scorer(self, ledger: Ledger, trainer: Trainer) -> "ServerScorer":
        return ServerScorer(self, ledger)

    @property
    def source(self) -> Row:
        return {"server": address(self.settings)}

    def calls_for(self, answers: int) -> int:
        return -(-answers // (self.settings.answers_per_call or 1))


class ServerScorer(CalledScorer):
    owns_its_client = True

    def __init__(self, role: ServerRole, ledger: Ledger) -> None:
        super().__init__(role, ledger)
        self._background, self._arguments = role.background, secrets.revealed(role.settings.arguments)
        self._endpoint = Endpoint(role.name, role.settings, self.spent)
        self._reader = Reader(role.name, f"{role.name}.url: the server", role.settings.private)
        self.batch_size, self.concurrency = role.settings.answers_per_call or 1, self._endpoint.concurrency

    def calls(self, answer: Answered) -> list[Any]:
        return [[self._background.value(name, answer) for name in OPENRLHF]]

    async def ask(self, calls: list[Any]) -> list[Outcome]:
        body = dict(zip(_FIELDS, map(list, zip(*calls, strict=True)), strict=True)) | self._arguments
        try:
            reply = await self._endpoint.post(self._endpoint.url, body)
        except Failed as failure:
            return [failure.outcome] * len(calls)
        if "rewards" not in reply:
            problem = f"the reply has no `rewards`: {self._endpoint.scrubbed(str(reply))}"
            return [Failed(problem).outcome] * len(calls)
        repeats = ["score"] + ["scores"] * (reply.get("scores") == reply["rewards"])
        return self._reader.of_batch({name: each for name, each in reply.items() if name not in repeats}, len(calls))
