"""Each command in a fresh process, and each Python function in this one, on a scene and one ten times larger.

`pytest bench -m commands`. The larger scene has 2.5 times the views at 4 times the pixels.
"""

import re
import subprocess
import sys

import pytest

import fastnerf
from bench.machine import peak_memory
from fastnerf.scenes.builtin import write_blender

pytestmark = pytest.mark.commands
SCENES = {"small": (50, 16), "large": (100, 40)}  # image size and training views
STEPS = 500
MEASURED = """
import atexit, fastnerf.cli
atexit.register(lambda: print(open("/proc/self/status").read()))
fastnerf.cli.main()
"""


@pytest.fixture(scope="module", params=SCENES)
def scene(request, tmp_path_factory):
    return write_blender(tmp_path_factory.mktemp("scene") / request.param, *SCENES[request.param])


@pytest.fixture(scope="module", params=["nerf", "diver64"])
def run(request, scene, tmp_path_factory):
    return fastnerf.fit(scene, tmp_path_factory.mktemp("run"), method=request.param, steps=STEPS)


def cases(run, out):
    """For each action, the command's arguments and the Python call."""
    scene, folder, method = run.scene, run.folder, run.config.method
    return {
        "fit": (
            ["fit", scene, "--out", out, "--method", method, "--steps", 20],
            lambda: fastnerf.fit(scene, out, method=method, steps=20),
        ),
        "inspect": (["inspect", scene], lambda: fastnerf.load_scene(scene).describe()),
        "eval": (["eval", folder], lambda: fastnerf.evaluate(fastnerf.load(folder))),
        "render": (
            ["render", folder, "--out", f"{out}.mp4", "--frames", 8],
            lambda: fastnerf.render(run, f"{out}.mp4", frames=8),
        ),
        "mesh": (["mesh", folder, "--out", f"{out}.ply"], lambda: fastnerf.mesh(run, f"{out}.ply")),
    }


def time_command(benchmark, arguments):
    def command():
        done = subprocess.run(
            [sys.executable, "-c", MEASURED, *map(str, arguments)], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        benchmark.extra_info["peak_bytes"] = 1024 * int(re.search(r"VmHWM:\s*(\d+)", done.stdout)[1])

    benchmark.group = "commands"
    benchmark.pedantic(command, rounds=1)
    benchmark.extra_info["seconds"] = benchmark.stats.stats.median


@pytest.mark.parametrize("interface", ["command", "python"])
@pytest.mark.parametrize("action", ["fit", "inspect", "eval", "render", "mesh"])
def test_action(benchmark, run, tmp_path, action, interface):
    arguments, call = cases(run, tmp_path / "out")[action]
    if interface == "command":
        return time_command(benchmark, arguments)
    benchmark.group = "python"
    with peak_memory() as peak:
        benchmark.pedantic(call, rounds=1)
    benchmark.extra_info.update(seconds=benchmark.stats.stats.median, peak_bytes=peak.bytes)


def test_help(benchmark):
    time_command(benchmark, ["--help"])
