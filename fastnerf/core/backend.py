"""The one place that chooses a device, a precision, and between Triton and PyTorch."""

import ctypes
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import psutil
import torch

from fastnerf.core import requirements
from fastnerf.core.errors import UserError

log = logging.getLogger(__name__)
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


@dataclass(frozen=True)
class Backend:
    device: torch.device
    dtype: torch.dtype = torch.float32  # of the operands of matrix products
    fused: bool = False  # whether the Triton kernels run
    tiling: tuple[int, ...] = ()  # one of the model's `tilings`; () is always a safe default

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda"

    def op[Operation: Callable](self, definition: Operation) -> Operation:
        """The definition itself or, when fused, its twin."""
        if not self.fused:
            return definition
        from fastnerf_kernels.twins_triton import TWINS

        return cast(Operation, TWINS[definition])

    @property
    def generator(self) -> torch.Generator:
        """The device's default source of random numbers."""
        return torch.cuda.default_generators[self.device.index] if self.gpu else torch.default_generator

    def current(self) -> AbstractContextManager:
        """Triton launches on a thread's current GPU; within this block that is the backend's."""
        return torch.cuda.device(self.device) if self.gpu else nullcontext()

    def synchronize(self) -> None:
        """Wait for all work that is queued on the device."""
        if self.gpu:
            torch.cuda.synchronize(self.device)

    def kernels_loaded(self) -> int:
        """A count that grows whenever Triton compiles a kernel, or reads one from its cache."""
        return len(_loaded_kernels()) if self.fused else 0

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

    def facts(self) -> dict[str, Any]:
        """What a run records of it."""
        threads = torch.get_num_threads()
        return {
            "device": torch.cuda.get_device_name(self.device) if self.gpu else f"CPU ({threads} threads)",
            "precision": next(name for name, dtype in DTYPES.items() if dtype == self.dtype),
            "kernels": self.fused,
            "tiling": list(self.tiling),
        }

    def __str__(self) -> str:
        return "{device}, {precision}, ".format(**self.facts()) + (
            "Triton kernels" if self.fused else "PyTorch"
        )


def choose(device: str = "auto", precision: str = "auto") -> Backend:
    """The fastest backend that the flags allow. A GPU becomes the current device, where Triton launches."""
    if precision != "auto" and precision not in DTYPES:
        raise UserError(f"--precision must be auto, fp16, bf16 or fp32, not {precision!r}")
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device)):
        raise UserError(f"--device must be auto, cpu, cuda or cuda:N, not {device!r}")
    index = int(match[1] or os.environ.get("LOCAL_RANK", 0))
    if device == "cpu" or not _gpu_usable(device, index):
        if precision == "fp16" and os.environ.get("TRITON_INTERPRET") != "1":
            raise UserError("--precision fp16 is for GPUs. On a CPU use auto, bf16 or fp32.")
        dtype = DTYPES.get(
            precision, torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
        )
        _keep_freed_memory()
        return Backend(torch.device("cpu"), dtype, fused=precision == "fp16")
    torch.cuda.set_device(index)
    dtype = DTYPES.get(precision, torch.float16)
    obstacle = requirements.triton_obstacle() if dtype == torch.float16 else None
    if obstacle:
        log.warning("Using PyTorch instead of the Triton kernels: %s", obstacle)
    return Backend(torch.device("cuda", index), dtype, fused=dtype == torch.float16 and not obstacle)


def _gpu_usable(device: str, index: int) -> bool:
    """If not, `auto` says why wherever there is a card, and any other choice is refused."""
    with warnings.catch_warnings(action="ignore"):  # PyTorch's own run to many lines
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if index < count:
            obstacle = requirements.card_obstacle(index)
        else:
            obstacle = None if count else requirements.driver_obstacle()
    if obstacle and device != "auto":
        raise UserError(f"--device {device}: {obstacle}")
    if obstacle:
        log.warning("Using the CPU instead of the GPU: %s", obstacle)
    elif index >= count and (count or device != "auto"):
        raise UserError(f"--device {device}: PyTorch sees {count} GPUs. Try --device cpu.")
    return index < count and not obstacle


@cache
def _loaded_kernels() -> list[None]:
    loaded: list[None] = []
    import_module("triton").knobs.runtime.kernel_load_end_hook.add(lambda *_: loaded.append(None))
    return loaded


def _keep_freed_memory() -> None:
    """glibc hands large blocks back at once, and faulting them in again can take half of a CPU step."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
        mallopt(-4, 0)  # M_MMAP_MAX
