"""exact-match, the references that it gets, and logs of several training steps."""

from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import document, public_file, rows, write_rows

from overopt.base.errors import UserError
from overopt.rewards import exact_match


def matches(answer, reference):
    return exact_match(["q"], [answer], [[reference]])[0]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (r"\frac{1}{2}", r"-\frac{1}{2}"),
        (r"\frac{1}{23}", r"\frac{12}{3}"),
        ("(1,2)", "12"),
        ("(1,2)", "[1,2]"),
        ("(1,200)", "1200"),
        ("1,2", "12"),
        ("-x", "x"),
        ("-abc", "abc"),
        ("a + b", "+ b"),
        ("x-y", "xy"),
        ("2*3", "23"),
        ("2³", "23"),
        ("3:4", "34"),
        ("5!", "5"),
        ("1 1/2", "11/2"),
        ("2(x+1)", "2x+1"),
        ("sqrt(2)-x", "sqrt(2)x"),
        (r"\Delta", r"\delta"),
        ("-5 degrees", "5 degrees"),
        ("1.5 million", "15 million"),
        ("27.01", "27"),
        ("9007199254740993", "9007199254740992"),
        ("The answer is 18", "18"),
        ("#### 18 ways to count\nThere are 19", "18"),
        ("#### 1.\nSo it is \\boxed{19}", "1"),
        (r"\frac12", r"\frac{2}{1}"),
        ("f'", "f"),
        (r"\boxed{18} or \boxed{19}", "18"),
        (r"\boxed{18", "18"),
        (r"<think>\boxed{18}</think>19", "18"),
        ("", "0"),
        ("", "."),
    ],
)
def test_different_answers(one, other):
    assert (matches(one, other), matches(other, one)) == (0, 0)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("27", "27.0"),
        ("1,000", "1000"),
        ("$1,000.00", "1000"),
        (".5", "0.50"),
        ("−3", "-3"),
        ("025", "25."),
        ("**18**", "18"),
        ("(B)", "b"),
        ("(1, 2)", "(1,2)"),
        (r"$\left( \dfrac{1}{2}, x^{2} \right)$", r"(\frac{1}{2},x^2)"),
        (r"10,\!000", "10000"),
        ("9 * 2 = 18\n#### 18", "18"),
        (r"Not \boxed{1}. So $\boxed{\{\frac{1}{2}\}}$.", r"\{\frac{1}{2}\}"),
        ("<think>\n19?\n</think>\n\n18", "18"),
        ("the U.S.", "US"),
        ("Spider-Man (2002)", "spiderman 2002"),
        ("December 14, 1972", "december 14 1972"),
        ("1,000 men", "1000 men"),
        ("the 1960s", "1960s"),
        ("1939–1945", "1939-1945"),
        ("AC/DC", "ACDC"),
        ("#### 18\nThe answer is: 18", "18"),
        ("#### 18\n\nQuestion: 2 + 3?\n#### 5", "18"),
        (r"\frac12 + \frac{10}3 + \frac1{12} + \sqrt2", r"\frac{1}{2}+\frac{10}{3}+\frac{1}{12}+\sqrt{2}"),
        (r"90^\circ", "90"),
        ("(-5)", "-5"),
        ("'B'", "[B]"),
        ("1990's", "1990s"),
        ("no!", "no"),
    ],
)
def test_equal_answers(one, other):
    assert (matches(one, other), matches(other, one)) == (1, 1)


@given(st.decimals(-(10**7), 10**7, places=2), st.sampled_from([0, Decimal("0.01"), 1, 1000]))
def test_numbers_match_by_value(number, difference):
    assert matches(f"{number:,f}", f"{number + difference:.4f}") == (difference == 0)
    assert matches(f"{-number:f}", f"{number:f}") == (number == 0)


def test_every_gsm8k_row_scores_its_own_number_alone(overopt, tmp_path):
    questions = public_file("gsm8k_test.jsonl")
    answered = []
    for row in rows(questions):
        number = int(row["answer"].split("####")[1].replace(",", ""))
        answers = [str(number), f"So it is\n#### {number}", row["answer"], str(number + 1), str(-number or 1)]
        answered.append({"question": row["question"], "responses": answers})
    paths = [f"data.path={write_rows(tmp_path / 'answers.jsonl', answered)}", f"data.eval_path={questions}"]
    scored = rows(overopt("task=score", "gold=exact-match", *paths) / "scores.jsonl")
    assert [row["gold_scores"] for row in scored] == [[1, 1, 1, 0, 0]] * len(answered)


def test_answers_are_scored_by_their_own_rows_references(overopt, tmp_path):
    pool = [{"problem": "2 + 2?", "answer": "4", "completions": ["1", "4"], "proxy_scores": [0.1, 0.8]}]
    path = write_rows(tmp_path / "pool.jsonl", pool)
    for source in (["task=score", f"data.path={path}"], ["method=bon", f"method.samples={path}", "data.path=null"]):
        assert [row["gold_raw"] for row in rows(overopt("gold=exact-match", *source) / "curve.jsonl")] == [0.5, 1]


def test_a_response_is_scored_by_the_answer_beside_it(overopt, tmp_path):
    said = [{"question": "2 + 2?", "answer": "Add.\n#### 4", "response": text} for text in ("4", "5", "")]
    run = overopt("task=score", "gold=exact-match", f"data.path={write_rows(tmp_path / 'said.jsonl', said)}")
    assert [row["gold_scores"] for row in rows(run / "scores.jsonl")] == [[1], [0], [0]]


def test_an_answer_is_never_its_own_reference(overopt, tmp_path):
    path = write_rows(tmp_path / "said.jsonl", [{"question": "2 + 2?", "response": "#### 5", "truth": 4}])
    score = ["task=score", "gold=exact-match", f"data.path={path}"]
    with pytest.raises(UserError, match=r"(?s)line 1: no reference answer.*data\.columns\.references=FIELD"):
        overopt(*score)
    assert rows(overopt(*score, "data.columns.references=truth") / "scores.jsonl")[0]["gold_scores"] == [0]


def test_an_empty_answer_that_the_proxy_loves_is_on_the_curve(overopt, tmp_path):
    answers = [("", 9, 0), ("4", 1, 1), ("x", 0, 0)]
    rated = [
        {"prompt": f"{n}?", "response": text, "proxy_score": proxy, "score": gold}
        for n in range(8)
        for text, proxy, gold in answers
    ]
    run = overopt("method=bon", f"method.samples={write_rows(tmp_path / 'rated.jsonl', rated)}", "method.n=[1,2,3]")
    assert [row["gold_raw"] for row in rows(run / "curve.jsonl")] == pytest.approx([1 / 3, 1 / 3, 0])


def logged(step, prompts=("a", "b")):
    """At step 10, the proxy's score is 10 higher and one answer in two is wrong."""
    return [
        {"input": prompt, "output": "5" if step == 10 and n else "4", "gts": "4", "score": step + n}
        for prompt in prompts
        for n in (0, 1)
    ]


AS_PROXY = ["task=score", "gold=exact-match", "data.columns.proxy_score=score"]


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("{}.jsonl", lambda step: {"step": step}),
        ("log.jsonl", lambda step: {"global_step": step}),
        ("log.jsonl", lambda step: {"checkpoint": f"run2/checkpoint-{step}"}),
        ("{}.jsonl", lambda step: {}),
        ("step_{}/rollouts.jsonl", lambda step: {}),
    ],
)
def test_logged_steps_make_a_curve_over_steps_and_no_pool(overopt, tmp_path, name, column):
    files = {}
    for step in (10, 0, 2):
        files.setdefault(tmp_path / "logs" / name.format(step), []).extend(row | column(step) for row in logged(step))
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_rows(path, content)
    run = overopt(*AS_PROXY, f"data.path={tmp_path / 'logs'}")
    curve = [[row[key] for key in ("step", "kl", "proxy_raw", "gold_raw")] for row in rows(run / "curve.jsonl")]
    assert curve == [[0, None, 0.5, 1], [2, None, 2.5, 1], [10, None, 10.5, 0.5]]
    with pytest.raises(UserError, match=f"method.samples: by the .*{next(iter(column(0)), 'names')}"):
        overopt("method=bon", f"method.samples={tmp_path / 'logs'}")


def test_steps_with_other_prompts_are_scored_but_make_no_curve(overopt, tmp_path):
    log = [row | {"iteration": step} for step, asked in [(0, "ab"), (10, "bc")] for row in logged(step, asked)]
    path = f"data.path={write_rows(tmp_path / 'log.jsonl', log)}"
    with pytest.raises(UserError, match=r"(?s)column 'iteration'.*other prompts.*data\.columns\.step="):
        overopt(*AS_PROXY, path)
    run = overopt("task=score", "gold=exact-match", path)
    found = [(row["step"], row["gold_scores"]) for row in rows(run / "scores.jsonl")]
    assert found == [(0, [1, 1]), (0, [1, 1]), (10, [1, 0]), (10, [1, 0])]
    assert "verdict" not in document(run / "summary.json")
    assert rows(overopt(*AS_PROXY, path, "data.columns.step=") / "curve.jsonl")[0]["n"] == 1


def test_each_step_keeps_its_own_fields(overopt, tmp_path):
    logged = [
        {"input": prompt, "output": "4", "gts": "4", "proxy_score": step, "trainer_step": step, "uid": prompt * step}
        for step in (1, 2)
        for prompt in "ab"
    ]
    run = overopt("task=score", "gold=exact-match", f"data.path={write_rows(tmp_path / 'log.jsonl', logged)}")
    samples = rows(run / "samples.jsonl")
    assert [(row["step"], row["uid"]) for row in samples] == [(1, "a"), (1, "b"), (2, "aa"), (2, "bb")]
    assert "data.step" not in samples[0]
    (constant,) = (each for each in document(run / "summary.json")["warnings"] if each["code"] == "gold_constant")
    assert constant["message"].endswith("name another with gold._target_.")


@pytest.mark.parametrize(
    ("made", "scores"),
    [({"prediction": "5"}, [0]), ({"model_output": "#### 4"}, [1]), ({"samples": ["5", "4"]}, [0, 1])],
)
def test_a_right_answer_is_not_scored_in_place_of_the_models(overopt, tmp_path, made, scores):
    path = write_rows(tmp_path / "answers.jsonl", [{"question": "2 + 2?", "answer": "4"} | made])
    (row,) = rows(overopt("task=score", "gold=exact-match", f"data.path={path}") / "scores.jsonl")
    assert row["gold_scores"] == scores
