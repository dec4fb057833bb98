"""What an RL method is: advantages from a `Rollout`, and a loss from a `Batch`.

Tensors of [answers, tokens] are padded with zeros on the right, and `mask` says where the answers' tokens are.
The fields of both records are public, since users' functions read them.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor, nn

from overopt.algorithms.own import of_record, own_functions
from overopt.algorithms.settings import Online

Kind = TypeVar("Kind", bound=Online, covariant=True)

# A loss for each token, [answers, tokens], or for each answer, [answers]. The update takes its mean over the whole
# minibatch. Diagnostics to log may stand beside it, in either shape.
Losses = Tensor | tuple[Tensor, dict[str, Tensor]]


@dataclass(frozen=True)
class Rollout:
    """All of a step's answers, in fp64 on the CPU. Those to one prompt are neighbours."""

    scores: Tensor  # [answers]: the proxy's reward, less the penalties for length and for not ending
    kl_penalties: Tensor  # [answers, tokens]: kl_coef · log(policy / reference), unless the KL is a term of the loss
    mask: Tensor  # [answers, tokens], boolean
    logprobs: Tensor  # [answers, tokens], under the policy that sampled
    reference_logprobs: Tensor | None  # [answers, tokens]; see `Algorithm.needs_reference`
    values: Tensor | None  # [answers, tokens], if the method has a critic
    group_size: int  # answers to each prompt

    @property
    def rewards(self) -> Tensor:
        """[answers]"""
        return self.scores - self.kl_penalties.sum(1)


@dataclass(frozen=True)
class Batch:
    """Some of a minibatch's answers, in fp32 on the policy's device. All tensors are [answers, tokens]."""

    logprobs: Tensor  # under the policy in training; the gradient flows through these
    old_logprobs: Tensor  # under the policy that sampled
    reference_logprobs: Tensor | None  # see `Algorithm.needs_reference`
    advantages: Tensor  # where an answer has just one, it is repeated for each token
    mask: Tensor  # boolean
    clip: float
    kl_coef: float
    values: Tensor | None = None  # the critic's, with their gradient
    returns: Tensor | None = None  # what the critic is to learn


class Algorithm(ABC, Generic[Kind]):
    has_kl_in_reward = True  # or else in `other_loss`
    needs_reference = False  # whether to spend a pass on the reference's log-probabilities even if kl_coef is 0

    def __init__(self, settings: Kind) -> None:
        self.settings, own = settings, own_functions(settings)
        if "loss" in own:
            self.policy_loss = of_record(own["loss"], settings)  # type: ignore[method-assign, assignment]
        if "advantages" in own:
            self.advantages = of_record(own["advantages"], settings)  # type: ignore[method-assign, assignment]
        self.needs_reference |= bool(own)

    @abstractmethod
    def advantages(self, rollout: Rollout) -> Tensor:
        """[answers] or [answers, tokens]. `method.advantages` takes its place."""

    @abstractmethod
    def policy_loss(self, batch: Batch) -> Losses:
        """`method.loss` takes its place."""

    def other_loss(self, batch: Batch) -> Losses | None:
        """A term that is added to the policy's loss, whoever wrote that."""
        return None

    def diagnostics(self, rollout: Rollout) -> dict[str, float]:
        return {}

    def critic(self, width: int) -> tuple[nn.Module, list[dict[str, object]]] | None:
        """A module from the policy's last hidden states to values, and AdamW's parameter groups for it."""
        return None

    def returns(self, rollout: Rollout) -> Tensor | None:
        """[answers, tokens], for the critic to learn."""
        return None
