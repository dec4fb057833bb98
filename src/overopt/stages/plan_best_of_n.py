"""Best-of-n: a pool of answers, scored once by each member and by gold."""

from overopt.algorithms.settings import BestOfN
from overopt.analysis.best_of_n import values_of_n
from overopt.base.console import note
from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.data.records import given_scores
from overopt.reporting.measured import Measured
from overopt.stages.best_of_n import best_of_n
from overopt.stages.parts import Parts, numbered, scored
from overopt.stages.plan_proxies import plan_members
from overopt.stages.pools import Group, Scores
from overopt.store.stage import Stage


def plan_best_of_n(parts: Parts, method: BestOfN) -> Stage:
    config, candidates = parts.config, parts.candidates
    groups: Stage | list[Group]
    if candidates:
        fewest = min(candidates, key=lambda record: len(record.answers))
        if max(method.n or [2]) > len(fewest.answers):
            raise UserError(
                f"{fewest.origin}: n={max(method.n or [2])} is greater than this prompt's pool of "
                f"{len(fewest.answers)}. Lower method.n, or bring more answers."
            )
        ns, unit_answers = values_of_n(method.n, len(fewest.answers)), None
        groups = [Group(record.prompt, record.answers) for record in candidates]
    else:
        ns, unit_answers = values_of_n(method.n, method.pool), config.eval.samples
        groups = parts.sampled("pool", parts.inputs.held_out, [method.pool] * len(parts.inputs.held_out), "eval")
    gold: Scores | Stage | None = given_scores(candidates, "gold_scores")
    members = _member_scores(parts, groups, is_gold_given=gold is not None)
    if gold and not isinstance(members[0], Stage):
        parts.inputs.warn_unused(["gold"], "the file has gold_scores. Ignore them with data.columns.gold_scores=''")
    if gold is None and config.gold.when != "later":
        gold = scored("pool_gold", groups, parts.gold)
    inputs: Row = {"members": members, "gold": gold, "groups": groups, "rule": parts.rule}
    inputs |= {"ns": ns, "unit_answers": unit_answers}
    return Stage("optimize", 1, best_of_n, inputs, Measured.in_folder, needs_models=False)


def _member_scores(parts: Parts, groups: Stage | list[Group], is_gold_given: bool) -> tuple[Scores | Stage, ...]:
    config = parts.config
    if parts.candidates and config.proxy.length_penalty:
        note("proxy.length_penalty is per word here: the file doesn't say how many tokens its answers had.")
    if given := given_scores(parts.candidates, "proxy_scores"):
        if config.proxy.size > 1:
            raise UserError(
                "proxy.members: the file's proxy_scores are those of one proxy. To score its answers with an "
                "ensemble instead, ignore them with data.columns.proxy_scores="
            )
        parts.inputs.warn_unused(
            ["proxy.model", "proxy._target_"],
            "the file has proxy_scores. Ignore them with data.columns.proxy_scores=''",
        )
        return (given,)
    members = plan_members(parts)
    if is_gold_given and isinstance(members[0], Stage) and config.labels.source == "gold":
        note(
            f"warning: the proxy will learn from {config.gold.title}, and be judged by the file's gold_scores. If "
            "those come from another model, name it with gold.model.path, or bring its preferences with "
            "data.path=FILE labels.source=given."
        )
    return tuple(scored(numbered("pool_proxy", number), groups, member) for number, member in enumerate(members))
