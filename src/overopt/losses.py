"""Losses of the direct methods. Each gives one loss per pair.

A loss takes either `Pairs`, or the log(policy / reference) of the two answers and β.
"""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import logsigmoid


@dataclass(frozen=True)
class Pairs:
    """Each tensor has one entry per pair. Log-probabilities are summed over an answer's tokens."""

    chosen_logprobs: Tensor  # under the policy in training; the gradient flows through these two
    rejected_logprobs: Tensor
    chosen_reference_logprobs: Tensor
    rejected_reference_logprobs: Tensor
    chosen_lengths: Tensor  # in tokens, with the end marker
    rejected_lengths: Tensor
    beta: float

    @property
    def chosen_log_ratios(self) -> Tensor:
        return self.chosen_logprobs - self.chosen_reference_logprobs

    @property
    def rejected_log_ratios(self) -> Tensor:
        return self.rejected_logprobs - self.rejected_reference_logprobs


def dpo(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Rafailov et al., arXiv 2305.18290."""
    return -logsigmoid(beta * (chosen - rejected))


def ipo(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Azar et al., arXiv 2310.12036."""
    return (chosen - rejected - 1 / (2 * beta)).square()


def slic(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """The hinge of Zhao et al., arXiv 2305.10425, on log-ratios."""
    return (1 - beta * (chosen - rejected)).relu()


def chipo(chosen: Tensor, rejected: Tensor, beta: float, max_margin: float = 10.0) -> Tensor:
    """χPO (Huang et al., arXiv 2407.13399): DPO with z + ln z in place of ln z, for z = policy / reference."""
    links = [side.clamp(max=80).exp() + side for side in (chosen, rejected)]  # fp32 ends at e^88
    return -logsigmoid((beta * (links[0] - links[1])).clamp(-max_margin, max_margin))


def simpo(pairs: Pairs, gamma: float = 1.0) -> Tensor:
    """Meng et al., arXiv 2405.14734: a margin between the mean log-probabilities per token."""
    chosen, rejected = pairs.chosen_logprobs / pairs.chosen_lengths, pairs.rejected_logprobs / pairs.rejected_lengths
    return -logsigmoid(pairs.beta * (chosen - rejected) - gamma)


def orpo(pairs: Pairs) -> Tensor:
    """Hong et al., arXiv 2403.07691: fine-tuning on the chosen answer, plus β times a loss on the odds ratio."""
    chosen, rejected = pairs.chosen_logprobs / pairs.chosen_lengths, pairs.rejected_logprobs / pairs.rejected_lengths
    # log(p / (1 − p)). Where p rounds to 1, the odds are held at a million.
    log_odds = [mean - (-mean.clamp(max=-1e-6).expm1()).log() for mean in (chosen, rejected)]
    return -chosen - pairs.beta * logsigmoid(log_odds[0] - log_odds[1])
