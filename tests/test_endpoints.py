"""Judges and reward servers behind an address: what is sent, what may go wrong, and what is never paid for twice."""

import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import support
from stand_in import DROP, between, by_length, completion, serving
from support import document, rows, write_rows

from overopt.base.errors import UserError
from overopt.data.records import question
from overopt.scorers.scorer import Written
from overopt.stages.answers import load_scorer
from overopt.store.kept import StoredLedger

KEY = "sk-proj-4f9Qx7LmN2pR8sT1vW3yZ6aB"
FINE, NOW = completion("4"), {"retry-after-ms": 1}


@pytest.fixture
def server():
    with ExitStack() as running:
        yield lambda respond: running.enter_context(serving(respond))


@pytest.fixture
def judged(tmp_path):
    """Scores texts as one run would, and returns their scores and what that cost."""

    def scored(address, texts, *overrides):
        inputs = support.inputs("gold=judge", f"gold.url={address.url}", "gold.served_model=wise", *overrides)
        ledger = StoredLedger(tmp_path)
        try:
            scorer = load_scorer(inputs.ready_gold, inputs.config.trainer, ledger)
            return scorer.score([Written(question("Why?"), text) for text in texts]), ledger.usage["gold"]
        finally:
            ledger.close()

    return scored


def in_turn(*replies):
    """The last one stays."""
    waiting = list(replies)
    return lambda body: waiting.pop(0) if waiting[1:] else waiting[0]


def test_a_score_is_the_mean_over_the_score_tokens(server, judged):
    address = server(in_turn(completion("4", {"4": 0.4, " 4": 0.1, "2": 0.3, "The": 0.15, "9": 0.05})))
    scores, spent = judged(address, ["because"])
    assert scores.values == [pytest.approx((4 * 0.5 + 2 * 0.3) / 0.8)]
    assert scores.parts == {"gold/parsed": [0], "gold/missing_mass": [pytest.approx(0.2)]}
    assert +spent == {"calls": 1, "prompt_tokens": 50, "completion_tokens": 1}
    (request,) = address.requests
    assert (request.path, request.body["model"], request.body["temperature"]) == ("/v1/chat/completions", "wise", 0)


def test_without_logprobs_the_reply_is_parsed(server, judged):
    scores, _ = judged(server(in_turn(completion("It names 2 causes.\n**Score:** 3/5"))), ["because"])
    assert scores == ([3], {"gold/parsed": [1]})


def test_options_that_a_host_refuses_are_left_out(server, judged):
    def respond(body):
        for name, hint in {"logprobs": "", "max_tokens": "Use max_completion_tokens", "temperature": ""}.items():
            if name in body:
                return 400, {}, {"error": {"message": f"Unsupported parameter: '{name}'. {hint}"}}
        return FINE

    address = server(respond)
    assert judged(address, ["a"])[0].values == [4]
    assert address.requests[-1].body.keys() == {"model", "messages", "max_completion_tokens"}


def test_a_pause_is_as_long_as_the_server_asks(server, judged):
    address = server(in_turn((429, {"retry-after": "0.7"}, {}), FINE))  # the client's own first pause is under 0.5
    scores, spent = judged(address, ["a"])
    assert (scores.values, spent["calls"], spent["retries"], spent["failures"]) == ([4], 1, 1, 0)
    assert address.requests[1].at - address.requests[0].at >= 0.7


def _late(body):
    time.sleep(1)
    return FINE


FAULTS = {
    "answered 429": lambda body: (429, NOW, {}),
    "answered 500": lambda body: (500, NOW, "Internal Server Error"),
    "gold.timeout=0.3 seconds": _late,
    "refused or dropped": lambda body: DROP,
}


@pytest.mark.slow
@pytest.mark.parametrize("problem", FAULTS)
def test_a_passing_fault_is_retried_and_a_lasting_one_is_named(server, judged, problem):
    address = server(lambda body: FINE if len(address.requests) == 2 else FAULTS[problem](body))
    assert judged(address, ["a"], "gold.timeout=0.3")[0].values == [4]
    with pytest.raises(UserError, match=f"(?s)no score for the answer 'b'.*{problem}.*on_missing=skip"):
        judged(address, ["a", "b"], "gold.timeout=0.3", "gold.retries=0")
    assert len(address.requests) == 3


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (completion("I would rather not say."), "states no single score"),
        (completion("7"), "outside gold.scale"),
        ((200, {}, "{not json"), "no JSON object"),
        ((200, {"content-type": "text/html"}, "<html>Sign in</html>"), "no JSON object"),
        ({"choices": []}, "no chat completion"),
        ((400, {}, {"error": "The prompt is too long"}), "too long"),
    ],
)
def test_a_reply_without_a_score_stops_the_run_or_is_skipped(server, judged, reply, problem):
    address = server(lambda body: reply if between("candidate_answer", body) == "odd" else FINE)
    with pytest.raises(UserError, match=problem):
        judged(address, ["fine", "odd"])
    scores, spent = judged(address, ["fine", "odd"], "gold.on_missing=skip")
    assert (scores.values, spent["skipped"]) == ([4, None], 1)
    assert problem in scores.parts["gold/missing"][1]
    assert [between("candidate_answer", each.body) for each in address.requests].count("fine") == 1


def test_a_failure_is_not_kept(server, judged):
    address, skipping = server(in_turn((500, {}, {}), FINE)), ["gold.on_missing=skip", "gold.retries=0"]
    assert [judged(address, ["a"], *skipping)[0].values for _ in range(2)] == [[None], [4]]


def test_skipping_does_not_hide_a_dead_server_or_a_wrong_key(server, judged):
    texts, skipping = list(map(str, range(200))), ["gold.on_missing=skip", "gold.retries=0", "gold.concurrency=2"]
    with pytest.raises(UserError, match="requests in a row have failed"):
        judged(server(in_turn((503, {}, {}))), texts, *skipping)
    with pytest.raises(UserError, match=r"Check gold\.api_key") as error:
        judged(server(in_turn((401, {}, f"Incorrect key: {KEY}"))), texts, *skipping, f"gold.api_key={KEY}")
    assert KEY not in str(error.value)


def test_a_key_goes_only_to_the_address_given_with_it(server, judged, monkeypatch):
    elsewhere = server(by_length)
    ambient = {"API_KEY": "private", "ORG_ID": "private", "PROJECT_ID": "private", "BASE_URL": elsewhere.url}
    for name, value in ambient.items():
        monkeypatch.setenv(f"OPENAI_{name}", value)
    address = server(in_turn(FINE, (307, {"location": f"{elsewhere.url}/chat/completions"}, {})))
    judged(address, ["a"])
    with pytest.raises(UserError, match="redirect"):
        judged(address, ["b"], f"gold.api_key={KEY}")
    assert [each.headers["authorization"] for each in address.requests] == [None, f"Bearer {KEY}"]
    assert "private" not in str(address.requests[0].headers) and not elsewhere.requests


@pytest.mark.parametrize("overrides", [["gold=judge", "gold.served_model=wise"], ["gold=server"], ["proxy=server"]])
def test_there_is_no_default_address(overrides):
    with pytest.raises(UserError, match="url"):
        support.inputs(*overrides)


@pytest.mark.parametrize(
    ("change", "calls"),
    [
        (f"gold.api_key={KEY}", 0),
        ("gold.concurrency=3", 0),
        ("gold.on_missing=skip", 0),
        ("gold.served_model=other", 2),
        ("gold.rubric=honesty", 2),
        ("+gold.arguments.seed=1", 2),
        ("gold.keep_scores=false", 3),
    ],
)
def test_calls_are_repeated_only_if_their_result_may_differ(server, judged, change, calls):
    address, texts = server(by_length), ["a", "abc", "a"]
    assert judged(address, texts)[1]["calls"] == 2
    assert judged(address, texts, change)[0].values == [1, 3, 1]
    assert len(address.requests) == 2 + calls


def test_requests_run_side_by_side_up_to_the_limit(server, judged):
    meeting, places, crowded = threading.Barrier(4, timeout=20), threading.Semaphore(4), []

    def respond(body):
        crowded.append(not places.acquire(blocking=False))
        meeting.wait()
        places.release()
        return by_length(body)

    texts = ["x" * length + end for length in range(4) for end in "abc"]
    assert judged(server(respond), texts, "gold.concurrency=4")[0].values == list(map(len, texts))
    assert crowded == [False] * 12


def test_parallel_jobs_share_their_calls(server, judged):
    address, texts = server(by_length), list(map(str, range(5, 15)))
    judged(address, ["first"])  # so that the settings are composed, which Hydra can't do in two threads
    with ThreadPoolExecutor(3) as jobs:
        found = list(jobs.map(lambda _: judged(address, texts)[0].values, range(3)))
    assert found == [[1] * 5 + [2] * 5] * 3 and len(address.requests) == 11


def _pools(tmp_path, prompts, **fields):
    pools = [{"instruction": f"q{i}", "answers": ["a", "abc"], "proxy_scores": [0, 1]} | fields for i in range(prompts)]
    return ["task=score", f"data.path={write_rows(tmp_path / 'pools.jsonl', pools)}"]


@pytest.mark.slow
def test_a_killed_run_repeats_only_the_calls_in_flight(server, tmp_path):
    def respond(body):
        if len(address.requests) >= 23 and first.poll() is None:
            first.kill()
        return by_length(body)

    address = server(respond)
    settings = [*_pools(tmp_path, 30), "gold=judge", f"gold.url={address.url}", "gold.served_model=wise"]
    settings += ["gold.concurrency=4", "gold.api_key=${oc.env:JUDGE_KEY}", "hydra.run.dir=run", "wandb.mode=disabled"]
    first = subprocess.Popen(
        [sys.executable, "-m", "overopt", *settings], cwd=tmp_path, env=support.environment(JUDGE_KEY=KEY)
    )
    assert first.wait(300) < 0
    done = support.command(tmp_path, *settings, JUDGE_KEY=f"{KEY}2")
    asked = Counter(each.body["messages"][0]["content"] for each in address.requests)
    assert len(asked) == 60 and 1 <= asked.total() - 60 <= 4
    assert [row["gold_scores"] for row in rows(tmp_path / "run/scores.jsonl")] == [[1, 3]] * 30
    summary = document(tmp_path / "run/summary.json")
    usage = summary["usage"]["gold"]
    assert usage["calls"] + usage["reused"] == 60 and usage["prompt_tokens"] == 50 * usage["calls"]
    assert summary["model_labelled"] == ["gold"] and "model-labelled" in done.stdout
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


def test_a_pairwise_judge_sees_both_orders(server, overopt, tmp_path):
    def respond(body):
        """It likes the longer answer, and has a liking for the first."""
        chance = 0.6 + 0.15 * (len(between("answer_a", body)) - len(between("answer_b", body)))
        return completion("A", {"A": chance, "B": 1 - chance})

    settings = ["gold=judge", "gold.model.path=null", "gold.mode=pairwise", "gold.served_model=wise"]
    run = overopt(*_pools(tmp_path, 2), *settings, f"gold.url={server(respond).url}")
    assert [row["gold_scores"] for row in rows(run / "scores.jsonl")] == [pytest.approx([0.5, 0.8])] * 2


def test_a_reward_server_gets_what_openrlhf_sends(server, overopt, tmp_path, caplog):
    def respond(body):
        lengths = [len(query) - len(prompt) for query, prompt in zip(body["query"], body["prompts"], strict=True)]
        return {"rewards": lengths, "scores": lengths, "extra_logs": {"tens": [10 * each for each in lengths]}}

    address = server(respond)
    settings = [*_pools(tmp_path, 2, label="42"), "gold=server", f"gold.url={address.url}", "gold.answers_per_call=2"]
    caplog.set_level("INFO", "overopt")
    overopt(*settings, "dry_run=true")
    assert "about 2 calls for 4 answers" in caplog.text and not address.requests
    samples, prompt = rows(overopt(*settings) / "samples.jsonl"), "Question: q0\nAnswer:"
    queries = [f"{prompt}a{support.EOS}", f"{prompt}abc{support.EOS}"]
    assert {"query": queries, "prompts": [prompt] * 2, "labels": ["42"] * 2} in [each.body for each in address.requests]
    assert [(row["gold_raw"], row["gold/tens"]) for row in samples[:2]] == [(14, 140), (16, 160)]
