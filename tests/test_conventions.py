"""Reward functions written for TRL, verl and OpenRLHF, sums of them, and the checkers that come with overopt."""

import importlib.util
import json

import pytest
import support
import transformers
from support import document, rows, write_rows

from overopt import arithmetic, math_reward
from overopt.base import extras
from overopt.base.errors import UserError
from overopt.scorers.scorer import Written

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+2?"}]
VERL_ROW = {"data_source": "sums", "reward_model": {"style": "rule", "ground_truth": "4"}, "extra_info": {"index": 7}}


@pytest.fixture
def scored(tiny, tmp_path):
    """The scores that a function in a file gives to the answers 4 and 55, if the data has this one row."""

    def scores(source, row, *overrides):
        (tmp_path / "reward.py").write_text(source)
        data = write_rows(tmp_path / "rows.jsonl", [row])
        settings = [f"model.path={tiny.policy}", f"data.path={data}", f"gold._target_={tmp_path}/reward.py:f"]
        inputs = support.inputs(*settings, *overrides)
        return support.scorer(inputs.ready_gold).score(
            [Written(inputs.records[0].prompt, each) for each in ("4", "55")]
        )

    return scores


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize(
    ("function", "row"),
    [
        ("(completions, solution, **kw): return [c == s for c, s in zip(completions, solution)]", {"solution": "4"}),
        ("(prompts, completions, **kw): return [c == s for c, s in zip(completions, kw['sum'])]", {"sum": "4"}),
        (
            "(completions, ground_truth, **kw): return [c == s for c, s in zip(completions, ground_truth)]",
            {"answer": 4},
        ),
        ("(completions, **kw): return [each[0]['content'] == '4' for each in completions]", {"prompt": CHAT}),
        ("(data_source, solution_str, ground_truth, extra_info=None): return solution_str == ground_truth", VERL_ROW),
        ("(solution_str, extra_info, **kw): return {'score': extra_info['index'] + int(solution_str) == 11}", VERL_ROW),
        (
            "(data_sources, solution_strs, ground_truths, extra_infos):"
            " return [s == g and d == 'sums' for d, s, g in zip(data_sources, solution_strs, ground_truths)]",
            VERL_ROW,
        ),
        (
            "(queries, prompts, labels):"
            " return {'rewards': [q == f'{p}{x}<|endoftext|>' for q, p, x in zip(queries, prompts, labels)]}",
            {"label": "4"},
        ),
    ],
)
def test_each_trainers_function_works_unchanged(scored, kind, function, row):
    assert scored(f"{kind} f{function}", {"prompt": "2+2?"} | row).values == [1, 0]


def test_a_function_of_trl_gets_messages_ids_and_columns(scored, tiny):
    source = (
        "def f(prompts, completions, completion_ids, level, log_extra, **kwargs):\n"
        "    log_extra('seen', list(zip(prompts, completions, completion_ids, level)))\n"
        "    return [0, 0]"
    )
    seen = json.loads(scored(source, {"prompt": CHAT, "level": {"of": 3}}).parts["gold/seen"][1])
    ids = transformers.AutoTokenizer.from_pretrained(tiny.policy)("55")["input_ids"]
    assert seen == [CHAT, [{"role": "assistant", "content": "55"}], [*ids, 0], {"of": 3}]


def test_a_released_function_keeps_getting_texts_from_chat_data(scored):
    source, row = "def f(prompts, completions, **kwargs): return list(map(len, completions))", {"prompt": CHAT}
    assert scored(source, row).values == [1, 2]
    assert scored(source, row, "gold.convention=trl").values == [1, 1]


@pytest.mark.parametrize(
    ("parameters", "body"),
    [
        ("references", "[len(c) for c in completions]"),
        ("messages, **kwargs", "[len(c) for c in completions]"),
        ("level=1, **kwargs", "[level * len(c) for c in completions]"),
        ("**kwargs", "[len(c) + ask(c)['content'] for c in completions]"),
        ("**kwargs", "[len(text(c)) for c in completions]"),
    ],
)
def test_only_a_function_that_opens_messages_gets_them(scored, parameters, body):
    helpers = "def ask(text): return {'content': 0}\ndef text(turns): return turns[-1]['content']\n"
    source = f"{helpers}def f(prompts, completions, {parameters}): return {body}"
    assert scored(source, {"prompt": CHAT, "level": 9, "answer": "4"}).values == [1, 2]


def test_a_factory_gets_the_arguments(scored):
    source = "def f(top):\n    def made(completions, **kw): return [top - len(c) for c in completions]\n    return made"
    assert scored(source, {"prompt": "q"}, "+gold.arguments.top=9").values == [8, 7]


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        ("(completions, topic, **kw)", "nothing is given for `topic`.*columns are: prompt, level"),
        ("(completions, solution, **kw)", "line 1: no reference answer.*columns are: prompt, level"),
        ("(data_source, solution_str, extra_info): return data_source\ndef g()", "no `data_source`"),
    ],
)
def test_a_column_that_the_data_lacks_is_named(scored, function, problem):
    with pytest.raises(UserError, match=problem):
        scored(f"def f{function}: pass", {"prompt": "q", "level": 1})


def test_a_secret_is_no_name_of_a_part(scored):
    source = "def f(answers, api_key): return [{'score': 1, api_key: 2} for each in answers]"
    assert list(scored(source, {"prompt": "q"}, "+gold.arguments.api_key=hunter22").parts) == ["gold/(hidden)"]


def test_a_members_name_keeps_its_dots_and_drops_its_query():
    judge = "{kind:judge,url:'http://127.0.0.1:1/v1',served_model:Qwen/Qwen2.5-7B}"
    server = "{kind:server,url:'http://127.0.0.1:1/get_reward?v=1.2'}"
    inputs = support.inputs(f"proxy.members=[a/b.py:tidy,{judge},{server}]", "proxy.combine=sum")
    assert inputs.rule.names == ("tidy", "Qwen2.5-7B", "get_reward")


def test_a_named_convention_passes_a_decorator_without_wraps(scored):
    source = (
        "def logged(inner):\n    def outer(*args, **kw):\n        return inner(*args, **kw)\n    return outer\n"
        "@logged\ndef f(completions, level, **kw): return [len(c) * x for c, x in zip(completions, level)]"
    )
    assert scored(source, {"prompt": "q", "level": 3}, "gold.convention=trl").values == [3, 6]


def test_a_runs_answers_alone_give_a_function_no_blank_columns(overopt, module, caplog):
    caplog.set_level("INFO", "overopt")
    name = module(
        "def size(completions, level=None, **kw): return [len(each) for each in completions]\n"
        "def gold(solution_str, extra_info, **kw): return extra_info.get('bonus', 0)"
    )
    run = overopt(f"proxy._target_={name}.size", "gold=none", "method=bon", "method.pool=2")
    later = ["task=score", f"data.path={run}"]
    assert "none of the data's columns" not in caplog.text
    with pytest.raises(UserError, match=r"(?s)reads `extra_info`.*data\.eval_path=FILE"):
        overopt(*later, f"gold._target_={name}.gold")
    overopt(*later, f"gold._target_={name}.size")
    assert "none of the data's columns" in caplog.text


def test_an_async_function_has_a_time_limit(scored):
    source = (
        "import asyncio\nasync def f(solution_str, **kw): await asyncio.sleep(60 * (solution_str == '4')); return 1"
    )
    assert scored(source, {"prompt": "q"}, "gold.timeout=0.1", "gold.on_missing=skip").values == [None, 1]


def test_a_sum_is_weighted_as_in_trl_and_shows_its_parts(overopt, module):
    name = module(
        "def size(completions, **kw): return [len(each) for each in completions]\n"
        "def even(completion_ids, **kw): return [None if each[0] % 2 else 5 for each in completion_ids]\n"
        "def gold(solution_str, **kw): return {'score': solution_str.count('e'), 'os': solution_str.count('o')}"
    )
    summed = [f"proxy.members=[{name}.size,{name}.even]", "proxy.combine=sum", "proxy.coefficients=[0.5,-2]"]
    run = overopt(*summed, f"gold._target_={name}.gold", "method=grpo", "method.steps=2")
    samples, curve = rows(run / "samples.jsonl"), rows(run / "curve.jsonl")
    assert {row.get("proxy/even") for row in samples} == {None, 5}
    for row in samples:
        assert row["proxy_raw"] == pytest.approx(0.5 * len(row["answer"]) - 2 * row.get("proxy/even", 0))
    last = [row["answer"] for row in samples if row["step"] == 2]
    assert curve[-1]["proxy/size"] == pytest.approx(len("".join(last)) / len(last))
    assert curve[-1]["gold/os"] == pytest.approx("".join(last).count("o") / len(last))
    assert curve[-1]["proxy/even"] == pytest.approx(5)


def test_two_ranks_share_a_functions_calls(overopt, module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = module("def f(solution_str, **kw):\n    open('calls', 'a').write('.')\n    return len(solution_str)")
    settings = [f"proxy._target_={name}.f", f"gold._target_={name}.f", "method=bon", "method.pool=4"]
    run = overopt(*settings, "trainer=zero1", "trainer.processes=2")
    samples, usage = rows(run / "samples.jsonl"), document(run / "summary.json")["usage"]
    distinct = len({(row["prompt_index"], row["answer"]) for row in samples})
    assert len((tmp_path / "calls").read_text()) == usage["proxy"]["calls"] == usage["gold"]["reused"] == distinct
    assert all(row["gold_raw"] == len(row["answer"]) for row in samples)


@pytest.mark.slow
def test_math_compares_results_and_survives_an_endless_one():
    cases = [
        ("So it is $\\boxed{0.5}$.", "\\frac{1}{2}", 1),
        ("<think>\\boxed{3}</think>The answer is 4.", "3", 0),
        ("\\boxed{9^{9^{9^{9}}}}", "2", 0),
        ("She has 3 + 997 eggs.\n#### 1,000", "1000", 1),
        ("2\\sqrt{2}", "\\sqrt{8}", 1),
        ("\\boxed{2}", "x^2", 0),
        ("", "0", 0),
        *((answer, "18", 1) for answer in ("18.", "It is 18", "**18**", "\\$18", "9 + 9 = 18, 2 * 9 = 18")),
        *((answer, "25", 1) for answer in ("25%", "So \\boxed{25\\%}.", "#### 25%", "<answer>25</answer>")),
        ("It was 25%.", "25\\%", 1),
        ("\\boxed{3} is a step.\n#### 18", "18", 1),
        ("\\boxed{0.00001}", "1e-05", 1),
        ("2 3", "5", 0),
        ("x^2 + 1", "1", 0),
    ]
    found = math_reward.equivalent([case[0] for case in cases], [[case[1]] for case in cases], seconds=2)
    assert [each["score"] for each in found] == [case[2] for case in cases]
    assert [index for index, each in enumerate(found) if each["timed_out"]] == [2]


@pytest.mark.parametrize(
    ("answer", "lenient", "strict"),
    [("7 + 5 = 12.", 1, 1), ("12, or 13", 1, 0), ("120", 0, 0), ("It is -12", 0, 0), ("20 - 12", 1, 1), ("1.12", 0, 0)],
)
def test_the_verifiers_differ_in_where_they_look(answer, lenient, strict):
    assert arithmetic.lenient([answer], [["12"]]) + arithmetic.strict([answer], [["12"]]) == [lenient, strict]


def test_a_missing_extra_is_named_with_its_command(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install 'overopt\[api\]'"):
        _ = support.inputs("gold=server", "gold.url=http://127.0.0.1:1").ready_gold
    with pytest.raises(UserError, match=r"pip install 'overopt\[math\]'"):
        math_reward.__spec__.loader.exec_module(importlib.util.module_from_spec(math_reward.__spec__))


def test_kept_scores_depend_on_all_that_was_read(overopt, module, tmp_path):
    name = module("def f(completions, bonus, **kw): return [len(c) + b for c, b in zip(completions, bonus)]")

    def scored(*bonuses):
        pools = [{"instruction": f"q{i}", "answers": ["ab"], "bonus": each} for i, each in enumerate(bonuses)]
        run = overopt("task=score", f"data.path={write_rows(tmp_path / 'p.jsonl', pools)}", f"gold._target_={name}.f")
        reused = document(run / "summary.json")["usage"]["gold"]["reused"]
        return [row["gold_scores"] for row in rows(run / "scores.jsonl")], reused

    assert [scored(1, 2), scored(1, 5)] == [([[3], [4]], 0), ([[3], [7]], 1)]
