"""Real chat templates, from TRL's package: the generation prompt, reasoning, dates and cuts."""

import datetime
import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import support
import yaml

from overopt.data.records import Message, question
from overopt.text.encoder import Encoder
from overopt.text.fitting import Tally, fit_for_sampling, fit_for_scoring, fit_for_training
from overopt.text.settings import Limits, Template
from overopt.text.vocabulary import Vocabulary

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
KEYS = yaml.safe_load((support.ROOT / "conf/keys/template.yaml").read_text()) | {"name": "chat", "kind": "chat"}
TAKE_PARTS = ("idefics", "llava", "smolvlm")  # they print no content that is a plain string
CONTROL = re.compile(r"<[|｜][^<>\s'\"]+>|<\w+\|>|</?(?:think|assistant|\w+_of_\w+)>|\[/?(?:INST|THINK)\]")
THOUGHT = "<think>\nTwo and two.\n</think>\n\nFour"
DIALOGUE = (Message("user", "Hello there"), Message("assistant", "Good day"), Message("user", "2 + 2?"))


@pytest.fixture
def on_the_fixed_day(monkeypatch):
    clock = SimpleNamespace(now=lambda: datetime.datetime(2024, 7, 26))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)


@pytest.fixture(scope="module")
def vocabulary():
    tokenizer = support.byte_level_tokenizer(adds_bos=True)
    found = {token for name in NAMES for token in CONTROL.findall(source(name))}
    tokenizer.add_tokens(sorted(found), special_tokens=True)
    return Vocabulary(tokenizer)


def source(name):
    return (FOLDER / f"{name}.jinja").read_text()


def encoder(vocabulary, name, for_scorer=False, hides=False, date=None, **arguments):
    template = Template(**KEYS | {"jinja": source(name), "arguments": arguments, "date": date})
    return Encoder(vocabulary, template, context=4096, for_scorer=for_scorer, hides_reasoning=hides)


def switches(name):
    named = [each for each in ("enable_thinking", "thinking") if re.search(rf"(?<![\w.'\"]){each}\b", source(name))]
    return [{}, *({each: state} for each in named[:1] for state in (True, False))]


def expected(vocabulary, name, messages, cue=True, **arguments):
    chat = [each if isinstance(each, dict) else {"role": each.role, "content": each.content} for each in messages]
    if name.startswith(TAKE_PARTS) and not name.startswith("smolvlm_v2"):
        chat = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in chat]
    options = {"add_generation_prompt": cue} | arguments
    return vocabulary.tokenizer.apply_chat_template(chat, chat_template=source(name), tokenize=False, **options)


def encode(made, answer, prompt=DIALOGUE[-1:], **options):
    return made.answers([(prompt, [answer])], **options)[0][0]


def learned(made, encoded):
    return made.vocabulary.tokenizer.decode([i for i, flag in zip(encoded.ids, encoded.loss_mask, strict=True) if flag])


def limits(**changes):
    values = {"min_length": 0, "max_length": 4096, "max_prompt_length": 4096, "overlong": "cut", "stride": None}
    return Limits(**values | {"truncation": "keep_end"} | changes)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_template_of_trl(vocabulary, on_the_fixed_day, name):
    for arguments in switches(name):
        made, scorer = (encoder(vocabulary, name, for_scorer, **arguments) for for_scorer in (False, True))
        for prompt in (DIALOGUE[-1:], DIALOGUE):
            (cue,), text = made.prompts([prompt]), expected(vocabulary, name, prompt, **arguments)
            assert (cue.text, cue.ids) == (text, vocabulary.tokenizer(text, add_special_tokens=False).input_ids)
            assert encode(made, "Four", prompt).text.startswith(text)  # training reads what sampling does
            whole = expected(vocabulary, name, (*prompt, Message("assistant", "Four")), cue=False, **arguments)
            assert encode(scorer, "Four", prompt).text == whole
        reasoned = encode(made, THOUGHT)
        loss = [i for i, flag in zip(reasoned.ids, reasoned.loss_mask, strict=True) if flag]
        assert re.search("Two and two.+Four", learned(made, reasoned), re.DOTALL)
        assert [i in made.stop_ids for i in loss] == [False] * (len(loss) - 1) + [True]
        assert "Two and two." in encode(scorer, THOUGHT).text
        assert "hidden" in encode(scorer, "hidden</think>Four").text
        assert "Good day" in learned(made, encode(made, "Four", DIALOGUE, every_turn=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith("_training")])
def test_a_cut_takes_only_content(vocabulary, name):
    made, scorer = encoder(vocabulary, name), encoder(vocabulary, name, for_scorer=True)
    long, kept = (*DIALOGUE[:2], Message("user", "#" * 300 + "§")), question("#" * 20 + "§")
    wanted = made.prompts([kept])[0].ids
    (cut,) = fit_for_sampling(made.prompts([long])[0], limits(max_prompt_length=len(wanted)), 4096, Tally())
    assert cut.ids == wanted
    wanted = encode(scorer, "Four", kept).ids
    assert fit_for_scoring(encode(scorer, "Four", long), len(wanted))[0].ids == wanted


@pytest.mark.parametrize("truncation", ["keep_end", "keep_start"])
@pytest.mark.parametrize("long", ["system", "user"])
def test_the_longest_turn_gives_way_and_the_markers_stay(vocabulary, truncation, long):
    def prompt(text):
        return tuple(Message(role, text if role == long else "@@") for role in ("system", "user"))

    made, kept = encoder(vocabulary, "qwen2_5"), prompt("#####%" if truncation == "keep_end" else "%#####")
    whole, size = prompt("%" + "#" * 200 + "%"), len(made.prompts([kept])[0].ids)
    settings = limits(max_prompt_length=size, max_length=size + 20, truncation=truncation)
    (cut,) = fit_for_sampling(made.prompts([whole])[0], settings, 4096, Tally())
    assert vocabulary.decode(cut.ids) == expected(vocabulary, "qwen2_5", kept)
    (cut,) = fit_for_training([encode(made, "Four", whole)], settings, 4096, False, Tally())
    assert cut.ids == encode(made, "Four", kept).ids


def test_a_prompt_is_dropped_where_the_markers_alone_fill_the_limit(vocabulary):
    made, tally = encoder(vocabulary, "qwen2_5"), Tally()
    assert fit_for_sampling(made.prompts([question("Why?")])[0], limits(max_prompt_length=9), 4096, tally) == []
    assert tally == {"dropped_markers_too_long": 1}


@pytest.mark.parametrize(
    ("name", "field", "loss"),
    [
        ("qwen3", "reasoning_content", f"{THOUGHT}<|im_end|>"),
        ("qwen3_5_think", "reasoning_content", "Two and two.\n</think>\n\nFour<|im_end|>"),
        ("glm4moe_training", "reasoning_content", "\n<think>Two and two.</think>\nFour<|user|>"),
        ("mistral_large_4", "reasoning_content", f"[THINK]Two and two.[/THINK]Four{support.EOS}"),
        (
            "gptoss",
            "thinking",
            "<|channel|>analysis<|message|>Two and two.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Four<|return|>",
        ),
        ("deepseek_r1_distill", None, "Two and two.\n</think>\n\nFour<｜end▁of▁sentence｜>"),
        ("llama3", None, f"{THOUGHT}<|eot_id|>"),
    ],
)
def test_reasoning_is_learned_and_sampled_in_the_templates_own_form(vocabulary, on_the_fixed_day, name, field, loss):
    made = encoder(vocabulary, name)
    encoded = encode(made, THOUGHT)
    assert learned(made, encoded) == loss
    if field:
        turn = {"role": "assistant", "content": "Four", field: "Two and two."}
        assert encoded.text == expected(vocabulary, name, [DIALOGUE[-1], turn], cue=False)
    cue, drawn = made.prompts([DIALOGUE[-1:]])[0].ids, vocabulary.tokenizer(loss, add_special_tokens=False).input_ids
    answer = made.answer_text(cue, drawn)
    assert re.fullmatch(r"\s*<think>\s*Two and two.\s*</think>\s*Four", answer)
    assert encode(made, answer, sampled=True).ids[: len(cue) + len(drawn)] == cue + drawn
    hiding = encoder(vocabulary, name, for_scorer=True, hides=True)
    assert encode(hiding, answer).ids == encode(hiding, "Four").ids


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3", "deepseek_r1_distill"])
@pytest.mark.parametrize("written", ["Four", "\n Four ", "<think>\nTwo and", "Two</think>Four</think>"])
def test_a_sampled_answer_is_trained_on_as_it_was_drawn(vocabulary, name, written):
    made = encoder(vocabulary, name)
    cue = made.prompts([DIALOGUE[-1:]])[0]
    answer = made.answer_text(cue.ids, vocabulary.tokenizer(written, add_special_tokens=False).input_ids)
    encoded = encode(made, answer, sampled=True)
    assert vocabulary.decode(encoded.ids[: encoded.answer_end]) == cue.text + written


@pytest.mark.parametrize("name", ["qwen3_5_think", "deepseek_r1_distill"])
def test_reasoning_may_lack_the_tag_that_the_template_opens(vocabulary, name):
    made = encoder(vocabulary, name)
    assert encode(made, THOUGHT.removeprefix("<think>\n")).ids == encode(made, THOUGHT).ids


def test_reasoning_that_was_cut_off_is_no_reply(vocabulary):
    made, hiding = encoder(vocabulary, "gptoss"), encoder(vocabulary, "llama3", for_scorer=True, hides=True)
    drawn = vocabulary.tokenizer("<|channel|>analysis<|message|>It is 4", add_special_tokens=False).input_ids
    assert encode(hiding, made.answer_text([0], drawn)).ids == encode(hiding, "").ids


@pytest.mark.parametrize(
    ("name", "default", "chosen"), [("llama3_2", "26 Jul 2024", "03 Feb 2025"), ("gptoss", "2024-07-26", "2025-02-03")]
)
def test_the_date_is_fixed(vocabulary, name, default, chosen):
    assert default in encoder(vocabulary, name).prompts([DIALOGUE])[0].text
    assert chosen in encoder(vocabulary, name, date="2025-02-03").prompts([DIALOGUE])[0].text


@pytest.mark.parametrize("name", ["mistral_v2", "mistral_large_4"])
def test_a_template_that_refuses_an_empty_turn_still_takes_sampled_and_empty_answers(vocabulary, name):
    made, scorer = encoder(vocabulary, name), encoder(vocabulary, name, for_scorer=True)
    assert encode(made, "Four", sampled=True).text == f"{made.prompts([DIALOGUE[-1:]])[0].text}Four{support.EOS}"
    whole = expected(vocabulary, name, [DIALOGUE[-1], Message("assistant", "Four")], cue=False)
    assert encode(scorer, "").text == whole.replace("Four", "")


def test_an_earlier_answers_reasoning_reaches_the_template_though_its_tags_are_control_tokens(vocabulary):
    prompt = (DIALOGUE[0], Message("assistant", THOUGHT), DIALOGUE[2])
    text = expected(vocabulary, "deepseek_r1_distill", prompt)
    assert "Two and two" not in text
    assert encoder(vocabulary, "deepseek_r1_distill").prompts([prompt])[0].text == text


@pytest.mark.parametrize("name", ["laguna", "lfm2_v3", "deepseekv3_v5"])
def test_a_cut_finds_the_markers_around_earlier_reasoning(vocabulary, name):
    made, scorer = encoder(vocabulary, name), encoder(vocabulary, name, for_scorer=True)
    system, asked = Message("system", "@\n\n@"), Message("user", "#" * 200 + "§")
    earlier = (DIALOGUE[0], Message("assistant", THOUGHT))
    long, kept = (system, *earlier, asked), (system, Message("user", "#" * 20 + "§"))
    wanted = made.prompts([kept])[0].ids
    (cut,) = fit_for_sampling(made.prompts([long])[0], limits(max_prompt_length=len(wanted)), 4096, Tally())
    assert cut.ids == wanted
    wanted = encode(scorer, THOUGHT, kept).ids
    assert fit_for_scoring(encode(scorer, THOUGHT, long), len(wanted))[0].ids == wanted


def test_an_instruction_of_several_paragraphs_outlasts_its_long_input(vocabulary):
    made, instruction = encoder(vocabulary, "qwen2_5"), "@@@\n\n%%%"
    wanted = made.prompts([question(instruction, "#" * 20 + "§")])[0].ids
    whole = made.prompts([question(instruction, "#" * 300 + "§")])[0]
    assert fit_for_sampling(whole, limits(max_prompt_length=len(wanted)), 4096, Tally())[0].ids == wanted
