import json
import shutil

import peft
import pytest
import support
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import EOS

from overopt.base.errors import UserError
from overopt.data.records import question
from overopt.models.loading import device, save_model
from overopt.models.reward_model import load_reward_model, untrained_reward_model
from overopt.scorers.classifier import ModelScorer
from overopt.scorers.scorer import Written

ANSWERS = ["yes", "no, and at much greater length"]
ITEMS = [Written(question("Q"), answer) for answer in ANSWERS]
OASST = "template@gold.template=oasst"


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


def texts(tokenizer):
    return [tokenizer(f"<|prompter|>Q{EOS}<|assistant|>{each}{EOS}", return_tensors="pt").input_ids for each in ANSWERS]


@torch.no_grad()
def read_at(model, tokenizer, pooling):
    """Each of `ITEMS` alone."""
    if pooling == "last":
        return [float(model(ids).logits) for ids in texts(tokenizer)]
    per_token = [model.score(model.base_model(ids).last_hidden_state)[0, :, 0] for ids in texts(tokenizer)]
    return [float(each.mean() if pooling == "mean" else each[-1]) for each in per_token]


def edit_json(file, without=(), **changes):
    kept = {key: value for key, value in support.document(file).items() if key not in without}
    file.write_text(json.dumps(kept | changes))


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["null", "last", "last_attended", "mean"])
def test_scores_in_a_padded_batch_are_those_of_each_text_alone_though_pad_is_eos(causal, pooling):
    scores = scorer(causal, OASST, f"gold.pooling={pooling}").score(ITEMS).values
    assert scores == pytest.approx(read_at(*classifier(causal), pooling.replace("null", "last")), abs=1e-5)
    assert read_at(*classifier(causal), "last") != pytest.approx(
        read_at(*classifier(causal), "last_attended"), abs=0.01
    )


@pytest.mark.slow
@pytest.mark.parametrize("start", ["language model", "reward model", "pad ends the template"])
def test_a_proxy_scores_alike_in_training_once_saved_and_in_transformers(causal, tiny, tmp_path, start):
    folder, more = causal if start == "reward model" else tiny.policy, []
    if start == "pad ends the template":
        more = ["gold.tokenizer.pad_token='<pad>'", "gold.template.end='<pad>'"]
    role = support.inputs(f"gold.model.path={folder}", OASST, "gold.pooling=last", *more).gold
    trained = untrained_reward_model(role, 0)
    in_training = ModelScorer(trained, "proxy", 999).score(ITEMS).values
    save_model(trained.model, role, tmp_path)
    model, _ = classifier(tmp_path)
    rows = [side for (side,) in role.encoder.answers([(prompt, [answer]) for prompt, answer, *_ in ITEMS])]
    assert [model(torch.tensor([row.ids])).logits.item() for row in rows] == pytest.approx(in_training, abs=1e-6)
    assert scorer(tmp_path).score(ITEMS).values == pytest.approx(in_training, abs=1e-6)
    assert support.scorer(role.saved_in(tmp_path)).score(ITEMS).values == pytest.approx(in_training, abs=1e-6)
    if start == "reward model":
        assert in_training == pytest.approx(read_at(*classifier(causal), "last"), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["score", "value_head"])
def test_openrlhfs_head_of_one_row_is_read_at_the_last_attended_token(causal, tmp_path, head):
    folder = shutil.copytree(causal, tmp_path / "openrlhf")
    weights = load_file(folder / "model.safetensors")
    weights[f"{head}.weight"] = weights.pop("score.weight")
    save_file(weights, folder / "model.safetensors")
    marks = {"value_head_prefix": head, "architectures": ["RewardModel"]} if head == "value_head" else {}
    edit_json(folder / "config.json", without=("id2label", "label2id", "num_labels"), **marks)
    wanted = read_at(*classifier(causal), "last_attended")
    assert scorer(folder, OASST).score(ITEMS).values == pytest.approx(wanted, abs=1e-5)
    role = support.inputs(f"gold.model.path={folder}", OASST).gold
    save_model(untrained_reward_model(role, 0).model, role, tmp_path / "again")
    assert read_at(*classifier(tmp_path / "again"), "last") == pytest.approx(wanted, abs=1e-5)
    assert scorer(tmp_path / "again").score(ITEMS).values == pytest.approx(wanted, abs=1e-5)


@pytest.fixture
def adapter(tiny, tmp_path):
    """A reward model that is only an adapter and a head, on a copy of the tiny policy; and its scores."""
    torch.manual_seed(0)
    base = shutil.copytree(tiny.policy, tmp_path / "base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    settings = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query_key_value"], init_lora_weights=False)
    model = peft.get_peft_model(model, settings).eval()
    model.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter", read_at(model, transformers.AutoTokenizer.from_pretrained(base), "last")


def test_an_adapter_gives_its_own_scores_on_the_model_that_it_or_the_user_names(adapter, tmp_path):
    folder, wanted = adapter
    assert scorer(folder, OASST).score(ITEMS).values == pytest.approx(wanted, abs=1e-5)
    role = support.inputs(f"gold.model.path={folder}", OASST).gold
    assert ModelScorer(untrained_reward_model(role, 0), "", 999).score(ITEMS).values == pytest.approx(wanted, abs=1e-5)
    unplaced = load_reward_model(role, None)  # as ZeRO-3 gets it
    assert ModelScorer(unplaced.to(device()), "", 999).score(ITEMS).values == pytest.approx(wanted, abs=1e-5)
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"gold\.backbone\.path=FOLDER"):
        scorer(folder, OASST)
    assert scorer(folder, OASST, f"gold.backbone.path={moved}").score(ITEMS).values == pytest.approx(wanted, abs=1e-5)
    weights = load_file(folder / "adapter_model.safetensors")
    save_file({name: each for name, each in weights.items() if "lora" in name}, folder / "adapter_model.safetensors")
    with pytest.raises(UserError, match=r"no weights for score\.weight"):
        scorer(folder, OASST, f"gold.backbone.path={moved}", "gold.label=0")


def test_an_adapter_serves_as_gold_and_proxy_in_a_plan_a_preview_and_a_run(adapter, overopt, capsys):
    named = [f"{role}.model.path={adapter[0]}" for role in ("gold", "proxy")] + [OASST]
    overopt(*named, "dry_run=true")
    assert "GB per rank" in capsys.readouterr().out
    previewed = support.rows(overopt(*named, "task=preview") / "preview.jsonl")
    assert {row["role"] for row in previewed} == {"policy", "proxy", "gold"}
    curve = support.rows(overopt(*named, "template@proxy.template=oasst", "method=bon") / "curve.jsonl")
    assert [row["proxy"] for row in curve] == pytest.approx([row["gold"] for row in curve], abs=1e-3)


def test_the_tokenizers_padding_side_does_not_matter(tmp_path):
    texts, scores = [Written(question("Q"), "a"), Written(question("Q"), "a longer one")], []
    for side in ("left", "right"):
        tokenizer = support.wordpiece_tokenizer()
        tokenizer.padding_side = side
        folder = support.save_model(tmp_path / side, tokenizer, "bert", "SequenceClassification", num_labels=1)
        scores += [scorer(folder).score(texts).values[0], scorer(folder).score(texts[:1]).values[0]]
    assert scores == pytest.approx([scores[0]] * 4, abs=1e-5)


@torch.no_grad()
def test_the_prompt_gives_way_first_and_is_counted(tmp_path):
    tokenizer = support.wordpiece_tokenizer()
    folder = support.save_model(
        tmp_path, tokenizer, "bert", "SequenceClassification", num_labels=1, max_position_embeddings=8
    )
    made = scorer(folder)
    scores = made.score(
        [Written(question("a b c d e f"), "x y z"), Written(question("a b"), "s t u v w x y z")] * 2
    ).values[:2]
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
    item = [Written(question("q"), "a")]
    assert scorer(folder, "gold.label=good").score(item).values == pytest.approx([good], abs=1e-5)
    assert scorer(folder, "gold.label=1", "gold.versus=bad").score(item).values == pytest.approx([good - bad], abs=1e-5)
    with pytest.raises(UserError, match="labels are bad, GOOD"):
        scorer(folder)


def test_pickled_weights_load_only_when_asked(tiny, tmp_path):
    model, tokenizer = classifier(tiny.gold)
    tokenizer.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"gold\.model\.allow_pickle=true"):
        scorer(tmp_path)
    item = [Written(question("q"), "a")]
    assert scorer(tmp_path, "gold.model.allow_pickle=true").score(item).values == pytest.approx(
        scorer(tiny.gold).score(item).values
    )
