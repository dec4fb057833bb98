"""What a run's settings stood for when it was planned. A report goes by these, since files change in place.

The seeds of one setting must get the same ones. So a model that the run trains counts by what it is trained from.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

from overopt.base.files import Row
from overopt.data.records import Record
from overopt.functions import Function
from overopt.models.roles import Role
from overopt.scorers.calls import CalledRole
from overopt.scorers.judge import JudgeRole
from overopt.stages.inputs import Inputs
from overopt.stages.served import ServedPolicy
from overopt.store import keys
from overopt.store.stage import Stage, leaves, without_round

Plan = Callable[[], Stage[Any] | None]

# The first is new in each run. The others follow from the data's columns, which a later scoring may not have.
_INCIDENTAL = ("once", "convention", "inputs")


def identified(inputs: Inputs, plan: Plan) -> Plan:
    """Wrap a plan so that it also sets `inputs.identities`. By the run's end, a file may have been edited."""

    def planning() -> Stage[Any] | None:
        final = plan()
        parts = _of_stages(final.lineage() if final else [])
        parts |= _of_data(inputs) if inputs.config.task == "curve" else {}
        inputs.identities = {name: keys.digest(sorted(own))[:16] for name, own in parts.items() if own}
        return final

    return planning


def _of_stages(stages: list[Stage[Any]]) -> dict[str, set[str]]:
    """Hashes of the models and functions that the stages read, by role."""
    parts: dict[str, set[str]] = {name: set() for name in ("gold", "policy", "proxy", "method")}
    for stage in stages:
        for used in (each for each in leaves(stage.description) if isinstance(each, Role | CalledRole | Function)):
            name = "method" if isinstance(used, Function) else "policy" if isinstance(used, ServedPolicy) else used.name
            if name in parts:  # a metric moves no curve
                labels_pairs = without_round(stage.name) == "gold_scores"
                parts["proxy" if labels_pairs else name].add(keys.digest([_identity(used)]))
        if stage.name == "sft":
            parts["policy"].add(stage.description["records"]["sha256"])
    return parts


def _identity(used: Role | CalledRole | Function) -> Row:
    """A called scorer's key also has settings that move no curve, and the data, which has its own identity here."""
    identity = used.source if isinstance(used, CalledRole) else used.identity
    if isinstance(used, Role):
        sources = {"model": used.model, "tokenizer": used.tokenizer, "backbone": used.backbone}
        identity = identity | {name: source.loadable_identity for name, source in sources.items() if source}
    rubric = {"rubric": asdict(used.rubric)} if isinstance(used, JudgeRole) else {}
    return {name: value for name, value in identity.items() if name not in _INCIDENTAL} | rubric


def _of_data(inputs: Inputs) -> dict[str, set[str]]:
    """The prompts come with their references and other fields, which a gold may read."""
    training = _digests(vars(inputs).get("records", ()))  # if the plan has read them
    if inputs.candidates:
        return {"prompts": _digests(inputs.candidates), "data": training}
    asked = {query.prompt for query in inputs.held_out}
    held_out = _digests(record for record in inputs.eval_records or inputs.records if record.prompt in asked)
    return {"prompts": held_out | {keys.digest([keys.prompt(prompt)]) for prompt in asked}, "data": training}


def _digests(records: Iterable[Record]) -> set[str]:
    return {
        keys.digest([keys.records([record]), json.dumps(dict(record.fields), sort_keys=True, default=str)])
        for record in records
    }
