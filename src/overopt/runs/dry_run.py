"""What a run would build and reuse, and in how much memory. It downloads nothing."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from overopt.algorithms.settings import Checkpoints, Direct, Pooled
from overopt.base.console import note
from overopt.base.errors import HubError
from overopt.base.sources import without_downloads
from overopt.config import Config
from overopt.runs.warnings import Lookout
from overopt.scorer_kinds import ModelProxy, NoGold
from overopt.scorers.calls import CalledRole
from overopt.stages.answers import Paired
from overopt.stages.proxy import numbered
from overopt.store.stage import Stage, in_round
from overopt.store.store import Store
from overopt.training.settings import settle


def list_stages(plan: Callable[[], Stage[Any] | None], config: Config) -> None:
    lookout = Lookout(config)
    try:
        with without_downloads():
            actions = _actions(final, config, lookout) if (final := plan()) else {}
    except HubError as error:
        setting = str(error).partition(":")[0]
        note(f"{setting} is neither here nor downloaded yet, so the stages follow from the settings, unchecked.")
        actions = dict.fromkeys(outline(config), "build")
    if not actions:
        print("Nothing would be scored or built: the input has all that is needed.")
    for name, action in actions.items():
        print(f"{name:<{max(14, *map(len, actions))}} {action}")


def _actions(final: Stage[Any], config: Config, lookout: Lookout) -> dict[str, str]:
    store = Store(config.store)
    existing = store.survey(final, config.trainer)
    lookout.expect(final, existing, with_final=True)
    actions = {
        stage.name: f"reuse  {existing[stage].key}" if stage in existing else "build" for stage in final.lineage()
    }
    calls, scored = Counter[str](), Counter[str]()
    if heavy := [stage for stage in final.lineage() if stage.needs_models and stage not in existing]:
        import torch

        from overopt.runs.batch_sizes import fitting
        from overopt.runs.memory import Load, available

        # Without a look at the GPUs' number: the ranks may be meant for several nodes.
        gpus = 0 if config.trainer.processes else torch.cuda.device_count()
        trainer = settle(config.trainer, gpus, store.layouts_begun(final, existing, config.trainer))
        note(f"trainer: {trainer.layout}, in {trainer.precision}")
        room, too_large = available(trainer), []
        for stage in heavy:
            load = Load.of(stage, config)
            sizes = fitting(load, trainer, room)
            need = load.peak(trainer.with_sizes(sizes))
            used = "".join(f"  {name}={size}" for name, size in sizes.items())
            actions[stage.name] = f"build  up to about {need / 1e9:.1f} GB per rank{used}"
            too_large += [stage.name] * (need > room)
        if too_large:
            note(
                f"warning: {', '.join(too_large)} may not fit the {room / 1e9:.0f} GB that are free for a rank. Try "
                "trainer.precision=bf16, trainer=zero3, method.lora.rank=16, gold.when=after, or a lower "
                "trainer.micro_batch_tokens or trainer.sampling_batch_size."
            )
    for stage in (stage for stage in final.lineage() if stage not in existing):
        for member, answers in stage.scorings():
            if isinstance(role := member.judge if isinstance(member, Paired) else member, CalledRole):
                calls[role.name] += role.calls_for(answers)
                scored[role.name] += answers
    for name, count in calls.items():
        note(f"{name}: about {count:,} calls for {scored[name]:,} answers, less those that are kept or repeated")
    return actions


def outline(config: Config) -> list[str]:
    """The stages' names from the settings alone, for when a model or a data set isn't here.

    Unless proxy.train says otherwise, it assumes that a single model is to be trained, and that listed ones are ready.
    """
    method, proxy, sft = config.method, config.proxy, config.sft
    if config.task in ("sft", "score", "audit", "probe"):
        return ["gold" if config.task in ("score", "audit") else config.task]
    policy = ["sft"] if sft.enabled or sft.path else []
    is_by_gold = config.labels.source == "gold" and not isinstance(config.gold, NoGold)
    labels = [*policy, "samples", "gold_scores", "labels"] if is_by_gold else ["labels"]
    if config.task == "reward":
        return [*labels, "proxy"]
    stages, scorers = [] if isinstance(method, Pooled) and method.samples else [*policy], proxy.size
    if isinstance(method, Direct):
        stages += labels
    elif isinstance(proxy, ModelProxy):
        by_default = isinstance(proxy.members, int) and (proxy.is_asked_for or not isinstance(method, Checkpoints))
        if by_default if proxy.train is None else proxy.train:
            stages += [*labels, *(numbered("proxy", member) for member in range(proxy.size))]
        if proxy.combine == "weights" and proxy.size > 1:
            stages, scorers = [*stages, "proxy_average"], 1
    if isinstance(method, Pooled):
        stages += [] if method.samples else ["pool"]
        stages += [numbered("pool_proxy", member) for member in range(scorers)]
        stages += ["pool_likelihoods"] * (method.name == "regularized-bon")
        stages += [] if config.gold.when == "later" or config.gold.budget else ["pool_gold"]
    if proxy.shaping in ("logsigmoid", "par"):
        stages += ["shaping", *(numbered("shaping_proxy", member) for member in range(scorers))]
    stages = list(dict.fromkeys([*stages, "optimize"]))
    again = [name for name in stages if "proxy" in name or name == "optimize"]
    is_relabelled = config.iterate.labels == "gold"
    for number in range(2, config.iterate.rounds + 1):
        new = ["samples", "gold_scores", "labels"] if is_relabelled else ["likelihoods", "labels"]
        stages += ["likelihoods"] * (not is_relabelled) + [in_round("policy", number - 1)]
        stages += [in_round(name, number) for name in (*new, *again)]
    late = ["gold"] if config.gold.when == "after" and (config.gold.budget or not isinstance(method, Pooled)) else []
    return list(dict.fromkeys([*stages, *late, *(f"metric_{name}" for name in config.metrics)]))
