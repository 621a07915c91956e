"""Reading a scene and decoding its training pixels, at Lego's size and at ten times its views."""

import json
import time

import psutil
import pytest

from fastnerf.config import SceneConfig
from fastnerf.scenes import builtin, load_scene


def measure(benchmark, folder):
    """Each round waits first: on a virtual machine, memory freed a moment ago is cheaper than any other."""
    process = psutil.Process()

    def load():
        before = process.memory_info().rss
        colours = load_scene(folder, SceneConfig(train_all=True)).splits["train"].pixels()[0]
        benchmark.extra_info["resident_mb"] = round((process.memory_info().rss - before) / 1e6)
        return len(colours)

    return benchmark.pedantic(load, setup=lambda: time.sleep(5), rounds=3)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return builtin.write_blender(tmp_path_factory.mktemp("loading"), size=800, views=4)


@pytest.mark.benchmark(group="loading")
@pytest.mark.parametrize("views", [100, 1000])
def test_generated(benchmark, source, tmp_path, views):
    """The frames share four files, and each frame decodes its own."""
    if psutil.virtual_memory().available < 2 * views * 800 * 800 * 4:
        pytest.skip("too little free memory")
    document = json.loads((source / "transforms_train.json").read_bytes())
    frames = [frame | {"file_path": str(source / frame["file_path"])} for frame in document["frames"]]
    (tmp_path / "transforms_train.json").write_text(json.dumps(document | {"frames": frames * (views // 4)}))
    assert measure(benchmark, tmp_path) == views * 800 * 800


@pytest.mark.benchmark(group="loading")
def test_lego(benchmark, data):
    if data is None:
        pytest.skip("FASTNERF_DATA is unset")
    assert measure(benchmark, data / "nerf_synthetic/lego") == 100 * 800 * 800
