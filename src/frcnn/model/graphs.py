"""Replaying a function's kernels as CUDA graphs, which spares the host from launching them one by one."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from frcnn.model.ops.padded_nms import padded_nms
from frcnn.utils.console import log

Function = Callable[..., list[Tensor]]

_MAX_GRAPHS = 64
_MAX_MEMORY_FRACTION = 0.25  # of the card's, for all the graphs of one function
_CALLS_BEFORE_CAPTURE = 2  # a shape that comes only once or twice does not repay its capture
_CHECKED_REPLAYS = 2  # the second has other inputs than the capture had
_TOLERANCE = 1e-2


@dataclass
class _Graph:
    replay: Callable[[], None]
    inputs: list[Tensor]
    outputs: list[Tensor]
    checks_left: int = _CHECKED_REPLAYS


class Graphs:
    """A function of tensors in fixed shapes, with a graph for each set of shapes that comes often.

    A graph's outputs hold only until the next call. Its first replays are compared with the function itself,
    and if one differs or a capture fails, the function is simply called from then on.
    """

    def __init__(self, function: Function, generator: torch.Generator | None = None) -> None:
        """The function may draw random numbers from `generator`, which is on the card."""
        self._function = function
        self._generator = generator
        self._graphs: dict[Hashable, _Graph] = {}
        self._calls: Counter[Hashable] = Counter()
        self._has_room = True
        self._bytes = 0
        self._pool: Any = None

    def __call__(self, tensors: Sequence[Tensor], *constants: Hashable) -> list[Tensor]:
        """The outputs of `function(tensors, *constants)`."""
        key = constants, *((tensor.shape, tensor.dtype) for tensor in tensors)
        graph = self._graphs.get(key)
        if graph and not graph.checks_left:
            return _replayed(graph, tensors)
        self._calls[key] += 1
        if not graph and not (self._has_room and self._calls[key] > _CALLS_BEFORE_CAPTURE):
            return self._function(tensors, *constants)

        seed = self._generator.initial_seed() if self._generator else 0

        def reseed() -> None:
            if self._generator:
                self._generator.manual_seed(seed)

        try:
            graph = self._graphs[key] = graph or self._captured(tensors, constants)
            reseed()
            replayed = [output.clone() for output in _replayed(graph, tensors)]
        except RuntimeError as error:
            replayed = None
            self._give_up(f"could not be captured ({str(error).splitlines()[0]})")
        reseed()
        expected = self._function(
            tensors, *constants
        )  # last, so that its side effects are the ones that stay
        if graph and replayed is not None:
            graph.checks_left -= 1
            if not all(map(_agree, replayed, expected)):
                self._give_up("gave other results than the network itself")
        return expected

    def _captured(self, tensors: Sequence[Tensor], constants: Sequence[Hashable]) -> _Graph:
        inputs = [tensor.clone() for tensor in tensors]
        device = inputs[0].device
        graph = torch.cuda.CUDAGraph()
        if self._generator:
            graph.register_generator_state(self._generator)
        # One pool and one stream serve all the graphs, since only one of them runs at a time.
        self._pool = self._pool or (torch.cuda.graph_pool_handle(), torch.cuda.Stream(device))
        pool, stream = self._pool
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):  # where the libraries must have made their work spaces
            self._function(inputs, *constants)
        # Other threads go on uploading images meanwhile.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            before = torch.cuda.memory_reserved(device)
            outputs = self._function(inputs, *constants)
        self._bytes += torch.cuda.memory_reserved(device) - before + sum(tensor.nbytes for tensor in inputs)
        limit = _MAX_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory
        self._has_room = self._bytes < limit and len(self._graphs) + 1 < _MAX_GRAPHS
        return _Graph(graph.replay, inputs, outputs)

    def _give_up(self, reason: str) -> None:
        log.warning("a CUDA graph %s, so none is used; that is slower, but the results are the same", reason)
        self._graphs.clear()
        self._has_room = False


def _replayed(graph: _Graph, tensors: Sequence[Tensor]) -> list[Tensor]:
    for slot, tensor in zip(graph.inputs, tensors, strict=True):
        slot.copy_(tensor)
    graph.replay()
    return graph.outputs


def _agree(found: Tensor, expected: Tensor) -> bool:
    return torch.allclose(found.float(), expected.float(), _TOLERANCE, _TOLERANCE, equal_nan=True)


@cache
def runs_in_fixed_shapes(device: torch.device) -> bool:
    """Whether the kernel of NMS can be built for this device, and keeps the boxes that the CPU's does."""
    if device.type != "cuda":
        return False
    generator = torch.Generator().manual_seed(0)
    corners = torch.randint(200, (2, 2500, 2, 2), generator=generator)  # enough for several blocks
    boxes = corners.sort(dim=2).values.flatten(2).float()
    scores = torch.rand(2, 2500, generator=generator)
    groups = torch.randint(3, (2, 2500), generator=generator)
    try:
        with torch.cuda.device(device):
            kept = padded_nms(boxes.to(device), scores.to(device), groups.to(device), 0.5, 2000).cpu()
        fault = None if kept.equal(padded_nms(boxes, scores, groups, 0.5, 2000)) else "it keeps other boxes"
    except Exception as error:  # Triton may be absent, or lack a compiler, and has errors of many types
        fault = repr(error).splitlines()[0][:200]
    if fault:
        log.warning("Triton's NMS cannot be used (%s), so the GPU will wait more and be slower", fault)
    return not fault
