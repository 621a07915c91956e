"""The clock that spends a run's budget. Only training moves it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fastnerf.core import distributed
from fastnerf.core.backend import Backend

PAUSE = 1.0  # seconds without the processor, within one step, that mean Ctrl-Z or sleep


class Clock:
    """It runs on between steps, since a GPU is then still at work on those that are queued."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.start(0.0)

    def start(self, seconds: float) -> None:
        self.seconds, self.mark = seconds, self._now()

    def read(self) -> float:
        """The seconds so far, the same in every process. All must call it."""
        self._lap()
        return distributed.latest(self.seconds)

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """The block is free. Steps that are still queued are paid for first."""
        self.backend.synchronize()
        self._lap()
        try:
            yield
        finally:
            self.start(self.seconds)

    @contextmanager
    def holding(self, lock: "threading.RLock") -> Iterator[None]:
        """Hold the lock. The wait for another thread is free."""
        if not lock.acquire(blocking=False):
            with self.stopped():
                lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _lap(self) -> None:
        before, self.mark = self.mark, self._now()
        passed, worked, compiled = (new - old for new, old in zip(self.mark, before))
        if not compiled:
            self.seconds += worked if passed > worked + PAUSE else passed

    def _now(self) -> tuple[float, float, int]:
        # A CPU's step keeps this thread busy throughout. A GPU's backward pass has a thread of its own.
        worked = time.process_time() if self.backend.gpu else time.thread_time()
        return time.perf_counter(), worked, self.backend.kernels_loaded()
