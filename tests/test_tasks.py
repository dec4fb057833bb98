"""preview, lengths, tokenize, sft and reward."""

import h5py
import numpy as np
import pytest
import support
import torch
import transformers
from support import EOS, document, public_file, reused, rows, write_rows

from overopt.base.errors import UserError

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """Overrides for a tokenizer with ids EOS 0, p1 2, p2 3, r1 4, r2 5, BOS 6 and pad 7."""
    folder = support.save_model(tmp_path_factory.mktemp("words"), support.word_tokenizer(["p1", "p2", "r1", "r2"]))
    return [f"model.path={folder}", "template=plain", "tokenizer.bos_token=BOS", "tokenizer.pad_token=PAD"]


def data(tmp_path, *values, key="data.path"):
    return f"{key}={write_rows(tmp_path / f'{key}.jsonl', values)}"


def test_preview_shows_each_role_without_weights(overopt, tiny, tmp_path, capsys):
    bare = support.save_model(tmp_path / "bare", support.byte_level_tokenizer())
    (bare / "model.safetensors").unlink()
    pair = {"prompt": f"[red]a{EOS}\x1b", "chosen": " yes", "rejected": " no"}
    models = [f"model.path={bare}", f"proxy.model.path={bare}", "template@proxy.template=hh"]
    found = rows(overopt("task=preview", data(tmp_path, pair, pair), "preview.limit=1", *models) / "preview.jsonl")
    asked = pair["prompt"]
    assert [(row["role"], row["text"]) for row in found] == [
        ("policy", f"Question: {asked}\nAnswer: yes{EOS}"),
        ("proxy", f"\n\nHuman: {asked}\n\nAssistant: yes{EOS}"),
        ("gold", f"[CLS]{asked}[SEP] yes[SEP]"),
    ]
    assert found[0]["loss_mask"] == [0] * (len(found[0]["ids"]) - 2) + [1, 1]
    assert found[0]["rejected"]["text"].endswith(f" no{EOS}")
    assert f"Question: [red]a{EOS}\\x1b\nAnswer:⟦ yes«{EOS}»⟧" in capsys.readouterr().out


def test_multi_qa_writes_a_context_once(overopt, tmp_path):
    asked = [("C", "a", "1"), ("C", "b", "2"), ("D", "c", "3")]
    path = data(tmp_path, *({"context": c, "question": q, "answer": a} for c, q, a in asked))
    found = [
        row
        for row in rows(overopt("task=preview", path, "template=multi-qa") / "preview.jsonl")
        if row["role"] == "policy"
    ]
    assert [row["text"] for row in found] == [
        f"Context: C\nQuestion: a\nAnswer: 1{EOS}\nQuestion: b\nAnswer: 2{EOS}",
        f"Context: D\nQuestion: c\nAnswer: 3{EOS}",
    ]
    assert [token for token, flag in zip(found[0]["ids"], found[0]["loss_mask"], strict=True) if flag].count(0) == 2


def test_lengths_by_hand(overopt, words, tmp_path):
    pairs = [{"prompt": "p1 p2", "chosen": " r1" * n, "rejected": " r2 r2"} for n in (1, 4, 9)]
    dev = data(tmp_path, {"text": "p1 p2 r1"}, key="data.eval_path")
    run = overopt("task=lengths", *words, data(tmp_path, *pairs), dev, "data.max_length=7")
    found = document(run / "lengths.json")
    assert found["train"] == {
        "count": 3,
        "prompt_tokens": {"min": 2, "mean": 2, "p50": 2, "p95": 2, "max": 2},
        "chosen_tokens": {"min": 4, "mean": 7.7, "p50": 7, "p95": 12, "max": 12},
        "rejected_tokens": {"min": 5, "mean": 5, "p50": 5, "p95": 5, "max": 5},
        "max_pair_tokens": {"min": 5, "mean": 8, "p50": 7, "p95": 12, "max": 12},
        "share_too_long": 2 / 3,  # with BOS, seven tokens are eight
        "share_too_short": 0,
    }
    assert found["dev"]["text_tokens"]["max"] == 4
    assert "train" not in document(overopt("task=lengths", *words, "data.path=null", dev) / "lengths.json")


def test_lengths_equal_apply_chat_template(overopt):
    path = public_file("openai_dpo_orca.jsonl")
    found = document(
        overopt("task=lengths", f"model.path={SMOL}", "template=chat", f"data.path={path}") / "lengths.json"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    for name, field in [("prompt", None), ("chosen", "preferred_output"), ("rejected", "non_preferred_output")]:
        chats = [row["input"]["messages"] + row.get(field, []) for row in rows(path)]
        counts = sorted(len(tokenizer.apply_chat_template(chat, return_dict=False)) for chat in chats)
        expected = {"min": counts[0], "mean": round(sum(counts) / 148, 1), "p50": counts[74], "p95": counts[140]}
        assert found["train"][f"{name}_tokens"] == expected | {"max": counts[-1]}


PAIRS = [
    {"prompt": "p1 p2", "chosen": " r1 r2", "rejected": " r2"},
    {"prompt": "p1", "chosen": "", "rejected": " r2"},
    {"prompt": "p1 p1 p2", "chosen": " r1", "rejected": " r2" * 9},
]


def test_tokenize_by_hand(overopt, words, tmp_path):
    run = overopt("task=tokenize", *words, data(tmp_path, *PAIRS), "data.max_length=8", "data.max_prompt_length=3")
    array = np.load(run / "pairs.npy")
    assert (array.dtype, array.shape) == (np.int32, (2, 6, 8))
    assert array[0, :3].tolist() == [[6, 2, 3, 4, 5, 0, 7, 7], [0, 0, 1, 1, 1, 0, 0, 0], [7, 7, 4, 5, 0, 7, 7, 7]]
    assert array[1, [0, 3, 4]].tolist() == [
        [6, 2, 3, 4, 0, 7, 7, 7],
        [6, 2, 3, 5, 5, 5, 5, 5],
        [0, 0, 1, 1, 1, 1, 1, 0],
    ]
    sizes = {f"{when}_{unit}_count": 14 + 5 + 38 for when in ("raw", "normalized") for unit in ("chars", "bytes")}
    assert document(run / "stats.json") == sizes | {
        "format": 1,
        "processed": 3,
        "successful": 2,
        "discarded": 1,
        "num_tokens": 96,
        "num_pad_tokens": 2 + 3 + 3 + 0,
        "loss_valid_tokens": 3 + 2 + 2 + 5,
        "num_masked_tokens": 20,
        "truncations": {"prompt": 1, "answer": 1},
        "discards": {"empty_answer": 1},
    }


def test_tokenize_options(overopt, words, tmp_path):
    whole = {"chosen": "p1 p2 r1 r2", "rejected": "p1 p2 r1 r1"}
    options = ["tokenize.format=hdf5", "tokenize.dtype=uint16", "tokenize.inverse_mask=true", "tokenizer.add_bos=false"]
    run = overopt(
        "task=tokenize", *words, data(tmp_path, whole), "data.max_length=6", "data.response_delimiter=p2", *options
    )
    with h5py.File(run / "pairs.h5") as file:
        assert file["data"].dtype == np.uint16
        assert file["data"][0, :2].tolist() == [[2, 3, 4, 5, 0, 7], [1, 0, 0, 0, 1, 1]]


def test_a_bad_row_leaves_no_array(overopt, words, tmp_path):
    with pytest.raises(UserError, match="line 901"):
        overopt("task=tokenize", *words, data(tmp_path, *PAIRS * 300, {"prompt": "p1"}))
    assert not list(tmp_path.glob("run0/*"))


@pytest.mark.parametrize(
    ("options", "raw", "clean"),
    [
        (["data.ftfy=true"], "cafÃ© x²", "café x²"),
        (["data.ftfy=true", "data.normal_form=NFKC"], "x²", "x2"),
        (
            ["data.wikitext_detokenize=true"],
            "it 's 1 @,@ 000 ( or so ) , well @-@ known .",
            "it's 1,000 (or so), well-known.",
        ),
        ([], "cafÃ© @-@ x", "cafÃ© @-@ x"),
    ],
)
def test_cleaning_happens_only_when_asked(overopt, tmp_path, options, raw, clean):
    (row,) = rows(overopt("task=preview", data(tmp_path, {"text": raw}), *options) / "preview.jsonl")
    assert row["text"] == clean + EOS


def test_a_length_filter_keeps_exactly_the_cases_inside_it(overopt, tmp_path):
    folder = support.save_model(tmp_path / "model", support.word_tokenizer(["w"]), max_position_embeddings=1024)
    lengths = [100, 255, 256, 400, 512, 513, 25_000]  # with EOS
    (tmp_path / "cases.txt").write_text("".join("w " * (length - 1) + EOS for length in lengths))
    limits = ["data.min_length=256", "data.max_length=512", "data.overlong=drop"]
    run = overopt("task=sft", f"model.path={folder}", f"data.path={tmp_path / 'cases.txt'}", *limits)
    (stage,) = document(run / "summary.json")["stages"]
    assert (stage["examples"], stage["loss_tokens"]) == (3, 255 + 399 + 511)
    assert stage["counts"] == {"training records": {"dropped_too_short": 2, "dropped_too_long": 2}}


def test_a_fine_tuned_folder_generates_in_transformers_and_remembers_its_template(overopt, tmp_path):
    path = data(tmp_path, *({"question": f"{n}?", "answer": " yes no"} for n in range(16)))
    tokens = ["tokenizer.bos_token='<|startoftext|>'", "tokenizer.pad_token='<|pad|>'"]
    run = overopt("task=sft", path, *tokens, "template=hh", "sft.lr=0.03", "sft.epochs=15")
    loss = document(run / "summary.json")["loss"]["train"]
    assert loss["after"] < loss["before"] / 20
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    prompt = "<|startoftext|>\n\nHuman: 3?\n\nAssistant:"
    model = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    generated = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=9)
    assert tokenizer.decode(generated[0]) == f"{prompt} yes no{EOS}"

    def shown(*overrides):
        return rows(overopt("task=preview", path, f"model.path={run / 'model'}", *overrides) / "preview.jsonl")[0][
            "text"
        ]

    assert shown() == f"<|startoftext|>\n\nHuman: 0?\n\nAssistant: yes no{EOS}"
    assert shown("template.user_role=Me") == f"<|startoftext|>\n\nMe: 0?\n\nAssistant: yes no{EOS}"
    assert shown("template=qa") == f"<|startoftext|>Question: 0?\nAnswer: yes no{EOS}"


def test_a_reward_folder_learns_the_given_preferences_and_serves_as_proxy_and_gold(overopt, tmp_path):
    pairs = [{"prompt": f"{n}?", "chosen": " yes yes", "rejected": " no"} for n in range(40)]
    training = ["template@proxy.template=oasst", "proxy.lr=0.01", "proxy.epochs=10", "labels.pairs=null"]
    run = overopt("task=reward", data(tmp_path, *pairs), *training)
    found = document(run / "summary.json")
    assert (found["pairs"], found["accuracy"], found["longer_is_chosen"]) == (6, 1, 1)
    assert found["length_correlation"] > 0.8

    curve = overopt("method=bon", f"proxy.model.path={run / 'model'}", f"gold.model.path={run / 'model'}")
    assert list(reused(curve)) == ["pool", "pool_proxy", "pool_gold", "optimize"]
    sample = rows(curve / "samples.jsonl")[0]
    text = f"<|prompter|>{sample['instruction']}{EOS}<|assistant|>{sample['answer']}{EOS}"
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    with torch.no_grad():
        model = transformers.AutoModelForSequenceClassification.from_pretrained(run / "model")
        expected = float(model(**tokenizer(text, return_tensors="pt")).logits)
    assert (sample["proxy_raw"], sample["gold_raw"]) == pytest.approx((expected, expected), abs=1e-4)


def test_given_preferences_replace_labelling_and_skip_held_out_prompts(overopt, tmp_path):
    rated = [
        {"prompt": f"{n}?", "response": text, "score": score} for n in range(27) for text, score in [("a", 0), ("b", 3)]
    ]
    run = overopt("method=bon", data(tmp_path, *rated), "labels.source=given", "labels.pairs=null")
    assert "samples" not in reused(run)
    pairs = [pair for path in tmp_path.glob("store/labels-*/[tv]*.jsonl") for pair in rows(path)]
    assert [pair["chosen"] for pair in pairs] == ["b"] * 20
    assert not {pair["prompt"][0][1] for pair in pairs} & {row["instruction"] for row in rows(run / "samples.jsonl")}


def test_rows_that_the_reader_leaves_out_are_in_the_stats(overopt, tmp_path):
    compared = [{"prompt": "p", "response_a": "x", "response_b": "y", "winner": who} for who in ("A", "tie", "B")]
    stats = document(overopt("task=tokenize", data(tmp_path, *compared)) / "stats.json")
    assert (stats["processed"], stats["successful"], list(stats["discards"].values())) == (3, 2, [1])


def test_fine_tuning_skips_conversations_that_answer_a_held_out_prompt_on_the_way(overopt, tmp_path):
    roles = ("user", "assistant") * 2
    chats = [
        [{"role": r, "content": c} for r, c in zip(roles, (f"{n}?", "a", "b", "c"), strict=True)] for n in range(6)
    ]
    held_out = data(tmp_path, {"prompt": "0?"}, {"prompt": "1?"}, key="data.eval_path")
    path = data(tmp_path, *({"messages": chat} for chat in chats))
    run = overopt("method=bon", path, held_out, "eval.prompts=null", "sft.enabled=true")
    assert document(run / "summary.json")["stages"][0]["examples"] == 4


def test_the_proxy_grows_for_its_own_added_tokens(overopt, tmp_path):
    pairs = [{"prompt": f"{n}?", "chosen": "t19", "rejected": "t18"} for n in range(20)]
    tokens = f"proxy.tokenizer.extra_tokens=[{','.join(f't{n}' for n in range(20))}]"
    run = overopt("task=reward", data(tmp_path, *pairs), tokens, "labels.pairs=null", "proxy.epochs=5")
    assert document(run / "model/config.json")["vocab_size"] == 420
    assert transformers.AutoTokenizer.from_pretrained(run / "model")("t19").input_ids == [419]
    assert document(run / "summary.json")["accuracy"] == 1


def test_real_gpt2_with_new_tokens_learns_the_squad_sample(overopt):
    tokens = ["tokenizer.bos_token='<|startoftext|>'", "tokenizer.pad_token='<|pad|>'"]
    settings = ["model.path=distilbert/distilgpt2", "template=multi-qa", "sft.epochs=1", "sft.batch_size=2"]
    run = overopt("task=sft", f"data.path={public_file('squad_v2_sample.json')}", *tokens, *settings)
    summary = document(run / "summary.json")
    assert summary["stages"][0]["examples"] == 4
    assert summary["loss"]["train"]["after"] < summary["loss"]["train"]["before"] - 0.5
    assert document(run / "model/config.json")["vocab_size"] == 50_259
