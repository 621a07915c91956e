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
from fastnerf.viewer import serve
from tests.outputs.browser import open_page
from tests.scenes.corner import photograph, walk
from tests.scenes.writers import save

pytestmark = pytest.mark.commands
SCENES = {"small": (50, 16), "large": (100, 40)}  # image size and training views
STEPS = 500
BALL, BLOCK = (-1.02, -0.65, -0.45, -0.02, 0.35, 0.55), (0.02, -0.65, -0.45, 1.02, 0.35, 0.55)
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


@pytest.fixture(scope="module")
def paper(scene, tmp_path_factory):
    """A run of the paper's recipe, holding its checkpoint."""
    run = fastnerf.fit(scene, tmp_path_factory.mktemp("paper"), recipe="paper", steps=1)
    fastnerf.export_checkpoint(run, run.folder / "model.tar")
    return run


@pytest.fixture(params=["command", "python"])
def timed(request, benchmark):
    """`timed(arguments, call)` times the command or the Python call."""

    def either(arguments, call):
        if request.param == "command":
            return time_command(benchmark, arguments)
        benchmark.group = "python"
        with peak_memory() as peak:
            benchmark.pedantic(call, rounds=1)
        benchmark.extra_info.update(seconds=benchmark.stats.stats.median, peak_bytes=peak.bytes)

    return either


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
        "ablate": (
            ["ablate", scene, "--out", out, "--method", method, "--steps", 20, "--seed", 0, 1],
            lambda: fastnerf.ablate(scene, out, {"seed": [0, 1]}, method=method, steps=20),
        ),
        "swap": (
            ["edit", "swap", folder, "--out", out, "--first", *BALL, "--second", *BLOCK],
            lambda: fastnerf.swap(run, BALL, BLOCK, out),
        ),
        "compose": (
            ["edit", "compose", folder, folder, "--out", out],
            lambda: fastnerf.compose([run, run], out),
        ),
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


@pytest.mark.parametrize("action", ["fit", "inspect", "eval", "render", "mesh", "ablate", "swap", "compose"])
def test_action(timed, run, tmp_path, action):
    if action in ("swap", "compose") and run.config.method == "nerf":
        pytest.skip("only DIVeR can be edited")
    timed(*cases(run, tmp_path / "out")[action])


def test_export(timed, paper, tmp_path):
    out = tmp_path / "out.tar"
    timed(["export", paper.folder, "--out", out], lambda: fastnerf.export_checkpoint(paper, out))


def test_import(timed, paper, tmp_path):
    checkpoint, out = paper.folder / "model.tar", tmp_path / "out"
    timed(
        ["import", checkpoint, "--scene", paper.scene, "--out", out, "--unchecked"],
        lambda: fastnerf.import_checkpoint(checkpoint, paper.scene, out, unchecked=True),
    )


@pytest.mark.parametrize("count", [6, 60])
def test_poses(timed, tmp_path, count):
    photos, out = tmp_path / "photos", tmp_path / "out"
    for index, pose in enumerate(walk(count)):
        save(photos / f"{index:02}.jpg", photograph(pose), quality=95)
    timed(["poses", photos, "--out", out], lambda: fastnerf.estimate_poses(photos, out))


def test_viewer(benchmark, run):
    """From a turn of the wheel until the page shows the caption that follows the first new picture."""
    benchmark.group = "viewer"
    with open_page(800, 800) as page, serve(run, port=0, training=False) as url:
        page.goto(url)
        caption = page.locator("input[value$=' ms']").element_handle()
        page.mouse.move(200, 400)

        def settle():
            before = None
            while (now := caption.input_value()) != before:
                before = now
                page.wait_for_timeout(5000)
            return (now,), {}

        def move(before):
            page.mouse.wheel(0, 50)
            page.wait_for_function("([input, old]) => input.value != old", arg=[caption, before], polling=10)

        benchmark.pedantic(move, setup=settle, rounds=3)


def test_help(benchmark):
    time_command(benchmark, ["--help"])
