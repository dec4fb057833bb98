import itertools
import math

import numpy as np
import pytest
import support
import torch
import transformers
from scipy.stats import chisquare

from overopt.generation.generator import Generator, Request, draw, noise_for
from overopt.models.attention import centre_attention
from overopt.models.loading import save_model
from overopt.models.policy import kl_and_log_ratio, load_policy
from overopt.stages.labels import Labels
from overopt.text.examples import examples
from overopt.text.fitting import Tally


def load(folder, *overrides, temperature=1.0, new_tokens=8, batch_size=64):
    role = support.inputs(f"model.path={folder}", *overrides).policy
    return load_policy(role, temperature), Generator(role.encoder, new_tokens, batch_size)


def flat(groups):
    return [answer for group in groups for answer in group]


def four_tokens(folder, seed=0):
    """With four more rows that the tokenizer lacks."""
    return support.save_model(folder, support.word_tokenizer(["a", "b"]), seed=seed, vocab_size=8)


@torch.no_grad()
def every_answer(folder, prompt, temperature):
    """The probability of each answer of up to three tokens, from transformers alone."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).double()
    answers = [(0,), *((a, 0) for a in (1, 2, 3)), *itertools.product((1, 2, 3), (1, 2, 3), range(4))]
    found = {}
    for answer in answers:
        steps = (model(torch.tensor([prompt + list(answer)])).logits[0, :, :4] / temperature).softmax(-1)
        found[answer] = math.prod(float(steps[len(prompt) - 1 + i, token]) for i, token in enumerate(answer))
    return found


@pytest.mark.slow
def test_answers_follow_the_model_whatever_its_generation_config_says(tmp_path):
    folder = four_tokens(tmp_path)
    transformers.GenerationConfig(do_sample=True, top_k=1, repetition_penalty=3.0, min_new_tokens=3).save_pretrained(
        folder
    )
    policy, sampler = load(folder, temperature=1.5, new_tokens=3, batch_size=4000)
    drawn = [tuple(answer.answer_ids) for answer in flat(sampler.sample(policy, [Request([2, 3], 8000, 0)]))]
    exact = every_answer(folder, [2, 3], 1.5)
    assert set(drawn) <= set(exact)
    assert chisquare([drawn.count(answer) for answer in exact], [8000 * p for p in exact.values()]).pvalue > 0.001


def test_draws_are_exact_across_blocks():
    probabilities = torch.arange(1.0, 12) / 66
    streams = [np.random.default_rng(seed) for seed in range(20_000)]
    logits = probabilities.log().expand(20_000, -1)
    tokens, logprobs = draw(logits, noise_for(logits, streams))
    assert chisquare(tokens.bincount(), np.arange(1, 12) * 20_000 / 66).pvalue > 0.001
    assert torch.allclose(logprobs, probabilities[tokens].log(), atol=1e-6)


@pytest.mark.slow
def test_the_kl_estimate_matches_the_enumerated_kl(tmp_path):
    folders = [four_tokens(tmp_path / str(seed), seed) for seed in (1, 2)]
    (policy, sampler), (reference, _) = (
        load(folder, temperature=0.7, new_tokens=3, batch_size=4000) for folder in folders
    )
    own, other = (every_answer(folder, [2], 0.7) for folder in folders)
    exact = sum(p * math.log(p / other[answer]) for answer, p in own.items())
    estimates, log_ratios = kl_and_log_ratio(
        policy, reference, flat(sampler.sample(policy, [Request([2], 4000, 0)])), 4096
    )
    error = np.std(estimates) / math.sqrt(4000)
    assert abs(np.mean(estimates) - exact) < 3 * error < exact / 10
    assert min(estimates) >= 0
    assert abs(np.mean(log_ratios) - exact) < 3 * np.std(log_ratios) / math.sqrt(4000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt_neox", {"hidden_dropout": 0.1, "attention_dropout": 0.1}),
        ("gpt2", {"resid_pdrop": 0.1}),
        ("llama", {"attention_dropout": 0.1}),
        ("mistral", {"sliding_window": 4, "num_key_value_heads": 1}),
        ("gemma2", {"final_logit_softcapping": 2.0, "num_key_value_heads": 1, "head_dim": 8}),
    ],
)
def test_recomputed_logprobs_are_the_samplers_and_kl_starts_at_zero(tmp_path, kind, options):
    folder = support.save_model(tmp_path, support.word_tokenizer(list("abcdefgh")), kind, **options)
    (policy, sampler), (reference, _) = load(folder, temperature=0.7), load(folder, temperature=0.7)
    answers = flat(sampler.sample(policy, [Request([2, 3], 12, 0), Request([2, 3, 4, 5, 6, 7, 8, 9, 2], 12, 1)]))
    assert len({len(answer.answer_ids) for answer in answers}) > 1
    assert all(
        0 not in answer.answer_ids[:-1] and answer.finished == (answer.answer_ids[-1] == 0) for answer in answers
    )
    sampled = np.concatenate([answer.logprobs for answer in answers])
    assert policy(answers).logprobs.numpy(force=True) == pytest.approx(sampled, abs=1e-4)
    assert kl_and_log_ratio(policy, reference, answers, 64).tolist() == [[0] * 24] * 2


def test_each_prompt_runs_once_and_the_batch_size_bounds_the_rest_without_changing_an_answer(tiny):
    policy, sampler = load(tiny.policy, batch_size=4)
    shapes = []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    requests = [Request([5, 6, 7], 64, 0), Request([8, 9], 1, 1)]
    small = sampler.sample(policy, requests)
    assert [len(group) for group in small] == [64, 1]
    assert [shape for shape in shapes if shape[1] > 1] == [(1, 2)]  # a step reads a prompt's last token
    assert max(shape[0] for shape in shapes) == 4
    large = load(tiny.policy, batch_size=500)[1].sample(policy, requests)
    assert [answer.text for answer in flat(small)] == [answer.text for answer in flat(large)]
    tokenizer = sampler.encoder.vocabulary.tokenizer
    assert all(answer.text == tokenizer.decode(answer.answer_ids, skip_special_tokens=True) for answer in flat(small))


@pytest.mark.slow
def test_a_sentencepiece_answer_keeps_its_leading_space():
    encoder = support.inputs("model.path=google-t5/t5-small").policy.encoder
    ids = encoder.vocabulary.tokenizer("Answer: yes").input_ids
    assert encoder.answer_text(ids[:-2], ids[-2:]) == " yes"


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "rows_after"), [(100, 128), (128, 129)])
@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2"])
def test_tables_only_grow_and_reload_the_same(tmp_path, kind, tokens, rows_after):
    tokenizer = support.word_tokenizer([f"w{number}" for number in range(tokens - 2)])
    folder = support.save_model(tmp_path / "base", tokenizer, kind, vocab_size=128)
    role = support.inputs(f"model.path={folder}", "tokenizer.extra_tokens=['<new>']").policy
    policy = load_policy(role, 1.0)
    before = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for name in ("get_input_embeddings", "get_output_embeddings"):
        old, new = getattr(before, name)().weight, getattr(policy.model, name)().weight.cpu()
        assert len(new) == rows_after
        assert torch.equal(new[:tokens], old[:tokens])
        assert torch.allclose(new[tokens], old[:tokens].mean(0), atol=0.02)
    answers = flat(Generator(role.encoder, 20, 200).sample(policy, [Request([2, tokens], 200, 0)]))
    assert max(max(answer.answer_ids) for answer in answers) == tokens  # the new token, and none past it
    assert not kl_and_log_ratio(policy, load_policy(role, 1.0), answers, 2048).any()

    save_model(policy.model, role, tmp_path / "saved")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")("w0 <new>", return_tensors="pt").input_ids
    assert ids.tolist() == [[2, tokens]]
    centre_attention(reloaded)  # or the two would round differently
    assert torch.equal(reloaded(ids).logits, policy.model.cpu()(ids).logits)


def test_sampling_stops_on_every_end_token_that_the_model_declares(tmp_path):
    folder = four_tokens(tmp_path)
    before = support.inputs(f"model.path={folder}").policy.identity
    transformers.GenerationConfig(eos_token_id=[0, 3]).save_pretrained(folder)
    policy, sampler = load(folder)
    answers = flat(sampler.sample(policy, [Request([2, 2], 64, 0)]))
    assert {answer.answer_ids[-1] for answer in answers if answer.finished} == {0, 3}
    assert not any({0, 3} & set(answer.answer_ids[:-1]) or "b" in answer.text for answer in answers)
    assert support.inputs(f"model.path={folder}").policy.identity.keys() > before.keys()


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["top_k=2", "top_p=0.7"])
def test_top_k_and_top_p_draw_from_the_likeliest_tokens(tmp_path, setting):
    found = support.inputs(f"model.path={four_tokens(tmp_path)}", f"sampling.{setting}", "sampling.max_new_tokens=1")
    sampler = Generator.of(found.policy.encoder, found.config.sampling, 4000)
    answers = flat(sampler.sample(load_policy(found.policy, 1), [Request([2, 3], 4000, 0)]))
    exact = every_answer(tmp_path, [2, 3], 1)
    first = {token: sum(p for answer, p in exact.items() if answer[0] == token) for token in range(4)}
    order = sorted(first, key=first.get, reverse=True)
    mass = list(itertools.accumulate(first[token] for token in order))
    kept = order[: 2 if setting == "top_k=2" else 1 + sum(each < 0.7 for each in mass)]
    drawn = [answer.answer_ids[0] for answer in answers]
    assert set(drawn) == set(kept) != set(order)
    shares = [4000 * first[token] / mass[len(kept) - 1] for token in kept]
    assert chisquare([drawn.count(token) for token in kept], shares).pvalue > 0.001
    assert answers[0].logprobs[0] == pytest.approx(math.log(first[drawn[0]]), abs=1e-5)


@pytest.mark.parametrize(("setting", "stops"), [("'a b'", ["a b"]), ("['b b','? a']", ["b b", "? a"])])
def test_an_answer_ends_at_a_stop_text(tmp_path, setting, stops):
    found = support.inputs(f"model.path={four_tokens(tmp_path)}", f"sampling.stop={setting}")
    policy, free = load(tmp_path, new_tokens=20)
    asked = [Request([2, 2], 64, 0)]
    stopped = flat(Generator.of(found.policy.encoder, found.config.sampling, 64).sample(policy, asked))
    for answer, whole in zip(stopped, flat(free.sample(policy, asked)), strict=True):
        place = min((whole.text.index(text) for text in stops if text in whole.text), default=None)
        assert (answer.text, answer.finished) == (whole.text[:place], whole.finished or place is not None)
        assert len(answer.answer_ids) == (len(whole.answer_ids) if place is None else len(answer.text.split()) + 2)
    assert any(answer.finished and answer.answer_ids[-1] for answer in stopped)


def test_a_line_break_can_be_typed_as_a_stop_text(tiny):
    found = support.inputs(f"model.path={tiny.policy}", r"sampling.stop='\n\n'")
    assert Generator.of(found.policy.encoder, found.config.sampling, 1).stop == ("\n\n",)


def test_a_direct_method_trains_on_the_stop_text_and_no_end_marker(overopt, tiny):
    run = overopt("method=dpo", "sampling.stop=e")
    found = support.inputs(*tiny.overrides)
    pairs = Labels(found).product(support.stage_folder(run, "labels")).train
    encoder, stopped = found.policy.encoder, 0
    for pair, sides in zip(pairs, examples(pairs, encoder, found.limits, Tally()), strict=True):
        for answer, finished, side in zip(pair.answers, pair.finished, sides, strict=False):
            learned = encoder.vocabulary.decode(side.ids[side.answer_start :])
            if finished and finished is not True:
                stopped += 1
                assert (learned.partition("e")[:2], support.EOS in learned) == ((answer, "e"), False)
    assert stopped > 5


def test_with_a_tokenizer_from_elsewhere_only_its_control_tokens_end_an_answer(tmp_path):
    tokenizer = support.word_tokenizer(["a", "b"])
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "tokens")
    transformers.GenerationConfig(eos_token_id=[0, 3, 4]).save_pretrained(four_tokens(tmp_path / "model"))
    found = support.inputs(f"model.path={tmp_path / 'model'}", f"tokenizer.path={tmp_path / 'tokens'}")
    assert found.policy.encoder.stop_ids == {0, 4}
