"""The logits at answer tokens, a block of the vocabulary at a time: whole, they are by far the largest tensor."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

BLOCK = {"cpu": 1 << 21, "cuda": 1 << 26}  # logits at a time: within a CPU's cache, and enough to keep a GPU busy
_ALIGNED = 128


class Computed(NamedTuple):
    """The model's own logits, where it does something to them that `Deferred` can't."""

    values: Tensor  # [tokens, vocabulary], in fp32

    @property
    def size(self) -> int:
        return self.values.shape[1]

    def block(self, columns: slice) -> Tensor:
        return self.values[:, columns].clone()

    def logprobs(self, tokens: Tensor) -> Tensor:
        return -cross_entropy(self.values, tokens, reduction="none")


class Deferred(NamedTuple):
    """scale · (states @ weightᵀ + bias), softly capped. They are computed where they are needed, and not kept."""

    states: Tensor  # [tokens, hidden]
    weight: Tensor  # its rows past `size` spell nothing, and have no probability
    bias: Tensor | None
    size: int
    scale: float
    cap: float | None

    def block(self, columns: slice) -> Tensor:
        logits = linear(self.states, self.weight[columns], None if self.bias is None else self.bias[columns]).float()
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def logprobs(self, tokens: Tensor) -> Tensor:
        return _Logprobs.apply(tokens, *self)


Logits: TypeAlias = Computed | Deferred


class _Softmax:
    """Gathers a softmax's denominator from the blocks of its logits."""

    def __init__(self, tokens: Tensor) -> None:
        self._tokens, self._chosen = tokens[:, None], torch.zeros_like(tokens[:, None], dtype=torch.float32)
        self._tops: list[Tensor] = []
        self._sums: list[Tensor] = []

    def lowered(self, block: Tensor, columns: slice) -> Tensor:
        """The block less each row's largest, in place."""
        places, is_inside = _within(self._tokens, columns)
        self._chosen = block.gather(1, places).where(is_inside, self._chosen)
        self._tops.append(block.amax(1))
        return block.sub_(self._tops[-1][:, None])

    def add(self, lowered: Tensor) -> Tensor:
        """Returns its exponential, in place."""
        self._sums.append(lowered.exp_().sum(1))
        return lowered

    def finish(self) -> None:
        tops, self.sums = torch.stack(self._tops), torch.stack(self._sums)
        self.top = tops.amax(0)  # kept apart from `total`, since Pythia's logits are large enough to round it away
        self.total = ((tops - self.top).exp() * self.sums).sum(0)
        self.offsets = tops - self.top - self.total.log()  # from lowered logits to log-probabilities, for each block
        self.logprobs = self._chosen[:, 0] - self.top - self.total.log()


class _Logprobs(torch.autograd.Function):
    """The backward pass computes each block again."""

    @staticmethod
    def forward(context: Any, tokens: Tensor, *parts: Any) -> Tensor:
        logits, softmax = Deferred(*parts), _Softmax(tokens)
        for columns in _columns(logits, tokens):
            softmax.add(softmax.lowered(logits.block(columns), columns))
        softmax.finish()
        context.save_for_backward(tokens, softmax.top, softmax.total, *parts[:3])
        context.constants = parts[3:]
        return softmax.logprobs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tokens, top, total, states, weight, bias = context.saved_tensors
        logits = Deferred(states, weight, bias, *context.constants)
        # By its logits, a log-probability's gradient is (one-hot - softmax). What a whole row of it has in common is
        # multiplied into the small tensors.
        factor = (-logits.scale * gradient / total)[:, None]
        weighted, of_states = (states * factor).to(states.dtype), torch.zeros_like(states, dtype=torch.float32)
        of_weight = torch.zeros_like(weight) if context.needs_input_grad[2] else None
        of_bias = torch.zeros_like(bias) if context.needs_input_grad[3] else None
        for columns in _columns(logits, tokens):
            block, (places, is_inside) = logits.block(columns), _within(tokens[:, None], columns)
            slope = 1 - (block / logits.cap).square_() if logits.cap else None
            block.sub_(top[:, None]).exp_().scatter_add_(1, places, -total[:, None] * is_inside)
            block = (block if slope is None else block.mul_(slope)).to(weight.dtype)
            of_states += block @ weight[columns]
            if of_weight is not None:
                torch.mm(block.T, weighted, out=of_weight[columns])
            if of_bias is not None:
                of_bias[columns] = factor[:, 0].to(block.dtype) @ block
        return None, (of_states * factor).to(states.dtype), of_weight, of_bias, None, None, None


def compared(own: Logits, other: Logits, tokens: Tensor) -> Tensor:
    """[tokens, 2]: the exact KL(own ‖ other), and log(own / other) of the tokens that are there. No gradient."""
    p, q, gaps = _Softmax(tokens), _Softmax(tokens), []
    for columns in _columns(own, tokens):
        of_p, of_q = p.lowered(own.block(columns), columns), q.lowered(other.block(columns), columns)
        gap = of_p - of_q
        q.add(of_q)
        gaps.append(gap.mul_(p.add(of_p)).sum(1))
    p.finish()
    q.finish()
    kl = (p.offsets.exp() * (torch.stack(gaps) + p.sums * (p.offsets - q.offsets))).sum(0)
    return torch.stack([kl.clamp(min=0), p.logprobs - q.logprobs], dim=1)  # only rounding can make a KL negative


def distributions(logits: Logits) -> Tensor:
    """[tokens, vocabulary], all log-probabilities at once. For a few tokens, and without a gradient."""
    return logits.block(slice(0, logits.size)).log_softmax(-1)


def _columns(logits: Logits, tokens: Tensor) -> Iterator[slice]:
    width = max(1, BLOCK[tokens.device.type] // (max(1, len(tokens)) * _ALIGNED)) * _ALIGNED
    return (slice(start, min(start + width, logits.size)) for start in range(0, logits.size, width))


def _within(tokens: Tensor, columns: slice) -> tuple[Tensor, Tensor]:
    """Their places in this block, and whether they are in it at all."""
    places = tokens.clamp(columns.start, columns.stop - 1)
    return places - columns.start, places == tokens
