"""The stages of a curve, for each kind of method."""

from typing import Any

from overopt.algorithms.settings import BestOfN, Checkpoints, Direct, Method, Online
from overopt.base.console import note
from overopt.base.errors import UserError
from overopt.experiment.meter import Protocol, Schedule
from overopt.functions import Function
from overopt.models.checkpoints import find_checkpoints
from overopt.reporting.measured import Measured
from overopt.stages.parts import Parts
from overopt.stages.plan_best_of_n import plan_best_of_n
from overopt.stages.plan_labels import plan_labels
from overopt.stages.plan_proxies import needs_training, plan_members
from overopt.store.stage import Stage
from overopt.training.settings import Trainer


def plan_curve(parts: Parts) -> Stage:
    config, method = parts.config, parts.config.method
    if isinstance(method, BestOfN):
        return plan_best_of_n(parts, method)
    protocol = Protocol(answers_each=config.eval.samples, sampling=config.sampling, seed=config.seed)
    inputs: dict[str, Any] = {"held_out": parts.inputs.held_out, "protocol": protocol, "policy": parts.policy}
    inputs["gold"] = parts.gold if config.gold.when == "during" else None
    if isinstance(method, Checkpoints):
        inputs |= _checkpoints(parts, method)
    else:
        keep = config.gold.when != "during" if config.eval.keep_policies is None else config.eval.keep_policies
        inputs |= {
            "method": method,
            "schedule": Schedule(every=config.eval.every, keep=keep, stop_on_fall=config.eval.stop_on_fall),
        }
        inputs |= _direct(parts, method) if isinstance(method, Direct) else _proxy(parts)
    from overopt.stages import optimize

    training = optimize.reinforce if isinstance(method, Online) else optimize.align
    make = optimize.replay if isinstance(method, Checkpoints) else training
    measured = Stage("optimize", _version(method, config.trainer), make, inputs, Measured.in_folder)
    return plan_gold(parts, measured) if config.gold.when == "after" else measured


def plan_gold(parts: Parts, measured: Stage | Measured) -> Stage:
    inputs = {"measured": measured, "gold": parts.gold}
    from overopt.stages.late_gold import add_gold

    return Stage("gold", 1, add_gold, inputs, Measured.in_folder)


def _version(method: Method, trainer: Trainer) -> int:
    """2 reads the old policy and the reference as an update does. For a direct method, that shows only in bf16."""
    return 2 if isinstance(method, Online) or (isinstance(method, Direct) and trainer.precision == "bf16") else 1


def _proxy(parts: Parts) -> dict[str, Any]:
    return {"queries": parts.training_queries, "members": plan_members(parts), "rule": parts.rule}


def _direct(parts: Parts, method: Direct) -> dict[str, Any]:
    parts.inputs.warn_unused(["proxy"], f"method={method.name} has no reward model")
    loss = Function("method.loss", method.loss)
    loss.bind()
    return {"labels": plan_labels(parts), "limits": parts.inputs.limits, "loss": loss}


def _checkpoints(parts: Parts, method: Checkpoints) -> dict[str, Any]:
    if method.path is None:
        raise UserError("method.path is not set. Name the folder that holds the checkpoints: method.path=DIR")
    if isinstance(parts.policy, Stage):
        raise UserError("sft: the checkpoints' step 0 must be the model they started from. Name that with model.path=…")
    inputs = {"checkpoints": find_checkpoints(method.path, parts.inputs.policy, parts.config.trainer.precision)}
    if not parts.config.proxy.is_asked_for and needs_training(parts, parts.inputs.proxies[0]):
        note(
            f"proxy: the implicit reward, with β = {method.beta}. For a reward model, name a trained one with "
            "proxy.model.path=…, or set proxy.train=true."
        )
        return inputs | {"beta": method.beta}
    return inputs | _proxy(parts)
