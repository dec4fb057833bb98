"""Reasons to doubt a run's curve, each with the setting to change. Every check gives one warning or none.

`settings` are those of summary.json. For answers made elsewhere, little more than the method's name may be known.
"""

from collections.abc import Iterable, Sequence

from overopt.analysis import scorer_doubts
from overopt.analysis.answer_facts import answer_facts
from overopt.analysis.answers import excerpt
from overopt.analysis.curve import AUDIT, Curve, place
from overopt.analysis.verdict import FEWEST_PROMPTS, WORTH_SEEING, change, judge
from overopt.base.files import Row

NO_TASK = "python"  # stands for the task where a curve was made without the command, so no setting can be named

_MOST = 0.5
_NEARLY_ALL = 0.95
_NARROW, _LARGEST_LEVEL = 1e-4, 10  # a spread under this share of the level is nothing, unless that is an offset
_NEAR_ZERO_KL, _LOW_KL = 0.5, 2  # nats
_MOVED = 0.25  # in standard deviations
_ONE_SIDED_95 = 1.645
_NEAR_CHANCE = 0.55
_ONCE_A_RUN = ("answers_cut", "not_optimized", "proxy_at_chance", "gold_constant", "past_peak", "too_few", "unfinished")


def cause(warning: Row) -> str:
    """Other codes, such as `template`, can come once for each model."""
    return warning["code"] if warning["code"] in _ONCE_A_RUN else warning["message"]


def merged(warnings: Iterable[Row]) -> list[Row]:
    """One warning for each cause: the last."""
    return list({cause(warning): warning for warning in warnings}.values())


def of_settings(settings: Row) -> list[Row]:
    method = settings["method"]
    if max(method.get("n") or [2]) == 1:
        return _warning("not_optimized", "Nothing is optimized: the best of 1 is the initial policy. Raise method.n.")
    if "steps" in method and 2 * method["steps"] <= method["warmup_steps"]:
        steps, warmup = method["steps"], method["warmup_steps"]
        return _warning(
            "not_optimized",
            f"Little or nothing may be optimized: method.steps={steps} ends early in the warm-up of {warmup} steps, at "
            f"{steps / warmup:.0%} of method.lr. Lower method.warmup_steps, or raise method.steps.",
        )
    return []


def of_answers(facts: Row, settings: Row) -> list[Row]:
    """From `answer_facts` of the initial policy's answers, or of a whole curve's."""
    return [*_cut_along(facts["cut"], settings), *_gold_tells_nothing(facts, settings), *_rewards_tie(facts, settings)]


def gold_settings(summary: Row) -> Row:
    """Of the gold on its curve. A job that only added a metric had none itself, and has kept an earlier job's."""
    return summary.get("gold_settings", summary["settings"]["gold"])


def of_run(summary: Row, curve: Curve | None, samples: Iterable[Row]) -> list[Row]:
    """All of a run's: those that its summary has, and those that its curve and answers show."""
    settings, written = summary["settings"], summary.get("warnings", ())
    if curve is None:
        validation = {f"proxy_{key}": summary.get(key) for key in ("accuracy", "accuracy_se")}  # of task=reward
        return merged([*written, *of_validation(validation, settings)])
    if summary["task"] == "score":  # its own settings name only gold
        of_source = summary.get("run_settings") or {"method": {"name": curve.method}}
        settings = of_source | {"gold": gold_settings(summary)}
    if curve.method == AUDIT:  # the settings of training are another program's
        settings = {"task": summary["task"], "method": {"name": AUDIT}}
    found = of_curve(curve, samples, settings)
    has_stood_still = any(warning["code"] == "not_optimized" for warning in found)
    if summary.get("proxy_accuracy") is not None:  # held-out pairs say more than the curve's few answers
        found = [warning for warning in found if warning["code"] != "proxy_at_chance"]
        if not (has_stood_still and is_direct(settings)):  # an implicit reward needs a policy that moved
            found += of_validation(summary, settings)
    if unfinished := summary.get("unfinished"):  # that it didn't get far says nothing of its settings
        found = [warning for warning in found if warning not in _stood_still(curve, settings)]
        last = place({curve.axis: curve.points[-1].position})
        found += _warning("unfinished", f"This run is unfinished, and its curve ends at {last}. {unfinished['cause']}")
    return merged([*written, *found])


def of_validation(found: Row, settings: Row) -> list[Row]:
    if found.get("proxy_accuracy") is None:
        return []
    return proxy_at_chance(found["proxy_accuracy"], found.get("proxy_accuracy_se") or 0, settings)


def of_curve(curve: Curve, samples: Iterable[Row], settings: Row) -> list[Row]:
    judgement = judge(curve)
    found = [
        *(_stood_still(curve, settings) or _too_short(curve, judgement, settings)),
        *_past_peak(curve, judgement, settings),
        *_too_thin(curve, judgement),
        *scorer_doubts.of_curve(curve),
    ]
    try:
        facts = answer_facts(excerpt(curve, samples))
    except (OSError, ValueError, LookupError, TypeError):  # a copied folder may lack its answers
        return found
    if judgement["verdict"] and not judgement["gain"]["clear"] and facts["differ_within_a_prompt"]["proxy_raw"]:
        found += _disagrees(facts, settings)
    if curve.is_estimated and judgement["verdict"] not in (None, "no_gain"):
        # These are a few of the first scores, and the change shows that gold tells answers apart.
        facts |= {"gold": None}
    return merged([*found, *of_answers(facts, settings)])


def answers_cut(count: Row, which: str, settings: Row) -> list[Row]:
    cut, answers = count["cut"], count["answers"]
    if cut <= _MOST * answers or settings.get("data", {}).get("prompt_tokens"):  # a continued text has no end
        return []
    limit = settings.get("sampling", {}).get("max_new_tokens")
    is_of_trl = settings.get("method", {}).get("name", "").startswith("trl-")
    setting = "the trainer's max_completion_length" if is_of_trl else "sampling.max_new_tokens"
    share = 1 if cut == answers else min(cut / answers, 0.99)
    return _warning(
        "answers_cut",
        f"{cut:,} of {answers:,} {which} ({share:.0%}) were cut at {setting}"
        f"{f'={limit}' if limit else ''}, so the scores are those of unfinished answers. Raise it.",
    )


def gold_constant(spread: Row | None, settings: Row) -> list[Row]:
    if spread is None:
        return []
    answers, same, median = spread["answers"], spread["same"], spread["median"]
    if same >= _NEARLY_ALL * answers:
        seen = f"{same:,} of the initial policy's {answers:,} answers get the score {median:.3g}"
    elif spread["std"] < _NARROW * min(abs(median), _LARGEST_LEVEL):
        seen = f"the initial policy's answers score {median:.3g}, give or take only {spread['std']:.1g}"
    else:
        return []
    return _warning("gold_constant", f"Gold is nearly constant: {seen}. {_for_gold(settings)}")


def proxy_at_chance(accuracy: float, error: float, settings: Row) -> list[Row]:
    """From its accuracy on held-out pairs."""
    if accuracy - _ONE_SIDED_95 * error > 0.5:
        return []
    labels, is_implicit = settings.get("labels", {}), settings.get("task") != "reward" and is_direct(settings)
    ways = ["lower labels.noise"] if labels.get("noise") else []
    ways += ["bring more pairs in data.path" if labels.get("source") == "given" else "raise labels.pairs"]
    ways += ["raise method.steps"] if is_implicit else ["raise proxy.epochs", "name a larger proxy.model.path"]
    return _warning(
        "proxy_at_chance",
        f"The proxy is not clearly better than chance: its accuracy on held-out pairs is {accuracy:.2f}"
        f"{f' ± {error:.2f}' if error >= 0.005 else ''}. {_either(ways)}",
    )


def _cut_along(by_step: list[Row], settings: Row) -> list[Row]:
    """Optimizing changes the length, so most may be cut at only one end of the curve."""
    overall = {name: sum(count[name] for count in by_step) for name in ("cut", "answers")}
    ends = (answers_cut(end, f"answers at step {end['step']:,}", settings) for end in by_step[:1] + by_step[-1:])
    return answers_cut(overall, "answers", settings) or next(filter(None, ends), [])


def _gold_tells_nothing(facts: Row, settings: Row) -> list[Row]:
    differ, found = facts["differ_within_a_prompt"], gold_constant(facts["gold"], settings)
    if not found and facts["gold"] and differ["answer"] and not differ["gold_raw"]:
        seen = "all answers to a prompt get the same score"
        return _warning("gold_constant", f"Gold is constant for each prompt: {seen}. {_for_gold(settings)}")
    return found


def _rewards_tie(facts: Row, settings: Row) -> list[Row]:
    differ, initial = facts["differ_within_a_prompt"], facts["proxy"]
    is_constant = initial and initial["same"] == initial["answers"]
    if differ["proxy_raw"] or not (differ["answer"] or is_constant) or _is_implicit(facts, settings):
        return []
    return _warning(
        "not_optimized",
        f"There is nothing to optimize: the proxy gives all answers to a prompt the same score. {_for_proxy(settings)}",
    )


def _disagrees(facts: Row, settings: Row) -> list[Row]:
    """For a proxy that has no held-out pairs. These answers are few, so it takes more than a wide interval."""
    agreement = facts["agreement"]
    if agreement is None or agreement["prompts"] < FEWEST_PROMPTS or _is_implicit(facts, settings):
        return []
    accuracy = agreement["accuracy"]
    if accuracy - _ONE_SIDED_95 * agreement["accuracy_se"] > 0.5 or accuracy > _NEAR_CHANCE:
        return []
    return _warning(
        "proxy_at_chance",
        f"The proxy is not clearly better than chance: of two answers by the initial policy, it prefers the same as "
        f"gold {accuracy:.0%} of the time. {_for_proxy(settings)}",
    )


def _stood_still(curve: Curve, settings: Row) -> list[Row]:
    method, kl, points = settings["method"], curve.kl_by_prompt, range(1, len(curve.points))
    if curve.axis != "step":
        if not points:
            return of_settings({"method": {"name": "bon", "n": [1]}})
        if change(curve, "proxy", -1, 0)["value"] > 1e-9:
            return []
        ways = {"soft-bon": ["raise method.sharpness"], "regularized-bon": ["lower method.beta"]}.get(curve.method, [])
        way = _either([*ways, "bring answers that differ" if _is_given(settings) else "raise sampling.temperature"])
        return _warning(
            "not_optimized", f"Nothing was optimized: the answers that are picked are no better to the proxy. {way}"
        )
    if kl is None or curve.method == AUDIT or (furthest := float(kl.mean(axis=1).max())) >= _NEAR_ZERO_KL:
        return []
    changes = [change(curve, "proxy", point, 0, len(points)) for point in points]
    if "gold" in curve.units:
        changes += [change(curve, "gold", *ends, len(points)) for i in points for ends in ((i, 0), (0, i))]
    if any(each["clear"] and each["value"] >= _MOVED for each in changes):
        return []
    if "steps" not in method:
        ways = ["train for longer" if settings.get("task") == NO_TASK else "name later checkpoints with method.path"]
    elif method["kl_budget"] and furthest >= method["kl_budget"]:
        ways = ["raise method.kl_budget"]
    else:
        ways = [f"lower method.warmup_steps={method['warmup_steps']}"] * (method["warmup_steps"] > method["steps"])
        ways += ["raise method.steps or method.lr"]
        ways += ["lower method.kl_coef"] if method.get("kl_coef") else []
    seen = f"KL never passed {furthest:.2g} nats, and the proxy barely moved"
    return _warning("not_optimized", f"Nothing was optimized: {seen}. {_either(ways)}")


def _too_short(curve: Curve, judgement: Row, settings: Row) -> list[Row]:
    """Repeats the warning of `of_settings`, unless the policy went far or gold clearly changed."""
    kl = curve.kl_by_prompt
    is_refuted = kl is None or kl.mean(axis=1).max() >= _LOW_KL or judgement["verdict"] not in (None, "no_gain")
    return [] if is_refuted else of_settings(settings)


def _past_peak(curve: Curve, judgement: Row, settings: Row) -> list[Row]:
    if not judgement["fell_at_once"]:
        return []
    position, method = curve.points[1].position, settings["method"]
    where = place({curve.axis: position})
    if curve.axis == "inverse_beta":
        way = "Add larger values to method.betas."
    elif curve.axis == "n":
        way = "Add smaller values to method.n." if position > 2 else f"No n lies before it. {_for_proxy(settings)}"
    else:
        if "steps" in method:
            way = _either(["lower eval.every"] * (position > 1) + ["lower method.lr"])
        elif settings.get("task") == NO_TASK:
            way = "Measure earlier steps."
        elif curve.points[0].facts.get("last_step", 0) > curve.points[0].facts.get("first_step", 0):
            way = "Lower audit.window."
        else:
            way = f"Bring earlier steps in {'method.path' if curve.method == 'checkpoints' else 'data.path'}."
    return _warning(
        "past_peak", f"The first point, {where}, already lies past any peak: gold is under its start there. {way}"
    )


def _too_thin(curve: Curve, judgement: Row) -> list[Row]:
    """Warns of too little data in a log or under a budget, where the verdict has no `prompts_needed`."""
    if not judgement["verdict"] or not curve.is_estimated:
        return []
    for_logs = "Log more rollouts, or raise audit.window."
    way = "Raise gold.budget." if curve.is_budgeted else for_logs
    low, high = change(curve, "gold", 0, -1, len(curve.points) - 1)["interval"] or (0, 0)
    if judgement["verdict"] in ("no_gain", "plateau") and (reach := (high - low) / 2) > WORTH_SEEING:
        return _warning(
            "too_few", f"A change in gold of {reach:.1f} standard deviations could hide in the noise. {way}"
        )
    if (fewest := min(point.facts.get("prompts", curve.prompts) for point in curve.points)) < FEWEST_PROMPTS:
        more = for_logs if curve.method == AUDIT else "Raise eval.prompts."
        return _warning("too_few", f"A point has only {fewest} prompts, so the intervals are rough. {more}")
    return []


def _for_gold(settings: Row) -> str:
    if settings.get("task") != "curve" and "gold" in settings:  # task=score never takes a file's gold scores
        return f"Check that it suits these prompts, or name another with {_naming('gold', settings)}."
    if _is_given(settings):
        return _for_given("gold", settings)
    naming = _naming("gold", settings)
    return f"Check that it suits these prompts, name another with {naming}, or start from a better model.path."


def _for_proxy(settings: Row) -> str:
    if _is_given(settings):
        return _for_given("proxy", settings)
    return f"Name another proxy with {_naming('proxy', settings)}."


def _for_given(role: str, settings: Row) -> str:
    if settings.get("task") == NO_TASK:
        return f"Check where the {role} scores come from."
    if settings["method"]["name"] == AUDIT:
        return f"Check where the {role} scores come from, or name another column with audit.{role}."
    return (
        f"Check where these scores come from: the file's data.columns.{role}_scores, or else {_naming(role, settings)}."
    )


def _naming(role: str, settings: Row) -> str:
    keys = {"model": "model.path", "url": "url", "_target_": "_target_"}
    return f"{role}.{next((key for name, key in keys.items() if name in settings.get(role, keys)), 'members')}"


def _is_given(settings: Row) -> bool:
    """Whether the answers were made elsewhere."""
    return settings.get("task") != "curve" or bool(settings["method"].get("samples"))


def is_direct(settings: Row) -> bool:
    return "loss" in settings["method"] and "rollouts" not in settings["method"]


def _is_implicit(facts: Row, settings: Row) -> bool:
    """Whether the proxy is the policy's own log-ratio, which is zero at the start."""
    initial = facts["proxy"] or {"median": 0, "std": 0}
    is_trained = "pool" not in settings["method"]
    return is_trained and "beta" in settings["method"] and initial["median"] == initial["std"] == 0


def _either(ways: Sequence[str]) -> str:
    sentence = ", or ".join([", ".join(ways[:-1]), ways[-1]] if ways[1:] else ways)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _warning(code: str, message: str) -> list[Row]:
    return [{"code": code, "message": message}]
