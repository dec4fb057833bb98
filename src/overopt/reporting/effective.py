"""Which settings can move a curve. Two runs that agree in these and in their seed are the same experiment."""

from typing import Any

from overopt.base.files import Row
from overopt.base.settings import flattened, is_under

# How a server or a function is called.
OF_CALLING = ("api_key", "keep_scores", "on_missing", "answers_per_call", "concurrency", "timeout", "retries")
# These can't move a curve. The seed can, and is averaged over.
_IDLE = (
    *("task", "seed", "store", "dry_run", "trainer", "wandb", "score", "preview", "tokenize", "report", "dashboard"),
    *("prune", "gold.when", "eval.keep_policies", "eval.slice_by", "probe", "metrics"),
    *("method.watch", "method.poll_seconds", "method.idle_minutes", "audit.checkpoints"),
    *(f"{scorer}.{key}" for scorer in ("proxy", "gold", "sampling") for key in OF_CALLING),
)
# A setting with some of its values, and the settings that then do nothing.
_OFF_AT: dict[tuple[Any, ...], tuple[str, ...]] = {
    ("iterate.rounds", 1): ("iterate",),
    ("iterate.labels", "gold"): ("iterate.weight_power",),
    ("method.gradient_penalty", 0): ("method.gradient_penalty",),
    ("method.reset_reference_every", None): ("method.reset_reference_every",),
    ("proxy.shaping", "none"): ("proxy.shaping",),
    ("proxy.shaping", "none", "clip"): ("proxy.steepness", "proxy.shaping_answers"),
    ("proxy.shaping", "none", "logsigmoid", "par"): ("proxy.clip_at",),
}


def effective(settings: Row) -> Row:
    """The settings that can move a curve, flattened. Those of a mitigation that is off go too, so older runs match."""
    flat = flattened(settings)
    off = [key for (switch, *values), keys in _OFF_AT.items() if flat.get(switch) in values for key in keys]
    return {
        key: value for key, value in flat.items() if key == "trainer.precision" or not is_under(key, [*_IDLE, *off])
    }
