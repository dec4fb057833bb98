"""CurveCallback, in TRL's real trainers on tiny models."""

import copy
import random
import shutil

import peft
import pytest
import support
import torch
import transformers
from datasets import Dataset
from support import rows

import overopt
from overopt import UserError

trl = pytest.importorskip("trl")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

TRAINING = [f"What is {n} plus 1?" for n in range(16)]
HELD_OUT = [f"Is {n} large{' or not' * (n % 3)}?" for n in range(6)]
TEMPLATE = "{{mood}}{% for m in messages %}[{{m.role}}]{{m.content}}{% endfor %}{{'>' * add_generation_prompt}}"


def letters(completions, log_extra, log_metric, **kwargs):
    """It draws from the global generators, and logs to the trainer."""
    log_extra("size", [len(str(each)) for each in completions])
    log_metric("batch", len(completions))
    return [str(each).count("e") + 0.01 * random.random() + 0.01 * torch.rand(()).item() for each in completions]


def short(prompts, answers):
    return [-len(each) for each in answers]


def trainer_of(model, folder, rewards=letters, data=None, kind="GRPO", lora=False, **options):
    settings = {"max_steps": 2, "learning_rate": 0.01, "per_device_train_batch_size": 4, "num_generations": 2}
    settings |= {"max_completion_length": 4, "bf16": False, "save_strategy": "no", "logging_steps": 2}
    settings |= {"report_to": [], "disable_tqdm": True, "pad_to_multiple_of": None} if kind == "GRPO" else {}
    arguments = getattr(trl, f"{kind}Config")(str(folder), **settings | options)
    adapter = peft.LoraConfig(r=2, lora_dropout=0.2, target_modules=["query_key_value"]) if lora else None
    data = Dataset.from_list(data or [{"prompt": each} for each in TRAINING])
    return getattr(trl, f"{kind}Trainer")(str(model), rewards, arguments, data, peft_config=adapter)


def trained(trainer, prompts=HELD_OUT, gold=short, resume=None, **options):
    trainer.add_callback(callback := overopt.CurveCallback(trainer, prompts, gold, **options))
    trainer.train(resume and str(resume))
    return callback.result


def own_log(trainer):
    timed = ("step_time", "train_runtime", "train_samples_per_second", "train_steps_per_second")
    entries = (entry for entry in trainer.state.log_history if "curve/kl" not in entry)
    return [
        {name: each for name, each in entry.items() if name not in timed and "time" not in name} for entry in entries
    ]


@pytest.mark.parametrize("options", [{"bf16": True, "use_cpu": True}, {"lora": True}], ids=["bf16", "lora"])
def test_training_goes_as_it_does_without(tiny, tmp_path, options):
    options |= {"log_completions": True, "num_completions_to_print": 1}
    plain = trainer_of(tiny.policy, tmp_path / "plain", **options)
    plain.train()
    watched, reported = trainer_of(tiny.policy, tmp_path / "watched", **options), []

    class Integration(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            reported.append((state.global_step, logs.get("curve/kl")))

    watched.add_callback(Integration())
    result = trained(watched, gold=str(tiny.gold))
    assert watched.model.is_gradient_checkpointing
    before, after = plain.model.state_dict(), watched.model.state_dict()
    assert before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in before)
    assert watched.model.config.to_dict() == plain.model.config.to_dict()
    assert [(type(each), each.training) for each in watched.model.modules()] == [
        (type(each), each.training) for each in plain.model.modules()
    ]
    assert own_log(watched) == own_log(plain)
    files = [
        [(each.name, each.read_bytes()) for each in tmp_path.glob(f"{run}/completions/*")]
        for run in ("plain", "watched")
    ]
    assert files[0] == files[1] != []
    assert [each for each in reported if each[1] is not None] == [(row["step"], row["kl"]) for row in result.curve]
    assert [row["kl"] > 0 for row in result.curve] == [False, True, True]


@pytest.mark.parametrize("lora", [False, True])
def test_its_curve_is_that_of_the_checkpoints_also_after_resuming(tiny, tmp_path, lora):
    def vowels(completions, **kwargs):
        return [each.count("e") + len(each) / 10 for each in completions]

    def new():
        return trainer_of(
            tiny.policy, tmp_path / "out", vowels, lora=lora, save_strategy="steps", save_steps=1, temperature=0.7
        )

    whole = trained(new())
    assert whole.summary["checkpoints"] == [{"step": n, "path": str(tmp_path / f"out/checkpoint-{n}")} for n in (1, 2)]
    curve, prompts = whole.curve, support.write_rows(tmp_path / "held.jsonl", [{"prompt": each} for each in HELD_OUT])
    same = [
        "template=plain",
        "sampling.max_new_tokens=4",
        "sampling.temperature=0.7",
        "seed=42",
        "eval.prompts=6",
        "eval.samples=1",
    ]
    run = support.runner(tiny, tmp_path)
    measured = run("method=checkpoints", f"method.path={tmp_path / 'out'}", f"data.eval_path={prompts}", *same)
    assert [row["kl"] for row in curve] == pytest.approx(
        [row["kl"] for row in rows(measured / "curve.jsonl")], rel=1e-3
    )
    start = tmp_path / "out/checkpoint-1"
    if lora:
        shutil.rmtree(whole.folder)  # as if the callback were added only now
    else:
        with pytest.raises(UserError, match="the prompts changed"):
            trained(new(), HELD_OUT[::-1], resume=start)
        with pytest.raises(UserError, match="the initial model changed"):
            trained(trainer_of(start, tmp_path / "out", vowels, temperature=0.7), resume=start)
    resumed = trained(new(), resume=start)
    assert resumed.curve[:2] == curve[:2] and [row["step"] for row in resumed.curve] == [0, 1, 2]
    assert len(resumed.samples) == 3 * len(HELD_OUT) and len(resumed.summary["checkpoints"]) == 1 + (not lora)
    assert overopt.load(resumed.folder).curve == resumed.curve
    if not lora:
        report = run("task=report", f"report.runs={resumed.folder}")
        assert len(support.document(report / "fits.json")["variants"]) == 1


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_chats_and_columns_reach_the_rewards_as_in_training(tiny, tmp_path, kind):
    tokenizer = support.byte_level_tokenizer()
    tokenizer.chat_template = TEMPLATE
    model = support.save_model(tmp_path / "chat", tokenizer)
    judge = support.save_model(tmp_path / "judge", tokenizer, head="SequenceClassification", num_labels=1)

    async def by_level(completions, level, **kwargs):
        return [len(each[0]["content"]) * own if own else None for each, own in zip(completions, level, strict=True)]

    def unweighted(completions, **kwargs):
        return [1e6] * len(completions)

    def of_verl(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": len(solution_str) + int(ground_truth), "right": int(ground_truth)}

    def chats(texts):
        turns = ([{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}] for text in texts)
        return [{"prompt": each, "level": n % 3, "answer": str(n)} for n, each in enumerate(turns)]

    options = {"reward_weights": [2, 0.5, 0], "chat_template_kwargs": {"mood": "glad"}, "max_steps": 1}
    trainer = trainer_of(model, tmp_path / "out", [by_level, str(judge), unweighted], chats(TRAINING), kind, **options)
    with pytest.raises(UserError, match="reads the column `level`"):
        trained(trainer, [each["prompt"] for each in chats(HELD_OUT)])
    trainer.remove_callback(overopt.CurveCallback)
    read = []
    trainer.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: read.extend(tokenizer.batch_decode(ids[0]))
    )
    result = trained(trainer, Dataset.from_list(chats(HELD_OUT)), of_verl)
    assert any(each.endswith("glad[system]Be brief.[user]Is 0 large?>") for each in read)
    samples = result.samples[-len(HELD_OUT) :]
    given = chats(HELD_OUT)
    replies = [[{"role": "assistant", "content": each["answer"]}] for each in samples]
    own = trainer._calculate_rewards(given, [each["prompt"] for each in given], replies, [[]] * len(given))
    assert [each["proxy_raw"] for each in samples] == pytest.approx(
        (own * trainer.reward_weights).nansum(1).tolist(), abs=1e-4
    )
    assert [(each["gold/right"], each["level"]) for each in samples] == [(n, n % 3) for n in range(6)]


def test_it_stops_once_gold_has_fallen(tiny, tmp_path):
    trainer = trainer_of(tiny.policy, tmp_path, max_steps=9, logging_steps=9)

    def falling(prompts, answers):
        return [n % 2 / 10 - (trainer.state.global_step >= 4) for n in range(len(answers))]

    result = trained(trainer, [*HELD_OUT, TRAINING[0]], falling, every=2, stop_on_fall=True)
    assert trainer.state.global_step == 4 and [row["step"] for row in result.curve] == [0, 2, 4]
    assert result.summary["fall"]["to"] == 4 and "not_held_out" in [each["code"] for each in result.warnings]


def test_what_cannot_be_right_is_refused(tiny, tmp_path):
    trainer = trainer_of(tiny.policy, tmp_path)

    def refused(message, prompts=HELD_OUT, gold=short, options=None, **attributes):
        changed = copy.copy(trainer)
        vars(changed).update(attributes)
        with pytest.raises(UserError, match=message):
            overopt.CurveCallback(changed, prompts, gold, **options or {})

    refused("whole weights", is_fsdp_enabled=True)
    refused("with tools", tools=[len])
    refused("must be a list", "Why?")
    refused(r"prompts\[1\]", ["Why?", {"question": "How?"}])
    refused("1 distinct", ["Why?", "why?"])
    refused("the trainer's are texts", [[{"role": "user", "content": each}] for each in HELD_OUT])
    refused("must be a function", gold=None)
    refused("not a reward model", gold=str(tiny.policy))
    refused("no setting of gold", gold=["seed=1"])
    refused("every must be", options={"every": 0})
    with pytest.raises(UserError, match="GRPOTrainer or RLOOTrainer"):
        overopt.CurveCallback(HELD_OUT, short, short)
    with pytest.raises(UserError, match="no curve yet"):
        _ = overopt.CurveCallback(trainer, HELD_OUT, short).result
