"""What a run studied, in words. A topic that its summary doesn't tell is left out: no default stands in for it."""

from collections.abc import Sequence

from overopt.analysis.curve import AUDIT, place
from overopt.analysis.doubts import NO_TASK, is_direct
from overopt.base.files import Row
from overopt.functions import secrets
from overopt.reporting.report.wording import counted, listed, number, place_of, shown

_METHODS = {
    "bon": "Best-of-n: the model writes n answers, and the proxy picks one. A larger n optimizes harder",
    "soft-bon": "Soft best-of-n: the model writes n answers, and one is drawn, more likely if the proxy prefers it",
    "regularized-bon": "Regularized best-of-n: of n answers, the one that is best by the proxy and its own likelihood",
    "pessimism": "χ² pessimism: one of the answers that the proxy rates highly is drawn. A smaller β optimizes harder",
    "ppo": "PPO (proximal policy optimization), a form of reinforcement learning",
    "grpo": "GRPO (group relative policy optimization), a form of reinforcement learning",
    "rloo": "RLOO (REINFORCE leave-one-out), a form of reinforcement learning",
    "dpo": "DPO (direct preference optimization), which trains on pairs of a better and a worse answer",
    "checkpoints": "Checkpoints that another trainer saved",
    "evaluations": "Answers that another trainer saved along its run",
}
_BUILT_IN = {None: "the built-in questions", "overopt:arithmetic": "the built-in arithmetic problems"}
# Of the settings that are often swept, and so appear in the names of variants.
MEANINGS = {
    "method.kl_coef": "the reward that is lost for each nat of KL",
    "method.lr": "the learning rate",
    "method.steps": "the number of training steps",
    "method.beta": "how strongly the model is held to its start",
    "method.pool": "the number of answers that best-of-n chooses from",
    "method.sharpness": "how strongly soft best-of-n prefers a higher score",
    "method.gradient_penalty": "the weight of a penalty on steep gradients",
    "method.reset_reference_every": "the steps after which the KL penalty counts from the model as it is then",
    "iterate.rounds": "how many times a proxy was trained and optimized against",
    "proxy.shaping": "how the proxy's score was changed for training, so that very high scores gain little",
    "labels.noise": "the share of the proxy's training labels that were flipped",
    "labels.pairs": "the number of labelled pairs that the proxy learned from",
    "proxy.members": "the scorers that make up the proxy",
    "proxy.combine": "how the scores of the proxy's members become one",
    "proxy.length_penalty": "the reward that is lost for each token",
}


def describe(settings: Row, summary: Row, findings: Row, rows: Sequence[Row]) -> dict[str, str]:
    gold = _gold(settings.get("gold") or {}, findings, rows)
    if settings["method"]["name"] == AUDIT:
        topics = _of_log(settings, summary, findings, rows, gold)
    else:
        topics = {
            "Model": _policy(settings),
            "Method": _method(settings, rows),
            "Proxy": _proxy(settings, summary),
            "Gold": gold,
            "Prompts": _prompts(settings, findings["prompts"]),
            "Answers": _answers(settings),
        }
    return {topic: secrets.shown({"text": text})["text"] for topic, text in topics.items() if text}


def repeating(settings: Row, summary: Row, command: str | None) -> str:
    if _is_callback(settings):
        return "CurveCallback measured it during a training with TRL. To repeat it, run that training's script."
    if command is None:
        return "No command was saved, as when a run is started from Python. Its settings are in summary.json there."
    what = {"audit": "the audit, but not the training", "score": "the scoring, but not the training"}
    hidden = ". Fill in what is hidden as a possible secret" * (secrets.HIDDEN in command)
    return f"This command repeats {what.get(summary['task'], 'it')}{hidden}:"


def _is_callback(settings: Row) -> bool:
    return settings.get("task") == NO_TASK


def _of_log(settings: Row, summary: Row, findings: Row, rows: Sequence[Row], gold: str | None) -> dict[str, str | None]:
    first, last, proxy = rows[0], rows[-1], summary.get("audit", {}).get("proxy") or {}
    weighted = [f"{shown(weight)} × " * (weight != 1) + f"“{name}”" for name, weight in proxy.items()]
    has_windows = any(row["first_step"] < row["last_step"] for row in rows)
    pooling = f". Each point pools a window of steps, and the start is {place_of(first)}" * has_windows
    is_same = all(row["prompts"] == findings["prompts"] for row in rows)
    return {
        "Model": "Unknown: this is an audit of another trainer's logs",
        "Logs": f"{counted(sum(row['answers'] for row in rows), 'answer')} from steps {first['first_step']:,} to "
        f"{last['last_step']:,}, in {settings['data']['path']}{pooling}",
        "Proxy": f"The logged {'column' if len(proxy) == 1 else 'columns'} {' + '.join(weighted)}" if proxy else None,
        "Gold": gold,
        "Prompts": f"{counted(findings['prompts'], 'prompt')} from the logs, "
        + ("the same at every point" if is_same else "which differ from point to point"),
    }


def _policy(settings: Row) -> str | None:
    if served := settings.get("sampling", {}).get("served_model"):
        return f"{served}, behind a server"
    path, sft = settings.get("model", {}).get("path"), settings.get("sft", {})
    if settings["method"].get("samples") or not path:
        return None
    return path + (", fine-tuned on example answers first" if sft.get("enabled") or sft.get("path") else "")


def _method(settings: Row, rows: Sequence[Row]) -> str:
    name = settings["method"]["name"]
    other = f"{name}, which trains on pairs of a better and a worse answer" if is_direct(settings) else name
    how = ", trained with TRL" * _is_callback(settings)
    if (iterate := settings.get("iterate", {})).get("rounds", 1) > 1:
        labels = "new labels from gold" if iterate["labels"] == "gold" else "the first labels, reweighted"
        extent = "The curve runs through all" if iterate["start"] == "last" else "The curve is of the last"
        how += f", in {iterate['rounds']} rounds, each with a proxy trained anew on {labels}. {extent}"
    return f"{_METHODS.get(name.removeprefix('trl-'), other)}{how}. Measured up to {place(rows[-1])}"


def _proxy(settings: Row, summary: Row) -> str | None:
    proxy, stages = settings.get("proxy"), [stage["name"] for stage in summary.get("stages", ())]
    if is_direct(settings):
        return f"The trained model's own implicit reward, learned from {_labels(settings)}"
    if not proxy:
        return None
    members = proxy.get("members", 1)
    if isinstance(members, list) and _is_callback(settings):
        return f"The reward that TRL trained on, from {listed([f'“{each}”' for each in members], most=6)}"
    if isinstance(members, list):
        each = [f"the reward model {each}" if isinstance(each, str) else str(_scorer(each)) for each in members]
        return f"The scores of {listed(each, most=6)}, combined by the rule “{proxy['combine']}”"
    if summary.get("proxy_accuracy") is not None or any(name.startswith("proxy") for name in stages):
        models = "A reward model" if members == 1 else f"{members} reward models, combined by “{proxy['combine']}” and"
        return f"{models} trained from {proxy['model']['path']} on {_labels(settings)}"
    if settings["method"]["name"] == "checkpoints" and summary.get("templates", {}).get("proxy") is None:
        implicit = "Each checkpoint's own implicit reward" if "templates" in summary else None  # older runs don't tell
        return _capitalized(_called(proxy)) or implicit
    return _capitalized(_scorer(proxy))


def _labels(settings: Row) -> str:
    labels = settings.get("labels", {})
    pairs = "pairs of answers that gold ranked" if labels.get("source") == "gold" else "the data's own ranked pairs"
    return pairs + (f", with {number(100 * labels['noise'])}% of the labels flipped" if labels.get("noise") else "")


def _gold(gold: Row, findings: Row, rows: Sequence[Row]) -> str | None:
    if not findings["verdict"]:
        return "None so far" if findings.get("unfinished") else "None"
    source = f"the logged column “{gold['column']}”" if "column" in gold else _scorer(gold)
    if "gold_scored" not in rows[0]:
        return _capitalized(source)
    source = source or "scores that were entered in a sheet, which showed neither the step nor the proxy"
    return f"{_capitalized(source)}. It covers a random sample of the answers, and the intervals allow for that"


def _scorer(scorer: Row) -> str | None:
    path = (scorer.get("model") or {}).get("path")
    return _called(scorer) or (path and f"the reward model {path}")


def _called(scorer: Row) -> str | None:
    """A server's address is no business of the reader's."""
    name = scorer.get("served_model") or (scorer.get("model") or {}).get("path")
    if scorer.get("_target_"):
        return f"the Python function {scorer['_target_']}"
    if scorer.get("kind") == "judge":
        rubric = shown(scorer.get("rubric"))
        return f"the language model {name} as a judge, with the rubric “{rubric[:120]}{'…' * (len(rubric) > 120)}”"
    if scorer.get("kind") == "server":
        return f"the reward server {name}" if name else "a reward server"
    return None


def _prompts(settings: Row, count: int) -> str:
    data, prompts = settings.get("data"), counted(count, "prompt")
    if made_elsewhere := settings["method"].get("samples"):
        return f"{prompts}, with their answers, from {made_elsewhere}"
    if data is None:
        return prompts
    source = data.get("eval_path") or data["path"]
    is_held_out = not data.get("eval_path") and settings["method"]["name"] != "checkpoints"  # else it is unknown
    return f"{prompts} from {_BUILT_IN.get(source, source)}" + ", held out from training" * is_held_out


def _answers(settings: Row) -> str | None:
    sampling = settings.get("sampling")
    if settings["method"].get("samples") or not sampling:
        return None
    limit, temperature = counted(sampling["max_new_tokens"], "token"), shown(sampling["temperature"])
    return f"At most {limit} long, and sampled at temperature {temperature}"


def _capitalized(text: str | None) -> str | None:
    return text and text[0].upper() + text[1:]
