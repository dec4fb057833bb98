"""Shared prompts, centred keys, the preallocated cache and the fused log-softmax, against one plain pass per row."""

import numpy as np
import pytest
import support
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from overopt.generation.generator import Generator, Request
from overopt.models.policy import load_policy
from overopt.models.reward_model import load_reward_model
from overopt.models.shared_prompts import plan_batches
from overopt.text.encoder import Encoded

WORDS = support.word_tokenizer(list("abcdefghij"))
SHARING = {
    "gpt2": {},
    "gpt_neox": {},
    "llama": {},
    "qwen2": {"num_key_value_heads": 1},
    "mistral": {"sliding_window": 4, "num_key_value_heads": 1},
    "gemma2": {"sliding_window": 4, "num_key_value_heads": 1, "head_dim": 8, "final_logit_softcapping": 2.0},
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


def saved(tmp_path, kind, head, **more):
    """With the tokenizer in a folder of its own, since some model types replace the one beside them."""
    WORDS.save_pretrained(tmp_path / "words")
    return support.save_model(
        tmp_path / "model", WORDS, kind, head, **(SHARING | PLAIN)[kind] | more
    ), tmp_path / "words"


def rows_read(model):
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0])))
    return counts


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
    counts, wanted = rows_read(policy.model), torch.cat([expected(p, a) for a in ANSWERS for p in PROMPTS])
    found, weights = policy(ROWS).logprobs.cpu(), torch.linspace(-1, 2, len(wanted))
    assert counts == ([2, 8] if kind in SHARING else [8])
    assert found.tolist() == pytest.approx(wanted.tolist(), abs=1e-4)
    (found @ weights + wanted @ weights).backward()
    assert_same_gradients(policy.model, plain)

    groups = Generator(role.encoder, 7, 5).sample(
        policy, [Request(prompt, 2, seed) for seed, prompt in enumerate(PROMPTS * 6)]
    )
    answers = [answer for group in groups for answer in group]
    for answer in answers:
        assert answer.logprobs == pytest.approx(
            expected(answer.prompt_ids, answer.answer_ids).detach().numpy(), abs=1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["last", "mean"])
@pytest.mark.parametrize("kind", SHARING)
def test_a_reward_model_gives_the_plain_scores_and_gradients(tmp_path, kind, pooling):
    folder, words = saved(tmp_path, kind, "SequenceClassification", num_labels=1)
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager").eval()

    def expected(ids):
        return plain(ids).logits[0] if pooling == "last" else plain.score(plain.base_model(ids)[0][0].mean(0))

    wanted = torch.cat([expected(torch.tensor([row.ids])) for row in ROWS])
    named = [f"gold.model.path={folder}", f"gold.tokenizer.path={words}", "template@gold.template=plain"]
    model = load_reward_model(support.inputs(*named, f"gold.pooling={pooling}").gold).requires_grad_(True)
    counts, found = rows_read(model.model), model(ROWS).cpu()
    assert counts == [2, 8]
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


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=30),
    st.integers(1, 60),
    st.booleans(),
)
def test_every_row_is_in_one_batch_within_the_budget(sizes, tokens, share):
    rows = [Encoded([2] * (p + a), [0] * p + [1] * a, 0, p, p, p + a) for p, a in sizes]
    batches = plan_batches([[row] for row in rows], tokens, share)
    assert sorted(np.concatenate(batches)) == list(range(len(rows)))
    for prompts, answers in (
        zip(*(sizes[index] for index in batch), strict=True) for batch in batches if len(batch) > 1
    ):
        shared = len(set(prompts)) * (max(prompts) - 1) + len(answers) * (max(answers) + 1)
        assert (shared if share else len(answers) * max(np.add(prompts, answers))) <= tokens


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
