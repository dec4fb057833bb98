"""Where requests run: in the caller's thread, which is fastest, unless an event loop runs there already."""

import asyncio
import signal
import threading
from itertools import count

import pytest
import support
from stand_in import completion, serving

from overopt.data.records import question
from overopt.scorers.endpoint import Endpoint
from overopt.scorers.scorer import Written

ANSWERS = [Written(question("Why?"), text) for text in "abc"]


def scorer_at(server):
    return support.scorer(support.inputs("gold=judge", f"gold.url={server.url}", "gold.served_model=wise").ready_gold)


def test_requests_leave_the_callers_thread_only_in_a_notebook(monkeypatch):
    threads, post = [], Endpoint.post
    monkeypatch.setattr(Endpoint, "post", lambda *given: threads.append(threading.current_thread()) or post(*given))

    async def cell():
        return scorer_at(server).score(ANSWERS)

    with serving(lambda body: completion("2")) as server:
        assert scorer_at(server).score(ANSWERS).values == asyncio.run(cell()).values == [2, 2, 2]
    assert [each is threading.current_thread() for each in threads] == [True] * 3 + [False] * 3


def test_an_interrupt_cancels_the_requests_in_flight(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    caller, released, arrivals = threading.get_ident(), threading.Event(), count(1)

    def respond(body):
        if next(arrivals) == len(ANSWERS):
            signal.pthread_kill(caller, signal.SIGINT)
        released.wait(30)
        return completion("2")

    with serving(respond) as server:
        scorer = scorer_at(server)
        with pytest.raises(KeyboardInterrupt):
            scorer.score(ANSWERS)
        released.set()
        assert scorer.score(ANSWERS).values == [2, 2, 2]
        assert len(server.requests) == 6
