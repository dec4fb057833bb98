"""Curves of other trainers' checkpoints."""

import shutil

import peft
import pytest
import support
import torch
import transformers
from support import rows

from overopt.errors import UserError


def test_our_own_policies_give_their_curve_again_in_numeric_order(overopt, tmp_path):
    trained = overopt("method.steps=10", "method.lr=0.003", "eval.keep_policies=true")
    again = overopt("method=checkpoints", f"method.path={trained / 'policy'}", "proxy.train=true")
    assert rows(again / "curve.jsonl") == [row | {"method": "checkpoints"} for row in rows(trained / "curve.jsonl")]
    assert [row["step"] for row in rows(again / "curve.jsonl")] == [0, 2, 4, 6, 8, 10]


def adapter(base, folder, seed):
    torch.manual_seed(seed)
    settings = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["query_key_value"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), settings)
    model.save_pretrained(folder)
    return model


def test_adapters_give_the_curve_of_their_merged_weights(overopt, tiny, tmp_path):
    for step in (5, 20):
        model = adapter(tiny.policy, tmp_path / f"lora/checkpoint-{step}", step)
        merged = model.merge_and_unload()
        merged.resize_token_embeddings(417)  # as for a new pad token
        merged.save_pretrained(tmp_path / f"full/checkpoint-epoch1-step{step}")
    merged.save_pretrained(tmp_path / "full/final-v2")
    lora, full = (
        rows(overopt("method=checkpoints", f"method.path={tmp_path / name}") / "curve.jsonl")
        for name in ("lora", "full")
    )
    assert lora == [pytest.approx(row, abs=1e-5) for row in full]
    assert [(row["step"], row["kl"] > 0.01) for row in lora] == [(0, False), (5, True), (20, True)]


def test_checkpoints_of_another_model_are_refused(overopt, tiny, tmp_path):
    def refused(folder, message):
        with pytest.raises(UserError, match=message):
            overopt("method=checkpoints", f"method.path={folder}")

    wide = support.save_model(tmp_path / "wide/checkpoint-1", support.byte_level_tokenizer(), hidden_size=32)
    refused(wide.parent, "hidden_size 32")
    refused(wide, "name the folder above it")
    refused(support.save_model(tmp_path / "words/checkpoint-1", support.word_tokenizer(["a"])).parent, "tokenizer")
    adapter(wide, tmp_path / "lora/checkpoint-1", 0)
    refused(tmp_path / "lora", "doesn't fit")
    for name in ("checkpoint-1", "step-01"):
        shutil.copytree(tiny.policy, tmp_path / "twice" / name)
    refused(tmp_path / "twice", "are one step")
    (tmp_path / "twice/step-01/model.safetensors").rename(tmp_path / "twice/step-01/pytorch_model.bin")
    refused(tmp_path / "twice", "allow_pickle")
