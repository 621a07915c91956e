"""Runs of every format version keep opening, drawing the same pixels, and resuming.

`python -m tests.runs.test_stored` writes the archive for the current format. Never rewrite an older one.
"""

import json
import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

import fastnerf
from fastnerf.models.nerf.network import Network
from fastnerf.runs import format as runs
from tests.scenes.studio import Studio, dome
from tests.scenes.writers import look_at, save

STORED = Path(__file__).parent / "stored"
SHARED = {"downscale": 40, "train_views": 4, "batch_rays": 32, "device": "cpu", "precision": "fp32"}
KINDS = {
    "fast": {},
    "unbounded": {"space": "unbounded", "view_dirs": False},
    "paper": {"recipe": "paper", "coarse_samples": 8, "fine_samples": 8},
    "diver": {"method": "diver32", "grid": 8},
    "quantized": {"method": "diver32", "grid": 8, "quantize": True},
}
STEPS = 40


def pixels(run):
    cameras = run.cameras["test"].resized(torch.tensor(5))
    rgb, depth, opacity = run.render_view(cameras, 0)
    return torch.cat([rgb, depth[..., None], opacity[..., None]], dim=2)


@pytest.mark.parametrize("version", range(1, runs.FORMAT + 1))
def test_stored_runs_open(version, tmp_path):
    shutil.unpack_archive(STORED / f"format-{version}.zip", tmp_path)
    expected = json.loads((tmp_path / "pixels.json").read_bytes())
    assert expected.keys() > KINDS.keys()
    for name, values in expected.items():
        found = pixels(fastnerf.load(tmp_path / name, "cpu", "fp32"))
        assert found[..., 4].max() > 0.05
        torch.testing.assert_close(found, torch.tensor(values), atol=2e-3, rtol=2e-3, msg=name)
    for name, settings in KINDS.items():
        assert (
            fastnerf.fit(None, tmp_path / name, resume=True, steps=STEPS + 1, **SHARED, **settings).step
            == STEPS + 1
        )
        assert json.loads((tmp_path / name / runs.MANIFEST).read_bytes())["format"] == runs.FORMAT
        assert fastnerf.load(tmp_path / name, "cpu").history


def test_a_run_of_format_1_reads_its_scene_as_it_did(tmp_path):
    """Its stray camera is kept, and its masks/ folder stays unused."""
    stated = [look_at((90, 40, 70)) if index == 3 else pose for index, pose in enumerate(dome())]
    scene, out = Studio().write(tmp_path / "scene", dome(), stated), tmp_path / "run"
    for index in range(20):
        save(scene / f"masks/{index:02}.png", np.tri(54, 72, dtype=np.uint8))
    assert len(fastnerf.load_scene(scene).splits["train"]) == 16
    fastnerf.fit(scene, out, steps=1, batch_rays=8, check_cameras=False, mask_meaning="listed")
    content = json.loads((out / runs.MANIFEST).read_bytes())
    del content["config"]["check_cameras"], content["config"]["mask_meaning"]
    (out / runs.MANIFEST).write_text(json.dumps(content | {"format": 1}))
    train = runs.open_scene(fastnerf.fit(scene, out, steps=2, resume=True)).splits["train"]
    assert (len(train), train.masked) == (17, False)


def narrow(run):
    """Keep four units of each layer. The rest stay zero through training, so the archive is small."""
    for network in run.model.modules():
        if isinstance(network, Network):
            for name, (weight, bias) in network.layers().items():
                weight.data[:, 4:] = 0
                weight.data[4 if name not in ("0", "5", "view") else len(weight) :] = 0
                weight.data *= 6
                bias.data[:4] += 0.1
    return nullcontext()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kind, settings in KINDS.items():
            fastnerf.fit(None, folder / kind, steps=STEPS, watch=narrow, **SHARED, **settings)
        fastnerf.compose(
            [folder / "diver", fastnerf.Placed(folder / "quantized", move=(1, 0, 0))], folder / "composed"
        )
        found = {
            run.name: pixels(fastnerf.load(run, "cpu", "fp32")).tolist() for run in sorted(folder.iterdir())
        }
        (folder / "pixels.json").write_text(json.dumps(found))
        shutil.make_archive(str(STORED / f"format-{runs.FORMAT}"), "zip", folder)
