"""A Python function as proxy or gold."""

import hashlib
import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from overopt import ranks
from overopt.console import progress
from overopt.data.reasoning import reply_of
from overopt.data.records import Prompt
from overopt.data.splits import prompt_key
from overopt.errors import NotFinite, UserError
from overopt.files import Row
from overopt.functions import Function, FunctionSettings
from overopt.models.roles import Role
from overopt.text.examples import chunks
from overopt.text.fitting import Tally
from overopt.timing import timed


@dataclass(frozen=True)
class FunctionRole:
    name: str
    function: Function
    arguments: Row
    references: Mapping[bytes, Sequence[str]] | None = None  # by prompt key, if the function takes them
    hides_reasoning: bool = False

    @classmethod
    def of(cls, name: str, settings: FunctionSettings) -> Self:
        function = Function(f"{name}._target_", settings.target)
        return cls(name, function, settings.arguments, hides_reasoning=settings.reasoning == "hide")

    @property
    def identity(self) -> Row:
        references = sorted((key.hex(), answers) for key, answers in (self.references or {}).items())
        given = json.dumps([self.arguments, references], sort_keys=True)  # hashed, since an argument may be secret
        hidden = {"reasoning": "hide"} if self.hides_reasoning else {}
        return self.function.identity | {"given": hashlib.sha256(given.encode()).hexdigest()} | hidden

    def takes(self, parameter: str) -> bool:
        return parameter in inspect.signature(self.function.load()).parameters

    def with_references(self, references: Mapping[bytes, Sequence[str]]) -> Self:
        return replace(self, references=references)

    def check(self) -> None:
        optional = {name: [] for name in ("messages", "references") if self.takes(name)}  # type: ignore[var-annotated]
        self.function.check_call(f"(prompts, answers) and {self.name}.arguments", [], [], **optional | self.arguments)


ScorerRole = Role | FunctionRole


class FunctionScorer:
    def __init__(self, role: FunctionRole) -> None:
        self._role, self._call, self._takes_messages = role, role.function.load(), role.takes("messages")
        self.tally = Tally()

    def score(self, items: Sequence[tuple[Prompt, str]]) -> list[float]:
        with timed("scoring"):
            scores = ranks.divided(self._score_share, items)
        if not np.isfinite(scores).all():
            raise NotFinite(f"the {self._role.name} scores", f"Have {self._role.function.target} return numbers.")
        return scores

    def _score_share(self, items: Sequence[tuple[Prompt, str]]) -> list[float]:
        scores = []
        with progress(f"scoring with {self._role.name}", len(items) * ranks.count(), "answers") as bar:
            for chunk in chunks(items):
                scores += self._scores([prompt for prompt, _ in chunk], [answer for _, answer in chunk])
                bar.update(len(chunk) * ranks.count())
        return scores

    def _scores(self, prompts: list[Prompt], answers: list[str]) -> list[float]:
        role, optional = self._role, dict[str, Any]()
        answers = list(map(reply_of, answers)) if role.hides_reasoning else answers
        if role.references is not None:
            optional["references"] = [list(role.references.get(prompt_key(prompt), ())) for prompt in prompts]
            if [] in optional["references"]:
                lacking = prompts[optional["references"].index([])][-1].content
                raise UserError(
                    f"{role.function.target} needs reference answers, and none is given for {lacking[:60]!r}.\n"
                    "Name the file that has them with data.eval_path=FILE."
                )
        if self._takes_messages:
            optional["messages"] = [
                [{"role": turn.role, "content": _text(turn.content, turn.context)} for turn in prompt]
                for prompt in prompts
            ]
        asked = [_text(prompt[-1].content, prompt[-1].context) for prompt in prompts]
        with role.function.blamed():
            returned = self._call(asked, answers, **optional | role.arguments)
        try:
            scores = [float(score) for score in returned]
        except (TypeError, ValueError):
            scores = []
        if len(scores) != len(prompts):
            raise UserError(
                f"{role.function.setting}: {role.function.target} must return one number for each of its "
                f"{len(prompts)} answers, but returned {str(returned)[:60]}"
            )
        return scores


def _text(instruction: str, context: str) -> str:
    return f"{instruction}\n{context}" if context else instruction
