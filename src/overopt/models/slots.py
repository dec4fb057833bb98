"""Sampling in slots: each holds one answer's keys and values, and goes to the next answer when that one ends.

A step reads and writes only tensors that stay where they are, and tells the host nothing. So a GPU replays it as one
CUDA graph, several times in a row, before the host looks at the tokens. It runs the model itself, so it always has
the weights that are being trained.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from overopt.models.attention import Kernel, laid_out, replacing_forward
from overopt.models.batches import indices
from overopt.models.caches import centres_keys
from overopt.models.decoding import Continuation
from overopt.models.graphs import Graphs
from overopt.models.loading import device
from overopt.models.packing import Packed, plan_batches

# From logits, which it may alter, and exponential noise, to each row's next token and its log-probability.
Draw = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
HasEnded = Callable[[Continuation], bool]  # by its last token

_FREE_SHARE = 1 / 8  # reading new prompts takes a pass of its own, so it waits until so many slots are free
_FEW_ROWS, _SMALL = 64, 100_000  # a smaller layer gains less than our Python costs


class Pace(NamedTuple):
    steps: int  # between two looks at the tokens
    rows: int  # a step has a multiple of so many: the CPU's kernels like 8, and a GPU wants few shapes to record
    positions: int  # and it attends to a multiple of so many
    prompt_tokens: int  # in one pass
    is_recorded: bool


PACES = {"cpu": Pace(1, 8, 1, 2048, False), "cuda": Pace(8, 256, 256, 8192, True)}


class Slots:
    def __init__(self, model: Any, count: int, length: int, draw: Draw, noise_size: int, pace: Pace) -> None:
        """`length` is the most tokens that a slot must read."""
        self.count, self.pace = count, pace
        self.noise = np.ones((count, pace.steps, noise_size), np.float32)  # for the next `run`
        self._model, self._length, self._draw = model, length, draw
        self._cache = _Cache(count, _rounded(length, 16), centres_keys(model))  # fused kernels want aligned masks
        with device():
            self._ids, self._positions = (torch.zeros(count, 1, dtype=torch.long) for _ in range(2))
            self._turn, self._noise = torch.zeros(1, dtype=torch.long), torch.ones(self.noise.shape)
            self._tokens = torch.zeros(count, pace.steps, dtype=torch.long)
            self._logprobs = torch.zeros(count, pace.steps)
        self._graphs = Graphs(model, [self._ids, self._positions, self._turn, self._tokens, self._logprobs])

    def read(self, prompts: dict[int, list[int]]) -> None:
        """Each slot's prompt, but for its last token, which is the first that a step reads."""
        slots = [slot for slot, ids in prompts.items() if len(ids) > 1]
        for batch in plan_batches([[prompts[slot]] for slot in slots], self.pace.prompt_tokens, self._model):
            layout = _Prompts(self._cache, {slots[index]: prompts[slots[index]][:-1] for index in batch})
            self._model.base_model(**laid_out(layout, layout.ids, layout.positions))

    def copy(self, sources: dict[int, int], length: int) -> None:
        """Into each of these slots, the first tokens of its source."""
        if moved := {slot: source for slot, source in sources.items() if slot != source}:
            to, of = indices([list(moved)]), indices([list(moved.values())])
            for tensor in (tensor for layer in self._cache.layers for tensor in layer):
                tensor[to, :, :length] = tensor[of, :, :length]

    def run(self, ids: list[int], positions: list[int]) -> None:
        """Start a round of steps in the first slots, each from a token at a position. It doesn't wait for a GPU."""
        rows = min(self.count, _rounded(len(ids), self.pace.rows))
        length = min(self._cache.length, _rounded(max(positions) + self.pace.steps, self.pace.positions))
        for tensor, values in ((self._ids, ids), (self._positions, positions)):
            tensor[:rows, 0] = torch.tensor(values + [0] * (rows - len(values)))
        self._noise[:rows] = torch.from_numpy(self.noise[:rows])
        self._turn.zero_()
        step = partial(self._step, rows, length)
        replay = self._graphs.of(step, (rows, length)) if self.pace.is_recorded else step
        for _ in range(self.pace.steps):
            replay()

    def drawn(self) -> tuple[list[list[int]], list[list[float]]]:
        """Each slot's tokens of the last round, and their log-probabilities."""
        return self._tokens.tolist(), self._logprobs.tolist()

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Afterwards the cache and the graphs are freed at once, to make room for an update."""
        with ExitStack() as stack:
            stack.callback(self._graphs.clear)
            stack.callback(self._cache.layers.clear)
            is_on_mkl = device().type == "cpu" and torch.backends.mkl.is_available()
            for layer in self._model.modules() if is_on_mkl and torch.backends.mkldnn.is_available() else ():
                if type(layer) is nn.Linear and layer.weight.dtype == torch.float32 and layer.weight.numel() > _SMALL:
                    stack.enter_context(replacing_forward(layer, partial(_for_few_rows, layer)))
            yield

    def _step(self, rows: int, length: int) -> None:
        ids, positions = self._ids[:rows], self._positions[:rows]
        logits = self._model(**laid_out(_NextTokens(self._cache, positions, length), ids, positions)).logits[:, -1]
        tokens, logprobs = self._draw(logits, self._noise[:rows].index_select(1, self._turn)[:, 0])
        self._tokens[:rows].index_copy_(1, self._turn, tokens[:, None])
        self._logprobs[:rows].index_copy_(1, self._turn, logprobs[:, None])
        ids.copy_(tokens[:, None])
        positions.add_(1).clamp_(max=self._length - 1)  # a row goes on past its end until the host looks
        self._turn.add_(1)


def complete_in_slots(
    slots: Slots, prompts: Sequence[list[int]], rows: Iterator[Continuation], has_ended: HasEnded
) -> Iterator[Continuation]:
    """Fill in the rows, and yield each when it is whole. A prompt's rows should follow one another."""
    seats: dict[int, Continuation] = {}
    holders: dict[int, int] = {}  # for a prompt, a slot that has it
    are_waiting = True
    with slots.opened():
        while True:
            free = [slot for slot in range(slots.count) if slot not in seats]
            if are_waiting and len(free) >= _FREE_SHARE * slots.count:
                seated = dict(zip(free, islice(rows, len(free)), strict=False))
                _give_prompts(slots, {slot: row.prompt for slot, row in seated.items()}, prompts, holders)
                _draw_noise(slots, seated)
                seats, are_waiting = seats | seated, len(seated) == len(free)
            if not seats:
                return
            ends = {slot: len(prompts[row.prompt]) + len(row.tokens) - 1 for slot, row in seats.items()}
            if not are_waiting and _rounded(len(seats), slots.pace.rows) <= max(seats):
                _close_up(slots, seats, ends)
            last = {slot: (row.tokens or prompts[row.prompt])[-1] for slot, row in seats.items()}
            slots.run(*([each.get(slot, 0) for slot in range(max(seats) + 1)] for each in (last, ends)))
            _draw_noise(slots, seats)  # while a GPU works
            holders = {row.prompt: slot for slot, row in seats.items()}
            tokens, logprobs = slots.drawn()
            for slot in [slot for slot, row in seats.items() if _extend(row, tokens[slot], logprobs[slot], has_ended)]:
                yield seats.pop(slot)


def _give_prompts(slots: Slots, wanted: dict[int, int], prompts: Sequence[list[int]], holders: dict[int, int]) -> None:
    """A prompt is read once, and then copied from slot to slot."""
    longest = max((len(prompts[prompt]) for prompt in wanted.values()), default=0)
    slots.copy({slot: holders[prompt] for slot, prompt in wanted.items() if prompt in holders}, longest)
    readers = {prompt: slot for slot, prompt in wanted.items() if prompt not in holders}
    slots.read({slot: prompts[prompt] for prompt, slot in readers.items()})
    slots.copy({slot: readers[prompt] for slot, prompt in wanted.items() if prompt in readers}, longest)


def _close_up(slots: Slots, seats: dict[int, Continuation], ends: dict[int, int]) -> None:
    """The last rows move into the gaps, so that steps can be smaller."""
    gaps = [slot for slot in range(len(seats)) if slot not in seats]
    sources = dict(zip(gaps, [slot for slot in seats if slot >= len(seats)], strict=True))
    slots.copy(sources, max(ends.values()))
    for gap, source in sources.items():
        seats[gap], ends[gap], slots.noise[gap] = seats.pop(source), ends.pop(source), slots.noise[source]


def _draw_noise(slots: Slots, seats: dict[int, Continuation]) -> None:
    for slot, row in seats.items():
        row.stream.standard_exponential(dtype=np.float32, out=slots.noise[slot])


def _extend(row: Continuation, tokens: list[int], logprobs: list[float], has_ended: HasEnded) -> bool:
    """Whether it is whole now."""
    for token, logprob in zip(tokens, logprobs, strict=True):
        row.add(token, logprob)
        if has_ended(row) or len(row.tokens) == row.limit:
            return True
    return False


class _Cache:
    """For each call of attention in a pass: keys, values and, if keys are centred, each slot's first key."""

    def __init__(self, count: int, length: int, is_centred: bool) -> None:
        self._count, self.length, self._is_centred = count, length, is_centred
        self.layers: list[list[Tensor]] = []  # of [slots, key heads, positions, size]

    def layer(self, number: int, key: Tensor, value: Tensor) -> list[Tensor]:
        if number == len(self.layers):  # zeros, since even a hidden NaN would spread
            parts = [(key, self.length), (value, self.length), *[(key, 1)] * self._is_centred]
            self.layers.append([like.new_zeros(self._count, like.shape[1], n, like.shape[3]) for like, n in parts])
        return self.layers[number]


class _Prompts(Packed):
    """The layout of a pass that reads prompts into their slots."""

    def __init__(self, cache: _Cache, prompts: dict[int, list[int]]) -> None:
        super().__init__(list(prompts.values()))
        self._cache, self._calls = cache, 0
        self._slots = indices([[slot] * len(ids) for slot, ids in prompts.items()])
        self._sources, self._firsts = indices(self.places), indices([[own[0]] * len(own) for own in self.places])
        self._targets = self.positions[0, self._sources]

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values, *firsts = self._cache.layer(self._calls, key, value)
        self._calls += 1
        own_keys, own_values = (each[0].transpose(0, 1)[self._sources] for each in (key, value))
        for first in firsts:
            first[self._slots, :, 0] = shift = key[0].transpose(0, 1)[self._firsts]
            own_keys -= shift
        keys[self._slots, :, self._targets], values[self._slots, :, self._targets] = own_keys, own_values
        return super().attend(kernel, query, key, value)


class _NextTokens:
    """The layout of a step: one token in each of the first slots, which see no further than `length`."""

    def __init__(self, cache: _Cache, positions: Tensor, length: int) -> None:
        self._cache, self._positions, self._length = cache, positions[:, :, None, None], length
        self._calls, self._masks = 0, dict[int | None, Tensor]()

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        layer = self._cache.layer(self._calls, key, value)
        keys, values, *firsts = (each[: len(key), :, : self._length] for each in layer)
        self._calls += 1
        for first in firsts:
            key = key - first.copy_(key.where(self._positions == 0, first))
        keys.scatter_(2, self._positions.expand_as(key), key)
        values.scatter_(2, self._positions.expand_as(value), value)
        if kernel.window not in self._masks:
            self._masks[kernel.window] = kernel.mask(self._positions, self._length, query.dtype)
        return kernel(query, keys, values, self._masks[kernel.window]).transpose(1, 2)


def _for_few_rows(layer: nn.Linear, states: Tensor) -> Tensor:
    """MKL is up to twice as fast on few rows if the weight comes first, and oneDNN is faster on an output layer."""
    if layer.out_features > 16 * layer.in_features:
        return torch.ops.mkldnn._linear_pointwise(states, layer.weight, layer.bias, "none", [], "")
    rows = states.reshape(-1, layer.in_features)
    if len(rows) > _FEW_ROWS:
        return nn.Linear.forward(layer, states)
    product = torch.mm(layer.weight, rows.t()).t().contiguous()
    return (product if layer.bias is None else product.add_(layer.bias)).view(*states.shape[:-1], -1)


def _rounded(number: int, grain: int) -> int:
    return -(-number // grain) * grain
