"""Measure everything in under ten minutes on a GPU: `python -m bench OUT.json`.

Each part is its own process with its own time limit, and the file is rewritten after each, so a failure or a
hang loses only that part.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

from bench.machine import describe
from fastnerf.core.files import atomic

ROOT = Path(__file__).parents[1]
# The tests that launch kernels; compiling for other GPUs and the CPU's own tests are left to CI.
KERNEL_TESTS = ["tests/models", "tests/test_renderer.py", "-k", "not compile", "-n", "8"]
KERNEL_TESTS += [f"tests/training/test_{name}.py" for name in ("step", "optim", "counts")]


def parts(tiny):
    """Name: seconds allowed, and pytest's arguments. The limits add up to 590 s."""

    def quality(name, seconds):
        return [
            f"bench/test_quality.py::test_time_to_quality[{name}]",
            "-m",
            "quality",
            f"--seconds={2 if tiny else seconds}",
        ]

    return {
        "nerf_30s": (125, quality("nerf", 30)),  # each method's first part also checks its kernels
        "nerf_5s": (25, quality("nerf", 5)),
        "kernels": (65, ["bench/test_nerf.py", "-k", "not best_pytorch and not fp32"]),
        "diver64_30s": (115, quality("diver64", 30)),
        "diver_kernels": (60, ["bench/test_diver.py", "-k", "not best_pytorch"]),
        "tests": (80, ["tests/models/nerf/test_sampling.py"] if tiny else KERNEL_TESTS),
        "rivals": (65, ["bench/test_nerf.py", "-k", "best_pytorch or fp32"]),
        "nerfacc_recipe_30s": (55, quality("nerfacc_recipe", 30)),
    }


def run_part(arguments, limit):
    with tempfile.TemporaryDirectory() as folder:
        figures, log = Path(folder, "figures.jsonl"), Path(folder, "log")
        figures.touch()
        start = time.perf_counter()
        with log.open("w") as output:
            command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--color=no", *arguments]
            environment = os.environ | {"FASTNERF_FIGURES": str(figures)}
            try:
                code = subprocess.run(
                    command, cwd=ROOT, env=environment, stdout=output, stderr=output, timeout=limit
                ).returncode
                outcome = "failed" if code else "passed"
            except subprocess.TimeoutExpired:
                outcome = "timed out"
        lines = log.read_text().splitlines()
        return {
            "command": " ".join(["pytest", *arguments]),
            "outcome": outcome,
            "seconds": round(time.perf_counter() - start, 1),
            "figures": [json.loads(line) for line in figures.read_text().splitlines()],
            "log": lines[-1:] if outcome == "passed" else lines[-200:],
        }


def main(out: tyro.conf.Positional[Path], tiny: bool = False, only: tuple[str, ...] = (), pytest: str = ""):
    """Run the GPU tests, the kernel benchmarks and short fits, and write every figure to one file.

    Args:
        out: The JSON file to write.
        tiny: Shrink every input, to rehearse on a CPU.
        only: Run just these parts, with no time limits.
        pytest: Run pytest with these arguments instead, such as "bench -m quality".
    """
    chosen = {"custom": (None, pytest.split())} if pytest else parts(tiny)
    chosen = {name: (None, chosen[name][1]) for name in only} or chosen
    record = {"machine": describe(), "tiny": tiny, "parts": {}}
    for name, (limit, arguments) in chosen.items():
        shrink = ["--tiny"] if tiny and name != "tests" else []
        record["parts"][name] = part = run_part(arguments + shrink, limit)
        print(f"{name}: {part['outcome']} in {part['seconds']} s", flush=True)
        with atomic(out) as partial:
            partial.write_text(json.dumps(record, indent=1) + "\n")
    sys.exit(any(part["outcome"] != "passed" for part in record["parts"].values()))


if __name__ == "__main__":
    tyro.cli(main)
