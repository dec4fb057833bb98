"""A plan's stages as far as the settings alone tell them, for a dry run whose models or data are not here yet."""

from overopt.config import Config, ModelProxy
from overopt.methods.settings import BestOfN, Checkpoints, Direct
from overopt.pipeline.plans.parts import numbered


def outline(config: Config) -> list[str]:
    """Unless proxy.train says otherwise, it takes one model for a base to train, and a list for ready ones."""
    method, proxy, sft = config.method, config.proxy, config.sft
    if config.task in ("sft", "score"):
        return ["sft"] if config.task == "sft" else ["gold"]
    policy = ["sft"] if sft.enabled or sft.path else []
    labels = [*policy, "samples", "gold_scores", "labels"] if config.labels.source == "gold" else ["labels"]
    if config.task == "reward":
        return [*labels, "proxy"]
    stages, scorers = [] if isinstance(method, BestOfN) and method.samples else [*policy], proxy.size
    if isinstance(method, Direct):
        stages += labels
    elif isinstance(proxy, ModelProxy):
        by_default = isinstance(proxy.members, int) and (proxy.is_asked_for or not isinstance(method, Checkpoints))
        if by_default if proxy.train is None else proxy.train:
            stages += [*labels, *(numbered("proxy", member) for member in range(proxy.size))]
        if proxy.combine == "weights" and proxy.size > 1:
            stages, scorers = [*stages, "proxy_average"], 1
    if isinstance(method, BestOfN):
        stages += [] if method.samples else ["pool"]
        stages += [numbered("pool_proxy", member) for member in range(scorers)]
        stages += [] if config.gold.when == "later" else ["pool_gold"]
    late = ["gold"] if config.gold.when == "after" and not isinstance(method, BestOfN) else []
    return list(dict.fromkeys([*stages, "optimize", *late]))
