"""From a user's models and files to what is sampled: whose template applies, held-out prompts, and fields."""

import json

import pytest
import support
from support import EOS, document, rows, write_rows

from overopt.base.errors import UserError
from overopt.data.records import question
from overopt.models.roles import check_scorer
from overopt.text.examples import Prompter
from overopt.text.fitting import Tally

JINJA = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
WORDS = "red green blue black white grey pink brown gold teal plum sand".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """The overrides for a chat model as policy, and a chat reward model as proxy and as gold."""
    folder, tokenizer = tmp_path_factory.mktemp("chat"), support.byte_level_tokenizer()
    tokenizer.chat_template = JINJA
    policy = support.save_model(folder / "policy", tokenizer, "llama")
    reward = support.save_model(folder / "reward", tokenizer, "llama", "SequenceClassification", num_labels=1)
    return [f"model.path={policy}", f"proxy.model.path={reward}", f"gold.model.path={reward}"]


@pytest.fixture
def preview(overopt, tmp_path):
    def shown(row, *overrides):
        run = overopt("task=preview", f"data.path={write_rows(tmp_path / 'a.jsonl', [row])}", *overrides)
        return {row["role"]: row["text"] for row in rows(run / "preview.jsonl")}

    return shown


def test_each_model_is_read_through_its_own_template(preview, chat):
    scored = f"<user>Q{EOS}<assistant> (the answer){EOS}"
    assert preview({"prompt": "Q"}, *chat) == {"policy": f"<user>Q{EOS}<assistant>", "proxy": scored, "gold": scored}
    without = preview({"prompt": "Q"}, *chat, "+template.arguments.enable_thinking=false")
    assert without["policy"] == f"<user>Q{EOS}<assistant><think></think>"


@pytest.mark.parametrize("choice", ["template=qa", "template.answer_prefix=' '"])
def test_another_template_is_the_users_choice_and_gets_a_warning(overopt, chat, choice):
    summary = document(overopt(*chat, "method=bon", choice) / "summary.json")
    assert {role: each["name"] for role, each in summary["templates"].items()} == {
        "policy": "qa",
        "proxy": "chat",
        "gold": "chat",
    }
    (warning,) = [each["message"] for each in summary["warnings"] if each["code"] == "template"]
    assert "template=auto" in warning


def test_a_saved_model_remembers_the_templates_arguments(overopt, preview, chat, tmp_path):
    data = write_rows(tmp_path / "b.jsonl", [{"prompt": "Q", "completion": "A"}])
    run = overopt("task=sft", chat[0], f"data.path={data}", "+template.arguments.enable_thinking=false")
    for more in ([], ["+template.arguments.another=1"]):
        assert preview({"prompt": "Q"}, f"model.path={run / 'model'}", *more)["policy"].endswith("<think></think>")


def test_arguments_for_a_model_without_a_chat_template_are_refused(preview):
    for key in ("template", "gold.template"):
        with pytest.raises(UserError, match="to the chat template"):
            preview({"prompt": "Q"}, f"+{key}.arguments.enable_thinking=false")


def test_preview_shows_whether_a_scorer_sees_reasoning(preview, chat, capsys):
    shown = preview({"prompt": "Q", "completion": "<think>\nHm.\n</think>\n\nA"}, *chat, "gold.reasoning=hide")
    assert ["Hm." in shown[role] for role in ("policy", "proxy", "gold")] == [True, True, False]
    assert "gold | template chat | reasoning hidden" in capsys.readouterr().out


def test_held_out_prompts_differ_from_training_prompts_once_cut(tiny, tmp_path):
    asked = [{"prompt": f"Case {number}: " + "so " * 40 + f"is it {WORDS[number % 12]}?"} for number in range(100)]
    path, other = write_rows(tmp_path / "a.jsonl", asked), write_rows(tmp_path / "b.jsonl", asked[:3])
    common = [f"model.path={tiny.policy}", "data.max_prompt_length=30"]
    rest = write_rows(tmp_path / "c.jsonl", asked[3:])
    for files in ([f"data.path={path}"], [f"data.path={rest}", f"data.eval_path={other}"]):
        found = support.inputs(*common, *files)
        held, trained = ({tuple(q.ids) for q in part} for part in (found.held_out, found.training_queries))
        assert (len(held), len(trained), held & trained) == (3, 9, set())
    assert len(found.without(found.held_out, found.records)) == 97 - 24  # as pairs and demonstrations are filtered
    same = write_rows(tmp_path / "d.jsonl", asked[::12])
    with pytest.raises(UserError, match=r"raise data\.max_prompt_length"):
        _ = support.inputs(*common, f"data.path={same}").held_out


@pytest.mark.parametrize(("truncation", "kept"), [("keep_end", "####§"), ("keep_start", "%#####")])
def test_a_huge_prompt_is_not_tokenized_whole(tiny, monkeypatch, truncation, kept):
    found = support.inputs(f"model.path={tiny.policy}", f"data.truncation={truncation}")
    encoder, sizes = found.policy.encoder, []
    wanted = encoder.vocabulary.tokenizer(f"Question: {kept}\nAnswer:").input_ids
    tokenize = encoder.vocabulary.tokenize
    monkeypatch.setattr(encoder.vocabulary, "tokenize", lambda texts: sizes.extend(map(len, texts)) or tokenize(texts))
    limits, huge = found.limits.model_copy(update={"max_prompt_length": len(wanted)}), question(f"%{'#' * 5_000_000}§")
    assert Prompter(encoder, limits, 4).queries([huge], Tally())[0].ids == wanted
    encoder.answers([(huge, ["A"])])
    assert max(sizes) < 10_000


def test_prompts_are_the_first_tokens_of_texts_whose_fields_reach_the_samples(overopt, tiny, tmp_path):
    texts = [
        {
            "text": f"{word} films are the ones that I go to see again",
            "label": number % 2,
            "length": word,
            "a": {"b": 1},
        }
        for number, word in enumerate(WORDS)
    ]
    settings = [f"data.path={write_rows(tmp_path / 'a.jsonl', texts)}", "data.prompt_tokens=6", "eval.prompts=4"]
    run = overopt(*settings, "sft.enabled=true")
    tokenizer = support.byte_level_tokenizer()
    by_prompt = {tokenizer.decode(tokenizer(row["text"]).input_ids[:6]): row for row in texts}
    for sample in rows(run / "samples.jsonl"):
        row = by_prompt[sample["instruction"]]
        assert (sample["label"], sample["data.length"], sample["a"]) == (row["label"], row["length"], {"b": 1})
        assert sample["length"] <= 6
    summary = document(run / "summary.json")
    assert "answers_cut" not in [warning["code"] for warning in summary["warnings"]]
    assert (summary["templates"]["policy"]["name"], summary["stages"][0]["examples"]) == ("plain", 8)
    (query, *_) = support.inputs(f"model.path={tiny.policy}", *settings).held_out
    assert query.ids == tokenizer(by_prompt[query.prompt[0].content]["text"]).input_ids[:6]


def test_prompt_tokens_is_refused_for_rows_that_have_prompts(preview):
    with pytest.raises(UserError, match="makes prompts of plain text"):
        preview({"prompt": "Q"}, "data.prompt_tokens=4")


def test_a_multimodal_models_template_is_found_in_its_processors_file(preview, tmp_path):
    folder = support.save_model(tmp_path / "model", support.byte_level_tokenizer())
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": JINJA}))
    assert preview({"prompt": "Q"}, f"model.path={folder}")["policy"] == f"<user>Q{EOS}<assistant>"


def test_a_huge_answer_is_not_tokenized_whole(tiny, monkeypatch):
    encoder, sizes = support.inputs(f"model.path={tiny.policy}").policy.encoder, []
    tokenize = encoder.vocabulary.tokenize
    monkeypatch.setattr(encoder.vocabulary, "tokenize", lambda texts: sizes.extend(map(len, texts)) or tokenize(texts))
    ((found,),) = encoder.answers([(question("Q"), [f"%{'#' * 5_000_000}"])])
    assert found.ids[:256] == encoder.vocabulary.tokenizer(f"Question: Q\nAnswer:%{'#' * 300}").input_ids[:256]
    assert max(sizes) < 10_000


def test_only_the_policy_leaves_its_own_template_to_continue_a_text_and_its_warning_leads_back(chat):
    found = support.inputs(*chat, "data.prompt_tokens=4")
    assert (found.policy.template.name, found.proxies[0].template.name) == ("plain", "chat")
    (warning,) = found.warnings
    advised = support.inputs(*chat, "data.prompt_tokens=4", warning["message"].split()[-1].rstrip("."))
    assert (advised.policy.template.name, advised.warnings) == ("chat", [])


def test_a_model_fine_tuned_on_texts_continues_them_as_they_are(overopt, preview, tmp_path):
    row = {"text": "What is it that I go to see"}
    run = overopt("task=sft", f"data.path={write_rows(tmp_path / 'b.jsonl', [row])}")
    assert preview(row, f"model.path={run / 'model'}", "data.prompt_tokens=2")["policy"] == "What is"


def test_another_gold_for_the_sentiment_entry_is_told_to_drop_its_labels(tiny):
    named = ["gold=sentiment", f"gold.model.path={tiny.gold}"]
    for attempt in ([], ["gold.label=0", "gold.versus=0"]):
        with pytest.raises(UserError, match=r"set gold\.label=null gold\.versus=null"):
            check_scorer(support.inputs(*named, *attempt).gold)
    check_scorer(support.inputs(*named, "gold.label=null", "gold.versus=null").gold)


def test_pairs_that_tie_because_reasoning_was_cut_off_name_the_token_limit(overopt, chat):
    opened = JINJA.replace("{% endif %}", "<think>{% endif %}")
    with pytest.raises(UserError, match=r"raise sampling\.max_new_tokens"):
        overopt(*chat, f"template.jinja={json.dumps(opened)}", "gold.reasoning=hide", "method=dpo")
