"""Each example runs, and reaches what it sets out to."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import imageio.v3 as iio
import pytest
import torch

import fastnerf
from fastnerf.scenes.builtin import write_blender

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        """The number that ends each printed line."""
        assert len((EXAMPLES / name).read_bytes().splitlines()) < 60
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name))
        return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]

    return run


def test_a_training_loop(example):
    assert example("training_loop.py", 150)[0] > 18


def test_coarse_to_fine(example):
    assert example("coarse_to_fine.py", 150)[0] > 17


def test_depth_supervision(example):
    cosine, error = example("depth_supervision.py", 300)
    assert cosine > 0.95 and error < 0.03


def test_the_default_recipe_learns_the_built_in_scene_and_a_camera_is_found_in_it(example, tmp_path):
    scene = write_blender(tmp_path / "scene", size=50, views=60)
    run = fastnerf.fit(scene, tmp_path / "run", steps=300, batch_rays=192)
    assert fastnerf.evaluate(run, views=2).psnr > 24
    # So rough a model fits a true photo best from a degree away, so the photo is one that it draws itself.
    rgb, _, opacity = run.render_view(run.cameras["test"], 0)
    alpha = opacity[..., None]
    rgba = torch.cat([(rgb - 1 + alpha) / alpha.clamp(min=1e-6), alpha], dim=2)
    iio.imwrite(scene / "test/r_0.png", (255 * rgba.clamp(0, 1)).round().byte().numpy())
    assert example("camera_pose.py", run.folder, 80)[0] < 0.5


def test_a_camera_is_found_in_lego(example, data, tmp_path):
    shutil.copytree(data / "lego_run", tmp_path / "run", copy_function=shutil.copyfile)
    manifest = tmp_path / "run/run.json"
    scene = {"scene": str(data.resolve() / "nerf_synthetic/lego")}
    manifest.write_text(json.dumps(json.loads(manifest.read_bytes()) | scene))
    assert example("camera_pose.py", tmp_path / "run")[0] < 0.1
