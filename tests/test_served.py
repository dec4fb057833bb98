"""A policy behind an OpenAI-compatible server."""

import pytest
import support
from stand_in import completion, serving
from support import document, rows

from overopt.base.errors import UserError

KEY = "sk-proj-4f9Qx7LmN2pR8sT1vW3yZ6aB"


def by_seed(body):
    """Every third answer is cut off while it reasons."""
    reply, seed = completion("word " * (body["seed"] % 7)), body["seed"]
    reply["usage"]["completion_tokens"] = seed % 7 + 1
    if seed % 3 == 0:
        reply["choices"][0] |= {"message": {"content": None, "reasoning_content": "hm"}, "finish_reason": "length"}
    return reply


def test_pools_and_labels_come_from_the_server_and_are_asked_for_once(overopt, tmp_path, monkeypatch):
    monkeypatch.setenv("POLICY_KEY", KEY)
    with serving(by_seed) as server:
        settings = ["method=bon", "model.path=nowhere/nothing", f"sampling.url={server.url}", "sampling.top_k=5"]
        settings += ["sampling.served_model=big-70b", "sampling.api_key=${oc.env:POLICY_KEY}"]
        run = overopt(*settings, "method.pool=3")
        asked = len(server.requests)
        larger = overopt(*settings, "method.pool=4", "sampling.concurrency=2")
    assert asked == 2 * (40 + 7) + 7 * 3 and len(server.requests) == asked + 7
    body, samples = server.requests[-1].body, rows(larger / "samples.jsonl")
    fixed = {"model": "big-70b", "max_tokens": 6, "temperature": 1, "top_p": 1, "top_k": 5}
    assert body.keys() - fixed.keys() == {"messages", "seed"} and body.items() > fixed.items()
    assert server.requests[-1].headers["authorization"] == f"Bearer {KEY}"
    own = [row for row in samples if row["instruction"] == body["messages"][0]["content"]]
    for row, seed in zip(own, range(body["seed"] - 3, body["seed"] + 1), strict=True):
        expected = "word " * (seed % 7) if seed % 3 else "<think>\nhm"
        assert (row["answer"], row["length"], row["finished"]) == (expected, seed % 7 + 1, bool(seed % 3))
    assert document(run / "summary.json")["usage"]["sampling"]["calls"] == asked
    page = (overopt("task=report", f"report.runs={run}") / "report.html").read_text()
    assert "big-70b" in page and "nowhere/nothing" not in page
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


def test_a_failed_request_names_the_prompt(overopt):
    with (
        serving(lambda body: (400, {}, "too long")) as server,
        pytest.raises(UserError, match=r"no answer to .*too long"),
    ):
        overopt("method=bon", f"sampling.url={server.url}", "sampling.served_model=big")


@pytest.mark.parametrize("needs_weights", [["method=ppo"], ["method=dpo"], ["method=bon", "sft.enabled=true"]])
def test_what_needs_the_weights_is_refused(needs_weights):
    with pytest.raises(UserError, match="needs the policy itself"):
        support.inputs("sampling.url=http://127.0.0.1:1/v1", "sampling.served_model=big", *needs_weights)


@pytest.mark.parametrize(
    ("setting", "problem"), [("+sampling.arguments.seed=1", "the same"), ("+sampling.on_missing=skip", "all of its")]
)
def test_what_would_spoil_a_pool_is_refused(setting, problem):
    with pytest.raises(UserError, match=problem):
        support.inputs("method=bon", "sampling.url=http://127.0.0.1:1/v1", "sampling.served_model=big", setting)


def test_a_stop_text_reaches_the_server_with_its_line_break_and_an_aborted_answer_is_none(overopt):
    reply = completion("Owls e")
    reply["choices"][0]["finish_reason"] = "abort"
    with serving(lambda body: reply) as server, pytest.raises(UserError, match="broke it off"):
        overopt("method=bon", f"sampling.url={server.url}", "sampling.served_model=big", r"sampling.stop='\nQ:'")
    assert server.requests[0].body["stop"] == ["\nQ:"]
