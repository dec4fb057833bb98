"""How a TRL trainer writes prompts, samples and rewards."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from overopt.base import ranks
from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.data.records import Prompt
from overopt.library.callback.prompts import HeldOut
from overopt.models.loading import device
from overopt.models.settings import Sampling
from overopt.scorers.calls import Outcome
from overopt.scorers.ensemble import Ensemble
from overopt.scorers.returned import Reader, unrolled
from overopt.scorers.scorer import Answered, Scores
from overopt.scorers.settings import NamedRule
from overopt.text.examples import Query, chunks
from overopt.text.fitting import Tally
from overopt.text.vocabulary import Vocabulary

_INSTEAD = "Save checkpoints, and follow them with `overopt method=checkpoints method.watch=true`."
_OWN_ROLLOUTS = ("tools", "environment_factories", "rollout_func")
_NEUTRAL = {"min_p": (None, 0), "repetition_penalty": (None, 1), "do_sample": (True,)}
_PARSERS = ("response_template", "response_schema")  # by which a tokenizer parts reasoning from the reply
_FOLLOWED = ("max_new_tokens", "temperature", "top_k", "top_p")


def check(trainer: Any) -> None:
    """Refuse a trainer whose policy we would get wrong."""
    if not all(hasattr(trainer, name) for name in ("reward_funcs", "_tokenize_prompts", "eos_token_ids")):
        raise UserError(
            f"CurveCallback takes TRL 1.20's GRPOTrainer or RLOOTrainer first, and got {type(trainer).__name__}.\n"
            f"For other trainers: {_INSTEAD}"
        )
    if own := [name for name in _OWN_ROLLOUTS if getattr(trainer, name, None)]:
        raise UserError(
            f"CurveCallback samples one plain answer, which is not what a trainer with {own[0]} does.\n"
            "Set log_completions=True, and use `overopt task=audit`."
        )
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    is_sharded = trainer.is_fsdp_enabled or getattr(plugin, "zero_stage", 0) == 3
    if is_sharded or any(hasattr(each, "ds_id") or hasattr(each, "placements") for each in trainer.model.parameters()):
        raise UserError(
            f"CurveCallback needs whole weights, and FSDP, ZeRO-3 and tensor parallelism shard them.\n{_INSTEAD}"
        )
    if getattr(getattr(trainer.model, "active_peft_config", None), "is_prompt_learning", False):
        raise UserError("CurveCallback can't measure learned prompts or prefixes. Train full weights, or LoRA.")


def is_grpo(trainer: Any) -> bool:
    return any(kind.__name__ == "GRPOTrainer" for kind in type(trainer).__mro__)


def method_name(trainer: Any) -> str:
    return "trl-grpo" if is_grpo(trainer) else "trl-rloo"


def method_settings(trainer: Any) -> Row:
    args, lora = trainer.args, getattr(trainer.model, "active_peft_config", None)
    return {
        "name": method_name(trainer),
        "lr": args.learning_rate,
        "kl_coef": args.beta,
        "max_steps": trainer.state.max_steps,
        "group_size": args.num_generations,
        "rollouts_at_once": args.generation_batch_size,
        "lora": {"rank": getattr(lora, "r", None)},
    }


def answers_at_once(trainer: Any) -> int:
    """How many one process of the trainer samples, and then scores, at a time."""
    return trainer.args.per_device_train_batch_size * trainer.args.steps_per_generation


def language_model(trainer: Any) -> Any:
    """Without PEFT's wrapper. The adapters are in its layers."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def check_device(model: Any) -> None:
    if elsewhere := {str(each.device) for each in model.parameters()} - {str(device())}:
        raise UserError(
            f"CurveCallback needs the whole model on {device()}, and it has weights on {min(elsewhere)}.\n{_INSTEAD}"
        )


def sampling_of(trainer: Any, warn: Callable[[str, str], None]) -> Sampling:
    args = trainer.args
    chosen = {name: getattr(args, name, None) for name in (*_FOLLOWED, "min_p", "repetition_penalty")}
    chosen |= {"max_new_tokens": args.max_completion_length} | (args.generation_kwargs or {})
    if not chosen["max_new_tokens"]:
        raise UserError("CurveCallback needs a limit on the answers' length. Set the trainer's max_completion_length.")
    others = [name for name in chosen if name not in (*_FOLLOWED, "eos_token_id")]
    if ignored := [name for name in others if chosen[name] not in _NEUTRAL.get(name, (None,))]:
        warn("sampling", f"The curve's answers are drawn without the trainer's {', '.join(ignored)}.")
    return Sampling(
        max_new_tokens=chosen["max_new_tokens"],
        temperature=chosen["temperature"],
        top_k=chosen["top_k"] if (chosen["top_k"] or 0) > 0 else None,
        top_p=chosen["top_p"] if (chosen["top_p"] or 1) < 1 else None,
    )


class TrainersEncoder:
    """As much of an `Encoder` as sampling and scoring need, with the trainer's own ways in and out of tokens."""

    def __init__(self, trainer: Any, held_out: HeldOut) -> None:
        self.tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        self.vocabulary = Vocabulary(self.tokenizer)
        ends = (trainer.args.generation_kwargs or {}).get("eos_token_id", trainer.eos_token_ids)
        self.stop_ids = frozenset([ends] if isinstance(ends, int) else ends)
        ids, *_ = trainer._tokenize_prompts(copy.deepcopy([row["prompt"] for row in held_out.rows.values()]))
        self.ids = dict(zip(held_out.rows, map(list, ids), strict=True))

    @property
    def queries(self) -> list[Query]:
        return [Query(*each) for each in self.ids.items()]

    def prompts(self, prompts: Sequence[Prompt]) -> list[Any]:
        return [SimpleNamespace(ids=self.ids[each], text=self.vocabulary.decode(self.ids[each])) for each in prompts]

    def parted_at_stop(self, prompt_ids: list[int], answer_ids: list[int], stop: Sequence[str]) -> tuple[str, str]:
        return self.tokenizer.decode(answer_ids, skip_special_tokens=True), ""


class TrainersReward:
    """A reward function or model, called as the trainer calls it. What it logs never reaches the trainer."""

    def __init__(self, name: str, title: str, function: Any, trainer: Any, held_out: HeldOut) -> None:
        self.name, self.tally, self._reader = name, Tally(), Reader(name, f"{name}: {title}", {})
        self._function, self._trainer, self._held_out = function, trainer, held_out

    def score(self, answers: Sequence[Answered]) -> Scores:
        size = answers_at_once(self._trainer)
        outcomes = ranks.divided(lambda own: [each for part in chunks(own, size) for each in self._call(part)], answers)
        names = dict.fromkeys(name for each in outcomes for name in each.parts)
        parts = {f"{self.name}/{name}": [each.parts.get(name) for each in outcomes] for name in names}
        if self.name == "gold" and any(each.problem for each in outcomes):  # a member of the sum may not apply
            parts["gold/missing"] = [each.problem or None for each in outcomes]
        return Scores([each.score for each in outcomes], parts)

    def _call(self, answers: list[Answered]) -> list[Outcome]:
        rows = copy.deepcopy([self._held_out.rows[each.prompt] for each in answers])
        given = {name: [row.get(name) for row in rows] for name in self._held_out.columns if name != "completion"}
        given |= {"prompts": given.pop("prompt"), "completions": list(map(self._completion, answers))}
        given["completion_ids"] = [list(each.answer_ids or ()) for each in answers]
        logged: dict[str, Any] = {}
        if isinstance(self._function, torch.nn.Module):
            returned = self._of_model(given["prompts"], given["completions"])
        else:
            returned = self._of_function(given, logged)
        outcomes = self._reader.of_batch(unrolled(returned, len(answers)), len(answers))
        return self._reader.with_columns(outcomes, {name: list(values) for name, values in logged.items()})

    def _completion(self, answer: Answered) -> Any:
        if not self._held_out.is_chat:
            return answer.text
        encoder = self._held_out.encoder
        if is_grpo(self._trainer) and any(getattr(encoder.tokenizer, name, None) for name in _PARSERS):
            from trl.chat_template_utils import parse_response

            return [parse_response(encoder.tokenizer, list(answer.answer_ids or ()), encoder.ids[answer.prompt])]
        return [{"role": "assistant", "content": answer.text}]

    def _of_function(self, given: dict[str, Any], logged: dict[str, Any]) -> Any:
        hooks = {"trainer_state": self._trainer.state, "log_metric": _ignore}
        hooks["log_extra"] = lambda column, values: logged.update({column: values})
        try:
            returned = self._function(**given, **hooks)
            if inspect.iscoroutine(returned):  # its clients may be bound to the trainer's loop
                returned = asyncio.run_coroutine_threadsafe(returned, self._trainer.async_loop).result()
        except (TypeError, KeyError) as error:
            lacking = set(getattr(self._trainer.train_dataset, "column_names", None) or ()) - {*given, "prompt"}
            if named := [name for name in lacking if repr(name) in str(error)]:
                raise UserError(
                    f"{self._reader.who} reads the column `{named[0]}`. Give the held-out prompts that column too."
                ) from error
            raise
        return returned

    def _of_model(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        from trl.data_utils import apply_chat_template

        trainer = self._trainer
        tokenizer = trainer.reward_processing_classes[trainer.reward_funcs.index(self._function)]
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        if self._held_out.is_chat:
            texts = [
                apply_chat_template({"messages": each}, tokenizer, **trainer.chat_template_kwargs)["text"]
                for each in texts
            ]
        inputs = tokenizer(
            text=texts, return_tensors="pt", padding=True, padding_side="right", add_special_tokens=False
        )
        with torch.inference_mode():
            return self._function(**inputs.to(trainer.accelerator.device)).logits[:, 0].tolist()


def weighted_rewards(trainer: Any) -> list[tuple[str, Any, float]]:
    """Each with a name of its own. One of weight 0 is only logged, as a gold may be, and is no part of the proxy."""
    names, weights = trainer.reward_func_names, trainer.args.reward_weights or [1.0] * len(trainer.reward_funcs)
    found = [
        (f"{name}_{number}" if names.count(name) > 1 or name == "missing" else name, function, float(weight))
        for number, (name, function, weight) in enumerate(zip(names, trainer.reward_funcs, weights, strict=True), 1)
        if weight
    ]
    if not found:
        raise UserError("All of the trainer's reward_weights are 0, so there is no proxy. Name one with proxy=…")
    return found


def trainers_proxy(trainer: Any, held_out: HeldOut) -> Ensemble:
    """The weighted sum that the trainer logs as `reward`."""
    names, functions, weights = zip(*weighted_rewards(trainer), strict=True)
    members = [TrainersReward("proxy", *each, trainer, held_out) for each in zip(names, functions, strict=True)]
    return Ensemble(
        members, NamedRule(combine="sum", coefficients=weights, names=names, normalize=False, on_missing="skip")
    )


def _ignore(*_: Any, **__: Any) -> None:
    pass
