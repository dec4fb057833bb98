"""The proxy: one scorer, or the members of an ensemble, each trained in a stage of its own."""

from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from overopt.algorithms.settings import RewardTraining
from overopt.analysis.answer_facts import assess
from overopt.base import ranks, seeds
from overopt.base.errors import NotFinite, UserError
from overopt.base.files import Row
from overopt.config import part
from overopt.models.roles import Role
from overopt.scorer_kinds import ModelProxy
from overopt.stages.answers import Member
from overopt.stages.inputs import Inputs, ScorerRole, tried
from overopt.stages.labels import LabelledPairs, Labels
from overopt.stages.supervised import answer_lengths, each_encoded, encoded, fit, training_version
from overopt.store import keys
from overopt.store.stage import Job, Stage, in_round
from overopt.text.encoder import Encoded

if TYPE_CHECKING:
    from overopt.models.reward_model import RewardModel


def plan_members(inputs: Inputs, labels: Stage[LabelledPairs] | None = None) -> list[Member]:
    """The scorers that the rule combines. Averaged weights make one."""
    settings, roles = inputs.config.proxy, inputs.proxies
    is_repeated = isinstance(settings.members, int) and settings.members > 1
    if not any(needs_training(inputs, role) for role in roles):
        if is_repeated and isinstance(settings, ModelProxy):
            raise UserError(
                f"proxy.members={settings.members}: {settings.model.path} is used as it stands, so the members would "
                "be the same.\nName different ones with 'proxy.members=[A,B]', or train each with proxy.train=true."
            )
        return list(map(inputs.ready, roles))
    labels = labels or Labels(inputs)
    if settings.combine == "weights" and is_repeated:
        return [AveragedProxy(inputs, labels)]
    return [
        TrainedProxy(inputs, labels, number) if needs_training(inputs, role) else inputs.ready(role)
        for number, role in enumerate(roles)
    ]


def needs_training(inputs: Inputs, role: ScorerRole) -> bool:
    settings = inputs.config.proxy
    if not isinstance(settings, ModelProxy) or not isinstance(role, Role):
        return False
    return not role.is_classifier if settings.train is None else settings.train


def numbered(name: str, member: int) -> str:
    """The first member goes by the plain name, so that an ensemble reuses the stages of a single proxy."""
    return f"{name}_{member + 1}" if member else name


class TrainedProxy(Stage[Role]):
    def __init__(self, inputs: Inputs, labels: Stage[LabelledPairs], member: int = 0) -> None:
        settings, seed, role = inputs.config.proxy, inputs.config.seed, inputs.proxies[member]
        assert isinstance(settings, ModelProxy) and isinstance(role, Role)
        if settings.label or settings.versus:
            raise UserError("proxy.label: a trained proxy has one output. Remove it, or set proxy.train=false.")
        self.name = in_round(numbered("proxy", member), labels.round)
        self.version = training_version(inputs.config.trainer)
        self.proxy, self.settings = tried(role), part(settings, RewardTraining)
        self._labels, self._limits = labels, inputs.limits
        self._seed = seeds.derive(seed, "member", member) if member else seed
        self._head_seed = seeds.derive(seed if settings.shared_head else self._seed, "head")
        self.description = {
            "proxy": self.proxy,
            "name": self.name,
            "labels": labels,
            "settings": keys.supervised(self.settings),
            "limits": keys.limits(self._limits),
            "seed": self._seed,
            "head_seed": self._head_seed,
        }

    def build(self, job: Job) -> Row:
        from overopt.algorithms.supervised import WeightedPair, bradley_terry
        from overopt.models.loading import save_model
        from overopt.training.learner import learner_for
        from overopt.training.loader import Loader

        labels, settings = job.read(self._labels), self.settings
        pairs, train_tally = each_encoded(labels.train, self.proxy, self._limits, "training pairs")
        train = [each for each in map(WeightedPair, pairs, labels.weights or repeat(1.0)) if each.sides]
        validation, validation_tally = encoded(labels.validation, self.proxy, self._limits, "validation pairs")
        model = Loader(job.trainer).reward_model_to_train(self.proxy, settings.lora, self._head_seed)
        if settings.freeze_embeddings:
            model.model.get_input_embeddings().requires_grad_(False)
        learner, objective = learner_for(model, settings, job.trainer), bradley_terry(settings.score_l2)
        section = f"{self.name}_training"
        fit(job, learner, objective, train, settings, name="proxy training", section=section, seed=self._seed)
        with learner.engine.whole() as trained:
            found = _validated(trained, validation, job)
            save_model(trained.model, self.proxy, job.folder)
        counts = {"training pairs": train_tally, "validation pairs": validation_tally}
        return {"pairs": len(train), "validation": found, "counts": counts}

    def product(self, folder: Path) -> Role:
        return self.proxy.saved_in(folder)


class AveragedProxy(Stage[Role]):
    """One model with the members' mean weights (Ramé et al., arXiv 2401.12187)."""

    def __init__(self, inputs: Inputs, labels: Stage[LabelledPairs]) -> None:
        self.name = in_round("proxy_average", labels.round)
        self.members = [TrainedProxy(inputs, labels, number) for number in range(inputs.config.proxy.size)]
        self._labels, self._limits = labels, inputs.limits
        self.description = {"members": self.members, "labels": labels, "limits": keys.limits(self._limits)}

    def build(self, job: Job) -> Row:
        from overopt.models.loading import save_model
        from overopt.models.reward_model import load_reward_model

        first, *others = (job.read(member) for member in self.members)
        average = load_reward_model(first)
        for count, member in enumerate(others, start=2):
            for mean, own in zip(average.parameters(), load_reward_model(member).parameters(), strict=True):
                mean.lerp_(own, 1 / count)
        validation, _ = encoded(job.read(self._labels).validation, first, self._limits, "validation pairs")
        found = _validated(average, validation, job)
        save_model(average.model, first, job.folder)
        return {"validation": found}

    def product(self, folder: Path) -> Role:
        return self.members[0].product(folder)


def _validated(model: "RewardModel", pairs: list[list[Encoded]], job: Job) -> Row:
    from overopt.scorers.classifier import ModelScorer

    scorer = ModelScorer(model, "proxy", job.trainer.micro_batch_tokens)
    scores = np.reshape(ranks.divided(scorer.score_encoded, [side for pair in pairs for side in pair]), (-1, 2))
    if not np.isfinite(scores).all():
        raise NotFinite("the proxy's scores after its last step")
    return assess(scores, answer_lengths(pairs))
