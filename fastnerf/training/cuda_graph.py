"""Replaying a training step as a CUDA graph."""

import gc
from collections import deque
from collections.abc import Callable

import torch

WARM_UP = 3  # real steps, run eagerly, that compile every kernel and fill every cache before capture
AHEAD = 8  # replays that may be queued: the GPU never idles, and the host's clock stays near its own


class Graphed:
    """Calls `step` once per call. `step` must take its inputs from tensors and leave its results in them."""

    def __init__(self, step: Callable[[], None]) -> None:
        self.step, self.calls, self.stream = step, 0, torch.cuda.Stream()
        self.graph: torch.cuda.CUDAGraph | None = None
        self.queued: deque[torch.cuda.Event] = deque()

    def __call__(self) -> None:
        self.calls += 1
        if self.calls <= WARM_UP:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.step()
            torch.cuda.current_stream().wait_stream(self.stream)
            return
        if self.graph is None:
            gc.collect()  # an old graph that is collected during a capture would break it
            self.graph = torch.cuda.CUDAGraph()
            # thread_local: the viewer's and NCCL's threads may call CUDA meanwhile.
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.step()
        self.graph.replay()
        self.queued.append(torch.cuda.current_stream().record_event())
        if len(self.queued) > AHEAD:
            self.queued.popleft().synchronize()
