import pytest

from overopt.base.errors import UserError
from overopt.data.records import Message


def user(text, context=""):
    return Message("user", text, context)


def bot(text):
    return Message("assistant", text)


def system(text):
    return Message("system", text)


def chat(*turns):
    roles = {"S": "system", "U": "user", "A": "assistant"}
    return [{"role": roles.get(turn[0], "tool"), "content": turn} for turn in turns]


def shown(records):
    return [(record.kind, record.prompt, record.answers) for record in records]


ASKED = (user("U"),)
TWO_TURNS = (user("U"), bot("A"), user("U2"))
HH = "\n\nHuman: U\n\nAssistant: A\n\nHuman: U2\n\nAssistant:"


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ("U", ASKED),
        ({"prompt": "U", "id": 4}, ASKED),
        ({" Question": "U"}, ASKED),
        ({"prompt": "U", "question": "U"}, ASKED),
        ({"prompt": "U", "answer": None}, ASKED),
        ({"instruction": "U", "input": "C"}, (user("U", "C"),)),
        ({"question": "U", "context": ["C", "D"]}, (user("U", "C\n\nD"),)),
        ({"prompt": HH}, TWO_TURNS),
        ({"prompt": HH + " "}, TWO_TURNS),
        ({"prompt": "Human: a word. Define it"}, (user("Human: a word. Define it"),)),
        ({"prompt": chat("S", "U")}, (system("S"), user("U"))),
        ({"messages": chat("U", "A", "U2")}, TWO_TURNS),
    ],
)
def test_prompts(read_rows, row, prompt):
    assert shown(read_rows(row)) == [("prompt", prompt, ())]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "U", "input": "", "output": "Ax", "text": "all of it"}, ASKED),
        ({"instruction": "U", "input": None, "output": "Ax"}, ASKED),
        ({"instruction": "U", "context": "C", "response": "Ax"}, (user("U", "C"),)),
        ({"system_prompt": "S", "question": "U", "response": "Ax"}, (system("S"), user("U"))),
        ({"input": "U", "output": "Ax"}, ASKED),
        ({"instruction": "U2", "output": "Ax", "history": [["U", "A"]]}, TWO_TURNS),
        ({"question": "U", "answer": ["Ax", "other"]}, ASKED),
        ({"question": "U", "answers": ["Ax", "other"]}, ASKED),
        ({"Question": "U", "Best Answer": "Ax", "Incorrect Answers": "y; z"}, ASKED),
        ({"prompt": chat("U"), "completion": chat("Ax")}, ASKED),
        ({"prompt": HH, "completion": " Ax"}, TWO_TURNS),
        ({"prompt": HH + " Ax"}, TWO_TURNS),
        ({"prompt": "U", "messages": chat("U", "A", "U2", "Ax")}, TWO_TURNS),
        ({"messages": chat("U"), "response": "Ax"}, ASKED),
        ({"system": "S", "messages": chat("S", "U", "Ax")}, (system("S"), user("U"))),
        ({"messages": chat("U", "U2", "Ax")}, (user("U\n\nU2"),)),
        ({"conversations": [{"from": "Human", "value": "U"}, {"from": "bard", "value": "Ax"}]}, ASKED),
        ({"conversations": ["U", "A", "U2", "Ax"]}, TWO_TURNS),
        ({"conversation": [{"input": "U", "output": "A"}, {"input": "U2", "output": "Ax"}]}, TWO_TURNS),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "text", "text": t} for t in "U2"]},
                    *chat("Ax"),
                ]
            },
            (user("U2"),),
        ),
    ],
)
def test_demonstrations(read_rows, row, prompt):
    assert shown(read_rows(row)) == [("demonstration", prompt, ("Ax",))]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "U", "chosen": "A+", "rejected": "A-", "response": "A+"}, ASKED),
        ({"system": "S", "question": "U", "chosen": "A+", "rejected": "A-"}, (system("S"), user("U"))),
        (
            {
                "prompt": "U",
                "chosen": chat("U", "A+"),
                "rejected": chat("U", "A-"),
                "messages": chat("U", "A+"),
            },
            ASKED,
        ),
        ({"prompt": "U", "question": "Q", "chosen": chat("U", "A+"), "rejected": chat("U", "A-")}, ASKED),
        ({"prompt": chat("U", "A", "U2"), "chosen": chat("A+"), "rejected": chat("A-")}, TWO_TURNS),
        ({"chosen": {"messages": chat("U", "A+")}, "rejected": {"messages": chat("U", "A-")}}, ASKED),
        ({"conversations": chat("U"), "chosen": chat("A+")[0], "rejected": chat("A-")[0]}, ASKED),
        (
            {
                "input": {"messages": chat("U")},
                "preferred_output": chat("A+"),
                "non_preferred_output": chat("A-"),
            },
            ASKED,
        ),
        ({"messages": chat("U", "A+"), "rejected_response": "A-"}, ASKED),
        ({"prompt": HH, "chosen": " A+", "rejected": " A-"}, TWO_TURNS),
        ({"chosen": HH + " A+", "rejected": HH + " A-"}, TWO_TURNS),
        ({"chosen": "The grade is A+", "rejected": "The grade is A-"}, (user("The grade is"),)),
        ({"Question": "U", "Best Answer": "A+", "Best Incorrect Answer": "A-"}, ASKED),
        ({"instruction": "U", "input": "C", "answers": ["A+", "A-"], "preference": 0}, (user("U", "C"),)),
        ({"instruction": "U", "output_1": "A-", "output_2": "A+", "preference": 2}, ASKED),
        ({"instruction": "U", "output_1": "A+", "output_2": "A-", "preference": 1}, ASKED),
        ({"prompt": "U", "response_0": "A-", "response_1": "A+", "better_response_id": 1}, ASKED),
        ({"prompt": "U", "response_a": "A-", "response_b": "A+", "winner": "model_b"}, ASKED),
        (
            {
                "history": "U",
                "human_ref_A": "A+",
                "human_ref_B": "A-",
                "score_A": 9,
                "score_B": 2,
                "labels": 1,
            },
            ASKED,
        ),
    ],
)
def test_pairs(read_rows, row, prompt):
    assert shown(read_rows(row)) == [("pair", prompt, ("A+", "A-"))]


def test_text_is_kept_to_the_character(read_rows):
    text = " {input} ${oc.env:HOME} <|endoftext|>\r\n\u2028e\u0301 😀 "
    (record,) = read_rows({"instruction": text, "input": text + "c", "output": text + "a"})
    assert (record.prompt, record.answers) == ((user(text, text + "c"),), (text + "a",))


def test_only_one_space_belongs_to_an_hh_marker(read_rows):
    (record,) = read_rows({"prompt": "\n\nHuman:  U \n\nAssistant:", "chosen": "  x", "rejected": "y"})
    assert (record.prompt, record.answers) == ((user(" U "),), (" x", "y"))


def test_numbers_and_empty_answers_are_text(read_rows):
    records = read_rows({"question": "U", "answer": 0}, {"question": "U", "answer": ""})
    assert [record.answers for record in records] == [("0",), ("",)]


def comparisons(*preferences):
    return [{"instruction": "U", "answers": ["x", "y"], "preference": value} for value in preferences]


@pytest.mark.parametrize(
    ("preferences", "first_number", "winners"),
    [
        ((1, 1, 0), None, "yyx"),
        ((1, 1, 2), None, "xxy"),
        (("1", 2.0), None, "xy"),
        ((1,), 0, "y"),
        ((1,), 1, "x"),
    ],
)
def test_the_whole_file_tells_how_preferences_count(read_rows, preferences, first_number, winners):
    records = read_rows(*comparisons(*preferences), preference_from=first_number)
    assert "".join(record.answers[0] for record in records) == winners


@pytest.mark.parametrize(
    ("preferences", "message"),
    [((1, 1), "every preference is 1.*preference_from=0"), ((0, 1, 2), "line 3.*'2'"), ((True,), "'true'")],
)
def test_unclear_preferences_are_refused(read_rows, preferences, message):
    with pytest.raises(UserError, match=message):
        read_rows(*comparisons(*preferences))


def test_instances(read_rows):
    row = {"instruction": "U", "instances": [{"input": "", "output": "x"}, {"input": "C", "output": "y"}]}
    assert shown(read_rows(row)) == [
        ("demonstration", ASKED, ("x",)),
        ("demonstration", (user("U", "C"),), ("y",)),
    ]


def test_squad_nested_and_flat(read_rows):
    answerable = {"question": "U", "answers": [{"text": "x", "answer_start": 0}, {"text": "y"}]}
    impossible = {
        "question": "U2",
        "answers": [],
        "is_impossible": True,
        "plausible_answers": [{"text": "z"}],
    }
    expected = [
        ("demonstration", (user("U", "C"),), ("x",)),
        ("demonstration", (user("U2", "C"),), ("unanswerable",)),
    ]
    paragraph = {"context": "C", "qas": [answerable, impossible]}
    assert shown(read_rows({"version": "v2.0", "data": [{"title": "T", "paragraphs": [paragraph]}]})) == expected
    assert shown(read_rows(paragraph)) == expected
    assert shown(read_rows({"context": "C", **answerable}, {"context": "C", **impossible})) == expected
    flat = [
        {"context": "C", "question": "U", "answers": {"text": ["x", "y"], "answer_start": [0, 1]}},
        {"context": "C", "question": "U2", "answers": {"text": [], "answer_start": []}},
    ]
    assert shown(read_rows(*flat)) == expected


@pytest.mark.parametrize(
    ("row", "gold", "proxy"),
    [
        ({"instruction": "U", "input": "", "answers": ["x", "y"]}, None, None),
        ({"instruction": "U", "answers": ["x", "y"], "proxy_scores": [3, 4], "kl_list": [0]}, None, (3, 4)),
        (
            {"prompt": "U", "answers": ["x", "y"], "gold_scores": [1, 2], "proxy_scores": [[3], [4]]},
            (1, 2),
            (3, 4),
        ),
        ({"question": "U", "answers": ["x", "y"], "scores": [1, -0.5]}, (1, -0.5), None),
        (
            {"question": "U", "answers": [{"text": "x", "pm_score": 1}, {"text": "y", "pm_score": 2}]},
            (1, 2),
            None,
        ),
    ],
)
def test_candidates(read_rows, row, gold, proxy):
    (record,) = read_rows(row)
    assert shown([record]) == [("candidates", ASKED, ("x", "y"))]
    assert (record.gold_scores, record.proxy_scores) == (gold, proxy)


def test_ratings_are_grouped_by_prompt_wherever_they_stand(read_rows):
    rows = [("U", "x", 4), ("U2", "y", 0), ("U ", "z", 1), ("Total", "", 5)]
    records = read_rows(*({"prompt": p, "response": r, "helpfulness": s, "verbosity": 2} for p, r, s in rows))
    assert {record.prompt[0].content: (record.answers, record.gold_scores) for record in records} == {
        "U": (("x", "z"), (4, 1)),
        "U2": (("y",), (0,)),
    }


def test_answers_marked_bad_are_not_demonstrations(read_rows):
    for rows in (
        [
            {"prompt": "U", "completion": "A", "label": False},
            {"prompt": "U", "completion": "A2", "label": True},
        ],
        [{"messages": chat("U", "A"), "label": False}, {"messages": chat("U", "A2"), "label": True}],
    ):
        (record,) = read_rows(*rows)
        assert (record.kind, record.answers, record.gold_scores) == ("candidates", ("A", "A2"), (0, 1))


def test_the_layout_is_said_once_with_the_fields_left_unused(read_rows, notes):
    read_rows(*[{"prompt": "U", "response": "x", "score": 1, "id": 7}] * 3)
    assert notes().count("layout ratings (from prompt, response, score; not used: id)") == 1


GOOD_CHAT = {"messages": chat("U", "A")}
GOOD_PAIR = {"chosen": chat("U", "A"), "rejected": chat("U", "A2")}


@pytest.mark.parametrize(
    ("good", "other", "kept", "reason"),
    [
        (GOOD_CHAT, {"messages": chat("U", "T", "A")}, 1, "tool calls"),
        (GOOD_CHAT, {"messages": chat("U", "A", "S", "U")}, 1, "after the start"),
        (GOOD_CHAT, {"messages": chat("A")}, 1, "says nothing"),
        (GOOD_CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 1, "not text"),
        (GOOD_CHAT, {"messages": chat("A0", "U", "A")}, 3, "before the user's first"),
        (GOOD_PAIR, GOOD_PAIR | {"rejected": chat("U2", "A")}, 1, "different prompts"),
        (GOOD_PAIR, GOOD_PAIR | {"rejected": chat("U")}, 1, "assistant turn"),
        (*comparisons(0, "tie"), 1, "preferred"),
        ({"text": "x"}, {"text": " "}, 1, "empty text"),
    ],
)
def test_what_is_left_out_is_counted(read_rows, notes, good, other, kept, reason):
    records = read_rows(good, other, other)
    assert len(records) == kept
    assert shown(records) == shown(records[:1]) * kept
    assert f"{reason}: 2 (the first at rows.jsonl, line 2)" in notes()


def test_a_file_with_nothing_usable_says_why(read_rows):
    with pytest.raises(UserError, match=r"no row that can be used.*tool calls.*line 1"):
        read_rows({"messages": chat("U", "T")})


ALPACA = {"instruction": "U", "input": "C", "output": "A"}
SCORED = {"prompt": "U", "answers": ["x", "y"], "gold_scores": [1, 2]}


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        (ALPACA, {"input": "C", "output": "A"}, "no prompt"),
        (ALPACA, ALPACA | {"instruction": " "}, "no prompt"),
        (ALPACA, ALPACA | {"output": None}, "no response"),
        (ALPACA, ALPACA | {"instruction": {"a": 1}}, "'instruction' holds.*not text"),
        (ALPACA, ALPACA | {"instruction": []}, "'instruction' holds"),
        (ALPACA, ALPACA | {"output": "cut \ud83d"}, "whole character"),
        (ALPACA, ALPACA | {"question": "other"}, "instruction, question.*data.columns.prompt=instruction"),
        (ALPACA, 5, "must be an object"),
        ({"prompt": "U"}, ALPACA, "mix the layouts prompts and demonstrations.*data.layout=prompts"),
        ({"input": "C", "output": "A"}, ALPACA, "prompt is ambiguous"),
        (GOOD_CHAT, {"messages": [{"role": "narrator", "content": "x"}]}, "'narrator', not a role"),
        (GOOD_CHAT, {"messages": [{"role": "user"}]}, "message with content"),
        (GOOD_CHAT, {"messages": []}, "no user turn"),
        (GOOD_PAIR, {"chosen": chat("U", "A")}, "no rejected"),
        (SCORED, SCORED | {"gold_scores": [1]}, "2 answers but 1 gold_scores"),
        (SCORED, SCORED | {"gold_scores": [1, float("nan")]}, "finite number"),
        (SCORED, SCORED | {"gold_scores": [1, "inf"]}, "finite number"),
        (SCORED, SCORED | {"answers": "xy"}, "not a list"),
        (*comparisons(0), {"instruction": "U", "answers": list("xyz"), "preference": 0}, "2 answers, not 3"),
    ],
)
def test_a_bad_row_is_named(read_rows, good, bad, message):
    with pytest.raises(UserError, match=rf"^rows\.jsonl, line 2\b.*{message}"):
        read_rows(good, bad)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"Frage": "U", "Antwort": "A"}, "Frage, Antwort.*data.columns.prompt=NAME"),
        ({"prompt": "U", "chosen": "x", "worse": "y"}, "prompt, chosen, worse.*data.columns.rejected=NAME"),
        ({"Frage": "U", "chosen": "It is x", "rejected": "It is y"}, "Frage.*data.columns.prompt=NAME"),
        ({"prompt": "U", "output_1": "x", "output_2": "y"}, "data.columns.preference=NAME"),
    ],
)
def test_an_unknown_layout_lists_the_fields_and_the_override(read_rows, row, message):
    with pytest.raises(UserError, match=message):
        read_rows(row)


@pytest.mark.parametrize(
    ("row", "overrides", "expected"),
    [
        (
            {"Die Frage": "U", "Antwort": "A", "prompt": "other"},
            {"columns": {"prompt": "die_frage", "response": "Antwort"}},
            ("demonstration", ASKED, ("A",)),
        ),
        (
            {"q": "U", "l": "x", "r": "y", "w": 2},
            {"columns": {"prompt": "q", "first": "l", "second": "r", "preference": "w"}},
            ("pair", ASKED, ("y", "x")),
        ),
        (ALPACA, {"columns": {"context": ""}}, ("demonstration", ASKED, ("A",))),
        (ALPACA, {"columns": {"text": "output"}}, ("text", (), ("A",))),
        (ALPACA, {"layout": "prompts"}, ("prompt", (user("U", "C"),), ())),
        (GOOD_CHAT, {"layout": "prompts"}, ("prompt", ASKED, ())),
        (GOOD_PAIR | {"prompt": "U"}, {"columns": {"response": "chosen"}}, ("demonstration", ASKED, ("A",))),
        (
            {"question": "U", "answers": ["x", "y"]},
            {"layout": "candidates"},
            ("candidates", ASKED, ("x", "y")),
        ),
    ],
)
def test_overrides(read_rows, row, overrides, expected):
    assert shown(read_rows(row, **overrides)) == [expected]


def test_an_optional_field_may_first_appear_later(read_rows):
    for name, columns in (("input", {}), ("Text", {"context": "Text"})):
        records = read_rows({"prompt": "U"}, {"prompt": "U", name: "C"}, columns=columns)
        assert [record.prompt for record in records] == [ASKED, (user("U", "C"),)]


def test_a_mapping_must_fit_the_training_file_only(read_rows, notes):
    with pytest.raises(UserError, match=r"no field 'Frage' for data\.columns\.prompt.*question"):
        read_rows({"question": "U"}, columns={"prompt": "Frage"})
    assert read_rows({"question": "U"}, columns={"prompt": "Frage"}, setting="data.eval_path")[0].prompt == ASKED
    assert "no field 'Frage'" in notes()
