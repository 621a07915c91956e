"""What keeps PyTorch or Triton from using a GPU. Each answer is one line with the remedy, or None."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import import_module
from pathlib import Path

import torch

INSTALL = "pip install --force-reinstall torch"
# PyPI's build is for CUDA 13, which needs driver 580 and has no code for cards before Turing.
OLDER_BUILD = f"{INSTALL} --index-url https://download.pytorch.org/whl/cu126"
UNNAMED_BUILD = "a build from https://pytorch.org/get-started/locally/"


def driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the NVIDIA driver supports, if there is a driver."""
    version = ctypes.c_int()
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    failed = library.cuDriverGetVersion(ctypes.byref(version))
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


def driver_obstacle() -> str | None:
    """Why PyTorch sees no GPU on a machine that has a driver for one."""
    if not (driver := driver_cuda()) or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if not torch.version.cuda:
        return f"this PyTorch was built without CUDA. Install {UNNAMED_BUILD}"
    if driver[0] < int(torch.version.cuda.partition(".")[0]):
        return (
            f"the NVIDIA driver supports CUDA {driver[0]}.{driver[1]}, and this PyTorch needs "
            f"{torch.version.cuda}. Update the driver"
            + (f", or run: {OLDER_BUILD}" if driver[0] >= 12 else ".")
        )
    return "the NVIDIA driver offers PyTorch no GPU. See whether nvidia-smi lists one."


def card_obstacle(index: int) -> str | None:
    """Machine code runs on later cards of its own generation, and PTX on any later card."""
    if not torch.version.cuda:
        return None
    major, minor = torch.cuda.get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    earlier = [(kind, int(a)) for kind, a, b in built if (int(a), int(b)) <= (major, minor)]
    if not built or any(kind == "compute" or generation == major for kind, generation in earlier):
        return None
    remedy = f"Install {UNNAMED_BUILD}" if earlier or major < 5 else f"Run: {OLDER_BUILD}"
    name = torch.cuda.get_device_name(index)
    return f"this PyTorch has no code for the {name} (compute capability {major}.{minor}). {remedy}"


def triton_obstacle() -> str | None:
    """For the current GPU. Triton builds its launchers from C, against Python's headers."""
    major, minor = torch.cuda.get_device_capability()
    if major < 8 or torch.version.hip:
        return f"they need an NVIDIA GPU of compute capability 8.0 or later, and this is {major}.{minor}"
    try:
        triton = import_module("triton")
    except ImportError as error:
        return f"they need Linux and Triton ({error}). Run: pip install triton"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "they need a C compiler. Install one (apt install gcc), or name one in CC."
    folders = [sysconfig.get_path("include", "posix_prefix"), sysconfig.get_path("include")]
    folders += [x for name in ("CPATH", "C_INCLUDE_PATH") for x in os.environ.get(name, "").split(os.pathsep)]
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        package = f"python{sysconfig.get_python_version()}-dev"
        return f"they need Python's headers. Install them (apt install {package})."
    try:
        triton.runtime.driver.active.get_current_target()
    except subprocess.CalledProcessError as error:
        return f"{error.cmd[0]} could not build Triton's launcher. Name a working C compiler in CC."
    except Exception as error:  # a missing compiler, driver library or cache folder
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return None
