"""Curves of other trainers' checkpoints."""

import shutil

import peft
import pytest
import support
import torch
import transformers
from support import rows

from overopt.base.errors import UserError
from overopt.models.adapters import add_adapters
from overopt.models.caches import FastPath, allow
from overopt.models.checkpoints import CheckpointFolder
from overopt.models.loading import device, save_model
from overopt.models.policy import load_checkpoint, load_policy
from overopt.models.settings import Lora
from overopt.text.encoder import Encoded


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "targets", "tied", "has_new_key"),
    [
        ("bf16", ["q_proj", "v_proj"], False, True),
        ("fp32", ["lm_head"], True, True),
        ("fp32", ["embed_tokens"], True, True),
        ("fp32", ["q_proj", "v_proj"], True, False),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
@torch.no_grad()
def test_a_checkpoint_gives_its_adapters_own_logprobs(tmp_path, precision, targets, tied, has_new_key):
    dtype = {"bf16": torch.bfloat16, "fp32": torch.float32}[precision]
    base = support.save_model(tmp_path / "base", support.byte_level_tokenizer(), "llama", tie_word_embeddings=tied)
    plain = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype).to(device())
    ids = torch.arange(20, 60, device=device())
    before = plain(ids[None]).logits[0, :-1].float().log_softmax(-1)
    own = peft.get_peft_model(plain, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)).eval()
    for name, weight in own.named_parameters():
        if "lora_B" in name and precision == "bf16":
            weight *= 1e-3  # an update below the spacing of bf16's numbers
    own.save_pretrained(tmp_path / "run/checkpoint-1", save_embedding_layers=False)
    role = support.inputs(f"model.path={base}").policy
    (checkpoint,) = CheckpointFolder(tmp_path / "run", role, precision).look()
    policy = load_checkpoint(checkpoint, role, 1.0, dtype)
    if precision == "bf16":  # our attention rounds otherwise, by as much as this update
        for model in (policy.model, plain):
            model.set_attn_implementation("eager")
        allow(policy.model, policy.model.overopt_fast_paths - {FastPath.PACKING})
    found = policy.distributions([Encoded(ids.tolist(), [0] + [1] * 39, 0, 1, 1, 40)])
    wanted = own(ids[None]).logits[0, :-1].float().log_softmax(-1)
    assert (found - wanted).abs().max() < 1e-4 < 0.01 < (before - wanted).abs().max()
    assert (set(checkpoint.identity) != {"step", "content"}) == has_new_key


@torch.no_grad()
def test_a_small_update_that_lora_learned_in_bf16_is_saved_whole(tmp_path):
    options = {"dtype": torch.bfloat16, "tie_word_embeddings": True}
    base = support.save_model(tmp_path / "base", support.byte_level_tokenizer(), "llama", **options)
    role = support.inputs(f"model.path={base}").policy
    model = load_policy(role, 1.0, torch.bfloat16).model
    add_adapters(model, Lora(rank=2, alpha=2, targets=("q_proj",)), 0)
    layer = model.model.layers[0].self_attn.q_proj
    layer.lora_B.default.weight.fill_(1e-3)
    update = layer.lora_B.default.weight.float() @ layer.lora_A.default.weight.float()
    save_model(model, role, tmp_path / "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved").to(device())
    found = saved.model.layers[0].self_attn.q_proj.weight - layer.base_layer.weight.float()
    assert (found - update).norm() < 0.01 * update.norm()
    assert saved.lm_head.weight is saved.model.embed_tokens.weight


def test_the_folders_of_verl_and_openrlhf_are_read(tiny, tmp_path):
    names = ["global_step_10/actor/huggingface", "global_step20_hf", "best_global_step30_hf"]
    for name in [*names, "best_global_step20_hf"]:
        shutil.copytree(tiny.policy, tmp_path / name)
    role = support.inputs(f"model.path={tiny.policy}").policy
    found = [(each.step, each.source.path) for each in CheckpointFolder(tmp_path, role, "fp32").look()]
    assert found == [(step, str(tmp_path / name)) for step, name in zip((10, 20, 30), names, strict=True)]
    (tmp_path / names[0] / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"(?s)no weights.*hf_model"):
        CheckpointFolder(tmp_path, role, "fp32").look()
