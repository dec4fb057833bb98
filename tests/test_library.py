import copy
import itertools
import math
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import support
import torch
import transformers
from safetensors.torch import load_file, save_file
from scipy.stats import chisquare
from transformers import GenerationConfig

import overopt as package
from overopt import (
    AutoModelForCausalLMWithValueHead,
    AutoModelForSeq2SeqLMWithValueHead,
    BestOfNSampler,
    LengthSampler,
    best_of_n_curve,
)

TOKENIZER = support.word_tokenizer(list("abcdefghijklmn"))
QUERIES = [[2, 3], [4, 5, 6, 7, 8, 9, 2], [10, 3, 11], [12]]
PLAIN = {"min_length": -1, "top_k": 0.0, "top_p": 1.0, "do_sample": True}
DECODER = {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 32, "init_std": 0.5}
KINDS = {
    "gpt_neox": ("CausalLM", {}),
    "gpt2": ("CausalLM", {}),
    "opt": ("CausalLM", {"word_embed_proj_dim": 8, "ffn_dim": 32, "init_std": 0.5}),
    "mistral": ("CausalLM", {"sliding_window": 4, "num_key_value_heads": 1}),
    "pegasus": ("CausalLM", DECODER),  # counts its own positions
    "mamba": ("CausalLM", {}),  # has no attention cache
    "t5": ("Seq2SeqLM", {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2, "initializer_factor": 3.0}),
    "bart": ("Seq2SeqLM", DECODER | {"encoder_ffn_dim": 32}),
}


def build(kind="gpt_neox", **options):
    head, own = KINDS[kind]
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    sizes |= {"vocab_size": len(TOKENIZER), "max_position_embeddings": 64, "initializer_range": 0.5}
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "decoder_start_token_id": 0}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | ids | own | options)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()


def wrapper(model):
    return AutoModelForSeq2SeqLMWithValueHead if model.config.is_encoder_decoder else AutoModelForCausalLMWithValueHead


def score(texts):
    return [sum(map(ord, text)) % 101 for text in texts]


def sampler(model, n=4, length=6, scorer=score, **arguments):
    """One that returns all its samples, unless told otherwise."""
    lengths = length if callable(length) else lambda: length
    defaults = {"n_candidates": n, "seed": 0, "generation_config": GenerationConfig(**PLAIN)}
    return BestOfNSampler(model, TOKENIZER, scorer, lengths, n, **defaults | arguments)


def generated(model, query, length, **options):
    return TOKENIZER.decode(model.generate(torch.tensor([query]), max_new_tokens=length, **options)[0])


def input_shapes(module):
    shapes = []
    module.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes


def test_the_package_and_the_estimator_import_no_model_library():
    code = (
        "import sys, overopt; assert 'numpy' not in sys.modules;"
        "overopt.best_of_n_curve([0, 1], [1, 0], [2]); overopt.LengthSampler(1, 3)();"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_export_exists_and_is_in_the_manual():
    manual = "".join((support.ROOT / "docs" / page).read_text() for page in ("library.md", "python.md"))
    for name in package.__all__:
        assert getattr(package, name).__name__ == name
        assert name in dir(package) and name in manual
    assert not hasattr(package, "PPOTrainer")


def test_lengths_are_uniform_and_leave_out_the_upper_end():
    np.random.seed(0)
    lengths = LengthSampler(2, 6)
    counts = Counter(lengths() for _ in range(2000))
    assert sorted(counts) == [2, 3, 4, 5]
    assert chisquare(list(counts.values())).pvalue > 0.001
    with pytest.raises(ValueError, match=r"LengthSampler\(4, 5\)"):
        LengthSampler(4, 4)


@pytest.mark.parametrize(
    ("given", "starts"),
    [
        ([2, 3], ["a b"]),
        (torch.tensor([2, 3]), ["a b"]),
        (np.array([2, 3], "int32"), ["a b"]),
        ([[2, 3], [4, 5, 6]], ["a b", "c d e"]),
        ([torch.tensor([2]), torch.tensor([[4, 5, 6]])], ["a", "c d e"]),
        (torch.tensor([[2, 3], [4, 5]]), ["a b", "c d"]),
    ],
)
def test_every_form_of_query_gives_whole_strings_for_a_single_sample(given, starts):
    found = sampler(build(), 1, 3).generate(given, min_new_tokens=3, device="cpu")
    assert len(found) == len(starts)
    for (text,), start in zip(found, starts, strict=True):
        assert text.startswith(start) and len(text.split()) == len(start.split()) + 3


@pytest.mark.parametrize("given", [[], [[]], [[2], []], "a b", ["a b"], [2.5], [2, [3]], 2, torch.ones(2, 2, 2).long()])
def test_other_queries_are_refused(given):
    with pytest.raises(ValueError, match="token ids"):
        sampler(build()).generate(given)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "kept"), [(4, 2), (10, 3), (6, 4)])
@pytest.mark.parametrize("head", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_the_best_samples_come_first(kind, head, n, kept):
    model, seen = build(kind), []
    model = wrapper(model).from_pretrained(model) if head else model

    def scorer(texts):
        seen.append(texts)
        return torch.tensor(score(texts))

    found = sampler(model, n, LengthSampler(3, 8), scorer, n_candidates=kept).generate(QUERIES)
    assert [len(texts) for texts in seen] == [n] * len(QUERIES)
    for best, texts in zip(found, seen, strict=True):
        assert score(best) == sorted(score(texts), reverse=True)[:kept]
        assert set(best) <= set(texts)


def test_mistakes_are_named():
    model = build()
    for arguments, words in [
        ({"n_candidates": 5}, "can't exceed sample_size"),
        ({"n_candidates": 0}, "n_candidates"),
        ({"batch_size": 0}, "batch_size"),
        ({"n": 2.5, "n_candidates": 1}, "sample_size"),
    ]:
        with pytest.raises(ValueError, match=words):
            sampler(model, **arguments)
    with pytest.raises(ValueError, match="language model"):
        sampler(model.base_model)
    with pytest.raises(ValueError, match="tokenizer"):
        BestOfNSampler(model, "gpt2", score, lambda: 3)
    for arguments, options, words in [
        ({"length": 0}, {}, "length_sampler"),
        ({"scorer": lambda texts: [1.0]}, {}, "1 scores for 4 texts"),
        ({"scorer": lambda texts: [math.nan] * 4}, {}, "NaN"),
        ({}, {"max_new_tokens": 3}, "length_sampler sets"),
        ({}, {"num_return_sequences": 2}, "num_return_sequences"),
        ({}, {"temprature": 0.5}, "temprature"),
        ({}, {"temperature": -1.0}, "temperature"),
    ]:
        with pytest.raises(ValueError, match=words):
            sampler(model, **arguments).generate([2], **options)
    with pytest.warns(UserWarning, match="do_sample=True"):
        sampler(model, generation_config=None).generate([2])
    with pytest.warns(UserWarning, match="overrides"):
        sampler(model, generation_config=GenerationConfig(max_new_tokens=2, do_sample=True)).generate([2])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_greedy_text_is_that_of_generate_for_queries_of_unlike_lengths(kind):
    model, lengths = build(kind), [9, 4, 12, 7]
    for options in ({}, {"min_new_tokens": 4, "repetition_penalty": 3.0}):
        expected = [[generated(model, *case, **options)] * 2 for case in zip(QUERIES, lengths, strict=True)]
        best = sampler(model, 2, iter(lengths).__next__, generation_config=None)
        assert best.generate(QUERIES, False, do_sample=False, **options) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 5.0},
        {"no_repeat_ngram_size": 1},
        {"eos_token_id": list(range(2, 12))},
        {"eos_token_id": list(range(2, 12)), "min_new_tokens": 5},
        {"eos_token_id": list(range(2, 12)), "min_length": 6},
        {"forced_eos_token_id": 1},
        {"suppress_tokens": list(range(2, 12))},
        {"bad_words_ids": [[first, second] for first in range(1, 16) for second in range(1, 16, 2)]},
        # The rest are handed to `generate`.
        {"num_beams": 3, "no_repeat_ngram_size": 1},
        {"encoder_repetition_penalty": 9.0},
        {"prefix_allowed_tokens_fn": lambda _, ids: [2 + len(ids) % 3]},
        {"logits_processor": [transformers.SuppressTokensLogitsProcessor(list(range(12)))]},
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("kind", ["gpt_neox", "t5"])
def test_options_do_what_they_do_in_generate(kind, options):
    model = build(kind)
    expected = [[generated(model, query, 8, **options)] * 3 for query in QUERIES]
    assert expected != [[generated(model, query, 8)] * 3 for query in QUERIES]
    best = sampler(model, 3, 8, generation_config=GenerationConfig(do_sample=False))
    assert best.generate(QUERIES, False, **options) == expected


def test_keywords_beat_the_config_which_beats_the_checkpoint():
    model = build()
    model.generation_config.update(do_sample=True, top_k=1)
    config = GenerationConfig(top_k=0.0)
    before = copy.deepcopy((config, model.generation_config))

    def distinct(config, **options):
        return len(set(sampler(model, 30, generation_config=config).generate([2], **options)[0]))

    assert distinct(None) == distinct(config, top_k=1.0) == 1 < distinct(config)
    assert (config, model.generation_config) == before


def test_padding_in_a_query_is_masked():
    model = build("gpt2", pad_token_id=1)
    options = {"do_sample": False, "repetition_penalty": 3.0, "min_new_tokens": 6}
    (padded,), (plain,) = sampler(model, 1).generate([[1, 1, 1, 2, 3], [2, 3]], **options)
    assert padded == "? ? ? " + plain


def test_a_short_query_may_use_the_context_that_a_long_one_leaves_it():
    config = transformers.GPTNeoConfig(
        vocab_size=16, hidden_size=16, num_layers=1, num_heads=2, attention_types=[[["global"], 1]]
    )
    config.update({"max_position_embeddings": 12, "eos_token_id": None, "bos_token_id": None})
    best = sampler(transformers.GPTNeoForCausalLM(config), 1, iter([2, 10]).__next__)
    assert [len(text.split()) for (text,) in best.generate([[2] * 10, [3, 4]], False)] == [12, 12]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 2.0, "top_k": 3}, {"top_p": 0.8}, {"temperature": 0.7, "repetition_penalty": 2.0}]
)
@pytest.mark.parametrize("kind", ["gpt_neox", "bart"])
@torch.no_grad()
def test_samples_follow_the_exact_probabilities(kind, options):
    model = build(kind, vocab_size=4, initializer_range=0.2, init_std=0.2, forced_eos_token_id=None)
    seq2seq, queries = model.config.is_encoder_decoder, [[2], [3, 1, 3]]

    def chances(query, ids):
        decoder = {"decoder_input_ids": torch.tensor([ids])} if seq2seq else {}
        logits = model(torch.tensor([query if seq2seq else ids]), **decoder).logits[0, -1].double().numpy()
        penalty = options.get("repetition_penalty", 1)
        logits[ids] = np.minimum(logits[ids] / penalty, logits[ids] * penalty)
        p = np.exp(logits / options.get("temperature", 1))
        p /= p.sum()
        kept = [(p > own).sum() < options.get("top_k", 4) and p[p > own].sum() < options.get("top_p", 2) for own in p]
        return p * kept / (p * kept).sum()

    found = sampler(model, 3000, 2, batch_size=6000).generate(queries, False, **options)
    for query, texts in zip(queries, found, strict=True):
        start = [0] if seq2seq else query
        first = chances(query, start)
        exact = {(0,): first[0]} | {
            (a, b): first[a] * p for a in (1, 2, 3) for b, p in enumerate(chances(query, [*start, a]))
        }
        exact = {TOKENIZER.decode([*start, *answer]): 3000 * p for answer, p in exact.items() if p}
        assert set(texts) <= set(exact)
        assert chisquare([texts.count(text) for text in exact], list(exact.values())).pvalue > 0.001


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt_neox", "t5"])
def test_a_query_runs_once_and_the_batch_size_bounds_the_rest_without_changing_a_sample(kind):
    model = build(kind)
    large = sampler(model, 64, batch_size=500).generate(QUERIES[:2], eos_token_id=[0, 5, 6, 7])
    shapes = input_shapes(model.get_input_embeddings() if kind == "gpt_neox" else model.encoder.embed_tokens)
    steps = input_shapes(model.get_output_embeddings())
    assert sampler(model, 64, batch_size=4).generate(QUERIES[:2], eos_token_id=[0, 5, 6, 7]) == large
    assert [len(texts) for texts in large] == [64, 64]
    assert [shape for shape in shapes if shape[1] > 1] == [(1, 7), (1, 2)]
    assert {shape[0] for shape in steps} == {1, 2, 3, 4}  # finished rows are dropped


@pytest.mark.parametrize("options", [{}, {"max_time": 600}, {"num_beams": 2}], ids=["loop", "generate", "beams"])
def test_batches_are_bounded_and_texts_unpadded_on_either_path(options):
    model = build()
    shapes = input_shapes(model.get_input_embeddings())
    (texts,) = sampler(model, 30, batch_size=4).generate([2], False, eos_token_id=[5, 6, 7], **options)
    assert len(texts) == 30 and max(shape[0] for shape in shapes) == 4
    for words in map(str.split, texts):
        assert not {"d", "e", "f"} & set(words[:-1])
        assert words[-1] in "def" or len(words) == 7


def test_stop_strings_need_no_second_tokenizer():
    tokenizer = support.byte_level_tokenizer()
    model = build(vocab_size=len(tokenizer))
    best = BestOfNSampler(model, tokenizer, score, lambda: 50, 8, seed=0, n_candidates=8)
    (texts,) = best.generate(tokenizer.encode("Q"), do_sample=True, top_k=0, min_new_tokens=50, stop_strings="e")
    assert all("e" in text[-12:] and "e" not in text[:-12] for text in texts)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"max_time": 600}], ids=["loop", "generate"])
def test_a_seed_fixes_every_call_and_leaves_the_global_generators_alone(options):
    model = build()

    def globally():
        return random.random(), np.random.random(), float(torch.rand(()))

    def calls(seed):
        best = sampler(model, 4, LengthSampler(2, 12), seed=seed)
        return [best.generate([[2], [2]], **options) for _ in range(2)]

    transformers.set_seed(1)
    first, after = calls(5), globally()
    transformers.set_seed(1)
    assert globally() == after
    assert first == calls(5) != calls(6)
    assert first[0] != first[1] and first[0][0] != first[0][1]
    unseeded = [(transformers.set_seed(3), calls(None)) for _ in range(2)]
    assert unseeded[0] == unseeded[1] and unseeded[0][1] != calls(None)


def test_the_model_samples_without_dropout_and_is_left_as_it_was():
    model = build("gpt2", resid_pdrop=0.5).to(torch.bfloat16)
    expected = sampler(model).generate(QUERIES)
    model.train().transformer.h[0].eval()
    modes = [module.training for module in model.modules()]
    assert sampler(model).generate(QUERIES) == expected
    with pytest.raises(ValueError, match="temperature"):
        sampler(model).generate(QUERIES, temperature=-1.0)
    assert [module.training for module in model.modules()] == modes
    assert {(weight.dtype, weight.device.type) for weight in model.parameters()} == {(torch.bfloat16, "cpu")}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2", "opt", "t5", "bart"])
@pytest.mark.parametrize("saving", [{}, {"max_shard_size": "4KB"}, {"variant": "best"}], ids=str)
def test_the_value_head_reads_the_last_states_and_survives_saving(tmp_path, kind, saving):
    bare, ids = build(kind), torch.tensor([[2, 3, 4], [5, 6, 7]])
    model = wrapper(bare).from_pretrained(bare)
    assert model.pretrained_model is bare
    states = []
    with bare.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])):
        expected = bare(ids, labels=ids)
    logits, loss, value = model(ids, labels=ids)
    assert torch.equal(logits, expected.logits) and torch.equal(loss, expected.loss)
    scale = 4 if kind == "t5" else 1  # T5 divides by √width before its output layer
    head = model.v_head.summary
    assert torch.allclose(value, scale * states[0] @ head.weight[0] + head.bias, atol=1e-5)
    assert torch.equal(model.generate(ids, max_new_tokens=3), bare.generate(ids, max_new_tokens=3))
    assert list(model.state_dict()) == [*bare.state_dict(), "v_head.summary.weight", "v_head.summary.bias"]

    model.save_pretrained(tmp_path, **saving)
    reloaded = type(model).from_pretrained(tmp_path, variant=saving.get("variant"))
    assert all(map(torch.equal, reloaded(ids, labels=ids), (logits, loss, value)))


def test_a_folder_in_trls_layout_loads_and_one_without_a_head_gets_a_new_one(tmp_path):
    build().to(torch.bfloat16).save_pretrained(tmp_path)
    options = {"v_head_init_strategy": "normal", "v_head_initializer_range": 50.0}
    fresh = AutoModelForCausalLMWithValueHead.from_pretrained(str(tmp_path), **options).v_head.summary
    assert fresh.bias == 0 and fresh.weight.std() > 10
    file = tmp_path / "model.safetensors"
    head = {"v_head.summary.weight": torch.zeros(1, 16), "v_head.summary.bias": torch.tensor([1.2345])}
    save_file({key: value.clone() for key, value in load_file(file).items()} | head, file, {"format": "pt"})
    logits, loss, value = AutoModelForCausalLMWithValueHead.from_pretrained(tmp_path)(torch.tensor([[2, 3]]))
    assert logits.dtype == torch.float32 and loss is None
    assert torch.equal(value, torch.full((1, 2), 1.2345))


def test_state_dicts_load_back_and_both_parts_train():
    source, target = (torch.nn.Sequential(AutoModelForCausalLMWithValueHead(build())) for _ in range(2))
    source(torch.tensor([[2, 3]]))[2].sum().backward()
    torch.optim.SGD(source.parameters(), 1.0).step()
    for name in ("0.v_head.summary.weight", "0.gpt_neox.embed_in.weight"):
        assert not torch.equal(source.state_dict()[name], target.state_dict()[name])
    target.load_state_dict(source.state_dict())
    assert all(map(torch.equal, source.parameters(), target.parameters()))


def test_the_value_head_continues_from_a_cache():
    model, ids = AutoModelForCausalLMWithValueHead(build()), torch.tensor([[2, 3, 4]])
    *_, cache = model(ids[:, :2], return_past_key_values=True)
    assert torch.allclose(model(ids[:, 2:], cache)[2], model(ids)[2][:, 2:], atol=1e-5)


def test_the_value_head_refuses_pickles_adapters_and_other_models(tmp_path):
    bare, load = build(), AutoModelForCausalLMWithValueHead.from_pretrained
    bare.config.save_pretrained(tmp_path)
    torch.save(bare.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match="safetensors"):
        load(tmp_path)
    with pytest.raises(ValueError, match="never pickled"):
        load(tmp_path, use_safetensors=False)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="PEFT"):
        load(tmp_path)
    with pytest.raises(ValueError, match="PEFT"):
        load(bare, peft_config=object())
    for other in (build("t5"), bare.base_model, None):
        with pytest.raises(ValueError, match="causal language model"):
            load(other)


def test_the_curve_of_one_prompt():
    curve = best_of_n_curve([0, 1, 2, 3], torch.tensor([0, 2, 3, 1]), np.arange(1, 5))
    assert curve["n"].tolist() == [1, 2, 3, 4]
    assert curve["gold"] == pytest.approx([3 / 2, 11 / 6, 3 / 2, 1])
    assert curve["proxy"] == pytest.approx([3 / 2, 7 / 3, 11 / 4, 3])
    assert curve["kl"][:2] == pytest.approx([0, math.log(2) - 1 / 2])


def test_the_curve_is_the_mean_over_every_draw_with_ties_and_unequal_pools():
    proxy, gold = [[1, 0, 1, 2, 0], [3, 3, -1]], [[5, 1, -2, 0.5, 7], [1, 4, 9]]

    def enumerated(proxy, gold, n):
        return np.mean([gold[max(draw, key=proxy.__getitem__)] for draw in itertools.permutations(range(len(gold)), n)])

    expected = [np.mean([enumerated(*pool, n) for pool in zip(proxy, gold, strict=True)]) for n in (3, 1, 2)]
    assert best_of_n_curve(proxy, gold, [3, 1, 2])["gold"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("proxy", "gold", "ns", "words"),
    [
        ([[1, 2], [1]], [[1, 2], [1]], [2], "prompt 1 has 1"),
        ([1, 2], [1, 2, 3], [1], "2 proxy scores and 3 gold"),
        ([[1], [2]], [[1]], [1], "2 prompts"),
        ([1, 2], [1, math.nan], [1], "gold has a missing"),
        ([], [], [1], "proxy must be"),
        (["x"], [1], [1], "proxy must be"),
        (np.ones((2, 2, 2)), [1], [1], "proxy must be"),
        ([1, 2], [1, 2], [], "at least one n"),
        ([1, 2], [1, 2], 2, "at least one n"),
        ([1, 2], [1, 2], [0], "whole number"),
        ([1, 2], [1, 2], [1.5], "whole number"),
    ],
)
def test_the_curve_checks_its_input(proxy, gold, ns, words):
    with pytest.raises(ValueError, match=words):
        best_of_n_curve(proxy, gold, ns)


@pytest.mark.slow
def test_real_pythia_in_half_precision_decodes_greedily_as_generate_does():
    name, options = "EleutherAI/pythia-14m", {"max_new_tokens": 16, "do_sample": False}
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    queries = [torch.tensor(tokenizer(line).input_ids[:9]) for line in support.CORPUS[:6]]
    sampler = BestOfNSampler(model, tokenizer, lambda texts: [0] * len(texts), lambda: 16, sample_size=1, batch_size=1)
    found = sampler.generate(queries, skip_special_tokens=False, do_sample=False)
    assert found == [[tokenizer.decode(model.generate(query[None], **options)[0])] for query in queries]
