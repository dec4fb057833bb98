"""Packed rows, centred keys, sampling in slots and logits in blocks, against one plain pass per row."""

import logging
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import support
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from overopt.generation.generator import Generator, Request
from overopt.models import logits, slots
from overopt.models.attention import Kernel
from overopt.models.caches import FastPath, allow, takes
from overopt.models.packing import Packed, plan_batches
from overopt.models.policy import kl_and_log_ratio, load_policy
from overopt.models.reward_model import load_reward_model
from overopt.text.encoder import Encoded

WORDS = support.word_tokenizer(list("abcdefghij"))
SHARING = {
    "gpt2": {},
    "gpt_neox": {},
    "llama": {},
    "qwen2": {"num_key_value_heads": 1},
    "mistral": {"sliding_window": 4, "num_key_value_heads": 1},
    "gemma2": {"sliding_window": 4, "num_key_value_heads": 1, "head_dim": 8, "final_logit_softcapping": 2.0}
    | {"attn_logit_softcapping": 0.5},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 4},
    "granite": {"logits_scaling": 3.0, "num_key_value_heads": 1},
    "phi": {},  # its output layer has a bias
}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
PLAIN = {  # one counts its own positions, one has no keys and values, and one has them in some layers
    "bloom": {},
    "mamba": {},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 1} | LINEAR,
}
PROMPTS = [[2, 3, 4, 5, 6, 7, 8, 9, 10, 11], [9, 8, 7, 6, 5, 4, 3]]
ANSWERS = [[4, 0], [5, 6, 7, 8, 9, 0], [3], [2, 2, 2]]
ROWS = [Encoded(p + a, [0] * len(p) + [1] * len(a), 0, len(p), len(p), len(p + a)) for a in ANSWERS for p in PROMPTS]
REQUESTS = [Request(prompt, 1 + seed % 7, seed) for seed, prompt in enumerate([*PROMPTS, [5], PROMPTS[0][:4]] * 2)]


def saved(tmp_path, kind, head, **more):
    """With the tokenizer in a folder of its own, since some model types replace the one beside them."""
    WORDS.save_pretrained(tmp_path / "words")
    return support.save_model(
        tmp_path / "model", WORDS, kind, head, **(SHARING | PLAIN)[kind] | more
    ), tmp_path / "words"


def tokens_read(model):
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts


def drawn(role, policy):
    return [answer.answer_ids for group in Generator(role.encoder, 7, 5).sample(policy, REQUESTS) for answer in group]


class Recording(TorchDispatchMode):
    """What a CUDA graph is, on the CPU: the operations of one step, on the very tensors that they had then."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, _, inputs=(), named=None):
        from_host = operation is torch.ops.aten.lift_fresh.default
        if from_host or {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags):
            raise RuntimeError(f"{operation} waits for the device")
        self.operations.append((operation, inputs, named or {}, operation(*inputs, **named or {})))
        return self.operations[-1][-1]

    def replay(self):
        for operation, inputs, named, outputs in self.operations:
            for kept, new in zip(tree_leaves(outputs), tree_leaves(operation(*inputs, **named)), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


@contextmanager
def as_on_a_gpu(replay=Recording.replay):
    """Rounds of three steps, in few shapes, each replayed. It yields the recordings that succeed."""
    graphs, pace = [], slots.Pace(3, 4, 8, 12, True)

    def capture(step, _):
        with Recording() as recording:
            step()
        graphs.append(recording)
        return partial(replay, recording)

    with patch.dict(slots.PACES, cpu=pace, cuda=pace), patch("overopt.models.graphs.capture", capture):
        yield graphs


def assert_same_gradients(own, plain):
    for (name, found), expected in zip(own.named_parameters(), plain.parameters(), strict=True):
        assert torch.allclose(found.grad.cpu(), expected.grad, atol=2e-4, rtol=1e-3), name


@pytest.mark.slow
@pytest.mark.parametrize("kind", SHARING | PLAIN)
def test_a_policy_gives_the_plain_logprobs_gradients_and_samples(tmp_path, kind):
    folder, words = saved(tmp_path, kind, "CausalLM")
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()

    def expected(prompt, answer):
        logits = plain(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1] / 0.7
        return logits.log_softmax(-1)[range(len(answer)), answer]

    role = support.inputs(f"model.path={folder}", f"tokenizer.path={words}").policy
    policy = load_policy(role, 0.7)
    counts, wanted = tokens_read(policy.model), torch.cat([expected(p, a) for a in ANSWERS for p in PROMPTS])
    found, weights = policy(ROWS).logprobs.cpu(), torch.linspace(-1, 2, len(wanted))
    assert counts == ([17 + 2 * 8] if kind in SHARING else [8 * 16])  # each prompt once, and no last token
    assert found.tolist() == pytest.approx(wanted.tolist(), abs=1e-4)
    (found @ weights + wanted @ weights).backward()
    assert_same_gradients(policy.model, plain)

    groups = Generator(role.encoder, 7, 5).sample(policy, REQUESTS)
    answers = [answer for group in groups for answer in group]
    assert [takes(policy.model, path) for path in (FastPath.SLOTS, FastPath.BLOCKS)] == [kind in SHARING, True]
    for answer in answers:
        assert answer.logprobs == pytest.approx(
            expected(answer.prompt_ids, answer.answer_ids).detach().numpy(), abs=1e-4
        )
    with as_on_a_gpu() as graphs:
        assert drawn(role, policy) == [answer.answer_ids for answer in answers]
    assert bool(graphs) == (kind in SHARING)
    allow(policy.model, policy.model.overopt_fast_paths - {FastPath.SLOTS})
    assert drawn(role, policy) == [answer.answer_ids for answer in answers]


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["last", "mean"])
@pytest.mark.parametrize("kind", [kind for kind in SHARING if kind != "granite"])  # which has no classifier
def test_a_reward_model_gives_the_plain_scores_and_gradients(tmp_path, kind, pooling):
    folder, words = saved(tmp_path, kind, "SequenceClassification", num_labels=1)
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager").eval()

    def expected(ids):
        return plain(ids).logits[0] if pooling == "last" else plain.score(plain.base_model(ids)[0][0].mean(0))

    wanted = torch.cat([expected(torch.tensor([row.ids])) for row in ROWS])
    named = [f"gold.model.path={folder}", f"gold.tokenizer.path={words}", "template@gold.template=plain"]
    model = load_reward_model(support.inputs(*named, f"gold.pooling={pooling}").gold).requires_grad_(True)
    counts, found = tokens_read(model.model), model(ROWS).cpu()
    assert counts == [17 + 2 * 12]
    assert found.tolist() == pytest.approx(wanted.tolist(), abs=1e-4)
    (found.square().sum() + wanted.square().sum()).backward()
    assert_same_gradients(model.model, plain)


def test_a_long_prompt_beside_a_long_answer_stays_within_the_context(tmp_path):
    layers = {"max_position_embeddings": 12, "attention_types": [[["global"], 2]]}
    folder = support.save_model(tmp_path, WORDS, "gpt_neo", **layers)
    policy = load_policy(support.inputs(f"model.path={folder}").policy, 1.0)
    rows = [Encoded([2] * 12, [0] * p + [1] * (12 - p), 0, p, p, 12) for p in [11] * 8 + [8] * 8]
    alone = torch.cat([policy([row]).logprobs for row in rows])
    assert policy(rows).logprobs.tolist() == pytest.approx(alone.tolist(), abs=1e-4)


@pytest.mark.parametrize("fault", ["waits for the device", "gives other results"])
def test_a_graph_that_fails_its_check_is_given_up_with_one_warning(tmp_path, caplog, fault):
    role = support.inputs(f"model.path={support.save_model(tmp_path, WORDS, 'llama')}").policy
    policy = load_policy(role, 1.0)
    wanted = drawn(role, policy)
    if fault == "waits for the device":
        policy.model.lm_head.register_forward_hook(lambda _, __, output: output + 0 * output.max().item())
    with as_on_a_gpu(lambda _: None), caplog.at_level(logging.INFO, "overopt"):
        assert drawn(role, policy) == drawn(role, policy) == wanted
    assert caplog.text.count("does without a CUDA graph") == caplog.text.count(fault) == 1


def test_a_finished_answers_slot_goes_to_the_next_and_the_host_looks_once_a_round(tmp_path):
    role = support.inputs(f"model.path={support.save_model(tmp_path, WORDS, 'llama')}").policy
    policy, steps, asked = load_policy(role, 1.0), [], [Request([2, 3], 80, 0)]
    policy.model.lm_head.register_forward_pre_hook(lambda _, inputs: steps.append(len(inputs[0])))
    lengths = [answer.length for answer in Generator(role.encoder, 20, 4).sample(policy, asked)[0]]
    assert min(lengths) < max(lengths) / 2
    assert set(steps) == {4} and len(steps) <= sum(lengths) / 4 + 20 < sum(
        max(lengths[n : n + 4]) for n in range(0, 80, 4)
    )
    with (
        as_on_a_gpu() as graphs,
        patch.object(slots.Slots, "drawn", autospec=True, side_effect=slots.Slots.drawn) as looks,
    ):
        Generator(role.encoder, 6, 80).sample(policy, asked)
    assert looks.call_count == 2 and len(graphs) <= 2


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("outputs", [5, 400])
def test_the_cpus_products_for_few_rows_are_the_layers_own(outputs):
    layer, states = torch.nn.Linear(7, outputs).requires_grad_(False), torch.randn(3, 2, 7)
    assert torch.allclose(slots._for_few_rows(layer, states), layer(states), atol=1e-5)


def test_a_window_that_only_the_models_mask_applies_rules_out_packing(tmp_path, monkeypatch):
    """The rows of the check are far shorter than this window."""
    monkeypatch.setattr("overopt.models.checks._verdicts", {})
    monkeypatch.setattr("overopt.models.attention.Kernel", lambda scale, _, cap: Kernel(scale, None, cap))
    folder, words = saved(tmp_path, "mistral", "CausalLM", sliding_window=40)
    model = load_policy(support.inputs(f"model.path={folder}", f"tokenizer.path={words}").policy, 1.0).model
    assert takes(model, FastPath.CACHE) and not takes(model, FastPath.PACKING)
    assert model.config.sliding_window == 40


def test_a_model_that_counts_its_own_places_is_not_packed(tmp_path):
    """Llama 4 sharpens its attention from the 8,192nd token of a pass on, which no short check can show."""
    options = {"layer_types": ["full_attention"] * 2, "moe_layers": [], "intermediate_size_mlp": 16, "head_dim": 8}
    folder = support.save_model(tmp_path, WORDS, "llama4_text", num_key_value_heads=1, **options)
    model = load_policy(support.inputs(f"model.path={folder}").policy, 1.0).model
    assert takes(model, FastPath.UNEQUAL_PROMPTS) and not takes(model, FastPath.PACKING)


TEXTS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=12)


def beginnings(rows):
    return {tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)}


@given(TEXTS, st.sampled_from([None, 3]), st.sampled_from([0, 100, 10**6]))
def test_packed_rows_hold_each_beginning_once_and_attend_as_each_would_alone(rows, window, call):
    with patch.dict("overopt.models.packing._CALL", cpu=call, cuda=call):
        layout = Packed(rows)
    assert layout.ids.shape == (1, len(beginnings(rows)))
    draws = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(1, heads, layout.ids.shape[1], 4, generator=draws) for heads in (4, 2, 2))
    found = layout.attend(Kernel(0.5, window, None), *(each.to(layout.ids.device) for each in (query, key, value)))
    for row, places in zip(rows, layout.places, strict=True):
        assert (layout.ids[0, places].tolist(), layout.positions[0, places].tolist()) == (row, list(range(len(row))))
        keys, values = (each[0, [0, 0, 1, 1]][:, places] for each in (key, value))
        is_seen = torch.ones(len(row), len(row), dtype=torch.bool).tril().triu(1 - (window or 99))
        wanted = (query[0][:, places] @ keys.mT / 2).where(is_seen, -torch.inf).softmax(-1) @ values
        assert torch.allclose(found[0, places].cpu(), wanted.transpose(0, 1), atol=1e-5)


@given(TEXTS, st.integers(1, 40), st.booleans(), st.integers(1, 2))
def test_every_item_is_in_one_batch_within_the_budget(rows, tokens, packs, each):
    model = SimpleNamespace(config=transformers.LlamaConfig())
    allow(model, {FastPath.PACKING} if packs else set())
    items = [rows[start : start + each] for start in range(0, len(rows), each)]
    batches = plan_batches(items, tokens, model)
    assert sorted(np.concatenate(batches)) == list(range(len(items)))
    for batch in ([row for index in batch for row in items[index]] for batch in batches if len(batch) > 1):
        assert (len(beginnings(batch)) if packs else len(batch) * max(map(len, batch))) <= tokens


@pytest.mark.parametrize(("scale", "cap", "offset"), [(1, None, 0), (0.4, 3.0, 0), (1.5, None, 1000)])
def test_logits_in_blocks_give_the_logprobs_gradients_and_kl_of_double_precision(monkeypatch, scale, cap, offset):
    monkeypatch.setitem(logits.BLOCK, "cpu", 1)
    torch.manual_seed(0)
    tokens, weights = torch.tensor([0, 127, 128, 256, 299]), torch.linspace(-1, 2, 5)
    own, other = ([torch.randn(5, 6), torch.randn(310, 6), torch.randn(310) + offset] for _ in range(2))
    doubles = [each.requires_grad_().double().detach().requires_grad_() for each in own]

    def exact(states, weight, bias):
        values = scale * (states.double() @ weight.double().T + bias)[:, :300]
        return (cap * torch.tanh(values / cap) if cap else values).log_softmax(-1)

    p, q, deferred = exact(*doubles), exact(*other), [logits.Deferred(*each, 300, scale, cap) for each in (own, other)]
    found, wanted = deferred[0].logprobs(tokens), p[range(5), tokens]
    (found @ weights + wanted @ weights.double()).backward()
    close = partial(torch.testing.assert_close, atol=1e-3 if offset else 1e-5, rtol=0, check_dtype=False)
    close([found, *(each.grad for each in own)], [wanted, *(each.grad for each in doubles)])
    with torch.no_grad():
        kl, ratios = (p.exp() * (p - q)).sum(1), (p - q)[range(5), tokens]
        close(logits.compared(*deferred, tokens), torch.stack([kl, ratios], dim=1))


def test_neither_the_loss_nor_the_kl_holds_the_logits_whole(tmp_path, monkeypatch):
    tokenizer = support.word_tokenizer([f"w{number}" for number in range(2000)])
    role = support.inputs(f"model.path={support.save_model(tmp_path, tokenizer, 'llama')}").policy
    policy, sizes = load_policy(role, 1.0), []
    rows = [Encoded(list(range(n, n + 41)), [0] + [1] * 40, 0, 1, 1, 41) for n in range(10)]
    monkeypatch.setattr(logits, "BLOCK", dict.fromkeys(logits.BLOCK, 1))

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _, inputs=(), named=None):
            outputs = operation(*inputs, **named or {})
            sizes.extend(each.numel() for each in tree_leaves(outputs) if isinstance(each, torch.Tensor))
            return outputs

    with Sizes():
        policy(rows).logprobs.sum().backward()
        assert not kl_and_log_ratio(policy, policy, rows, 1000).any()
    assert 400 * 128 <= max(sizes) < 400 * 2002 / 4


@pytest.mark.slow
@torch.no_grad()
def test_real_pythia_samples_with_the_probabilities_of_double_precision():
    """Rounding that depends on the batch would now and then draw another token on another number of ranks."""
    role = support.inputs().policy
    exact = transformers.AutoModelForCausalLM.from_pretrained(role.model.path, dtype=torch.float64)
    prompts = role.encoder.vocabulary.tokenizer(["Why is the sky blue?", "Who was the first to sail round the world?"])
    requests = [Request(ids, 8, seed) for seed, ids in enumerate(prompts.input_ids)]
    errors = []
    for group in Generator(role.encoder, 20, 16).sample(load_policy(role, 1.0), requests):
        for answer in group:
            logits = exact(torch.tensor([answer.ids])).logits[0, len(answer.prompt_ids) - 1 : -1]
            expected = logits[:, : role.encoder.vocabulary.size].log_softmax(-1)[range(len(logits)), answer.answer_ids]
            errors += list(abs(answer.logprobs - expected.numpy()))
    assert np.mean(errors) < 3e-5
