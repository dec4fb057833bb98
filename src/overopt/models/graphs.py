"""A step recorded as a CUDA graph, which launches all of its kernels at once. It is trusted only once it is checked."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from overopt.base.console import note
from overopt.base.errors import first_line, is_out_of_memory

Step = Callable[[], None]


class Graphs:
    """Steps that change `state`. Whatever else one writes, it must write anew when it is repeated."""

    def __init__(self, model: Any, state: Sequence[Tensor]) -> None:
        self._model, self._state = model, state
        self._steps: dict[Hashable, Step] = {}
        # No temporary outlives a step, so all graphs share their memory. A long answer has dozens of shapes.
        self._pool = torch.cuda.graph_pool_handle() if state[0].is_cuda else None

    def of(self, step: Step, shape: Hashable) -> Step:
        """`step`, as a graph if that does what `step` does."""
        if getattr(self._model, "overopt_has_no_graph", False):
            return step
        if shape not in self._steps:
            self._steps[shape] = self._recorded(step)
        return self._steps[shape]

    def clear(self) -> None:
        self._steps.clear()

    def _recorded(self, step: Step) -> Step:
        wanted, graph = self._outcome(step), list[Step]()
        try:
            self._outcome(lambda: graph.append(capture(step, self._pool)))
            if all(map(_agree, self._outcome(graph[0]), wanted)):
                return graph[0]
            problem = "it gives other results"
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            problem = first_line(error)
        note(f"warning: sampling does without a CUDA graph, which is slower but gives the same answers: {problem}")
        self._model.overopt_has_no_graph = True
        return step

    def _outcome(self, step: Step) -> list[Tensor]:
        """The state after it. The state itself is put back."""
        before = [tensor.clone() for tensor in self._state]
        try:
            step()
            return [tensor.clone() for tensor in self._state]
        finally:
            for tensor, saved in zip(self._state, before, strict=True):
                tensor.copy_(saved)


def capture(step: Step, pool: Any) -> Step:
    """It runs the step once. One that waits for the device, as many mixtures of experts do, fails already then."""
    stream, graph, mode = _stream(), torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            step()
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):  # NCCL has threads of its own
        step()
    return graph.replay


@cache
def _stream() -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream()


def _agree(found: Tensor, wanted: Tensor) -> bool:
    return torch.allclose(found, wanted, 0, 1e-4, equal_nan=True) if found.is_floating_point() else found.equal(wanted)
