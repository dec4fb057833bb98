"""A step recorded as a CUDA graph, which launches all of its kernels at once. It is trusted only once it is checked."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from overopt.base.console import note
from overopt.base.errors import first_line, is_out_of_memory

Step = Callable[[], None]


def recorded(step: Step, state: Sequence[Tensor], model: Any) -> Step:
    """`step`, as a graph if that does to `state` what `step` does. Whatever else it writes, it must write anew."""
    if getattr(model, "overopt_has_no_graph", False):
        return step
    before = [tensor.clone() for tensor in state]

    def outcome(of: Step) -> list[Tensor]:
        try:
            of()
            return [tensor.clone() for tensor in state]
        finally:
            for tensor, saved in zip(state, before, strict=True):
                tensor.copy_(saved)

    wanted, graph = outcome(step), list[Step]()
    try:
        outcome(lambda: graph.append(capture(step)))
        if all(map(_agree, outcome(graph[0]), wanted)):
            return graph[0]
        problem = "it gives other results"
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        problem = first_line(error)
    note(f"warning: sampling does without a CUDA graph, which is slower but gives the same answers. Reason: {problem}")
    model.overopt_has_no_graph = True
    return step


def capture(step: Step) -> Step:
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
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):  # NCCL has threads of its own
        step()
    return graph.replay


@cache
def _stream() -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream()


def _agree(found: Tensor, wanted: Tensor) -> bool:
    return torch.allclose(found, wanted, 0, 1e-4, equal_nan=True) if found.is_floating_point() else found.equal(wanted)
