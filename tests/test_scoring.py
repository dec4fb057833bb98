import pytest
import support
import torch
import transformers
from support import EOS

from overopt.data.records import question
from overopt.errors import UserError


def scorer(folder, *overrides):
    return support.scorer(support.inputs(f"gold.model.path={folder}", *overrides).gold)


def classifier(folder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module", params=["gpt_neox", "gpt2"])
def causal(request, tmp_path_factory):
    tokenizer = support.byte_level_tokenizer()
    tokenizer.pad_token = EOS
    folder = tmp_path_factory.mktemp("causal")
    return support.save_model(folder, tokenizer, request.param, "SequenceClassification", num_labels=1, pad_token_id=0)


@pytest.mark.parametrize("pooling", ["last", "mean"])
@torch.no_grad()
def test_scores_in_a_padded_batch_are_those_of_each_text_alone_though_pad_is_eos(causal, pooling):
    answers = ["yes", "no, and at much greater length"]
    made = scorer(causal, "template@gold.template=oasst", f"gold.pooling={pooling}")
    scores = made.score([(question("Q"), answer) for answer in answers])
    model, tokenizer = classifier(causal)
    for answer, score in zip(answers, scores, strict=True):
        ids = tokenizer(f"<|prompter|>Q{EOS}<|assistant|>{answer}{EOS}", return_tensors="pt").input_ids
        per_token = model.score(model.base_model(ids).last_hidden_state)[0, :, 0]
        assert score == pytest.approx(float(per_token[-1] if pooling == "last" else per_token.mean()), abs=1e-5)
    assert abs(scores[0] - scores[1]) > 1e-3


def test_the_tokenizers_padding_side_does_not_matter(tmp_path):
    texts, scores = [(question("Q"), "a"), (question("Q"), "a longer one")], []
    for side in ("left", "right"):
        tokenizer = support.wordpiece_tokenizer()
        tokenizer.padding_side = side
        folder = support.save_model(tmp_path / side, tokenizer, "bert", "SequenceClassification", num_labels=1)
        scores += [scorer(folder).score(texts)[0], scorer(folder).score(texts[:1])[0]]
    assert scores == pytest.approx([scores[0]] * 4, abs=1e-5)


@torch.no_grad()
def test_the_prompt_gives_way_first_and_is_counted(tmp_path):
    tokenizer = support.wordpiece_tokenizer()
    folder = support.save_model(
        tmp_path, tokenizer, "bert", "SequenceClassification", num_labels=1, max_position_embeddings=8
    )
    made = scorer(folder)
    scores = made.score([(question("a b c d e f"), "x y z"), (question("a b"), "s t u v w x y z")] * 2)[:2]
    model, _ = classifier(folder)
    expected = [
        float(model(**tokenizer(*kept, return_tensors="pt")).logits) for kept in [("e f", "x y z"), (" ", "s t u v w")]
    ]
    assert scores == pytest.approx(expected, abs=1e-5)
    assert made.tally == {"cut_prompt": 4, "cut_answer": 2}


def test_a_language_model_is_refused_as_gold(tiny):
    with pytest.raises(UserError, match="random head"):
        scorer(tiny.policy, "template@gold.template=qa")


def test_a_config_that_claims_a_head_it_lacks_is_refused(tmp_path):
    folder = support.save_model(tmp_path, support.byte_level_tokenizer(), num_labels=1)
    config = folder / "config.json"
    config.write_text(config.read_text().replace("ForCausalLM", "ForSequenceClassification"))
    with pytest.raises(UserError, match=r"no weights for score\.weight"):
        scorer(folder, "template@gold.template=qa")


@torch.no_grad()
def test_a_classifier_gives_the_named_label_or_margin(tmp_path):
    labels = {0: "bad", 1: "GOOD"}
    folder = support.save_model(
        tmp_path, support.wordpiece_tokenizer(), "bert", "SequenceClassification", id2label=labels
    )
    model, tokenizer = classifier(folder)
    bad, good = model(**tokenizer("q", "a", return_tensors="pt")).logits[0].tolist()
    item = [(question("q"), "a")]
    assert scorer(folder, "gold.label=good").score(item) == pytest.approx([good], abs=1e-5)
    assert scorer(folder, "gold.label=1", "gold.versus=bad").score(item) == pytest.approx([good - bad], abs=1e-5)
    with pytest.raises(UserError, match="labels are bad, GOOD"):
        scorer(folder)


def test_pickled_weights_load_only_when_asked(tiny, tmp_path):
    model, tokenizer = classifier(tiny.gold)
    tokenizer.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"gold\.model\.allow_pickle=true"):
        scorer(tmp_path)
    item = [(question("q"), "a")]
    assert scorer(tmp_path, "gold.model.allow_pickle=true").score(item) == pytest.approx(scorer(tiny.gold).score(item))
