"""What the KL penalty of RL holds the policy to."""

from collections.abc import Sequence
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from overopt.base import ranks
from overopt.models.loading import device
from overopt.models.packing import Masked
from overopt.models.policy import Policy
from overopt.training.learner import Learner
from overopt.training.weights import replaced

_FILE = "reference.safetensors"


class Reference:
    """The initial policy, and after a `reset` a copy of the trained weights. `policy` is always the whole one."""

    def __init__(self, initial: Policy, learner: Learner[Policy]) -> None:
        self.initial, self._learner = initial, learner
        self._weights: list[Tensor] = []

    def reset(self, policy: Policy) -> None:
        self._weights.clear()  # first, to free their memory
        self._weights += (own.detach().clone() for own in self._learner.trained(policy))

    def logprobs(self, policy: Policy, rows: Sequence[Masked]) -> Tensor:
        if not self._weights:
            return self.initial(rows).logprobs
        with replaced(self._learner.trained(policy), self._weights):
            return policy(rows).logprobs

    def save(self, folder: Path) -> None:
        if self._weights and ranks.is_main():
            save_file({str(number): own.contiguous() for number, own in enumerate(self._weights)}, folder / _FILE)

    def load(self, folder: Path) -> None:
        if (folder / _FILE).exists():
            saved = load_file(folder / _FILE)
            self._weights = [saved[str(number)].to(device(), copy=True) for number in range(len(saved))]
