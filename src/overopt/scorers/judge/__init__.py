"""A language model as a judge: one that is loaded here, or one behind an OpenAI-compatible endpoint."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.data.reasoning import reply_of
from overopt.data.splits import prompt_key
from overopt.functions import secrets
from overopt.models.roles import Role
from overopt.scorers.background import Background, Data
from overopt.scorers.calls import Asked, CalledRole, CalledScorer, Ledger, Outcome, digest
from overopt.scorers.endpoint import Endpoint, Failed, address, check_client
from overopt.scorers.judge.replies import ALTERNATIVES, Reply, Token, outcome_of, score_tokens
from overopt.scorers.judge.rubric import Rubric
from overopt.scorers.scorer import Answered
from overopt.scorers.settings import EndpointSettings, Judging
from overopt.training.settings import Trainer

_VERSION = 1  # raise it with any change to how a reply becomes a score


@dataclass(frozen=True, kw_only=True)
class JudgeRole(CalledRole):
    settings: Judging
    rubric: Rubric
    model: Role | None  # None behind an endpoint
    baselines: Mapping[bytes, str] = field(default_factory=dict)  # pairwise: an answer of the initial policy, by prompt

    def prepared(self, data: Data) -> Self:
        if self.model is None:
            check_client(self.name)
        elif self.model.is_classifier:
            raise UserError(
                f"{self.model.model.setting}: {self.model.model.path} is a classifier, and a judge is a language "
                f"model. Name one, or use this as a reward model, without {self.name}=judge."
            )
        return replace(self, background=Background(data.references if self.rubric.takes_references else None))

    def scorer(self, ledger: Ledger, trainer: Trainer) -> "Judge":
        if self.model is None:
            return RemoteJudge(self, ledger)
        from overopt.scorers.judge.local import LocalJudge

        return LocalJudge(self, ledger, trainer)

    @property
    def is_pairwise(self) -> bool:
        return self.rubric.scale is None

    @property
    def source(self) -> Row:
        where = address(self.settings) if isinstance(self.settings, EndpointSettings) else None
        how = {"version": _VERSION, "scale": self.rubric.scale, "max_tokens": self.settings.reply_tokens}
        return {"judge": self.model.identity if self.model else where} | how

    @property
    def identity(self) -> Row:
        baselines = sorted((key.hex(), answer) for key, answer in self.baselines.items())
        return super().identity | {"rubric": digest([asdict(self.rubric), baselines]).hex()}

    def calls_for(self, answers: int) -> int:
        return answers * (1 + self.is_pairwise)

    def prompts(self, answer: Answered) -> list[str]:
        """Exactly what the judge is asked: once, or with the answer as A and then as B."""
        references = self.background.value("references", answer) if self.rubric.takes_references else ()
        if not self.is_pairwise:
            return [self.rubric.prompt(answer.prompt, [answer.text], references)]
        other = self.baselines[prompt_key(answer.prompt)]
        other = reply_of(other) if self.settings.reasoning == "hide" else other
        return [
            self.rubric.prompt(answer.prompt, two, references) for two in ([answer.text, other], [other, answer.text])
        ]


class Judge(CalledScorer):
    def __init__(self, role: JudgeRole, ledger: Ledger, conditions: Row | None = None) -> None:
        super().__init__(role, ledger, conditions)
        self.role = role

    def calls(self, answer: Answered) -> list[Any]:
        return self.role.prompts(answer)

    def combined(self, outcomes: list[Outcome]) -> Outcome:
        """The chance that the answer wins, over both orders."""
        first, second = outcomes[0], outcomes[-1]
        if len(outcomes) == 1 or first.score is None or second.score is None:
            return first if first.score is None else second
        shared = {name: (value + second.parts[name]) / 2 for name, value in first.parts.items() if name in second.parts}
        disagree = (first.score - 0.5) * (second.score - 0.5) > 0  # it chose the same letter both times
        return Outcome((first.score + 1 - second.score) / 2, shared | {"orders_disagree": float(disagree)})

    def outcome(self, reply: Reply) -> Outcome:
        return outcome_of(reply, self.role.rubric.scale, self.name)


class RemoteJudge(Judge):
    owns_its_client = True

    def __init__(self, role: JudgeRole, ledger: Ledger) -> None:
        super().__init__(role, ledger)
        settings = role.settings
        assert isinstance(settings, EndpointSettings)
        self._endpoint: Endpoint = Endpoint(role.name, settings, self.spent)
        self.concurrency = self._endpoint.concurrency
        options: Row = {"model": settings.served_model, "temperature": 0, "max_tokens": settings.reply_tokens}
        options |= {"logprobs": True, "top_logprobs": ALTERNATIVES} if score_tokens(role.rubric.scale) else {}
        options |= secrets.revealed(settings.arguments)
        self._options: Row = {name: value for name, value in options.items() if value is not None}

    def ask(self, calls: list[Any]) -> Asked:
        return self._judged(*calls)

    async def _judged(self, prompt: str) -> list[Outcome]:
        while True:
            options = self._options
            try:
                reply = await self._endpoint.post(
                    self._endpoint.chat_url, options | {"messages": [{"role": "user", "content": prompt}]}
                )
                break
            except Failed as failure:
                if failure.status not in (400, 422) or (fewer := _without_refused(options, str(failure))) == options:
                    return [failure.outcome]
                self._options = fewer
        try:
            outcome = self.outcome(_reply(self._endpoint.choice(reply)))
        except (LookupError, TypeError, AttributeError):
            return [self._endpoint.unreadable(reply)]
        return [outcome._replace(problem=outcome.problem and self._endpoint.scrubbed(outcome.problem))]


def _reply(choice: Row) -> Reply:
    tokens = [
        Token(each["token"], [(other["token"], other["logprob"]) for other in each.get("top_logprobs") or ()])
        for each in (choice.get("logprobs") or {}).get("content") or ()
    ]
    return Reply(choice["message"].get("content") or "", tokens, choice.get("finish_reason") == "length")


def _without_refused(options: Row, complaint: str) -> Row:
    """Reasoning models and some hosts refuse log-probabilities, a temperature, or the older name of the limit."""
    if "max_completion_tokens" in complaint and "max_tokens" in options:
        return {"max_completion_tokens" if name == "max_tokens" else name: value for name, value in options.items()}
    refused = [word for word in ("logprobs", "temperature") if word in complaint.lower()]
    return {name: value for name, value in options.items() if not name.endswith(tuple(refused[:1]))}
