"""The one place that chooses a device, a precision, and between Triton and PyTorch."""

import ctypes
import logging
import os
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from fastnerf.core.errors import UserError

log = logging.getLogger(__name__)
Operation = TypeVar("Operation", bound=Callable)
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


@dataclass(frozen=True)
class Backend:
    device: torch.device
    dtype: torch.dtype = torch.float32  # of the operands of matrix products
    fused: bool = False  # whether the Triton kernels run

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda"

    def op(self, definition: Operation) -> Operation:
        """A function of a `NAME_torch` module or, when fused, its twin in `NAME_triton`."""
        if not self.fused:
            return definition
        module = import_module(definition.__module__.removesuffix("_torch") + "_triton")
        return getattr(module, definition.__name__)

    @property
    def generator(self) -> torch.Generator:
        """The device's default source of random numbers."""
        return torch.cuda.default_generators[self.device.index] if self.gpu else torch.default_generator

    def current(self) -> AbstractContextManager:
        """Triton launches on a thread's current GPU; within this block that is the backend's."""
        return torch.cuda.device(self.device) if self.gpu else nullcontext()

    def free_memory(self) -> int:
        """Bytes that can still be allocated on the device."""
        if self.gpu:
            cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
            return torch.cuda.mem_get_info(self.device)[0] + cached
        return self.host_memory()

    @staticmethod
    def host_memory() -> int:
        free = psutil.virtual_memory().available
        container = Path("/sys/fs/cgroup/memory.max")
        if container.exists() and (limit := container.read_text().strip()) != "max":
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
        return free

    def __str__(self) -> str:
        where = (
            torch.cuda.get_device_name(self.device)
            if self.gpu
            else f"CPU ({torch.get_num_threads()} threads)"
        )
        precision = next(name for name, dtype in DTYPES.items() if dtype == self.dtype)
        return f"{where}, {precision}, {'Triton kernels' if self.fused else 'PyTorch'}"


def choose(device: str = "auto", precision: str = "auto") -> Backend:
    """The fastest backend that the flags allow. A GPU becomes the current device, where Triton launches."""
    if precision != "auto" and precision not in DTYPES:
        raise UserError(f"--precision must be auto, fp16, bf16 or fp32, not {precision!r}")
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        if precision == "fp16" and os.environ.get("TRITON_INTERPRET") != "1":
            raise UserError("--precision fp16 is for GPUs. On a CPU use auto, bf16 or fp32.")
        dtype = DTYPES.get(
            precision, torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
        )
        _keep_freed_memory()
        return Backend(torch.device("cpu"), dtype, fused=precision == "fp16")
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", device)):
        raise UserError(f"--device must be auto, cpu, cuda or cuda:N, not {device!r}")
    index = int(match[1] or os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise UserError(
            f"--device {device}: PyTorch sees {torch.cuda.device_count()} GPUs. Try --device cpu."
        )
    torch.cuda.set_device(index)
    dtype = DTYPES.get(precision, torch.float16)
    obstacle = _triton_obstacle() if dtype == torch.float16 else None
    if obstacle:
        log.warning("Using PyTorch instead of the Triton kernels: %s", obstacle)
    return Backend(torch.device("cuda", index), dtype, fused=dtype == torch.float16 and not obstacle)


def _keep_freed_memory() -> None:
    """glibc hands large blocks back at once, and faulting them in again can take half of a CPU step."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
        mallopt(-4, 0)  # M_MMAP_MAX


def _triton_obstacle() -> str | None:
    major, minor = torch.cuda.get_device_capability()
    if major < 8 or torch.version.hip:
        return f"they need an NVIDIA GPU of compute capability 8.0 or later, and this is {major}.{minor}"
    try:
        import_module("triton").runtime.driver.active.get_current_target()  # builds Triton's C launcher
    except Exception as error:  # a missing package, compiler, header or driver library
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return None
