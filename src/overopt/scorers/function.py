"""A Python function as proxy or gold."""

import hashlib
import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Self

import numpy as np

from overopt.base import ranks
from overopt.base.console import progress, timed
from overopt.base.errors import NotFinite, UserError
from overopt.base.files import Row
from overopt.data.limits import LARGEST_SCORE
from overopt.data.reasoning import reply_of
from overopt.data.records import Prompt
from overopt.data.splits import prompt_key
from overopt.functions import Function, FunctionSettings, secrets
from overopt.models.roles import Role
from overopt.scorers.scorer import Answered, Scores
from overopt.text.examples import chunks
from overopt.text.fitting import Tally


@dataclass(frozen=True)
class FunctionRole:
    name: str
    function: Function
    arguments: Row = field(repr=False)
    references: Mapping[bytes, Sequence[str]] | None = None  # by prompt key, if the function takes them
    hides_reasoning: bool = False

    @classmethod
    def of(cls, name: str, settings: FunctionSettings, given: Callable[..., Any] | None = None) -> Self:
        function = Function(f"{name}._target_", settings.target) if given is None else Function.of(name, given)
        return cls(name, function, settings.arguments, hides_reasoning=settings.reasoning == "hide")

    @property
    def identity(self) -> Row:
        references = sorted((key.hex(), answers) for key, answers in (self.references or {}).items())
        given = json.dumps([secrets.counted(self.arguments), references], sort_keys=True)
        hidden = {"reasoning": "hide"} if self.hides_reasoning else {}
        return self.function.identity | {"given": hashlib.sha256(given.encode()).hexdigest()} | hidden

    def takes(self, parameter: str) -> bool:
        return self.function.bind(self.arguments).passes(parameter)

    def with_references(self, references: Mapping[bytes, Sequence[str]]) -> Self:
        return replace(self, references=references)

    def check(self) -> None:
        self.function.bind(self.arguments)


ScorerRole = Role | FunctionRole


class FunctionScorer:
    def __init__(self, role: FunctionRole) -> None:
        self._role, self._call = role, role.function.caller(role.arguments)
        self._takes_messages, self._takes_references = role.takes("messages"), role.takes("references")
        self.name, self.tally = role.name, Tally()

    @classmethod
    def of(cls, name: str, function: Callable[..., Any]) -> Self:
        """From a function of (prompts, answers), such as a lambda."""
        return cls(FunctionRole(name, Function.of(name, function), {}))

    def score(self, answers: Sequence[Answered]) -> Scores:
        with timed("scoring"):
            scores = ranks.divided(self._score_share, answers)
        if not np.isfinite(scores).all():
            raise NotFinite(f"the {self._role.name} scores", f"Have {self._role.function.target} return numbers.")
        return Scores(scores)

    def _score_share(self, items: Sequence[Answered]) -> list[float]:
        scores = []
        with progress(f"scoring with {self._role.name}", len(items) * ranks.count(), "answers") as bar:
            for chunk in chunks(items):
                scores += self._scores([answer.prompt for answer in chunk], [answer.text for answer in chunk])
                bar.update(len(chunk) * ranks.count())
        return scores

    def _scores(self, prompts: list[Prompt], answers: list[str]) -> list[float]:
        role, optional = self._role, dict[str, Any]()
        answers = list(map(reply_of, answers)) if role.hides_reasoning else answers
        if role.references is None and self._takes_references:
            raise UserError(f"{role.function.target} takes `references`, and these prompts came without any.")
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
        handed = list(answers)
        with role.function.blamed(role.arguments):
            returned = self._call(prompts=asked, answers=handed, **optional)
            is_shuffled = _is_shuffled(returned)
            if _is_ordered(returned):  # a generator does its work here, and may never end
                returned = list(islice(returned, len(answers) + 1))
        if is_shuffled or (handed != answers and sorted(map(str, handed)) == sorted(answers)):
            raise UserError(
                f"{role.function.setting}: {role.function.target} reordered its list of answers, so its scores may "
                "belong to other answers. Have it work on a copy, and return the scores in the order given."
            )
        return self._numbers(returned, len(answers))

    def _numbers(self, returned: Any, count: int) -> list[float]:
        if inspect.iscoroutine(returned):
            returned.close()
            problem = "a coroutine. Wait for it with asyncio.run"
        elif not isinstance(returned, list):
            problem = f"{self._quoted(returned)}. Return a list, in the order of the answers"
        elif len(returned) != count:
            problem = f"{len(returned) if len(returned) < count else 'more'}: {self._quoted(returned)}"
        elif faults := [(score, fault) for score in returned if (fault := _fault(score))]:
            problem = f"{self._quoted(faults[0][0])} for one. {faults[0][1]}"
        else:
            return list(map(float, returned))
        function = self._role.function
        raise UserError(
            f"{function.setting}: {function.target} must return one number for each of its {count} answers, "
            f"but returned {problem}."
        )

    def _quoted(self, value: Any) -> str:
        try:
            text = secrets.scrubbed(repr(value), self._role.arguments)
        except ValueError:  # Python refuses to write an integer of thousands of digits
            return "a huge number"
        return text if len(text) <= 60 else f"{text[:60]}…"


def _is_ordered(returned: Any) -> bool:
    """Others can be iterated too, and would give their keys, letters or column names as scores."""
    is_other = isinstance(returned, Mapping | Set | str | bytes | bytearray) or hasattr(returned, "keys")
    is_series = getattr(returned, "ndim", None) == 1
    return isinstance(returned, Iterable) and (is_series or not is_other) and getattr(returned, "ndim", 1) > 0


def _is_shuffled(returned: Any) -> bool:
    """A pandas Series that was sorted still has its rows' first numbers."""
    index = list(returned.index) if hasattr(returned, "iloc") else []
    return set(index) == set(range(len(index))) and index != sorted(index)


def _fault(score: Any) -> str | None:
    """NaN and infinity pass: they are reported with the step at which they came."""
    try:
        size = None if isinstance(score, np.complexfloating) else abs(float(score))
    except OverflowError:
        size = 2 * LARGEST_SCORE
    except (TypeError, ValueError, RuntimeError):
        size = None
    if size is None:
        return "Give every answer a plain number"
    return f"Keep scores within ±{LARGEST_SCORE:g}" if LARGEST_SCORE < size < np.inf else None


def _text(instruction: str, context: str) -> str:
    return f"{instruction}\n{context}" if context else instruction
