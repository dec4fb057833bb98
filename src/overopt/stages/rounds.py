"""Iterated RLHF (Wolf et al., arXiv 2505.18126): each round trains a new proxy, and optimizes against it."""

import shutil
from pathlib import Path

import numpy as np

from overopt.algorithms.settings import Online
from overopt.base import ranks
from overopt.base.console import note
from overopt.base.errors import UserError
from overopt.base.files import Row, read_json, write_json
from overopt.models.roles import Role
from overopt.reporting.tracked import round_prefix
from overopt.stages.answers import measuring
from overopt.stages.inputs import Inputs
from overopt.stages.labels import LabelledPairs, Labels, read_pairs, write_pairs
from overopt.stages.late_scores import LateScores
from overopt.stages.likelihoods import Likelihoods
from overopt.stages.optimize import OnlineRun, policy_folder
from overopt.stages.proxy import needs_training, plan_members
from overopt.store.stage import Job, Stage, in_round

_MIXTURE = 0.1  # α of the authors' code: no answer's ratio exceeds 1 / α
_WEIGHTS_FILE = "weights.json"


def plan_rounds(inputs: Inputs, method: Online) -> OnlineRun:
    """Returns the last round's stage. No round's stages depend on how many follow."""
    iterate, gold = inputs.config.iterate, inputs.config.gold
    if iterate.labels != "reweighted":
        inputs.warn_unused(["iterate.weight_power"], "it is for iterate.labels=reweighted")
    if iterate.rounds == 1:
        inputs.warn_unused(["iterate.data", "iterate.start", "iterate.labels"], "iterate.rounds is 1")
        return OnlineRun(inputs, method, plan_members(inputs))
    if not any(needs_training(inputs, role) for role in inputs.proxies):
        raise UserError(
            f"iterate.rounds={iterate.rounds}: this proxy is used as it stands, so every round would have the same. "
            "Name a model with proxy.model.path=… and set proxy.train=true, or remove iterate.rounds."
        )
    if inputs.has_gold and (gold.budget or gold.when == "later") and iterate.start == "initial":
        note("iterate: with gold.budget or gold.when=later, only the last round's curve gets gold, and so a peak.")
    labels = Labels(inputs)
    run = OnlineRun(inputs, method, plan_members(inputs, labels))
    at_first = Likelihoods("likelihoods", inputs, run.policy, labels)
    for number in range(2, iterate.rounds + 1):
        earlier, policy = run, FinalPolicy(inputs, run)
        pairs: Stage[LabelledPairs]
        if iterate.labels == "gold":
            pairs = labels = Labels(inputs, policy, labels if iterate.data == "all" else None)
        else:
            pairs = Reweighted(inputs, labels, at_first, policy)
        continued = (earlier, policy) if iterate.start == "last" else None
        run = OnlineRun(inputs, method, plan_members(inputs, pairs), number, continued)
        earlier.log_prefix = round_prefix(earlier.round)
        if gold.when == "after" and not gold.budget and not continued:  # or the last curve runs through this one
            late = LateScores("gold", earlier, measuring(inputs, inputs.ready_gold, "held_out"), None)
            late.name, late.round, late.log_prefix = f"gold_of_round_{earlier.round}", earlier.round, earlier.log_prefix
            run.companions = [late]
    return run


class FinalPolicy(Stage[Role]):
    """The policy that a round ends with. Choosing its best one would let the held-out prompts affect training."""

    needs_models = False

    def __init__(self, inputs: Inputs, run: OnlineRun) -> None:
        self.name, self.round = in_round("policy", run.round), run.round
        self._run, self.policy = run, inputs.policy
        self.description = {"run": run}

    def build(self, job: Job) -> Row:
        step = job.read(self._run).curve.points[-1].position
        if ranks.is_main():
            shutil.copytree(policy_folder(job.parents[self._run], step), job.folder, dirs_exist_ok=True)
        return {"step": step}

    def product(self, folder: Path) -> Role:
        return self.policy.saved_in(folder)


def importance_weights(log_ratios: np.ndarray, power: float) -> np.ndarray:
    """From log(policy / initial policy) of each pair's two answers, [pair, 2], to weights with a mean of 1."""
    relative = -np.logaddexp(np.log(_MIXTURE), np.log1p(-_MIXTURE) - log_ratios)
    logs = power * relative.sum(axis=1)
    weights = np.exp(logs - logs.max())
    return weights / weights.mean()


class Reweighted(Stage[LabelledPairs]):
    """The first round's pairs, weighted by how much likelier the policy now finds them (arXiv 2507.15507)."""

    needs_models = False

    def __init__(self, inputs: Inputs, labels: Labels, at_first: Likelihoods, policy: FinalPolicy) -> None:
        self.round = policy.round + 1
        self.name, self._labels = in_round("labels", self.round), labels
        self._likelihoods = at_first, Likelihoods(in_round("likelihoods", self.round), inputs, policy, labels)
        self._power = inputs.config.iterate.weight_power
        self.description = {"labels": labels, "likelihoods": self._likelihoods, "power": self._power}

    def build(self, job: Job) -> Row:
        at_first, now = (np.array([own.values for own in job.read(each)]) for each in self._likelihoods)
        weights = importance_weights(now - at_first, self._power)
        write_pairs(job.folder, job.read(self._labels))
        write_json(job.folder / _WEIGHTS_FILE, weights.tolist())
        effective = float(len(weights) / np.mean(weights**2))
        note(f"{self.name}: with their weights, the {len(weights):,} pairs count as {effective:,.1f}")
        return {"pairs": len(weights), "effective_pairs": effective}

    def product(self, folder: Path) -> LabelledPairs:
        return read_pairs(folder)._replace(weights=read_json(folder / _WEIGHTS_FILE))
