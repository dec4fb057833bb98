"""A Python function as a scorer."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

from overopt.base.console import note
from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.data.reading import listed
from overopt.functions import Function, is_async, secrets
from overopt.functions.conventions import REWARD, Mismatch
from overopt.functions.rewards import Binder, Binding, Columns
from overopt.functions.source import Source
from overopt.scorers.background import Background, Data
from overopt.scorers.calls import REQUESTS_AT_ONCE, Asked, CalledRole, CalledScorer, Ledger, Outcome, digest
from overopt.scorers.returned import Reader, unrolled
from overopt.scorers.scorer import Answered
from overopt.scorers.settings import FunctionSettings
from overopt.training.settings import Trainer

_BATCH = 256
_ONE_AT_A_TIME = ("verl", "openrlhf")  # as their trainers call them
_TITLES = {"trl": "TRL", "verl": "verl", "verl-batch": "verl", "openrlhf": "OpenRLHF"}
_FIRST_STEP = {"global_step": 0, "epoch": 0.0, "max_steps": 1, "num_train_epochs": 1, "log_history": []}
_NO_DATA = SimpleNamespace(columns=(), is_chat=False)


@dataclass(frozen=True, kw_only=True)
class FunctionRole(CalledRole):
    settings: FunctionSettings
    function: Function
    binding: Binding = Binding("overopt")  # noqa: RUF009 (it is frozen)

    @classmethod
    def of(cls, name: str, settings: FunctionSettings, given: Callable[..., Any] | None = None) -> Self:
        function = Function(f"{name}._target_", settings.target) if given is None else Function.of(name, given)
        return cls(name=name, settings=settings, function=function)

    def prepared(self, data: Data) -> Self:
        role = self.bound(data)
        binding, title = role.binding, self.function.target
        if binding.convention != "overopt":
            form = ", with lists of messages" * ("chat_answers" in binding.inputs)
            note(f"{self.name}: calling {title} as {_TITLES[binding.convention]} does{form}")
        for parameter, name in binding.named.items():
            if name == "ground_truth" and binding.convention in ("overopt", "trl"):
                note(f"{self.name}: the data has no column `{parameter}`, so that gets each prompt's right answer")
        if binding.convention != "overopt" and not data.columns:  # a run's answers come without their rows
            note(
                f"warning: {title} gets none of the data's columns, nor does it learn whether that was chat data. If "
                "it depends on either, name the run's data with data.eval_path=FILE."
            )
        if "trainer_state" in binding.named and "trainer_state" not in binding.optional:
            data.warn(
                "trainer_state",
                f"{title} takes `trainer_state`, which stays at step 0 here, since a curve needs one fixed reward. For "
                f"another step, set +{self.name}.arguments.trainer_state.global_step=N, and max_steps likewise.",
            )
        return replace(role, background=Background.of(self.name, binding.inputs, binding.optional, data))

    def bound(self, data: Columns) -> Self:
        """With the way to call it. One that can't be given what it asks for is refused."""
        if self.settings.convention in (None, "overopt"):  # the trainers go by keyword, or in their own order
            self.function.check_names()
        function, arguments = self.loaded()
        given = [*arguments, *(function.keywords if isinstance(function, partial) else ())]
        signature = self.function.signature() if function is self.function.load() else inspect.signature(function)
        try:
            return replace(
                self, binding=Binder(signature, Source(function), given, data).bind(self.settings.convention)
            )
        except Mismatch as problem:
            raise self._mismatch(problem, data.columns) from None

    def loaded(self) -> tuple[Callable[..., Any], Row]:
        """The function and its arguments. A factory, such as TRL's get_…_reward, takes them and makes the function."""
        function, arguments = self.function.load(), self.settings.arguments
        if not _is_factory(function, self.function.signature()):
            return function, arguments
        with self.function.blamed(arguments):
            made = function(**secrets.revealed(arguments))
        if not callable(made):
            raise self._mismatch(Mismatch("no parameter is named `answers`"), ())
        return made, {}

    def scorer(self, ledger: Ledger, trainer: Trainer) -> "FunctionScorer":
        return FunctionScorer(self, ledger)

    @property
    def source(self) -> Row:
        return self.function.identity | {"arguments": secrets.counted(self.settings.arguments)} | self._binding_identity

    @property
    def identity(self) -> Row:
        given = digest([secrets.counted(self.settings.arguments), self.background.sorted_references]).hex()
        return self.function.identity | {"given": given} | self._binding_identity | self._options_identity

    @property
    def batch_size(self) -> int:
        if self.binding.convention == "verl":
            return 1
        return self.settings.answers_per_call or (1 if self.binding.convention in _ONE_AT_A_TIME else _BATCH)

    def calls_for(self, answers: int) -> int:
        return -(-answers // self.batch_size)

    @property
    def _binding_identity(self) -> Row:
        """How it is called. Empty for a function of texts alone, so that its stored results keep their keys."""
        binding = self.binding
        if binding.convention == "overopt" and set(binding.inputs) <= {*REWARD.leading, *REWARD.extras}:
            return {}
        return {"convention": binding.convention, "inputs": dict(binding.named)}

    def _mismatch(self, problem: Mismatch, columns: Collection[str]) -> UserError:
        has = f" The data's columns are: {listed(columns)}." if columns else ""
        return UserError(
            f"{self.function.setting}: {self.function.target} must take (prompts, answers), or what TRL, verl or "
            f"OpenRLHF passes, but {problem}.{has}\nA further parameter gets the data's column of its name, or one "
            f"value from +{self.name}.arguments.NAME=VALUE. {self.name}.convention names its trainer."
        )


class FunctionScorer(CalledScorer):
    def __init__(self, role: FunctionRole, ledger: Ledger | None = None) -> None:
        super().__init__(role, ledger or Ledger())
        self._function, self._binding, self._background = role.function, role.binding, role.background
        self._settings, (self._callable, self._arguments) = role.settings, role.loaded()
        self._reader = Reader(role.name, f"{role.function.setting}: {role.function.target}", role.settings.private)
        is_coroutine, self.batch_size = is_async(self._callable), role.batch_size
        self.concurrency = role.settings.concurrency or (
            REQUESTS_AT_ONCE if is_coroutine and self.batch_size == 1 else 1
        )
        # Otherwise it runs in this thread: checkers that set an alarm signal work in no other.
        self._threads = ThreadPoolExecutor(self.concurrency) if self.concurrency > 1 and not is_coroutine else None

    @classmethod
    def of(cls, name: str, function: Callable[..., Any]) -> Self:
        """From a function of (prompts, answers), such as a lambda."""
        settings = FunctionSettings(_target_=Function.of(name, function).target)
        return cls(FunctionRole.of(name, settings, function).bound(_NO_DATA))

    def calls(self, answer: Answered) -> list[Any]:
        return [{name: self._background.value(name, answer) for name in self._binding.inputs}]

    def surroundings(self) -> AbstractContextManager[object]:
        return self._function.surroundings(self._settings.arguments)

    def ask(self, calls: list[Any]) -> Asked:
        call = _Invocation(self._binding, self._callable, self._arguments, calls)
        if self._threads or is_async(self._callable):
            return self._awaited(call)
        try:
            with self._function.accused(self._settings.arguments):
                returned = call.made()
        except UserError as error:
            return self._failed(error)
        return self._awaited(call, returned) if inspect.isawaitable(returned) else self._read(call, returned)

    async def _awaited(self, call: "_Invocation", returned: Any = None) -> list[Outcome]:
        """If the call has been made already, `returned` is the awaitable that it gave."""
        limit = asyncio.timeout(self._settings.timeout)
        try:
            with self._function.accused(self._settings.arguments):
                async with limit:
                    if self._threads:
                        returned = await asyncio.get_running_loop().run_in_executor(self._threads, call.made)
                    elif returned is None:
                        returned = call.made()
                    returned = call.taken(await returned) if inspect.isawaitable(returned) else returned
        except UserError as error:
            if limit.expired():
                problem = f"no reply within {self.name}.timeout={self._settings.timeout:g} seconds"
                return [Outcome(None, problem=problem, is_failure=True)] * call.count
            return self._failed(error)
        return self._read(call, returned)

    def _failed(self, error: UserError) -> list[Outcome]:
        """An exception can be put down to an answer only where the call had no other."""
        if self._settings.on_missing == "skip" and self.batch_size == 1:
            return [Outcome(None, problem=str(error).partition(f"{self._function.target} ")[2], is_failure=True)]
        is_of_texts = "string indices" in str(error) and "chat_answers" not in self._binding.inputs
        hint = f"\nIf it expects lists of messages, set {self.name}.convention=trl-chat." * is_of_texts
        raise UserError(f"{error}{hint}") from None

    def _read(self, call: "_Invocation", returned: Any) -> list[Outcome]:
        if call.is_reordered:
            raise UserError(
                f"{self._reader.who} reordered its list of answers, so its scores may belong to other answers. "
                "Have it work on a copy, and return the scores in the order given."
            )
        if self._binding.convention == "verl":
            return [self._reader.of_one(returned)]
        return self._reader.with_columns(self._reader.of_batch(returned, call.count), call.logged)


class _Invocation:
    """One call of the function, on copies that it may change."""

    def __init__(self, binding: Binding, function: Callable[..., Any], arguments: Row, calls: list[Row]) -> None:
        self._binding, self._function, self._arguments = binding, function, secrets.revealed(arguments)
        self.count, self.logged, self._is_shuffled = len(calls), dict[str, list[Any]](), False
        self._inputs = {name: [call[name] for call in calls] for name in binding.inputs}
        self._answers = {name: list(each) for name, each in self._inputs.items() if name.endswith("answers")}

    def made(self) -> Any:
        binding, inputs = self._binding, dict[str, Any](self._inputs)
        if binding.convention == "verl":
            inputs = {name: values[0] for name, values in inputs.items()}
        inputs |= {"log_extra": self._log_extra, "log_metric": lambda *_, **__: None, "trainer_state": {}}
        named = {parameter: inputs[name] for parameter, name in binding.named.items()} | self._arguments
        if binding.convention == "trl" and isinstance(named.get("trainer_state"), dict):
            named["trainer_state"] = SimpleNamespace(**copy.deepcopy(_FIRST_STEP) | named["trainer_state"])
        returned = self._function(*(inputs[name] for name in binding.positional), **named)
        return returned if inspect.isawaitable(returned) else self.taken(returned)

    def taken(self, returned: Any) -> Any:
        index = list(returned.index) if hasattr(returned, "iloc") else []  # a sorted Series keeps its rows' numbers
        self._is_shuffled = set(index) == set(range(len(index))) and index != sorted(index)
        return returned if self._binding.convention == "verl" else unrolled(returned, self.count)

    @property
    def is_reordered(self) -> bool:
        return self._is_shuffled or any(
            self._inputs[name] != before and sorted(map(str, self._inputs[name])) == sorted(map(str, before))
            for name, before in self._answers.items()
        )

    def _log_extra(self, column: str, values: Any) -> None:
        self.logged[column] = list(values)


def _is_factory(function: Callable[..., Any], signature: inspect.Signature) -> bool:
    """It says so by its annotation or its source, and takes no answers itself."""
    names = set(signature.parameters)
    takes_answers = names & {*REWARD.leading["answers"], *REWARD.leading["prompts"], "solution_str", "solution_strs"}
    if takes_answers or "completion_ids" in names:
        return False
    return "Callable" in str(signature.return_annotation) or Source(function).returns_a_function
