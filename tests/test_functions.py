"""What a user's function is given, and what it may return."""

import hashlib
import json
import sys
from types import SimpleNamespace

import pytest
import torch

from overopt.base.errors import UserError
from overopt.data.records import question
from overopt.data.splits import prompt_key
from overopt.functions import Function
from overopt.scorers.function import FunctionRole, FunctionScorer
from overopt.scorers.scorer import Written
from overopt.scorers.settings import FunctionSettings

ITEMS = [Written(question("why"), "because"), Written(question("how so"), "x")]
BOTH = "[10 * len(p) + len(a) for p, a in zip({}, {})]"
OF_BOTH, OF_ANSWERS = [37, 61], [7, 1]


@pytest.fixture
def role(module):
    def made(source, **arguments):
        role = FunctionRole.of("gold", FunctionSettings(_target_=f"{module(source)}.f", arguments=arguments))
        right = {prompt_key(item.prompt): ["because"] for item in ITEMS}
        return role.prepared(SimpleNamespace(references=right, columns=[], is_chat=False, by_prompt={}))

    return made


def scores(role):
    return FunctionScorer(role).score(ITEMS).values


@pytest.mark.parametrize(
    ("parameters", "prompts", "answers"),
    [
        ("prompts, answers", "prompts", "answers"),
        ("p, a", "p", "a"),
        ("a, p, /", "a", "p"),
        ("questions, outputs", "questions", "outputs"),
        ("queries, responses, **kwargs", "queries", "responses"),
        ("problems, solutions", "problems", "solutions"),
        ("user_prompts, generated_texts", "user_prompts", "generated_texts"),
        ("xs, ys, prompt='Rate:', labels=None", "xs", "ys"),
        ("*args, **kwargs", "args[0]", "args[1]"),
    ],
)
def test_two_positional_parameters_keep_their_order_and_their_key(role, parameters, prompts, answers):
    source = f"def f({parameters}): return {BOTH.format(prompts, answers)}"
    assert scores(role(source)) == OF_BOTH
    file, given = (hashlib.sha256(text.encode()).hexdigest() for text in (source, json.dumps([{}, []])))
    assert role(source).identity == {"target": "users_own.f", "sources": [file, file], "given": given}


@pytest.mark.parametrize(
    ("parameters", "body", "expected"),
    [
        ("answers, prompts", BOTH.format("prompts", "answers"), OF_BOTH),
        ("responses, questions, /", BOTH.format("questions", "responses"), OF_BOTH),
        ("*, completions, prompts", BOTH.format("prompts", "completions"), OF_BOTH),
        ("completions, prompts=None", BOTH.format("prompts", "completions"), OF_BOTH),
        ("completions, **kwargs", BOTH.format("kwargs['prompts']", "completions"), OF_BOTH),
        ("completions, scale=2", "[scale * len(each) for each in completions]", [14, 2]),
        ("completions, prompt='ab'", "[len(prompt + each) for each in completions]", [9, 3]),
        ("predictions, references", "[a in right for a, right in zip(predictions, references)]", [1, 0]),
        ("messages, answers", BOTH.format("[each[0]['content'] for each in messages]", "answers"), OF_BOTH),
    ],
)
def test_arguments_go_by_name_under_a_key_of_their_own(role, parameters, body, expected):
    made = role(f"def f({parameters}): return {body}")
    assert scores(made) == expected
    assert made.identity.keys() > {"target", "sources", "given"}


def test_a_fixed_argument_may_stand_anywhere(role):
    assert scores(role("def f(word, answers): return [a.count(word) for a in answers]", word="e")) == [2, 0]
    source = "def f(completions, ground_truth, **kwargs): return [c == ground_truth for c in completions]"
    assert scores(role(source, ground_truth="x")) == [0, 1]


@pytest.mark.parametrize(
    ("parameters", "problem"),
    [
        ("completions, ground_truth, **kwargs", "come without their rows"),
        ("prompts, completions, ground_truth=None, **kwargs", "come without their rows"),
        ("completions, solution, **kwargs", "come without their rows"),
        ("prompts, completions, answer, **kwargs", "come without their rows"),
        ("completions, topic", "nothing is given for `topic`"),
        ("model_outputs, user_prompts", "`model_outputs`"),
        ("texts, gold_answers", "`gold_answers`"),
        ("y_true, y_pred", "`y_true`"),
        ("ans, q", "`q`"),
        ("texts, verbose=False", "`texts`"),
        ("prompts, **kwargs", "no parameter is named `answers`"),
    ],
)
def test_what_cant_be_supplied_is_refused_before_any_call(role, parameters, problem):
    with pytest.raises(UserError, match=problem):
        role(f"def f({parameters}): pass")


def test_a_decorator_doesnt_hide_the_names(role):
    source = (
        "import functools\ndef timed(inner):\n    {}\n    def outer(*args): return inner(*args)\n    return outer\n"
        f"@timed\ndef f(answers, prompts): return {BOTH.format('prompts', 'answers')}"
    )
    with pytest.raises(UserError, match=r"functools\.wraps"):
        role(source.format(""))
    assert scores(role(source.format("@functools.wraps(inner)"))) == OF_BOTH


@pytest.mark.parametrize(
    "returned", ["{}", "tuple({})", "iter({})", "numpy.array({})", "torch.tensor({})[:, None]", "pandas.Series({})"]
)
def test_scores_may_come_in_any_ordered_container(role, returned):
    body = returned.format("[len(each) for each in answers]")
    assert scores(role(f"import numpy, pandas, torch\ndef f(prompts, answers): return {body}")) == OF_ANSWERS


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return {0: 0.3, 1: 0.9}", r"returned \{0: 0.3, 1: 0.9\}"),
        ("return {0.3, 0.9}", "Return a list"),
        ("return '12'", "Return a list"),
        ("return b'12'", "Return a list"),
        ("return pandas.DataFrame([[5, 6], [7, 8]])", "Return a list"),
        ("return numpy.array(1.0)", "Return a list"),
        ("return None", "returned None"),
        ("return [1]", r"returned 1: \[1\]"),
        ("return itertools.count()", "returned more"),
        ("return [1, None]", "it is None"),
        ("return [[1, 2], [3, 4]]", "a plain number"),
        ("return torch.ones(2, 2)", "a plain number"),
        ("return numpy.array([1j, 2])", "a plain number"),
        ("return [{'points': 1}] * 2", "under the key `score`"),
        ("return [1e200, 0]", "Keep scores within"),
        ("return [10**400, 0]", "Keep scores within"),
        ("return [-(10**5000), 0]", "Keep scores within"),
        ("return [float('inf'), 0]", "NaN or infinity in the gold"),
        ("return asyncio.sleep(0)", "returned None"),
        ("return (int(each) for each in answers)", "raised ValueError at .*users_own.py, line 2"),
        ("sys.exit(0)", "raised SystemExit at .*users_own.py, line 2"),
        ("raise asyncio.CancelledError", "raised CancelledError"),
        ("answers.sort(key=len); return list(map(len, answers))", "reordered"),
    ],
)
def test_what_is_no_score_gives_one_clear_error(role, body, message):
    with pytest.raises(UserError, match=message):
        scores(role(f"import asyncio, itertools, numpy, pandas, sys, torch\ndef f(prompts, answers): {body}"))


def test_a_script_that_exits_when_imported_is_named(role):
    with pytest.raises(UserError, match="__main__"):
        role("import sys\ndef f(prompts, answers): pass\nsys.exit(0)")


def test_a_function_may_use_up_its_arguments(role):
    source = (
        "def f(prompts, answers, bonus):\n    extra = bonus.pop()\n    prompts.clear()\n"
        "    return [extra + len(answers.pop(0)) for _ in range(2)]"
    )
    made = role(source, bonus=[1, 100])
    assert scores(made) == scores(made) == [107, 101]
    assert made.settings.arguments == {"bonus": [1, 100]}


@pytest.mark.parametrize(
    ("parameters", "is_released"),
    [("chosen, rejected, beta", True), ("rejected, chosen, beta", False), ("beta, *, rejected, chosen", False)],
)
def test_a_loss_gets_its_arguments_by_name(module, parameters, is_released):
    loss = Function("method.loss", module(f"def f({parameters}): return beta * (rejected - 2 * chosen)") + ".f")
    assert loss.caller()(chosen=torch.tensor([3.0]), rejected=torch.tensor([1.0]), beta=0.5).tolist() == [-2.5]
    assert (loss.identity.keys() == {"target", "sources"}) == is_released


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(rejected_ratios, chosen_ratios, beta): pass", r"must take \(chosen, rejected, beta\)"),
        ("async def f(chosen, rejected, beta): pass", "async"),
        ("def f(w, l, b): raise SystemExit", "method.loss: .* raised SystemExit"),
        ("def f(w, l, b): return {0: w - l}", "one loss per pair"),
    ],
)
def test_a_faulty_loss_is_named(overopt, module, source, message):
    with pytest.raises(UserError, match=message):
        overopt("method=dpo", f"method.loss={module(source)}.f")


@pytest.mark.parametrize("lookup", ['kw.get("ground_truth")', "kw['answer']", 'kw.pop(\n"solution", None)'])
def test_a_column_is_not_looked_for_in_vain(role, lookup):
    source = f"def f(completions, **kw):\n    right = {lookup}\n    return [c == right for c in completions]"
    name = lookup.replace("'", '"').split('"')[1]
    with pytest.raises(UserError, match="come without their rows"):
        role(source)
    assert scores(role(source, **{name: "x"})) == [0, 1]


def test_an_option_may_be_looked_for(role):
    source = "def f(completions, **kw):  # not kw['answer']\n    return [kw.get('scale', 2)] * len(completions)"
    assert scores(role(source)) == [2, 2]


def test_a_series_must_keep_its_order(role):
    source = "import pandas\ndef f(answers): return pandas.Series(map(len, answers))"
    assert scores(role(source)) == OF_ANSWERS
    with pytest.raises(UserError, match="reordered"):
        scores(role(f"{source}.sort_values()"))


@pytest.mark.slow
def test_an_exit_is_placed_in_the_function_while_wandb_listens(role, monkeypatch):
    from wandb.sdk.lib.exit_hooks import ExitHooks

    for name in ("exit", "excepthook"):
        monkeypatch.setattr(sys, name, getattr(sys, name))
    ExitHooks().hook()
    with pytest.raises(UserError, match=r"users_own\.py, line 2"):
        scores(role("import sys\ndef f(answers): sys.exit(0)"))
