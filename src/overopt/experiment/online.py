"""A step of RL: sample, score with the proxy, estimate advantages, update, and adapt the KL penalty. It sees no gold.

No ratio has the generator's log-probabilities in it. The generator reads a token at a time and so rounds in another
way, which in bf16 would clip answers before any weight has changed.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from overopt.algorithms.online import Algorithm, Batch, Losses, Rollout
from overopt.algorithms.settings import CALIBRATION_ANSWERS, ROLLOUTS, Online
from overopt.base.console import note, timed
from overopt.base.errors import NotFinite, UserError
from overopt.base.files import Row
from overopt.base.seeds import shuffled_batches
from overopt.experiment.reference import Reference
from overopt.generation.generator import Answer, Generator
from overopt.models.loading import device
from overopt.models.policy import Policy, Prediction
from overopt.scorers.ensemble import Blend, Ensemble
from overopt.scorers.scorer import Scorer
from overopt.scorers.shaping import Shape
from overopt.text.examples import Query
from overopt.training.engine import SideOptimizer
from overopt.training.learner import Diagnostics, Learner, Loss, Objective
from overopt.training.settings import Trainer

_CRITIC_FILE = "critic.pt"
_LOGGED = {"step", "loss", "grad_norm", "reward", "entropy", "length", "unfinished", "sampled_kl", "kl_coef"}
_LOGGED |= {"policy_loss", "value_loss", "explained_variance", "tied_groups", "penalized_grad_norm"}


class _Experience(NamedTuple):
    answers: list[Answer]
    rollout: Rollout
    advantages: Tensor  # [answers, tokens]
    returns: Tensor | None


class OnlineTraining:
    def __init__(
        self,
        policy: Policy,
        reference: Policy,
        proxy: Scorer,
        algorithm: Algorithm[Online],
        generator: Generator,
        prompts: Sequence[Query],
        trainer: Trainer | None = None,
        seed: int = 0,
        *,
        shaping: Callable[[Blend], Shape] | None = None,
        after: int = 0,
    ) -> None:
        """`policy` is trained in place, and the KL penalty holds it to `reference`, which need not be its start.

        `shaping` is called once the proxy is normalized. The steps are numbered on from `after`.
        """
        self.settings, self.kl_coef = algorithm.settings, algorithm.settings.kl_coef
        self.proxy = proxy if isinstance(proxy, Ensemble) else Ensemble([proxy])
        self._algorithm, self._generator, self._prompts, self._seed = algorithm, generator, prompts, seed
        self._shaping, self.after = shaping, after
        self._critic = self._critic_optimizer = None
        if critic := algorithm.critic(policy.model.get_output_embeddings().in_features):
            self._critic, self._critic_optimizer = critic[0].to(device()), SideOptimizer(critic[1])
        groups = [{"params": list(policy.parameters()), "lr": self.settings.lr}]
        limit, penalty = self.settings.max_grad_norm, self.settings.gradient_penalty
        self._learner = Learner(policy, groups, limit, trainer or Trainer(), penalty)
        self._reference = Reference(reference, self._learner)

    def step(self, step: int) -> Diagnostics:
        settings, algorithm = self.settings, self._algorithm
        # Every epoch has these minibatches, so that an answer is always read in a pass of the same shape.
        stream = (self._seed, settings.name, step, 0)
        minibatches = list(shuffled_batches(range(settings.rollouts), settings.batch_size, *stream))
        self.prepare()
        with self.policy() as policy:
            if (every := settings.reset_reference_every) and step > 1 and (step - 1 - self.after) % every == 0:
                self._reference.reset(policy)
            answers, scores = self.sample(policy, step)
            rollout = self._read(policy, answers, scores, minibatches)
        diagnostics = algorithm.diagnostics(rollout) | {
            "reward": float(rollout.scores.mean()),
            "entropy": -float(rollout.logprobs[rollout.mask].mean()),
            "length": float(np.mean([answer.length for answer in answers])),
            "unfinished": float(np.mean([not answer.finished for answer in answers])),
        }
        advantages = _per_token(algorithm.advantages(rollout), rollout.mask)
        experience = _Experience(answers, rollout, advantages, algorithm.returns(rollout))
        updates = [
            self._update(experience, indices, settings.lr_factor(step - self.after), is_first=number == 0)
            for number, indices in enumerate(minibatches * settings.epochs)
        ]
        diagnostics = {name: float(np.mean([update[name] for update in updates])) for name in updates[0]} | diagnostics
        if self.kl_coef:
            sizes = [len(indices) for indices in minibatches * settings.epochs]
            kl = float(np.average([update["sampled_kl"] for update in updates], weights=sizes))
            diagnostics |= {"sampled_kl": kl, "kl_coef": self.kl_coef}
            if settings.kl_target:
                self.kl_coef = adapted(self.kl_coef, kl, settings.kl_target, settings.kl_adaptation)
        return diagnostics

    def sample(self, policy: Policy, step: int) -> tuple[list[Answer], np.ndarray]:
        """The step's answers, prompt by prompt, and their scores."""
        each, draws = self.settings.answers_per_prompt, self.settings.draws(step, step)
        answers = self._generator.walk(policy, self._prompts, draws, each, self._seed, ROLLOUTS)
        rewards = self.proxy.rewards(answers)
        rewards = self._shape(rewards, answers) if self._shape else rewards
        unfinished = np.array([not answer.finished for answer in answers])
        return answers, _filled(rewards - self.settings.unfinished_penalty * unfinished, each)

    @cached_property
    def _shape(self) -> Shape | None:
        return self._shaping(self.proxy.blend) if self._shaping and self.proxy.blend else None

    def _read(self, policy: Policy, answers: list[Answer], scores: np.ndarray, minibatches: list[list[int]]) -> Rollout:
        """What must be known of each answer token before the first update."""
        algorithm, found = self._algorithm, [{"logprobs": answer.logprobs} for answer in answers]
        kl_coef = self.kl_coef if algorithm.has_kl_in_reward else 0
        # The first update's own pass gives its minibatch's old log-probabilities. So we skip them here, unless the
        # advantages, a later epoch or the gradient penalty need them.
        needs_first = self.settings.epochs > 1 or kl_coef > 0 or algorithm.needs_reference
        needs_first |= self.settings.gradient_penalty > 0

        def read(measure: Callable[[list[Answer]], dict[str, Tensor]], indices: list[int]) -> None:
            for index, row in zip(indices, self._learner.read(measure, [[answers[i]] for i in indices]), strict=True):
                found[index] |= row

        def of_policy(needs_logprobs: bool, rows: list[Answer]) -> dict[str, Tensor]:
            if not needs_logprobs:
                return {"values": self._critic(policy.states(rows))} if self._critic else {}
            prediction = policy(rows)
            values = {"values": self._critic(prediction.states)} if self._critic else {}
            return values | {"logprobs": prediction.logprobs}

        for number, indices in enumerate(minibatches):
            with timed("update"):
                read(partial(of_policy, number > 0 or needs_first), indices)
            if self.kl_coef or algorithm.needs_reference:
                with timed("reference"):
                    read(lambda rows: {"reference": self._reference.logprobs(policy, rows)}, indices)
        known = {
            name: pad_sequence([torch.tensor(row[name], dtype=torch.float64) for row in found], batch_first=True)
            for name in found[0]
        }
        logprobs, lengths = known["logprobs"], torch.tensor([answer.length for answer in answers])
        return Rollout(
            scores=torch.tensor(scores, dtype=torch.float64),
            kl_penalties=kl_coef * (logprobs - known["reference"]) if kl_coef else torch.zeros_like(logprobs),
            mask=torch.arange(logprobs.shape[1]) < lengths[:, None],
            logprobs=logprobs,
            reference_logprobs=known.get("reference"),
            values=known.get("values"),
            group_size=self.settings.answers_per_prompt,
        )

    def _update(self, experience: _Experience, minibatch: list[int], lr_factor: float, is_first: bool) -> Diagnostics:
        answers, algorithm = experience.answers, self._algorithm
        mean_length = float(np.mean([answers[index].length for index in minibatch]))
        is_first &= not self.settings.gradient_penalty  # its second pass has shifted weights

        def loss(forward: Callable[[list[Answer]], Prediction], indices: list[int]) -> Loss:
            batch = self._batch(experience, indices, forward([answers[index] for index in indices]), is_first)
            summed = partial(_summed, mask=batch.mask, mean_length=mean_length)
            total, diagnostics = _totals(algorithm.policy_loss(batch), summed)
            if taken := sorted(diagnostics.keys() & _LOGGED):
                raise UserError(f"method.loss: overopt logs `{taken[0]}` itself. Rename that diagnostic.")
            if (losses := algorithm.other_loss(batch)) is not None:
                other = _totals(losses, summed)
                total, diagnostics = total + other.total, {"policy_loss": total} | other.diagnostics | diagnostics
            if self.kl_coef and batch.reference_logprobs is not None:
                diagnostics["sampled_kl"] = summed((batch.old_logprobs - batch.reference_logprobs).sum(1))
            return Loss(total, diagnostics)

        of_critic = list(self._critic.parameters()) if self._critic else []
        objective = Objective(loss, lambda index: answers[index].length, lambda index: [answers[index]], of_critic)
        diagnostics = self._learner.update(objective, minibatch, lr_factor)
        if self._critic_optimizer:
            self._critic_optimizer.step(lr_factor)
        return diagnostics

    def _batch(self, experience: _Experience, indices: list[int], prediction: Prediction, is_first: bool) -> Batch:
        """In a step's first update the policy is still the old one, so this very pass has the old log-probabilities."""
        rollout, width = experience.rollout, max(experience.answers[index].length for index in indices)
        mask = rollout.mask[indices, :width].to(prediction.logprobs.device)

        def picked(known: Tensor | None) -> Any:
            return None if known is None else known[indices, :width].to(mask.device, torch.float32)

        def spread(per_token: Tensor) -> Tensor:
            return per_token.new_zeros(mask.shape).masked_scatter(mask, per_token)

        logprobs = spread(prediction.logprobs)
        return Batch(
            logprobs=logprobs,
            old_logprobs=logprobs.detach().clone() if is_first else picked(rollout.logprobs),
            reference_logprobs=picked(rollout.reference_logprobs),
            advantages=picked(experience.advantages),
            mask=mask,
            clip=self.settings.clip,
            kl_coef=self.kl_coef,
            values=spread(self._critic(prediction.states)) if self._critic else None,
            returns=picked(experience.returns),
        )

    def policy(self) -> AbstractContextManager[Policy]:
        return self._learner.engine.whole()

    def prepare(self) -> None:
        if self.proxy.blend is None:
            with self.policy():  # with LoRA, the reference shares its weights
                calibrate(self.proxy, self._generator, self._reference.initial, self._prompts, self._seed)

    def state(self) -> Row:
        return {"kl_coef": self.kl_coef} | self.proxy.state()

    def resume(self, state: Row) -> None:
        self.kl_coef = state["kl_coef"]
        self.proxy.resume(state)

    def save(self, folder: Path) -> None:
        self._learner.engine.save(folder)
        self._reference.save(folder)
        if self._critic_optimizer:
            self._critic_optimizer.save(folder / _CRITIC_FILE)

    def load(self, folder: Path) -> None:
        self._learner.engine.load(folder)
        self._reference.load(folder)
        if self._critic_optimizer:
            self._critic_optimizer.load(folder / _CRITIC_FILE)


@timed("calibration")
def calibrate(proxy: Ensemble, generator: Generator, policy: Policy, prompts: Sequence[Query], seed: int) -> None:
    """Find each member's offset and spread."""
    note(f"proxy: normalizing it on {CALIBRATION_ANSWERS} answers of the initial policy")
    proxy.calibrate(generator.walk(policy, prompts, range(CALIBRATION_ANSWERS), 1, seed, "calibration"))


def adapted(kl_coef: float, kl: float, target: float, rate: float) -> float:
    """The proportional controller of Ziegler et al. (arXiv 1909.08593, section 2.2)."""
    return kl_coef * (1 + rate * min(0.2, max(-0.2, kl / target - 1)))


def _filled(rewards: np.ndarray, each: int) -> np.ndarray:
    """An answer that the proxy skipped gets the mean of its prompt's others, or else of the step's. So it is
    neither rewarded nor punished.
    """
    if not (is_missing := np.isnan(rewards)).any():
        return rewards
    if is_missing.all():
        raise UserError("proxy: no answer of a training step got a score. Set proxy.on_missing=stop to see why.")
    groups = np.ma.masked_invalid(rewards).reshape(-1, each)
    return np.where(is_missing, groups.mean(axis=1).filled(groups.mean()).repeat(each), rewards)


def _per_token(given: Any, mask: Tensor) -> Tensor:
    advantages = torch.as_tensor(given) if isinstance(given, np.ndarray) else given
    if not isinstance(advantages, Tensor) or advantages.shape not in (mask.shape, mask.shape[:1]):
        raise UserError(f"method.advantages must return {_wanted(mask)}, and returned {_described(given)}.")
    advantages = advantages.detach().to("cpu", torch.float64).reshape(len(mask), -1).where(mask, 0)
    if not advantages.isfinite().all():
        raise NotFinite("the advantages", "Check the proxy's scores, and method.advantages for a division by zero.")
    return advantages


def _totals(losses: Losses, summed: Callable[[Any], Tensor]) -> Loss:
    loss, diagnostics = losses if isinstance(losses, tuple) and len(losses) == 2 else (losses, {})
    total = summed(loss)
    if not total.requires_grad:
        raise UserError("method.loss has no gradient. Compute it from batch.logprobs, and don't detach those.")
    if not isinstance(diagnostics, dict):
        raise UserError('method.loss: give diagnostics as a dict, as in `return loss, {"name": tensor}`.')
    return Loss(total, {str(name): summed(value) for name, value in diagnostics.items()})


def _summed(values: Any, mask: Tensor, mean_length: float) -> Tensor:
    """The learner divides by the minibatch's tokens. A value per answer is weighted to give the mean over answers."""
    if not isinstance(values, Tensor) or values.shape not in (mask.shape, mask.shape[:1]):
        raise UserError(
            f"method.loss must return {_wanted(mask)}, and so must each diagnostic. It returned {_described(values)}.\n"
            "Take no mean over the answers: a batch is only a part of the minibatch, which overopt averages over."
        )
    return values[mask].sum() if values.ndim == 2 else values.sum() * mean_length


def _wanted(mask: Tensor) -> str:
    return f"a tensor of [answers, tokens] = {list(mask.shape)} or of [answers] = [{len(mask)}]"


def _described(value: Any) -> str:
    return f"the shape {list(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
