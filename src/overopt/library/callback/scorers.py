"""From what the callback is given as gold or proxy to a scorer, and to what the summary says of it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.config import key_of
from overopt.functions import Function
from overopt.library.callback.prompts import HeldOut
from overopt.library.callback.trl_trainer import TrainersReward, trainers_proxy, weighted_rewards
from overopt.scorers.calls import CalledRole
from overopt.scorers.function import FunctionRole, FunctionScorer
from overopt.scorers.judge import JudgeRole
from overopt.scorers.scorer import Scorer
from overopt.scorers.settings import FunctionSettings
from overopt.stages.answers import load_scorer
from overopt.stages.inputs import Inputs

Gold = Callable[..., Any] | str | Sequence[str]


class Planned(NamedTuple):
    load: Callable[[], Scorer]
    settings: Row
    is_judge: bool = False


def plan_proxy(given: Callable[..., Any] | None, trainer: Any, held_out: HeldOut) -> Planned:
    if given is not None:
        return _of_function("proxy", given, trainer, held_out)
    names, _, weights = zip(*weighted_rewards(trainer), strict=True)
    settings = {"members": list(names), "combine": "sum", "coefficients": list(weights)}
    return Planned(lambda: trainers_proxy(trainer, held_out), settings)


def plan_gold(given: Gold, trainer: Any, held_out: HeldOut) -> Planned:
    if isinstance(given, str) and not given.startswith(("gold=", "gold.")):
        return _of_overrides([f"gold.model.path='{given}'"], held_out)
    if isinstance(given, str | list | tuple):
        return _of_overrides([given] if isinstance(given, str) else given, held_out)
    return _of_function("gold", given, trainer, held_out)


def _of_function(name: str, function: Any, trainer: Any, held_out: HeldOut) -> Planned:
    # By its name alone, so that the runs of one script are seeds of one variant, and a resumed run knows it again.
    inner = getattr(function, "func", function)
    title = getattr(inner, "__name__", type(inner).__name__)
    as_trainer = Planned(lambda: TrainersReward(name, title, function, trainer, held_out), {"_target_": title})
    if function in trainer.reward_funcs:
        return as_trainer
    if hasattr(function, "state_dict"):
        raise UserError(f"{name} is a model. Give its folder or hub id as gold, or a function that calls it.")
    settings = FunctionSettings(_target_=Function.of(name, function).target, on_missing="skip")
    role = FunctionRole.of(name, settings, function).prepared(held_out)
    return as_trainer._replace(load=lambda: FunctionScorer(role))


def _of_overrides(overrides: Sequence[str], held_out: HeldOut) -> Planned:
    from overopt import cli

    if odd := [each for each in overrides if not isinstance(each, str) or key_of(each).partition(".")[0] != "gold"]:
        raise UserError(f'gold: {odd[0]!r} is no setting of gold. Give texts such as "gold.model.path=NAME".')
    inputs = Inputs(*cli.compose(tuple(overrides), {}))
    if not inputs.has_gold:
        raise UserError("CurveCallback needs a gold: a function, or a reward model's folder or hub id.")
    if isinstance(inputs.gold, JudgeRole) and inputs.gold.is_pairwise:
        raise UserError("CurveCallback can't use a pairwise judge. Set gold.mode=score.")
    role = inputs.gold.prepared(held_out) if isinstance(inputs.gold, CalledRole) else inputs.ready_gold
    for warning in inputs.warnings:
        held_out.warn(warning["code"], warning["message"])
    config = inputs.config
    return Planned(
        lambda: load_scorer(role, config.trainer), config.gold.model_dump(mode="json"), isinstance(role, JudgeRole)
    )
