"""Benchmarks' and other trainers' files, with their references, reasoning and other fields."""

import datetime
import json
import re
import shlex
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from overopt.base.errors import UserError
from overopt.data.records import Message, Record, as_demonstration, as_pairs, question, right_answers

ASKED = question("2 + 2?")
USER = {"role": "user", "content": "2 + 2?"}
FRUIT, LETTERED = "Which is a fruit?", question("Which is a fruit?\nA. Oak\nB. Pear")
TREES = ["Oak", "Pear"]
THOUGHT = "<think>\nTwo and two.\n</think>\n\n4"


def said(content, **more):
    return {"role": "assistant", "content": content, **more}


def pairs(records):
    return [(pair.prompt, *pair.answers) for pair in as_pairs(records, Counter(), "")]


@pytest.mark.parametrize("lacking", [{"prompt": None}, {"prompt": ""}, {}])
@pytest.mark.parametrize("line", [1, 2])
def test_a_pair_without_its_prompt_is_named(stream, write, lacking, line):
    rows = [{"prompt": "A fruit?", "chosen": "x", "rejected": "y"}]
    rows.insert(line - 1, lacking | {"chosen": "A ripe cherry", "rejected": "A green pear"})
    with pytest.raises(UserError, match=f"^rows.jsonl, line {line}: no prompt"):
        for record in stream(write("rows.jsonl", rows)):
            assert record.prompt == question("A fruit?")


@pytest.mark.parametrize(
    "row",
    [
        {"question": FRUIT, "choices": TREES, "answer": 1},  # MMLU
        {"question": FRUIT, "choices": TREES, "answer": 1.0},
        {"question": FRUIT, "choices": TREES, "answer": 2},
        {"question": FRUIT, "choices": TREES, "answer": 1, "correct": True},
        {"question": FRUIT, "choices": TREES, "answer": "Pear"},
        {"question": FRUIT, "choices": TREES, "label": 1},
        {"question": FRUIT, "options": TREES, "answer": "B", "answer_index": 1},  # MMLU-Pro
        {"question": FRUIT, "choices": {"text": TREES, "label": ["A", "B"]}, "answerKey": "B"},  # ARC, CommonsenseQA
        {"question": FRUIT, "choices": {"text": TREES, "label": ["1", "2"]}, "answerKey": "2"},
        {"question_stem": FRUIT, "choices": {"text": TREES, "label": ["A", "B"]}, "answerKey": "B"},  # OpenBookQA
        {
            "question": {"stem": FRUIT, "choices": [{"label": "A", "text": "Oak"}, {"label": "B", "text": "Pear"}]},
            "answerKey": "B",
        },
        {"question": FRUIT, "options": {"A": "Oak", "B": "Pear"}, "answer": "Pear", "answer_idx": "B"},  # MedQA
        {"question": FRUIT, "options": ["A)Oak", "B)Pear"], "correct": "B"},  # AQuA
        {"question": FRUIT, "opa": "Oak", "opb": "Pear", "cop": 1},  # MedMCQA
        {"question": FRUIT, "A": "Oak", "B": "Pear", "C": "", "D": "", "answer": "B"},
        {"prompt": LETTERED[0].content, "choices": TREES, "answer": 1},
        {"question": FRUIT, "choices": TREES, "answer": 1, "responses": ["A", "B"]},
    ],
)
def test_multiple_choice(read_rows, row):
    (record,) = read_rows(row)
    assert (record.prompt, right_answers(record)) == (LETTERED, ("B",))


def test_the_whole_file_tells_how_choices_are_named(read_rows, read, write):
    def letters(*keys, choices=("1", "2", "3"), **overrides):
        rows = [{"question": "q", "choices": choices, "answer": key} for key in keys]
        return "".join(record.answers[0] for record in read_rows(*rows, **overrides))

    assert (letters(1, 0), letters(1, 3), letters(1, 2), letters(1, 2, preference_from=1)) == ("BA", "AC", "BC", "AB")
    assert letters(4, 3, choices=[3, 4, 5]) == "BA"
    with pytest.raises(UserError, match="line 3: the answer '3' names none"):
        letters(0, 1, 3, 0)
    table = write("mmlu.csv", 'question,choices,answer\nq,"[""1"", ""2""]",1\nr,"[""1"", ""2""]",0\n')
    assert [record.answers for record in read(table)] == [("B",), ("A",)]
    (unkeyed,) = read_rows({"question": FRUIT, "choices": TREES, "answer": -1})
    assert (unkeyed.kind, unkeyed.prompt, unkeyed.references) == ("prompt", LETTERED, ())


@pytest.mark.parametrize("line", [1, 2])
@pytest.mark.parametrize("name", ["question", "choices"])
def test_a_question_with_an_empty_field_is_named(read_rows, line, name):
    rows = [{"question": FRUIT, "choices": TREES, "answer": 1} for _ in range(2)]
    rows[line - 1][name] = None
    with pytest.raises(UserError, match=f"line {line}: .*the field '{name}' is missing or empty"):
        read_rows(*rows)


def test_a_reference_may_have_a_decimal_comma(read, write):
    (record,) = read(write("sums.csv", "question;answer\nq;1.200,5\n"))
    assert (record.answers, record.references) == (("1.200,5",), ("1200.5", "1.200,5"))


def test_a_word_problem_keeps_its_body(read_rows):
    (record,) = read_rows({"Body": "Ann has 3 pens and buys 2.", "Question": "How many has she?", "Answer": 5.0})
    assert (record.prompt, record.references) == (question("Ann has 3 pens and buys 2. How many has she?"), ("5",))


def test_text_is_a_prompt_only_in_a_question_where_prompts_are_needed(read_rows):
    vicuna, review = {"question_id": 1, "text": "2 + 2?"}, {"text": "2 + 2?", "label": 1}
    assert read_rows(vicuna, needs_prompts=True)[0].prompt == ASKED
    assert read_rows(review, layout="prompts")[0].prompt == ASKED
    for row, needs_prompts in [(vicuna, False), (review, False), (review, True), (vicuna | {"answer_id": 2}, True)]:
        (record,) = read_rows(row, needs_prompts=needs_prompts)
        assert (record.kind, record.answers) == ("text", ("2 + 2?",))


def test_cases_between_markers_can_be_prompts(read, write):
    records = read(write("cases.txt", "a\nb<|endoftext|>\nc<|endoftext|>\n"), layout="prompts")
    assert [record.prompt for record in records] == [question("a\nb"), question("c")]


@pytest.mark.parametrize(
    ("row", "references"),
    [
        ({"question_id": 1, "turns": ["2 + 2?", "Now double it."]}, ()),
        ({"question_id": 1, "turns": ["2 + 2?", "Now double it."], "reference": ["4", "8"]}, ("4",)),
        ({"question_id": "a", "turns": [{"content": "2 + 2?"}]}, ()),
        ({"prompt": [USER], "reward_model": {"style": "rule", "ground_truth": "4"}}, ("4",)),
        ({"prompt": [USER], "reward_model": {"ground_truth": {"target": ["4", "four"]}}}, ("4", "four")),
        ({"messages": [USER], "ground_truth": 4}, ("4",)),
        ({"problem": "2 + 2?", "expected_answer": "4"}, ("4",)),
    ],
)
def test_prompts_with_their_references(read_rows, row, references):
    (record,) = read_rows(row)
    assert (record.kind, record.prompt, record.references) == ("prompt", ASKED, references)


@pytest.mark.parametrize(
    ("more", "answer", "reference"),
    [
        ({}, "2 + 2 = <<2+2=4>>4\n#### 4", "4"),
        ({}, r"Not \boxed{1} but $\boxed{\frac{8}{2}}$.", r"\frac{8}{2}"),
        ({}, "#### 1. Add\nIt is 4.", "#### 1. Add\nIt is 4."),
        ({"ground_truth": "4"}, "Five.", "4"),
    ],
)
def test_a_solution_is_learned_whole_and_its_result_is_the_reference(read_rows, more, answer, reference):
    (record,) = read_rows({"question": "2 + 2?", "answer": answer} | more)
    assert right_answers(record) == (reference,)
    assert as_demonstration(record) == Record("demonstration", ASKED, (answer,), origin=record.origin)


def test_a_conversation_keeps_the_right_answer_beside_it(read_rows):
    (record,) = read_rows({"messages": [USER, said("I think 5.")], "answer": "4"})
    assert (record.answers, record.references) == (("I think 5.",), ("4",))


def ranked(*ranks):
    return [{"rank": rank, "completion": [said(text)]} for rank, text in ranks]


@pytest.mark.parametrize(
    "row",
    [
        {"input": "2 + 2?", "output_1": "4", "output_2": "5", "label": 1},
        {"input": "2 + 2?", "output_1": "5", "output_2": "4", "label": 2},
        {"instruction": "2 + 2?", "output_1": "4", "output_2": "5", "preference": 1.02},
        {"instruction": "2 + 2?", "output_1": "5", "output_2": "4", "preference": 1.51},
        {"context": [USER], "response1": "4", "response2": "5", "overall_preference": -2},
        {"context": [USER], "response1": "5", "response2": "4", "overall_preference": 1},
        {"prompt": "2 + 2?", "response_1": "5", "response_2": "4", "preference_strength": 1},
        {"context": [USER], "completions": ranked((0, "4"), (1, "5"))},
        {"context": [USER], "completions": ranked((1, "5"), (0, "4"))},
        {"chosen_messages": [USER, said("4")], "rejected_messages": [USER, said("5")]},
        {"prompt": "2 + 2?", "chosen": ["4"], "rejected": ["5"]},
    ],
)
def test_four_is_preferred(read_rows, row):
    assert pairs(read_rows(row)) == pairs(read_rows(row, row))[:1] == [(ASKED, "4", "5")]


@pytest.mark.parametrize(
    ("name", "values", "overrides", "winners"),
    [
        ("overall_preference", (1, 0, 2), {}, "yy"),
        ("overall_preference", (-1, 3), {}, "xy"),
        ("preference", (1.5, 1.9, 1), {}, "yx"),
        ("label", (0, 1, 2), {"preference_from": 1}, "xy"),
        ("label", (0, 1), {"preference_from": 1}, "yx"),
        ("preference", (0.9, 0.2), {"preference_from": 0}, "yx"),
        ("label", (0, 1), {}, None),
        ("preference", (0.9, 0.2), {}, None),
        ("overall_preference", (1, -100), {}, None),
    ],
)
def test_scales_of_preference(read_rows, name, values, overrides, winners):
    rows = [{"prompt": "q", "response1": "x", "response2": "y", name: value} for value in values]
    if winners is None:
        with pytest.raises(UserError, match=r"^rows\.jsonl, line"):
            read_rows(*rows)
    else:
        assert "".join(record.answers[0] for record in read_rows(*rows, **overrides)) == winners


def test_each_chosen_answer_beats_each_rejected_one(read_rows):
    found = pairs(read_rows({"prompt": "2 + 2?", "chosen": ["4"], "rejected": ["5", "22", "3"]}))
    assert found == [(ASKED, "4", "5"), (ASKED, "4", "22"), (ASKED, "4", "3")]
    found = pairs(read_rows({"prompt": "q", "chosen": ["a", "b"], "rejected": ["x", "y"]}))
    assert [chosen + rejected for _, chosen, rejected in found] == ["ax", "ay", "bx", "by"]


SCORED = {"score": [False, True], "pred_score": [[0.1], [0.9]]}


@pytest.mark.parametrize(
    ("row", "gold"),
    [
        ({"question": "2 + 2?", "response": ["5", "4"], "answer": "4"} | SCORED, (0, 1)),
        ({"question": "2 + 2?", "code": ["5", "4"], "gt": "4", "solution": "Add."} | SCORED, (0, 1)),
        ({"problem": "2 + 2?", "answer": "4", "completions": ["5", "4"], "proxy_scores": [0.1, 0.9]}, None),
        (
            {"problem": "2 + 2?", "solution": "Add.", "answer": "4", "completions": ["5", "4"]}
            | {"scores": [[0.7, 0.1], [0.9]], "agg_scores": [0.1, 0.9]},
            None,
        ),
    ],
)
def test_scored_candidates_keep_their_reference(read_rows, row, gold):
    (record,) = read_rows(row)
    found = (record.kind, record.prompt, record.answers, record.gold_scores, record.proxy_scores, record.references)
    assert found == ("candidates", ASKED, ("5", "4"), gold, (0.1, 0.9), ("4",))


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, said([{"type": "reasoning", "value": "Two and two."}, {"type": "text", "value": "4"}])]},
        {"messages": [USER, said([{"type": "thinking", "thinking": "Two and two."}, {"type": "text", "text": "4"}])]},
        {"messages": [USER, said("4", reasoning_content="Two and two.")]},
        {"messages": [USER | {"thinking": None}, said("4", thinking="Two and two.")]},
        {"messages": [USER, said(THOUGHT, reasoning="Two and two.")]},
        {"prompt": "2 + 2?", "reasoning": "Two and two.", "response": "4"},
        {"prompt": "2 + 2?", "reasoning_content": "Two and two.", "response": "4", "score": 1, "reasoning": "Right."},
        {"prompt": "2 + 2?", "answers": [{"text": "4", "reasoning_content": "Two and two."}]},
        {"prompt": "2 + 2?", "chosen": [said("4", reasoning="Two and two.")], "rejected": [said("5")]},
    ],
)
def test_reasoning_leads_the_answer(read_rows, row):
    (record,) = read_rows(row)
    assert (record.prompt, record.answers[0]) == (ASKED, THOUGHT)


@pytest.mark.parametrize("more", [{"score": 1, "reasoning": "Right."}, {"reasoning": "off"}, {"thinking": True}])
def test_a_judges_reasoning_or_a_switch_is_not_the_answers(read_rows, more):
    assert read_rows({"prompt": "q", "response": "4"} | more)[0].answers == ("4",)


BEGUN = [USER, said("The sum is")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": BEGUN, "completion": [said(" 4")]},
        {"prompt": BEGUN, "completion": " 4", "score": 1},
        {"prompt": BEGUN, "chosen": " 4", "rejected": " 5"},
        {"prompt": BEGUN, "answers": [" 4", " 5"]},
        {"prompt": BEGUN, "output_1": " 4", "output_2": " 5", "preference": 1},
        {"messages": BEGUN, "completion": " 4"},
        {"prompt": "\n\nHuman: 2 + 2?\n\nAssistant: The sum is", "completion": " 4"},
    ],
)
def test_a_completion_goes_on_from_a_prefill(read_rows, row):
    (record,) = read_rows(row)
    assert (record.prompt, record.answers[0]) == (ASKED, "The sum is 4")


@pytest.mark.parametrize(
    ("name", "begun", "overrides"),
    [
        ("prompt", BEGUN, {}),
        ("prompt", BEGUN, {"layout": "prompts"}),
        ("prompt", "\n\nHuman: 2 + 2?\n\nAssistant: The sum is", {"needs_prompts": True}),
        ("messages", [USER, said("The sum is", prefix=True)], {}),
    ],
)
def test_a_prefill_alone_is_left_out_and_counted(read_rows, notes, name, begun, overrides):
    records = read_rows({name: [USER]}, {name: begun}, **overrides)
    assert [(record.kind, record.prompt) for record in records] == [("prompt", ASKED)]
    assert "unfinished assistant turn: 1 (the first at rows.jsonl, line 2)" in notes()


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "q", "response": text, "score": score} for text, score in [("", 0), ("4", 1)]],
        [{"messages": [USER, said(text)], "label": label} for text, label in [("", False), ("4", True)]],
        [{"prompt": "q", "answers": ["", "4"], "scores": [0, 1]}],
        [{"prompt": "q", "answers": [{"text": "", "score": 0}, {"text": "4", "score": 1}]}],
    ],
)
def test_an_empty_answer_is_an_answer(read_rows, rows):
    (record,) = read_rows(*rows)
    assert (record.answers, record.gold_scores) == (("", "4"), (0, 1))


@pytest.mark.parametrize(
    ("row", "prompt", "references"),
    [
        ({"input": {"q": "2 + 2?"}, "info": {"Right": [4]}}, "input.q", "info.right"),
        ({"log": [{"say": "2 + 2?"}, {"say": "4"}]}, "log[0].say", "log.-1.say"),
        ({"a.b": "2 + 2?", "a": {"b": "no", "c": "4"}}, "a.b", "a.c"),
        ({"a": json.dumps({"b": "2 + 2?"}), "all": [{"x": "4"}]}, "a.b", "all.x"),
    ],
)
def test_nested_fields(read_rows, row, prompt, references):
    (record,) = read_rows(row, columns={"prompt": prompt, "references": references})
    assert (record.prompt, record.references) == (ASKED, ("4",))


def test_a_nested_field_that_is_not_there_is_named(read_rows):
    with pytest.raises(UserError, match=r"no field 'a\.c'.*a\.b"):
        read_rows({"a": {"b": "q"}}, columns={"prompt": "a.c"})
    with pytest.raises(UserError, match=r"line 2: no prompt.*'a\.b'"):
        read_rows({"a": {"b": "q"}}, {"a": {}}, columns={"prompt": "a.b"})


def test_other_fields_are_kept_as_json_values(read, read_rows, tmp_path):
    other = {"day": datetime.date(2025, 1, 2), "loss": float("nan"), "blob": b"\xff", "info": {"tags": ["a"]}}
    table = pyarrow.Table.from_pylist([{"prompt": "q", "chosen": "x", "rejected": "y"} | other])
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    (record,) = read(tmp_path / "rows.parquet")
    expected = {"day": "2025-01-02", "loss": None, "blob": None, "info": {"tags": ["a"]}}
    assert record.fields == as_demonstration(record).fields == expected
    rated = read_rows(*({"prompt": "q", "response": "x", "score": n, "topic": "t", "id": n} for n in (0, 1)))
    assert rated[0].fields == next(as_pairs(rated, Counter(), "")).fields == {"topic": "t"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("decimals")


@given(st.lists(st.integers(-(10**8), 10**8), max_size=4), st.booleans())
def test_decimal_commas(read, folder, thousandths, grouped):
    scores = [number / 1000 for number in thousandths] + [4.5]
    cells = [f"{score:{',' * grouped}.3f}".translate(str.maketrans(",.", ".,")) for score in scores[:-1]] + ["4,5"]
    (folder / "rated.csv").write_text("prompt;response;score\n" + "".join(f"q;1,5;{cell}\n" for cell in cells))
    (record,) = read(folder / "rated.csv")
    assert (record.gold_scores, set(record.answers)) == (tuple(scores), {"1,5"})


@pytest.mark.parametrize("cells", [("1,234", "7"), ("1.234", "4,5"), ("1,234", "4.5")])
def test_a_number_that_may_be_thousands_is_refused(read, write, cells):
    with pytest.raises(UserError, match=r"line 2: .*decimal or a number of thousands"):
        read(write("rated.csv", "prompt;response;score\n" + "".join(f"q;a;{cell}\n" for cell in cells)))


def advice_in(message, name):
    """Each setting that a message advises, as keywords for `read`."""
    for quoted, bare in re.findall(r"(\"data\.\S+=.*?\")|(data\.[\w.]+=[\w.]*)", message):
        key, _, value = shlex.split(quoted or bare.rstrip("."))[0].removeprefix("data.").partition("=")
        value = name if value == "NAME" else value.strip("'")
        yield {"columns": {key.removeprefix("columns."): value}} if "." in key else {key: value}


@pytest.mark.parametrize(
    ("rows", "name"),
    [
        ([{"Frage": "q"}], "Frage"),
        ([{"prompt": "q", "Die Frage?": "r", "question": "s"}], None),
        ([{"prompt": "q", "response": "x", "answer": "y"}], None),
        ([{"prompt": "q", "Response": "x", "response": "y"}], None),
        ([{"prompt": "q"}, {"prompt": "q", "response": "x"}], None),
        ([{"prompt": "q"}, {"messages": [USER, said("4")]}], None),
        ([{"prompt": "q", "response": "x"}, {"prompt": "q", "chosen": "x", "rejected": "y"}], None),
        ([{"prompt": "q", "chosen": "x", "worse": "y"}], "worse"),
        ([{"Frage": "q", "chosen": "It is x", "rejected": "It is y"}], "Frage"),
        ([{"prompt": "q", "output_1": "x", "output_2": "y", "best": 2}], "best"),
        ([{"prompt": "q", "output_1": "x", "output_2": "y", "label": n} for n in (0, 1, 2)], None),
        ([{"prompt": "q", "output_a": "x", "output_b": "y", "label": n} for n in (0, 1)], None),
        ([{"prompt": "q", "answers": ["x", "y"], "preference": 1}], None),
        ([{"prompt": "q", "answers": ["x", "y", "z"], "preference": 0}], None),
        ([{"prompt": "q", "answers": ["x"], "scores": [[1, 2]], "last": [2]}], "last"),
        ([{"prompt": "q", "response": "x", "score": {"help": 1}}], "score.help"),
        ([{"prompt": {"body": "q"}}], "prompt.body"),
        ([{"prompt": "q", "context": {"title": ["t"]}}], "context.title"),
        ([{"question": "q", "choices": TREES, "answer": 7}], None),
    ],
)
def test_each_setting_that_a_refusal_advises_works(read_rows, rows, name):
    with pytest.raises(UserError) as refusal:
        read_rows(*rows)
    advised = list(advice_in(str(refusal.value), name))
    assert advised
    for overrides in advised:
        assert all(isinstance(record.prompt[-1], Message) for record in read_rows(*rows, **overrides))


@pytest.mark.parametrize("name", ["_step", "globalStep", "train/global_step", "policy_version", "meta.step"])
def test_a_step_under_another_name_is_never_pooled(read_rows, name):
    def logged(name):
        outer, _, inner = name.partition(".")
        return [{"prompt": "q", "completion": "a", "reward": 1, outer: {inner: s} if inner else s} for s in (0, 10)]

    with pytest.raises(UserError, match=f"by the column '{name}'"):
        read_rows(*logged(name), setting="method.samples")
    assert len(read_rows(*logged(name), setting="method.samples", columns={"step": ""})[0].answers) == 2
    assert len(read_rows(*logged("first_error_step"), setting="method.samples")[0].answers) == 2


@pytest.mark.parametrize(
    "row",
    [
        {"answerA": "Oak", "answerB": "Pear", "answerC": "Elm", "label": "B"},
        {"answer0": "Oak", "answer1": "Pear", "answer2": "Elm", "label": 1},
        {"option_0": "Oak", "option_1": "Pear", "option_2": "Elm", "answer": 1},
        {"options": ["Oak", "Pear", "Elm"], "answer": "B. Pear"},
    ],
)
def test_three_answers_and_a_label_are_choices(read_rows, row):
    (record,) = read_rows({"question": "Fruit?"} | row)
    assert (record.prompt, right_answers(record)) == (question("Fruit?\nA. Oak\nB. Pear\nC. Elm"), ("B",))


def test_an_open_question_may_have_the_text_of_anothers_choice(read_rows):
    records = read_rows({"question": "p", "choices": ["7", "8"], "answer": "8"}, {"question": "q", "answer": "7"})
    assert list(map(right_answers, records)) == [("B",), ("7",)]


@pytest.mark.parametrize("more", [{"label": "A", "preference_strength": 2}, {"label": "A>B"}])
def test_a_label_says_which_side_won(read_rows, more):
    assert read_rows({"prompt": "q", "response_a": "4", "response_b": "5"} | more)[0].answers == ("4", "5")


@pytest.mark.parametrize(
    "more", [{"references": ["An atlas"]}, {"reasoning": "Deductive"}, {"reasoning": [{"hop": 1, "page": "Oslo"}]}]
)
def test_notes_on_an_answer_are_no_part_of_it(read_rows, more):
    (record,) = read_rows({"question": "Where is Oslo?", "answer": "Norway"} | more)
    assert (record.answers, right_answers(record), record.fields) == (("Norway",), ("Norway",), more)
