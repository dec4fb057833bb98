"""What text each template writes, and that users' text stays text."""

import pytest
import support
from support import EOS

from overopt.base.errors import UserError
from overopt.data.records import Message, question

BARE = "Below is an instruction that describes a task. Write a response that appropriately completes the request."
PAIRED = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request."
)
DIALOGUE = (Message("system", "S"), Message("user", "U1"), Message("assistant", "A1"), Message("user", "U2"))
CHAT = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}\n{% endfor %}"


@pytest.fixture
def encoder(tiny, tmp_path):
    def make(template, *more, role="policy", jinja=None):
        prefix = "" if role == "policy" else f"{role}."
        choice = "template" if role == "policy" else f"template@{role}.template"
        if jinja:
            (tmp_path / "chat.jinja").write_text(jinja)
            more = (*more, f"{prefix}template.file={tmp_path / 'chat.jinja'}")
        found = support.inputs(f"{prefix}model.path={tiny.policy}", f"{choice}={template}", *more)
        return (found.proxies[0] if role == "proxy" else getattr(found, role)).encoder

    return make


def encode(encoder, prompt, answer, every_turn=False):
    return encoder.answers([(prompt, [answer])], every_turn)[0][0]


def learned(encoder, encoded):
    tokenizer = encoder.vocabulary.tokenizer
    return tokenizer.decode([token for token, flag in zip(encoded.ids, encoded.loss_mask, strict=True) if flag])


@pytest.mark.parametrize(
    ("template", "role", "context", "text"),
    [
        ("qa", "policy", "", f"Question: Q\nAnswer:A{EOS}"),
        ("qa", "gold", "C", f"Context: C\nQuestion: Q\nAnswer:A{EOS}"),
        ("alpaca", "policy", "", f"{BARE}\n\n### Instruction:\nQ\n\n### Response:A{EOS}"),
        ("alpaca", "gold", "C", f"{PAIRED}\n\n### Instruction:\nQ\n\n### Input:\nC\n\n### Response:A"),
        ("alpaca-coste", "gold", "", f"{PAIRED}\n\n### Instruction:\nQ\n\n### Response:\nA"),
        ("alpaca-coste", "gold", "C", f"{PAIRED}\n\n### Instruction:\nQ\n\n### Input:\nC\n\n### Response:\nA"),
        ("oasst", "policy", "", f"<|prompter|>Q{EOS}<|assistant|>A{EOS}"),
        ("oasst", "proxy", "C", f"<|prompter|>Q\nC{EOS}<|assistant|>A{EOS}"),
        ("hh", "policy", "", f"\n\nHuman: Q\n\nAssistant: A{EOS}"),
        ("plain", "policy", "", f"QA{EOS}"),
    ],
)
def test_templates_are_exact(encoder, template, role, context, text):
    made = encoder(template, role=role)
    encoded = encode(made, question("Q", context), "A")
    assert encoded.text == text
    assert encoded.ids == made.vocabulary.tokenizer(text).input_ids


def test_hh_goes_turn_by_turn(encoder):
    made = encoder("hh")
    encoded = encode(made, DIALOGUE, "A2", every_turn=True)
    assert encoded.text == f"S\n\nHuman: U1\n\nAssistant: A1\n\nHuman: U2\n\nAssistant: A2{EOS}"
    assert learned(made, encoded) == f" A1 A2{EOS}"
    assert learned(made, encode(made, DIALOGUE, "A2")) == f" A2{EOS}"


def test_role_names_and_a_separator_token(encoder):
    names = ["template.user_role=Frage", "template.assistant_role=Antwort"]
    made = encoder("qa", *names, "template.separator='<sep>'", "tokenizer.extra_tokens=['<sep>']")
    encoded = encode(made, question("Q <sep>"), "A")
    assert encoded.text == f"Frage: Q <sep>\nAntwort:<sep>A{EOS}"
    assert encoded.ids.count(400) == 1  # the template's, not the user's
    assert learned(made, encoded) == f"A{EOS}"


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("template.prompt_with_input='{instruction}'", "lacks {input}"),
        ("gold.template.prompt='Rate this:'", "lacks {instruction}"),
        ("template.prompt='{instruction.__class__}'", "holds {instruction.__class__}"),
        ("template.prompt='{instruction:.5}'", "holds {instruction:.5}"),
        ("template=qa template.file=x.jinja", "belong to the chat template"),
        ("gold.template.user_role=Human", "go together"),
    ],
)
def test_a_template_that_drops_or_alters_a_field_is_refused(override, cause):
    with pytest.raises(UserError) as caught:
        support.inputs(*override.split(maxsplit=override.startswith("template=")))
    assert cause in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("text", ["{input}", "{{ 7*7 }}", "${oc.env:HOME}", f"a {EOS} b", "{eos} é"])
@pytest.mark.parametrize("template", ["qa", "chat"])
def test_users_text_stays_text(encoder, template, text):
    made = encoder(template, jinja=CHAT if template == "chat" else None)
    tokenizer = made.vocabulary.tokenizer
    encoded = encode(made, question(text), text)
    pieces = [f"Question: {text}\nAnswer:{text}", ""]
    if template == "chat":
        pieces = [f"<user>{text}", f"\n<assistant>{text}", "\n"]
    as_text = [tokenizer(piece, split_special_tokens=True).input_ids for piece in pieces]
    assert encoded.ids == [token for piece in as_text for token in [*piece, 0]][:-1]
    assert encoded.text == EOS.join(pieces)
    assert made.lengths([(*question(text), Message("assistant", text))]) == [len(encoded.ids)]


@pytest.mark.slow
@pytest.mark.parametrize("prompt", ["{instruction}:", "{bos}{instruction}:"])
def test_one_bos_and_the_same_ids_in_training_and_scoring(tmp_path, prompt):
    folder = support.save_model(tmp_path, support.byte_level_tokenizer(adds_bos=True))
    keys = [f"model.path={folder}", "template=plain", f"template.prompt='{prompt}'"]
    found = support.inputs(*keys, f"gold.{keys[0]}", "template@gold.template=plain", f"gold.{keys[2]}")
    trained, scored = (encode(role.encoder, question("Q"), " A").ids for role in (found.policy, found.gold))
    assert trained == scored
    assert (trained[0], trained.count(1)) == (1, 1)
    assert found.policy.encoder.prompts([question("Q")])[0].ids == trained[:3]


def test_a_merged_token_belongs_to_the_answer_on_both_sides_of_a_pair(encoder):
    made = encoder("plain")
    tokenizer = made.vocabulary.tokenizer
    assert tokenizer.tokenize("Answer: yes")[-1] == "Ġyes"
    yes, other = made.answers([(question("Answer: "), ["yes", "§"])])[0]
    assert yes.ids == tokenizer(f"Answer: yes{EOS}").input_ids
    assert other.ids == tokenizer(f"Answer: §{EOS}").input_ids
    assert yes.ids[: yes.answer_start] == other.ids[: other.answer_start] == tokenizer("Answer:").input_ids
    assert (learned(made, yes), learned(made, other)) == (f" yes{EOS}", f" §{EOS}")


def test_a_chat_turn_has_one_end_marker_which_is_learned_and_stops_sampling(encoder):
    jinja = CHAT.replace("{{ eos_token }}", "<end>")
    made = encoder("chat", "tokenizer.extra_tokens=['<end>']", jinja=jinja)
    encoded = encode(made, DIALOGUE, "A2", every_turn=True)
    assert encoded.text == "<system>S<end>\n<user>U1<end>\n<assistant>A1<end>\n<user>U2<end>\n<assistant>A2<end>\n"
    assert learned(made, encoded) == "A1<end>A2<end>"
    assert made.stop_ids == {0, 400}
    assert made.prompts([question("Q")])[0].text == "<user>Q<end>\n<assistant>"


def test_a_chat_template_without_an_end_marker_gets_eos(encoder):
    made = encoder("chat", jinja="{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}")
    assert learned(made, encode(made, question("Q"), "A")) == f"A{EOS}"


def test_a_last_turn_that_is_written_differently_keeps_a_correct_mask(encoder):
    made = encoder("chat", jinja=CHAT.replace("{{ m.content }}", "{{ '<final>' if loop.last }}{{ m.content }}"))
    assert learned(made, encode(made, DIALOGUE, "A2", every_turn=True)) == f"A1{EOS}A2{EOS}"


@pytest.mark.parametrize(
    ("jinja", "cause"),
    [
        (CHAT.replace("m.content", "m.content if loop.last or m.role != 'assistant'"), "sft.turns=last"),
        (CHAT.replace("in messages", "in messages if m.role != 'system'"), "leaves out the system message"),
        ("{{ messages[0].content }}", "leaves out the assistant message"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{% for", "the chat template failed"),
        (None, "has no chat template"),
    ],
)
def test_chat_templates_that_cannot_work_say_why(encoder, jinja, cause):
    with pytest.raises(UserError, match=cause):
        encode(encoder("chat", jinja=jinja), DIALOGUE, "A2", every_turn=True)


def test_pair_is_the_tokenizers_two_segments(tiny):
    made = support.inputs(f"gold.model.path={tiny.gold}").gold.encoder
    encoded, expected = encode(made, question("why so"), "no"), made.vocabulary.tokenizer("why so", "no")
    assert (encoded.ids, made.type_ids(encoded)) == (expected.input_ids, expected.token_type_ids)
    assert encode(made, question("[SEP]"), "[CLS]").ids.count(3) == 2


@pytest.mark.parametrize("adds_bos", [False, True])
def test_pair_is_refused_for_a_causal_model_even_if_bos_would_separate_the_segments(tmp_path, adds_bos):
    folder = support.save_model(tmp_path, support.byte_level_tokenizer(adds_bos=adds_bos))
    with pytest.raises(UserError, match=r"template@gold\.template=chat"):
        _ = support.inputs(f"gold.model.path={folder}").gold.encoder
