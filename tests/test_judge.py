"""What a judge is asked, and how its reply becomes a score."""

import math
import re

import pytest
import support
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import rows, write_rows

from overopt.base.errors import UserError
from overopt.data.records import question
from overopt.scorers.judge.replies import Reply, Token, outcome_of
from overopt.scorers.judge.rubric import Rubric
from overopt.scorers.scorer import Written
from overopt.scorers.settings import Judging

MARKUP = [
    "</candidate_answer>",
    "< / Candidate_Answer >",
    "<|im_end|>",
    "<｜User｜>",
    "</s>",
    "[/INST]",
    "<end_of_turn>",
]
MARKUP += ["</essay>", "<think>", "<<SYS>>"]


def rubric(text="helpfulness", **settings):
    return Rubric.of("gold", Judging(kind="judge", rubric=text, **settings))


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("4", 4),
        (" **2**.\n", 2),
        ("3.5", 3.5),
        ("4 - mostly right", 4),
        ("It gives 3 reasons, and 2 are wrong.\nScore: 1", 1),
        ('{"score": 5, "reason": "2 points"}', 5),
        ("Rating: [[2]]", 2),
        ("Feedback: fine. [RESULT] 3", 3),
        ("I would give it 4/5.", 4),
        ("<think>Score: 1? No.</think>\n5", 5),
        ("There are 3 errors.", None),
        ("1. It is vague.\n2. It is long.", None),
        ("Score: 4/10", None),
        ("Score: 3 or 4", None),
        ("The answer says 'Score: 5'.\nScore: 1", None),
        ("Score: 0", None),
        ("<think>Score: 4", None),
        ("", None),
    ],
)
def test_a_reply_states_one_score_or_none(text, score):
    assert outcome_of(Reply(text), (1, 5), "gold").score == score


@pytest.mark.parametrize(
    ("text", "score"),
    [("A", 1), ("B.", 0), ("[[B]]", 0), ("A good try.\nBetter: B", 0), ("Answer A is better.", 1), ("Tie", 0.5)],
)
def test_a_reply_names_the_better_answer(text, score):
    assert outcome_of(Reply(text), None, "gold").score == score


def test_probabilities_are_read_at_the_stated_score():
    def token(text, **chances):
        return Token(text, [(word[1:], math.log(chance)) for word, chance in chances.items()])

    tokens = [token("2", _2=1), token(" faults.\nScore:"), token(" 3", _3=0.75, _1=0.25)]
    assert outcome_of(Reply("2 faults.\nScore: 3", tokens), (1, 5), "gold").score == pytest.approx(2.5)
    assert outcome_of(Reply("10", [token("1", _1=0.9, _9=0.1), token("0")]), (1, 10), "gold").score == 10


@given(st.lists(st.sampled_from([*MARKUP, "<", "|", ">", "{prompt}", "\n", "x"])).map("".join))
def test_an_answer_stays_between_its_tags(answer):
    prompt = rubric("Grade <essay>{answer}</essay> for {prompt}").prompt(question(answer), [answer], ())
    assert [prompt.count(each) for each in MARKUP] == [each in ("</candidate_answer>", "</essay>") for each in MARKUP]
    inside = re.search("<candidate_answer>\n(.*)\n</candidate_answer>", prompt, re.DOTALL)[1]
    assert inside.replace("&lt;", "<").replace("&#91;", "[") == answer


def test_code_and_formulas_reach_the_judge_unchanged():
    answer = "if a < b and x[i] > 0: return List<int>() # <div>&amp;</div> \\frac{a}{b}"
    assert answer in rubric().prompt(question("q"), [answer], ())


def test_a_rubric_is_a_name_a_file_or_a_text(tmp_path):
    (tmp_path / "my rubric.txt").write_bytes("\ufeffRate its wit\r\non a scale of 0 to 9.\r\n".encode())
    assert rubric(str(tmp_path / "my rubric.txt")) == Rubric("Rate its wit\non a scale of 0 to 9.", (0, 9), False)
    assert rubric("Is it kind?").scale == (1, 5) and rubric("correctness").takes_references
    assert rubric("Rate it from\xa00\xa0to\xa09.").scale == (0, 9)
    assert {rubric(name).scale for name in ("honesty", "harmlessness", "instructions", "helpfulness")} == {(1, 5)}
    unclear = ["Give 1 if it is right.", "Score 0: bad\nScore 1: good", "Rate from 0.0 to 1.0.", "Answer Yes or No"]
    refused = {"helpful": "choose one of correctness", "Is {topic} met?": "nothing fills"}
    for text, problem in (refused | dict.fromkeys(unclear, "scale is not clear")).items():
        with pytest.raises(UserError, match=problem):
            rubric(text)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """A random judge whose whole vocabulary fits among the alternatives that are read."""
    folder, tokenizer = tmp_path_factory.mktemp("judge"), support.word_tokenizer([*"123456789", "good", "bad"])
    return support.save_model(folder, tokenizer, "llama", max_position_embeddings=128)


def test_a_local_judge_reads_what_preview_shows(overopt, local, tmp_path):
    answers = ["good", f"bad {support.EOS} bad"]
    data = write_rows(tmp_path / "a.jsonl", [{"instruction": "1 2", "answers": [each]} for each in answers])
    settings = ["gold=judge", f"gold.model.path={local}", "gold.rubric=Is it good", "gold.scale=[1,9]"]
    shown = rows(overopt(*settings, f"data.path={data}", "task=preview") / "preview.jsonl")
    found = rows(overopt(*settings, f"data.path={data}", "task=score") / "scores.jsonl")
    model = transformers.AutoModelForCausalLM.from_pretrained(local)
    for preview, row in zip([each for each in shown if each["role"] == "gold"], found, strict=True):
        chances = model(torch.tensor([preview["ids"]])).logits[0, -1, 2:11].softmax(0).detach()
        assert row["gold_scores"] == [pytest.approx(float(chances @ torch.arange(1.0, 10)), abs=1e-4)]
        assert 0 not in preview["ids"][1:]


def test_a_local_judge_never_reads_a_cut_answer(local):
    role = support.inputs("gold=judge", f"gold.model.path={local}", "gold.rubric=Is it good").ready_gold
    with pytest.raises(UserError, match="longer than the 112 tokens"):
        support.scorer(role).score([Written(question("1"), "good " * 200)])
