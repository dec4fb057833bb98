"""What functions, judges and servers share: calls that run side by side, and results that are kept as they arrive."""

import asyncio
import hashlib
import json
import os
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple, Protocol, Self

from overopt.base import ranks
from overopt.base.console import progress, timed
from overopt.base.errors import NotFinite, UserError
from overopt.base.files import Row
from overopt.data.reasoning import reply_of
from overopt.data.splits import prompt_key
from overopt.scorers.background import Background, Data
from overopt.scorers.scorer import Answered, Scores, Written, column_of
from overopt.scorers.settings import Calling
from overopt.text.examples import chunks
from overopt.text.fitting import Tally
from overopt.training.settings import Trainer

NAN, NONE = "it is NaN", "it is None"  # problems that a member of a sum may have: they mean "doesn't apply"
REQUESTS_AT_ONCE = 16


class Outcome(NamedTuple):
    score: float | None
    parts: Row = {}  # noqa: RUF012 (never changed)
    problem: str = ""  # why there is no score
    is_failure: bool = False  # no reply came, so there is nothing to keep


Asked = list[Outcome] | Coroutine[Any, Any, list[Outcome]]


class Kept(Protocol):
    """One scorer's results, by the hash of what it read."""

    def get(self, keys: Sequence[bytes]) -> Mapping[bytes, Any]: ...
    def put(self, results: Mapping[bytes, Any], seconds: float) -> None: ...
    def claimed(self, keys: Sequence[bytes]) -> AbstractContextManager[object]: ...


class Ledger:
    """It counts what each scorer spends. The store's own also keeps their results."""

    def __init__(self) -> None:
        self.usage: dict[str, Counter[str]] = defaultdict(Counter)

    def kept(self, identity: Row) -> Kept | None:
        return None


@dataclass(frozen=True, kw_only=True)
class CalledRole(ABC):
    """A scorer as it is planned: all that decides its scores, and nothing that is running."""

    name: str
    settings: Calling
    background: Background = Background()  # noqa: RUF009 (it is frozen)
    may_abstain: bool = False  # as a member of a sum

    @abstractmethod
    def prepared(self, data: Data) -> Self:
        """Checked against the data, and with what it reads of it."""

    @abstractmethod
    def scorer(self, ledger: Ledger, trainer: Trainer) -> "CalledScorer": ...

    @property
    @abstractmethod
    def source(self) -> Row:
        """What decides a call's result, beside what the call is given."""

    @property
    def identity(self) -> Row:
        return self.source | {"references": digest(self.background.sorted_references).hex()} | self._options_identity

    @property
    def reads_tokens(self) -> bool:
        return self.background.policy is not None

    def calls_for(self, answers: int) -> int:
        return answers

    @property
    def _options_identity(self) -> Row:
        """The options that aren't at their defaults, and what it reads beside the answers."""
        settings = self.settings
        chosen = {"reasoning": settings.reasoning == "hide" and "hide", "skips": settings.on_missing == "skip"}
        chosen |= {"repeats_calls": not settings.keep_scores, "may_abstain": self.may_abstain}
        return {name: value for name, value in chosen.items() if value} | self.background.identity


class CalledScorer(ABC):
    """A subclass says what each answer's calls are given, and makes a batch of them."""

    batch_size, concurrency = 1, 1
    owns_its_client = False  # then every call is a coroutine, and no user's code depends on its event loop

    def __init__(self, role: CalledRole, ledger: Ledger, conditions: Row | None = None) -> None:
        """`conditions` are those of this machine that change a result."""
        self.name, self.tally, self.spent = role.name, Tally(), Counter[str]()
        self.activity = f"scoring with {self.name}"  # the label of its progress bar
        self._role, self._usage = role, ledger.usage[role.name]
        self._runner = _InThisThread() if self.owns_its_client and not _is_in_a_loop() else _InTheBackground()
        source = role.source | (conditions or {})
        self._kept = ledger.kept(source) if role.settings.keep_scores and "once" not in source else None

    @abstractmethod
    def calls(self, answer: Answered) -> list[Any]:
        """As plain JSON."""

    @abstractmethod
    def ask(self, calls: list[Any]) -> Asked:
        """One outcome for each. A coroutine runs beside others."""

    def combined(self, outcomes: list[Outcome]) -> Outcome:
        """Of one answer's calls."""
        return outcomes[0]

    def surroundings(self) -> AbstractContextManager[object]:
        return nullcontext()

    def score(self, answers: Sequence[Answered]) -> Scores:
        if self._role.settings.reasoning == "hide":
            answers = list(map(_without_reasoning, answers))
        with timed("scoring"):
            each = [[_Call(answer, given) for given in self.calls(answer)] for answer in answers]
            found = iter(self._outcomes([call for calls in each for call in calls], len(answers)))
        outcomes = [self.combined(list(islice(found, len(calls)))) for calls in each]
        column, missing = column_of(self.name), [self._why_missing(outcome) for outcome in outcomes]
        self.spent["skipped"] += sum(map(bool, missing)) * ranks.is_main()
        self._usage.update(sum(ranks.gather(self.spent), Counter()))
        self.spent.clear()
        names = dict.fromkeys(name for outcome in outcomes for name in outcome.parts)
        parts = {f"{column}/{name}": [outcome.parts.get(name) for outcome in outcomes] for name in names}
        return Scores(
            [outcome.score for outcome in outcomes], parts | ({f"{column}/missing": missing} if any(missing) else {})
        )

    def _why_missing(self, outcome: Outcome) -> str | None:
        """None if it has a score, or comes from a member of a sum that doesn't apply to the answer."""
        abstains = self._role.may_abstain and outcome.problem in (NAN, NONE)
        return None if outcome.score is not None or abstains else outcome.problem

    def _stops(self, outcome: Outcome) -> bool:
        return self._role.settings.on_missing == "stop" and self._why_missing(outcome) is not None

    def _outcomes(self, calls: list["_Call"], answers: int) -> list[Outcome]:
        """Equal calls are made once, unless the scorer has opted out of that."""
        keys = [call.key if self._kept else index.to_bytes(8) for index, call in enumerate(calls)]
        distinct = dict(zip(keys, calls, strict=True))
        found = dict(zip(distinct, ranks.divided(partial(self._share, answers), list(distinct.items())), strict=True))
        return [found[key] for key in keys]

    def _share(self, answers: int, items: Sequence[tuple[bytes, "_Call"]]) -> list[Outcome]:
        """`answers` is what the bar counts up to. The other ranks are about as far as this one."""
        keys, calls = [key for key, _ in items], dict(items)
        with self._known(keys) as done, progress(self.activity, answers, "answers") as bar:
            bar.update(answers * len(done) // len(keys))
            self.spent["reused"] += len(done)
            with self.surroundings():
                for arrived in self._arrivals(chunks([key for key in keys if key not in done], self.batch_size), calls):
                    before = answers * len(done) // len(keys)
                    done |= arrived
                    bar.update(answers * len(done) // len(keys) - before)
        return [done[key] for key in keys]

    @contextmanager
    def _known(self, keys: list[bytes]) -> Iterator[dict[bytes, Outcome]]:
        """A result without a score is asked for again if it would stop the run: its cause may have passed."""
        if self._kept is None:
            yield {}
            return
        with self._kept.claimed(keys):
            stored = {key: Outcome(*result) for key, result in self._kept.get(keys).items()}
            yield {key: outcome for key, outcome in stored.items() if not self._stops(outcome)}

    def _arrivals(
        self, waiting: Iterator[list[bytes]], calls: Mapping[bytes, "_Call"]
    ) -> Iterable[dict[bytes, Outcome]]:
        """No call starts before the results so far are kept. After a failure, those in flight still finish."""
        running: dict[Any, tuple[list[bytes], float]] = {}
        at_once, failure = max(1, self.concurrency // ranks.count()), None
        try:
            while True:
                for batch in () if failure else islice(waiting, at_once - len(running)):
                    started = time.monotonic()
                    running[self._runner.started(self.ask([calls[key].given for key in batch]))] = batch, started
                    self.spent["calls"] += 1
                if not running:
                    break
                arrived, seconds = dict[bytes, Outcome](), 0.0
                for future in self._runner.first_done(running):
                    batch, started = running.pop(future)
                    failure, seconds = failure or future.exception(), max(seconds, time.monotonic() - started)
                    arrived |= {} if future.exception() else dict(zip(batch, future.result(), strict=True))
                if self._kept:
                    self._kept.put({key: each[:3] for key, each in arrived.items() if not each.is_failure}, seconds)
                self.spent["failures"] += sum(self._why_missing(each) is not None for each in arrived.values())
                stopping = (
                    self._refusal(calls[key].answer, each) for key, each in arrived.items() if self._stops(each)
                )
                failure = failure or next(stopping, None)
                yield arrived
        finally:
            self._runner.cancel(running)
        if failure:
            raise failure

    def _refusal(self, answer: Answered, outcome: Outcome) -> UserError:
        title = self._role.settings.title
        way = f"To leave such answers out and count them, set {self.name}.on_missing=skip."
        if outcome.problem == NAN:
            return NotFinite(f"the {self.name} scores", f"Have {title} return numbers. {way}")
        kept = " The scores so far are kept, so the same command doesn't pay for them again." * bool(self._kept)
        return UserError(
            f"{self.name}: {title} gave no score for the answer {answer.text[:60]!r} to "
            f"{answer.prompt[-1].content[:60]!r}: {outcome.problem}.\n{way}{kept}"
        )


class _Call(NamedTuple):
    answer: Answered
    given: Any

    @property
    def key(self) -> bytes:
        """It covers the prompt even if the scorer doesn't read that.

        Otherwise a noisy scorer's one score for a common answer, such as an empty one, would serve for all prompts.
        """
        return digest([prompt_key(self.answer.prompt).hex(), self.given])[:16]


def digest(value: Any) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()


def _without_reasoning(answer: Answered) -> Answered:
    reply = reply_of(answer.text)
    return answer if reply == answer.text else Written(answer.prompt, reply, None, answer.finished)


class _InTheBackground:
    def started(self, asked: Asked) -> Future[list[Outcome]]:
        if not isinstance(asked, list):
            return asyncio.run_coroutine_threadsafe(asked, _loop(os.getpid()))
        future: Future[list[Outcome]] = Future()
        future.set_result(asked)
        return future

    def first_done(self, running: Collection[Any]) -> Iterable[Any]:
        return wait(running, return_when=FIRST_COMPLETED).done

    def cancel(self, running: Collection[Any]) -> None:
        for future in running:
            future.cancel()


class _InThisThread:
    """At hundreds of requests a second, two threads lose much of their time in waiting for the interpreter's lock."""

    def __init__(self) -> None:
        self._loop = _idle_loop(os.getpid(), threading.get_ident())

    def started(self, asked: Asked) -> asyncio.Task[list[Outcome]]:
        assert not isinstance(asked, list)
        return self._loop.create_task(asked)

    def first_done(self, running: Collection[Any]) -> Iterable[Any]:
        return self._loop.run_until_complete(asyncio.wait(running, return_when=FIRST_COMPLETED))[0]

    def cancel(self, running: Collection[Any]) -> None:
        for task in running:
            task.cancel()
        if running:
            self._loop.run_until_complete(asyncio.gather(*running, return_exceptions=True))


def _is_in_a_loop() -> bool:
    """As in a notebook, where a second one can't run."""
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


@cache
def _idle_loop(process: int, thread: int) -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One loop for the life of the process, since users' clients bind themselves to it.

    It has a thread of its own, since a notebook's main thread already runs a loop.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
