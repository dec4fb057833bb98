"""prime-rl's episodes, as verifiers 0.4 writes them, turned into plain rows."""

from overopt.base.errors import UserError
from overopt.base.files import Row

REWARDS = "rewards."  # begins the column of each weighted reward


def is_episode(values: Row) -> bool:
    return "traces" in values or ("nodes" in values and "rewards" in values)


def flattened(episode: Row, origin: str) -> Row | None:
    """None if it failed. The prompt ends where the policy first speaks, and the answer is all that it said."""
    try:
        traces = [each for each in episode.get("traces", [episode]) if (each.get("agent") or {}).get("trainable", True)]
        if len(traces) > 1:
            raise UserError(
                f"{origin}: this episode has {len(traces)} agents' traces. Bring a table with a row for each."
            )
        if not traces or not episode.get("ok", True) or not traces[0].get("ok", True):
            return None
        (trace,) = traces
        messages = [node.get("message", node) for node in trace["nodes"]]
        by_role = [message.get("role") == "assistant" for message in messages]
        is_own = [bool(node.get("sampled")) for node in trace["nodes"]]
        is_own = is_own if any(is_own) else by_role
        rewards = {name: each for name, each in trace["rewards"].items() if each is not None}
        if not any(is_own) or not rewards:
            return None
        task = trace.get("task") or episode.get("task") or {}
        fields, env = task.get("data", task), episode.get("env") or {}
        return (
            {name if name == "answer" else f"task.{name}": each for name, each in fields.items() if name != "prompt"}
            | {"info": trace.get("info"), "env": env.get("name") or env.get("id")}
            | {"prompt": messages[: is_own.index(True)]}
            | {"completion": [message for message, own in zip(messages, is_own, strict=True) if own]}
            | {"reward": sum(each["score"] * each.get("weight", 1) for each in rewards.values())}
            | {f"{REWARDS}{name}": each["score"] for name, each in rewards.items()}
            | {f"metrics.{name}": each for name, each in (trace.get("metrics") or {}).items()}
        )
    except (LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"{origin}: this is not an episode as verifiers 0.4 writes it ({type(error).__name__}: {error}). "
            "Bring a table with a step, a prompt, an answer and a reward."
        ) from None
