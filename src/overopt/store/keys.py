"""How the inputs that several stages have are written into their keys.

Every name and every order here is part of the store's format: change one, and users' stages are built again.
A setting that isn't named here enters a key only where it differs from its default (see `Settings.described`).
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

from overopt.algorithms.settings import Direct, Online, PpoSettings, RewardTraining, SftTraining
from overopt.base.files import Row
from overopt.data.records import Prompt, Record
from overopt.models.settings import Lora, Sampling
from overopt.scorers.settings import Rule
from overopt.text.examples import Query
from overopt.text.settings import Limits


def digest(items: Iterable[Any]) -> str:
    found = hashlib.sha256()
    for item in items:
        found.update(json.dumps(item, sort_keys=True).encode() + b"\n")
    return found.hexdigest()


def listed(items: Sequence[Any]) -> Row:
    """A list of any length, in a few characters."""
    return {"count": len(items), "sha256": digest(items)}


def prompt(turns: Prompt) -> list[list[str]]:
    return [[turn.role, turn.content, turn.context] for turn in turns]


def queries(items: Sequence[Query]) -> Row:
    return listed([[prompt(query.prompt), query.ids] for query in items])


def records(items: Sequence[Record]) -> Row:
    """Without their origin and their other fields, which no stage reads."""
    return listed(
        [
            {"kind": each.kind, "prompt": prompt(each.prompt), "answers": each.answers, "finished": each.finished}
            | {"gold_scores": each.gold_scores, "proxy_scores": each.proxy_scores, "references": each.references}
            for each in items
        ]
    )


def sampling(settings: Sampling) -> Row:
    return settings.described("max_new_tokens temperature")


def limits(settings: Limits) -> Row:
    return settings.described("min_length max_length max_prompt_length overlong truncation stride")


def rule(settings: Rule) -> Row:
    return settings.described("combine uncertainty_weight normalize length_penalty")


def supervised(settings: RewardTraining | SftTraining) -> Row:
    own = "freeze_embeddings score_l2" if isinstance(settings, RewardTraining) else "turns"
    return settings.described(f"epochs batch_size lr schedule weight_decay max_grad_norm {own}") | _lora(settings.lora)


def method(settings: Online | Direct) -> Row:
    names = "name steps kl_budget batch_size lr warmup_steps max_grad_norm"
    if isinstance(settings, Direct):
        names += " loss beta"
    else:
        names += " rollouts epochs clip kl_coef kl_target kl_adaptation unfinished_penalty"
        names += " value_lr gamma gae_lambda" if isinstance(settings, PpoSettings) else " group_size"
    return settings.described(names) | _lora(settings.lora)


def _lora(settings: Lora) -> Row:
    return {"lora": settings.described("rank alpha targets")}
