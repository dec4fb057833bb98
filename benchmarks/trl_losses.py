"""Each loss that TRL also has, and its gradient, on one batch of pythia-14m in both. Run with `make compare`.

The policy is moved away from the reference first, and for the RL methods again after sampling, so that the KL
terms and the clipping take part. TRL makes its own advantages from the rewards.
"""

import sys
from tempfile import TemporaryDirectory

import hydra
import numpy as np
import torch
import transformers
import trl
from datasets import Dataset

from overopt import cli, losses
from overopt.algorithms.grpo import Grpo
from overopt.algorithms.rloo import Rloo
from overopt.algorithms.supervised import Comparison, answer_logprobs, direct_objective
from overopt.config import Run
from overopt.data.records import Record, question
from overopt.experiment.online import OnlineTraining
from overopt.generation.generator import Answer
from overopt.models.attention import centre_attention
from overopt.models.policy import load_policy, token_logprobs
from overopt.scorers.ensemble import Ensemble
from overopt.scorers.settings import Rule
from overopt.stages.inputs import Inputs
from overopt.stages.supervised import encoded

TOLERANCE = 5e-4  # relative
BETA = 0.3
PAIRS = [
    ("Why is the sky blue?", " Air scatters blue light more.", " No."),
    ("What is two and two?", " Four.", " It is five, as everyone has always known."),
    ("Name a river.", " The Nile is one.", " Paris."),
]
EVEN_PAIRS = [
    ("Why is the sky blue?", " Light and air", " No one knows"),
    ("Name a river.", " The big one", " A red car"),
]
COMMON = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False, "disable_dropout": True}


def setting(*overrides):
    with hydra.initialize_config_dir(str(cli.CONF), version_base="1.3"):
        return Inputs(cli.typed(hydra.compose("config", ["template=plain", "trainer=single", *overrides])), Run(None))


@torch.no_grad()
def nudge(model, seed):
    generator = torch.Generator().manual_seed(seed)
    weight = model.get_output_embeddings().weight
    weight += 0.005 * torch.randn(weight.shape, generator=generator)


def their_model(found):
    """Without the output rows that spell no token, which overopt never gives any probability."""
    model = transformers.AutoModelForCausalLM.from_pretrained(found.policy.model.path, dtype=torch.float32)
    model.resize_token_embeddings(found.policy.encoder.vocabulary.size)
    centre_attention(model)  # as ours has, or TRL's gradient is lost in rounding
    return model


def our_policy(found, temperature, like=None):
    policy = load_policy(found.policy, temperature)
    policy.model.resize_token_embeddings(policy.vocabulary_size)
    if like is not None:
        policy.model.load_state_dict(like.state_dict())
    return policy


def with_gradient(loss, model):
    loss.backward()
    return loss.item(), torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).double()


def compare_direct(method, loss_type, pairs, folder, tokens_each=1):
    """TRL divides IPO's log-ratios by the answer's length. With L tokens in each answer, that is ours at β / L."""
    found = setting()
    model, tokenizer = their_model(found), transformers.AutoTokenizer.from_pretrained(found.policy.model.path)
    nudge(model, 0)
    policy, reference = our_policy(found, 1, like=model), our_policy(found, 1)
    rows = Dataset.from_list([dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs])
    arguments = trl.DPOConfig(folder, loss_type=[loss_type], beta=BETA, **COMMON)
    trainer = trl.DPOTrainer(model, their_model(found), arguments, train_dataset=rows, processing_class=tokenizer)
    theirs = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))

    records = [Record("pair", question(prompt), tuple(answers)) for prompt, *answers in pairs]
    sides = encoded(records, found.policy, found.limits, "pairs")[0]
    batch = list(map(Comparison, sides, answer_logprobs(reference, sides, 2048)))
    loss = getattr(losses, method)
    objective = direct_objective(lambda p: loss(p.chosen_log_ratios, p.rejected_log_ratios, p.beta), BETA / tokens_each)
    ours = objective.loss(policy, batch).total / len(batch) / tokens_each**2
    return with_gradient(ours, policy), with_gradient(theirs, model)


def compare_online(method, folder):
    sizes = ["method.group_size=4", "method.rollouts=8", "method.batch_size=8", "method.epochs=2"]
    found = setting(f"method={method}", f"method.kl_coef={BETA}", *sizes)
    model, tokenizer = their_model(found), transformers.AutoTokenizer.from_pretrained(found.policy.model.path)
    rewards = []

    def reward(completions, **_):
        rewards[:] = [float(text.count("e")) for text in completions]
        return rewards

    options = COMMON | {"beta": BETA, "num_generations": 4, "per_device_train_batch_size": 8, "temperature": 0.7}
    options |= {"max_completion_length": 12, "num_iterations": 2, "model_init_kwargs": {"dtype": torch.float32}}
    if method == "grpo":
        kind, arguments = trl.GRPOTrainer, trl.GRPOConfig(folder, use_bias_correction_kl=False, **options)
    else:
        kind, arguments = trl.RLOOTrainer, trl.RLOOConfig(folder, **options)
    prompts = [{"prompt": prompt} for prompt, *_ in PAIRS[1:] for _ in range(4)]
    trainer = kind(model, reward, args=arguments, train_dataset=Dataset.from_list(prompts), processing_class=tokenizer)
    trainer.ref_model.resize_token_embeddings(found.policy.encoder.vocabulary.size)
    centre_attention(trainer.ref_model)
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    nudge(model, 0)
    policy, reference = our_policy(found, 0.7, like=model), our_policy(found, 0.7)
    batch = trainer._generate_and_score_completions(prompts)
    nudge(model, 1)
    theirs = trainer.compute_loss(model, batch)

    parts = zip(
        *(batch[f"{part}_{name}"] for part in ("prompt", "completion") for name in ("ids", "mask")), strict=True
    )
    drawn = [Answer(p[in_p.bool()].tolist(), a[in_a.bool()].tolist(), None, "", True) for p, in_p, a, in_a in parts]
    old = token_logprobs(policy, drawn, 2048)
    answers = [Answer(a.prompt_ids, a.answer_ids, logprobs, "", True) for a, logprobs in zip(drawn, old, strict=True)]
    algorithm, unused = {"grpo": Grpo, "rloo": Rloo}[method](found.config.method), Ensemble([], Rule(normalize=False))
    training, updates = OnlineTraining(policy, reference, unused, algorithm, None, []), []

    def update(objective, minibatch, _):
        """In place of the first update, the policy gets TRL's weights. The second is the one to compare."""
        policy.model.load_state_dict(model.state_dict())
        loss = objective.loss(policy, minibatch)
        updates.append((loss.total / sum(map(objective.count, minibatch)), loss.diagnostics["clip_fraction"]))
        return {"sampled_kl": 0.0}

    training.sample, training._learner.update = lambda *_: (answers, np.array(rewards)), update
    training.step(1)
    _, (ours, clipped) = updates
    assert clipped > 0, "nothing was clipped, so the comparison would miss that"
    return with_gradient(ours, policy), with_gradient(theirs, model)


def main():
    with TemporaryDirectory() as folder:
        results = {
            "dpo": compare_direct("dpo", "sigmoid", PAIRS, folder),
            "slic": compare_direct("slic", "hinge", PAIRS, folder),
            "ipo": compare_direct("ipo", "ipo", EVEN_PAIRS, folder, tokens_each=4),
            "grpo": compare_online("grpo", folder),
            "rloo": compare_online("rloo", folder),
        }
    print(f"\n| Loss | overopt | TRL {trl.__version__} | Gradients differ by |\n| --- | --- | --- | --- |")
    agree = True
    for name, ((ours, own_gradient), (theirs, their_gradient)) in results.items():
        difference = float((own_gradient - their_gradient).norm() / their_gradient.norm())
        agree &= difference < TOLERANCE and abs(ours - theirs) < TOLERANCE * abs(theirs)
        print(f"| {name} | {ours:.5f} | {theirs:.5f} | {difference:.1e} |")
    sys.exit(0 if agree else f"They differ by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
