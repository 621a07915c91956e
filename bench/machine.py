"""The hardware and versions behind a figure, and memory in use."""

import gc
import os
import platform
import threading
from contextlib import contextmanager
from importlib import metadata
from types import SimpleNamespace

import psutil
import torch


def describe():
    versions = {d.name.lower(): d.version for d in metadata.distributions()}
    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cpu": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
    } | {name: versions.get(name) for name in ("torch", "triton", "numpy")}


def synchronize():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


@contextmanager
def peak_memory():
    """On a GPU, the most that tensors held. On a CPU, the process's largest resident size, polled."""
    gc.collect()
    peak = SimpleNamespace(bytes=0)
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated()
        return
    done, process = threading.Event(), psutil.Process()

    def poll():
        while not done.wait(0.02):
            peak.bytes = max(peak.bytes, process.memory_info().rss)

    threading.Thread(target=poll, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()
        peak.bytes = max(peak.bytes, process.memory_info().rss)
