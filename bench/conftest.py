"""The harness: pytest-benchmark, plus device synchronisation, warm-up timed apart, and peak memory."""

import json
import os
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from bench.fp16 import summed_in_fp32
from bench.machine import describe, peak_memory, synchronize
from fastnerf.core import backend as backends


def pytest_addoption(parser):
    parser.addoption("--seconds", type=float, help="training budget of each time-to-quality run")
    parser.addoption("--steps", type=int, help="the same in steps")
    parser.addoption("--batch-rays", type=int, help="of those runs")
    parser.addoption("--downscale", type=int, help="of those runs' images; by default 4 on a CPU")
    parser.addoption("--fp16", action="store_true", help="on a CPU, round as a GPU does")
    parser.addoption("--tiny", action="store_true", help="shrink every input, to rehearse")


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["fastnerf"] = describe()


@pytest.fixture(scope="session")
def backend(request):
    """The fastest that this machine has."""
    fastest = backends.choose()
    if fastest.gpu or not request.config.getoption("--fp16"):
        yield fastest
        return
    with summed_in_fp32():
        yield replace(fastest, dtype=torch.float16)


@pytest.fixture(scope="session")
def tiny(request):
    return request.config.getoption("--tiny")


@pytest.fixture(scope="session")
def data():
    """The folder of real scenes and weights, or None."""
    return Path(os.environ["FASTNERF_DATA"]) if "FASTNERF_DATA" in os.environ else None


@pytest.fixture
def measure(benchmark):
    """`measure(function, group)` gives the median seconds a call. Contenders in a group share a table."""

    def run(function, group, rounds=None, **extra):
        gpu = torch.cuda.is_available()
        calls = 10 if gpu else 1  # to a synchronisation

        def finished():
            for _ in range(calls):
                function()
            synchronize()

        with peak_memory() as peak:
            start = time.perf_counter()
            finished()  # compiles, and on a GPU captures graphs
            warm_up = time.perf_counter() - start
            benchmark.group = f"{group} ({calls} calls)" if gpu else group
            benchmark.pedantic(finished, rounds=rounds or (10 if gpu else 3))
        seconds = benchmark.stats.stats.median / calls if benchmark.stats else None
        benchmark.extra_info.update(seconds=seconds, warm_up_seconds=warm_up, peak_bytes=peak.bytes, **extra)
        return seconds

    return run


def pytest_terminal_summary(terminalreporter, config):
    for result in config._benchmarksession.benchmarks:
        figures = {k: round(v, 4) if isinstance(v, float) else v for k, v in result.extra_info.items()}
        figures.pop("curve", None)
        terminalreporter.write_line(f"{result.name}: {figures}")


@pytest.fixture(autouse=True)
def record(request, benchmark):
    """Append each figure to the file that `python -m bench` names, at once: a later hang must not lose it."""
    yield
    if benchmark.stats and (path := os.environ.get("FASTNERF_FIGURES")):
        stats = {"median": benchmark.stats.stats.median, "iqr": benchmark.stats.stats.iqr}
        with open(path, "a") as file:
            print(
                json.dumps(
                    {"name": request.node.name, "group": benchmark.group} | stats | benchmark.extra_info
                ),
                file=file,
            )
