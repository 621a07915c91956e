"""Compile kernels for a GPU that need not be present, with the very arguments that their launchers pass.

`compiled(function, arch)` calls `function(arch)` in a process without the interpreter. There each launch on
CPU tensors compiles and runs nothing, so outputs stay unwritten.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
PRODUCTS = {"wgmma.mma_async": "HGMMA", "tcgen05.mma": "UTCMMA", "mma.sync": "HMMA"}


def compiled(function, arch):
    """For each distinct kernel: name, shared (bytes), registers, spills (stack bytes), mma, async_copies."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    root = Path(__file__).parents[1]
    paths = [root, root / "kernels", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    command = [sys.executable, "-m", __name__, function.__module__, function.__name__, str(arch)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return [SimpleNamespace(**kernel) for kernel in json.loads(result.stdout.splitlines()[-1])]


def describe(kernel):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
        hopper = "wgmma.mma_async" in kernel.asm["ptx"]
        sass = (
            subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, file.name], text=True)
            if hopper
            else ""
        )
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spills": int(re.search(r"STACK:(\d+)", usage)[1]),
        "mma": next((kind for name, kind in PRODUCTS.items() if name in ptx), None),
        # ptxas gave up on overlapping products, and waits after each.
        "serialised": hopper and sass.count("WARPGROUP.DEPBAR") >= sass.count("HGMMA"),
        "async_copies": "cp.async" in ptx,
        # A Hopper product whose left operand is a list of registers; ptxas 12.9 can corrupt those.
        "register_operands": bool(re.search(r"wgmma\.mma_async\S* \{[^}]*\}, \{", ptx)),
    }


def main(module, function, arch):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    from fastnerf_kernels import hardware

    hardware.properties = lambda device: (arch, 132)
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
    )
    kernels, run = {}, JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        assert kwargs["enable_fp_fusion"], self  # Triton 3.9 warns without it, and 3.10 turns it off
        kernel = run(self, *args, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    JITFunction.run = compile_only
    getattr(import_module(module), function)(arch)
    print(json.dumps([describe(kernel) for kernel in kernels.values()]))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
