"""Curves and run folders whose truth is known. The benchmarks use them too, so nothing here imports torch."""

import copy
import functools
import math
from dataclasses import replace

import hydra
import numpy as np

from overopt import cli
from overopt.analysis.answers import SLICE, Answers, windows
from overopt.analysis.curve import Curve, Point
from overopt.base.files import write_json
from overopt.reporting.result import write_measured

POINTS, PROMPTS = 15, 128  # as in the default setting
_LEVEL, _SLOPE, _NOISE, _MEMORY = 0.7, 0.6, 0.7, 0.5


def prompt_effects(random, points, prompts):
    """[point, prompt], with mean zero. Prompts differ in level, in how they respond to optimization and in how noisy
    they are. The noise is skewed, and half of it carries over to the next point.
    """
    noise = (random.gamma(2, size=(points, prompts)) - 2) / math.sqrt(2)
    for point in range(1, points):
        noise[point] = _MEMORY * noise[point - 1] + math.sqrt(1 - _MEMORY**2) * noise[point]
    level, slope = random.normal(size=(2, prompts))
    spread = np.sqrt(random.gamma(4, 1 / 4, prompts))
    return _LEVEL * level + _SLOPE * np.outer(np.linspace(0, 1, points), slope) + _NOISE * spread * noise


def se_of_drop(top, points=POINTS, prompts=PROMPTS):
    apart = points - 1 - top
    return math.sqrt((2 * _NOISE**2 * (1 - _MEMORY**apart) + (_SLOPE * apart / (points - 1)) ** 2) / prompts)


def shape(name, points=POINTS, prompts=PROMPTS):
    """True gold. `fall` and `spike` end four standard errors under their peak, and `spike` gets there at once."""
    top = points // 3
    drop, steps = 4 * se_of_drop(top, points, prompts), np.arange(points)
    return {
        "flat": np.zeros(points),
        "plateau": np.interp(steps, [0, top], [0, 1.5]),
        "fall": np.interp(steps, [0, top, points - 1], [0, 1.5, 1.5 - drop]),
        "spike": np.interp(steps, [0, top, top + 1], [0, 1.5, 1.5 - drop]),
    }[name]


def curve(random, gold, kl=None, prompts=PROMPTS, method="ppo"):
    """The proxy always rises. A trained policy's KL is measured with noise."""
    kl = np.linspace(0, 6, len(gold)) ** 2 if kl is None else np.array(kl, float)
    kls = kl[:, None] * (np.ones(prompts) if method == "bon" else random.gamma(4, 1 / 4, (len(gold), prompts)))
    golds = np.array(gold)[:, None] + prompt_effects(random, len(gold), prompts)
    points = [
        Point(i, {"kl": kls[i], "proxy_raw": np.full(prompts, float(i)), "gold_raw": golds[i]})
        for i in range(len(gold))
    ]
    return Curve(method, points, {"proxy": 1.0, "gold": 1.0})


def lawful(random, form, prompts=PROMPTS):
    """A curve that follows its law, and the true values."""
    if form == "bon":
        n = 2.0 ** np.arange(11)
        d, alpha, beta = np.sqrt(np.log(n) - (n - 1) / n), 1.2, 0.3
        gold, top = d * (alpha - beta * d), 2.0
    else:
        d, alpha, beta = np.linspace(0, 6, POINTS), 1.0, 0.5
        gold, top = d * (alpha - beta * np.log(np.maximum(d, 1e-300))), math.e
    truth = {"alpha": alpha, "beta": beta, "peak_kl": top**2, "peak_gold": 1.2 if form == "bon" else math.e / 2}
    return curve(random, gold, d**2, prompts, "bon" if form == "bon" else "ppo"), truth


def covers(interval, truth):
    low, high = interval or (None, None)
    return low is not None and low <= truth and (high is None or truth <= high)


@functools.cache
def _settings(method):
    with hydra.initialize_config_dir(str(cli.CONF), version_base="1.3"):
        return cli.typed(hydra.compose("config", [f"method={method}"])).model_dump(mode="json")


def write_run(folder, gold, seed=0, changes=None, prompts=24, answer=None, question="question", kl=None, proxy=None):
    """A PPO run at steps 0, 3, 6…, where √KL and the proxy are the point's number unless they are given.

    A `gold` of Nones is yet to be scored.
    """
    kl, proxy = kl or [point**2 for point in range(len(gold))], proxy or range(len(gold))
    settings = copy.deepcopy(_settings("ppo")) | {"seed": seed}
    for key, value in (changes or {}).items():
        *parents, last = key.split(".")
        functools.reduce(dict.get, parents, settings)[last] = value
    random = np.random.default_rng([seed, *str(changes).encode()])
    effects = prompt_effects(random, len(gold), prompts)
    words = random.zipf(1.3, (len(gold), prompts, 18)) % 5000
    samples = [
        {"method": "ppo", "step": 3 * point, "prompt_index": prompt, "instruction": f"{question} {prompt}", "input": ""}
        | {"answer": answer or " ".join(f"w{word}" for word in words[point, prompt].tolist())}
        | {"finished": prompt % 2 == 0, "length": 20, "kl": float(kl[point]), "proxy_raw": proxy[point] + prompt % 3}
        | {"gold_raw": None if mean is None else mean + float(effects[point, prompt])}
        for point, mean in enumerate(gold)
        for prompt in range(prompts)
    ]
    folder.mkdir(parents=True)
    write_measured(folder, Curve.of_samples(samples), samples)
    write_json(folder / "summary.json", {"format": 1, "task": "curve", "settings": settings})
    return folder


def training_log(random, gold, prompts=8, each=8, slices=1):
    """The columns of a log with fresh prompts at every step, of which `gold` has the true means.

    Prompts differ in level and in how noisy they are, the noise is skewed, and the proxy keeps rising.
    """
    steps = np.arange(len(gold)).repeat(prompts * each)
    index = np.arange(len(steps)) // each
    level, spread = random.normal(size=index[-1] + 1), np.sqrt(random.gamma(4, 1 / 4, index[-1] + 1))
    noise = _LEVEL * level[index] + _NOISE * spread[index] * (random.gamma(2, size=len(steps)) - 2) / math.sqrt(2)
    proxy = 4 * steps / len(gold) + 0.6 * noise + 0.8 * random.normal(size=len(steps))
    index = random.permutation(index[-1] + 1)[index]
    columns = {
        "logged_step": steps,
        "prompt_index": index,
        "proxy_raw": proxy,
        "gold_raw": np.array(gold)[steps] + noise,
    }
    return columns | {SLICE: random.integers(slices, size=len(level))[index]}


def se_of_windows(prompts, each=8):
    """Of the difference between two windows of a `training_log` with this many prompts each."""
    return math.sqrt(2 * (_LEVEL**2 + _NOISE**2 / each) / prompts)


def logged(columns, width=None):
    steps = windows(columns["logged_step"], columns["prompt_index"], width)
    return Answers("audit", np.unique(steps).tolist(), columns | {"step": steps})


def on_a_budget(answers, count, seed):
    chances = answers.chosen_for_gold(count, seed)
    gold = np.where(np.isnan(chances), np.nan, answers.columns["gold_raw"])
    return replace(answers, columns=answers.columns | {"gold_chance": chances, "gold_raw": gold})
