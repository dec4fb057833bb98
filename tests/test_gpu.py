"""What only a GPU can show. The other tests use it too."""

import pytest
import support
import torch
from support import rows

from overopt import AutoModelForCausalLMWithValueHead, BestOfNSampler
from overopt.generation.generator import Generator, Request
from overopt.models import graphs
from overopt.models.policy import load_policy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
TRAINERS = ["zero1", "zero2", "zero3", "zero3-offload"]


@pytest.mark.parametrize("trainer", TRAINERS)
def test_each_trainer_draws_the_plain_curve(overopt, tmp_path, trainer):
    plain, found = overopt(), overopt(f"trainer={trainer}", f"store={tmp_path / 'other'}")
    assert rows(found / "curve.jsonl") == [pytest.approx(row, abs=2e-3) for row in rows(plain / "curve.jsonl")]


@pytest.mark.parametrize("trainer", ["single", *TRAINERS])
def test_bf16_raises_the_proxy(overopt, module, monkeypatch, tmp_path, trainer):
    monkeypatch.chdir(tmp_path)  # where the ranks look for the function
    name = module("def reward(prompts, answers):\n    return [answer.count('e') for answer in answers]")
    settings = ["method.steps=30", "method.lr=0.01", "eval.every=30", "trainer.gradient_checkpointing=true"]
    run = overopt(f"trainer={trainer}", "trainer.precision=bf16", f"proxy._target_={name}.reward", *settings)
    last = rows(run / "curve.jsonl")[-1]
    assert last["proxy"] > 3 * last["proxy_se"]
    assert support.dtypes(run / "policy/final") == {torch.bfloat16}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cut", [{}, {"top_k": 50, "top_p": 0.9}], ids=str)
def test_sampling_replays_graphs_that_draw_the_answers_of_their_steps(tmp_path, monkeypatch, dtype, cut):
    options = {"num_key_value_heads": 1, "max_position_embeddings": 512}
    folder = support.save_model(tmp_path, support.byte_level_tokenizer(), "llama", **options)
    role = support.inputs(f"model.path={folder}").policy
    policy, captured, capture = load_policy(role, 1.0, dtype), [], graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *given: captured.append(None) or capture(*given))

    def drawn():
        requests = [Request(list(range(2, length)), 5, length) for length in (4, 30, 90)]
        groups = Generator(role.encoder, 300, 8, **cut).sample(policy, requests)
        return [answer.answer_ids for group in groups for answer in group]

    replayed = drawn()
    assert captured and not hasattr(policy.model, "overopt_has_no_graph")
    policy.model.overopt_has_no_graph = True
    assert drawn() == replayed


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2"])
def test_the_library_samples_on_the_gpu_what_it_samples_on_the_cpu(tmp_path, kind):
    tokenizer = support.word_tokenizer(list("abcdefgh"))
    model = AutoModelForCausalLMWithValueHead.from_pretrained(support.save_model(tmp_path, tokenizer, kind))

    def best():
        sampler = BestOfNSampler(model, tokenizer, lambda texts: list(map(len, texts)), lambda: 6, 4, seed=0)
        return sampler.generate([[2, 3], [4, 5, 6, 7]], do_sample=True)

    on_cpu = best()
    model.cuda()
    assert best() == on_cpu
    assert model(torch.tensor([[2, 3]], device="cuda"))[2].is_cuda
