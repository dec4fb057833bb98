"""Unusual models give the results of their own forward pass on each row alone, or are refused."""

import json
import logging

import peft
import pytest
import support
import torch
import transformers
from safetensors.torch import load_file, save_file

from overopt.base.errors import UserError
from overopt.data.records import question
from overopt.generation.generator import Generator, Request
from overopt.models.caches import FastPath, takes
from overopt.models.checkpoints import CheckpointFolder
from overopt.models.policy import load_checkpoint, load_policy
from overopt.models.reward_model import load_reward_model, untrained_reward_model
from overopt.scorers.scorer import Written
from overopt.text.encoder import Encoded

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

TOKENIZER = support.byte_level_tokenizer()
PROMPTS = [list(range(20, 30)), list(range(50, 45, -1))]
ANSWERS = [[4, 0], list(range(60, 69)), [3], [2, 2, 2]]
ROWS = [Encoded(p + a, [0] * len(p) + [1] * len(a), 0, len(p), len(p), len(p + a)) for a in ANSWERS for p in PROMPTS]
OWN_CODE = """
import torch
import transformers
from transformers.modeling_outputs import CausalLMOutput, SequenceClassifierOutput

class {name}(transformers.LlamaFor{head}):
    def forward(self, input_ids=None, attention_mask=None, position_ids=None, past_key_values=None, use_cache=None):
        def body(positions=position_ids, cache=past_key_values):
            inputs = dict(attention_mask=attention_mask, position_ids=positions, use_cache=use_cache)
            return self.model(input_ids, past_key_values=cache, **inputs).last_hidden_state

        def last(values):
            return values[range(len(values)), attention_mask.sum(1) - 1]

        return {result}
"""


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(support.document(folder / "config.json") | changes))


def with_own_code(folder, head, result, auto_class=None, **options):
    """A Llama under a forward pass that returns `result`; and that model as transformers loads it."""
    support.save_model(folder, TOKENIZER, "llama", head, **options)
    name = "OwnReward" if auto_class else "Own"
    (folder / "own.py").write_text(OWN_CODE.format(name=name, head=head, result=result))
    auto_class = auto_class or f"AutoModelFor{head}"
    edit_config(folder, architectures=[name], auto_map={auto_class: f"own.{name}"})
    return getattr(transformers, auto_class).from_pretrained(folder, trust_remote_code=True).eval()


def policy_role(folder, *overrides):
    return support.inputs(f"model.path={folder}", *overrides).policy


def gold_role(folder, *overrides):
    return support.inputs(f"gold.model.path={folder}", "template@gold.template=qa", *overrides).gold


@torch.no_grad()
def alone(model, ids):
    return model(torch.tensor([ids]), attention_mask=torch.ones(1, len(ids), dtype=torch.long))


@torch.no_grad()
def assert_own_logprobs(policy, plain):
    for rows in (ROWS, ROWS[1::2]):  # the second are short and share a prompt
        wanted = [
            alone(plain(), row.ids).logits[0, place - 1].log_softmax(-1)[row.ids[place]].item()
            for row in rows
            for place in range(row.answer_start, len(row.ids))
        ]
        prediction = policy(rows)
        assert prediction.logprobs.tolist() == pytest.approx(wanted, abs=2e-4)
        assert torch.allclose(policy.states(rows), prediction.states, atol=1e-4)


def assert_own_samples(policy, role, plain):
    groups = Generator(role.encoder, 9, 8).sample(policy, [Request(ids, 2, seed) for seed, ids in enumerate(PROMPTS)])
    for answer in (answer for group in groups for answer in group):
        wanted = [
            alone(plain(), answer.ids[:place]).logits[0, -1].log_softmax(-1)[answer.ids[place]].item()
            for place in range(len(answer.prompt_ids), len(answer.ids))
        ]
        assert answer.logprobs.tolist() == pytest.approx(wanted, abs=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("logits", "ruled_out"),
    [
        ("self.lm_head(body())", set()),
        ("self.lm_head(3 * body())", {"STATES"}),
        ("body() @ self.lm_head.weight.T", {"ANSWER_POSITIONS", "STATES", "BLOCKS"}),
        ("self.lm_head(body(cache=None))", {"CACHE", "UNEQUAL_PROMPTS"}),
        ("self.lm_head(body(positions=None) * (1 + 0.1 * first_is_padding))", {"UNEQUAL_PROMPTS"}),
        ("self.lm_head(body() * (1 + 0.1 * last_is_padding))", {"PADDING", "STATES", "UNEQUAL_PROMPTS"}),
        ("torch.tanh(self.lm_head(body()))", {"BLOCKS"}),
    ],
)
def test_a_policy_takes_only_the_fast_paths_that_are_exact_for_it(tmp_path, caplog, logits, ruled_out):
    for name, place in (("first_is_padding", 0), ("last_is_padding", -1)):
        logits = logits.replace(name, f"(attention_mask[:, {place}, None, None] == 0)")
    plain = with_own_code(tmp_path, "CausalLM", f"CausalLMOutput(logits={logits})")
    role = policy_role(tmp_path, "model.trust_remote_code=true")
    with caplog.at_level(logging.INFO, "overopt"):
        policy = load_policy(role, 1.0)
    assert "takes the plain path" in caplog.text
    ruled_out = ruled_out | {"PACKING", "SLOTS"}  # this code hands no keywords down to its attention
    for model in (policy.model, load_policy(role, 1.0, torch.bfloat16).model):
        assert {path.name for path in FastPath if not takes(model, path)} == ruled_out | {"POOLING"}
    assert_own_logprobs(policy, lambda: plain)
    assert_own_samples(policy, role, lambda: plain)


def test_a_policy_that_looks_ahead_is_refused(tmp_path):
    with pytest.raises(UserError, match="depends on later tokens"):
        load_policy(policy_role(support.save_model(tmp_path, TOKENIZER, "bert")), 1.0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, None])
def test_real_pythia_keeps_every_fast_path_and_its_weights_as_they_were(monkeypatch, dtype):
    monkeypatch.setattr("overopt.models.checks._verdicts", {})
    inputs = support.inputs()
    model = load_policy(inputs.policy, 1.0, dtype).model
    assert [path for path in FastPath if not takes(model, path)] == [FastPath.POOLING]
    assert model.config._attn_implementation == "sdpa"
    assert {parameter.dtype for parameter in model.parameters()} == {dtype or torch.float16}
    assert takes(untrained_reward_model(inputs.proxies[0], 0, dtype).model, FastPath.PACKING)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("result", "auto_class"),
    [
        ("SequenceClassifierOutput(logits=3 * last(self.score(body())) + 1)", None),
        ("SequenceClassifierOutput(logits=last(self.score(body()))[:, 0])", None),
        ("SequenceClassifierOutput(logits=self.score(body()).mean(1))", None),  # counts padding
        ("last(self.score(body())) + 5 * (attention_mask.sum(1, keepdim=True) > 18)", "AutoModel"),
    ],
)
def test_a_reward_model_with_its_own_code_gives_its_own_scores(tmp_path, result, auto_class):
    plain = with_own_code(tmp_path, "SequenceClassification", result, auto_class, num_labels=1)
    with pytest.raises(UserError, match=r"gold\.model\.trust_remote_code=true"):
        load_reward_model(gold_role(tmp_path))
    wanted = [getattr(output, "logits", output).item() for output in (alone(plain, row.ids) for row in ROWS)]
    model = load_reward_model(gold_role(tmp_path, "gold.model.trust_remote_code=true"))
    assert model(ROWS).tolist() == pytest.approx(wanted, abs=1e-4)


@pytest.mark.slow
def test_an_encoder_that_reads_its_padding_scores_each_text_alone(tmp_path):
    folder = support.save_model(
        tmp_path, support.wordpiece_tokenizer(), "convbert", "SequenceClassification", num_labels=1
    )
    answers = ["a", "a much longer one"]
    scorer = support.scorer(support.inputs(f"gold.model.path={folder}").gold)
    wanted = [support.score(folder, "q", answer) for answer in answers]
    assert scorer.score([Written(question("q"), answer) for answer in answers]).values == pytest.approx(
        wanted, abs=1e-5
    )


FACTORS = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
ROPES = {
    "phi3": {"original_max_position_embeddings": 12, "rope_parameters": {"rope_type": "longrope"} | FACTORS},
    "llama": {"max_position_embeddings": 12, "rope_parameters": {"rope_type": "dynamic", "factor": 8.0}},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ROPES)
@torch.no_grad()
def test_a_long_row_changes_no_other_under_a_rope_that_depends_on_length(tmp_path, kind):
    options = ROPES[kind] | {"pad_token_id": 1, "num_labels": 1}
    folder = support.save_model(tmp_path / "policy", TOKENIZER, kind, **options)
    plain, role = transformers.AutoModelForCausalLM.from_pretrained(folder), policy_role(folder)

    def fresh(model=plain):
        alone(model, [2])  # a dynamic rope remembers its longest row until it sees a short one
        return model

    policy = load_policy(role, 1.0)
    assert takes(policy.model, FastPath.CACHE) and takes(policy.model, FastPath.PACKING)
    wanted = [
        alone(fresh(), row.ids).logits[0, row.answer_start - 1 : -1].log_softmax(-1)[place, token].item()
        for row in ROWS
        for place, token in enumerate(row.ids[row.answer_start :])
    ]
    assert policy(ROWS).logprobs.tolist() == pytest.approx(wanted, abs=2e-4)
    assert_own_samples(policy, role, fresh)
    folder = support.save_model(tmp_path / "gold", TOKENIZER, kind, "SequenceClassification", **options)
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    wanted = [alone(fresh(plain), row.ids).logits.item() for row in ROWS]
    gold = gold_role(folder, "template@gold.template=plain")
    assert load_reward_model(gold)(ROWS).tolist() == pytest.approx(wanted, abs=2e-4)


def test_gemma_keeps_its_cap_where_transformers_would_choose_a_kernel_without_one(tmp_path, monkeypatch):
    from transformers.integrations import sdpa_attention

    sizes = {"num_key_value_heads": 1, "head_dim": 8, "query_pre_attn_scalar": 1}
    folder = support.save_model(tmp_path, TOKENIZER, "gemma2", attn_logit_softcapping=0.5, **sizes)
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    fused = sdpa_attention.sdpa_attention_forward
    monkeypatch.setattr(transformers.Gemma2PreTrainedModel, "_supports_sdpa", True)
    monkeypatch.setattr(sdpa_attention, "sdpa_attention_forward", lambda *a, softcap=None, **k: fused(*a, **k))
    assert_own_logprobs(load_policy(policy_role(folder), 1.0), lambda: plain)
    monkeypatch.setattr("overopt.models.formats.caps_attention", lambda _: False)  # as for a cap under a new name
    assert_own_logprobs(load_policy(policy_role(folder), 1.0), lambda: plain)


def test_fp8_weights_get_their_scales_and_other_quantizations_are_refused(tmp_path, monkeypatch):
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    folder = support.save_model(tmp_path, TOKENIZER, "llama")
    plain, weights = transformers.AutoModelForCausalLM.from_pretrained(folder), load_file(folder / "model.safetensors")
    for name in [name for name in weights if "_proj" in name]:
        scales = (1 + torch.rand(*(size // 8 for size in weights[name].shape))) / 100
        each = scales.repeat_interleave(8, 0).repeat_interleave(8, 1)
        weights[name], weights[f"{name}_scale_inv"] = (weights[name] / each).to(torch.float8_e4m3fn), scales
        plain.get_parameter(name).data = weights[name].float() * each
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(UserError, match="whose scales"):
        load_policy(policy_role(folder), 1.0)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)  # as on an H100
    assert_own_logprobs(load_policy(policy_role(folder), 1.0), lambda: plain)
    edit_config(folder, quantization_config={"quant_method": "modelopt"})
    with pytest.raises(UserError, match="quantized with modelopt"):
        load_policy(policy_role(folder), 1.0)


SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32, "head_dim": 8}
TEXT = SIZES | {"vocab_size": len(TOKENIZER), "num_key_value_heads": 1, "initializer_range": 0.3, "eos_token_id": 0}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
WRAPPERS = {
    "mistral3": (TEXT | {"model_type": "mistral"}, SIZES | {"model_type": "pixtral", "image_size": 32}),
    "qwen3_5": (
        TEXT | LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16},
    ),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_multimodal_policy_is_its_language_model_also_when_trained_or_saved_alone(overopt, tmp_path, kind):
    torch.manual_seed(0)
    text, vision = WRAPPERS[kind]
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, tie_word_embeddings=False)
    plain, folder = transformers.AutoModelForImageTextToText.from_config(config).eval(), tmp_path / "wrapper"
    plain.save_pretrained(folder)
    TOKENIZER.save_pretrained(tmp_path / "tokenizer")
    named = [f"model.path={folder}", f"tokenizer.path={tmp_path / 'tokenizer'}"]
    role = support.inputs(*named).policy
    assert_own_logprobs(load_policy(role, 1.0), lambda: plain)

    language_model = transformers.AutoModelForCausalLM.from_config(config.text_config).eval()
    language_model.save_pretrained(tmp_path / "run/checkpoint-1")
    adapted = peft.get_peft_model(plain, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "run/checkpoint-2")
    for checkpoint, own in zip(
        CheckpointFolder(tmp_path / "run", role, "fp32").look(), (language_model, plain), strict=True
    ):
        assert_own_logprobs(load_checkpoint(checkpoint, role, 1.0, torch.float32), lambda own=own: own)

    pairs = support.write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{n}?", "response": "yes"} for n in range(8)])
    run = overopt(*named, "task=sft", f"data.path={pairs}", "sft.lr=0.01", "sft.lora.rank=2")
    loss = support.document(run / "summary.json")["loss"]["train"]
    again = overopt(f"model.path={run / 'model'}", named[1], "task=sft", f"data.path={pairs}")
    assert support.document(again / "summary.json")["loss"]["train"]["before"] == pytest.approx(loss["after"], abs=1e-4)
    assert loss["after"] < loss["before"] - 0.01


@pytest.mark.parametrize(
    ("changes", "is_reused"),
    [
        ({}, True),
        ({"pad_token_id": 1, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}, True),
        ({"pad_token_id": 0}, False),
        ({"rope_scaling": {"type": "longrope"} | FACTORS, "rope_parameters": None}, False),
        ({"quantization_config": {"quant_method": "fp8"}}, False),
        ({"auto_map": {"AutoModelForSequenceClassification": "own.Own"}}, False),
        ({"model_type": "gemma2", "attn_logit_softcapping": 50.0}, False),
        ({"model_type": "convbert"}, False),
    ],
)
def test_only_a_model_whose_stored_results_may_be_wrong_gets_a_new_key(tmp_path, changes, is_reused):
    folder = support.save_model(tmp_path / "model", TOKENIZER, "llama", "SequenceClassification", num_labels=1)
    TOKENIZER.save_pretrained(tmp_path / "tokenizer")
    edit_config(folder, **changes)
    identity = gold_role(folder, f"gold.tokenizer.path={tmp_path / 'tokenizer'}").identity
    assert (set(identity) == {"model", "tokenizer", "tokens", "template", "readout"}) == is_reused
