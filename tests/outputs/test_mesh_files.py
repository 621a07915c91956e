import json

import numpy as np
import pytest

from fastnerf.core.errors import UserError
from fastnerf.outputs import mesh_files

trimesh = pytest.importorskip("trimesh")


def write(surface, path, up=(0, 1, 0), upright=False):
    with mesh_files.writer(path) as save:
        save(surface, np.array(up), upright)


def ball(centre=(0, 0, 0)):
    surface = trimesh.creation.icosphere(2).apply_translation(centre)
    surface.visual.vertex_colors = np.arange(3 * len(surface.vertices), dtype=np.uint8).reshape(-1, 3)
    return surface


def gltf(path):
    content = path.read_bytes()
    return json.loads(content[20 : 20 + int.from_bytes(content[12:16], "little")])


@pytest.mark.parametrize("suffix", [".ply", ".obj", ".glb"])
def test_a_surveyed_scene_keeps_its_shape(suffix, tmp_path):
    surface = ball((5e5, 4.5e6, 100))
    write(surface, tmp_path / f"a{suffix}")
    loaded = trimesh.load(tmp_path / f"a{suffix}", force="mesh", process=False)
    assert np.abs(loaded.triangles - surface.triangles).max() < 1e-5


@pytest.mark.parametrize("up", [(0, 0, 1), (0, -1, 0), (0.6, 0, -0.8)])
def test_a_glb_is_upright_and_unlit_with_every_dark_shade(up, tmp_path):
    surface = ball((3, 4, 5))
    write(surface, tmp_path / "a.glb", up)
    loaded = trimesh.load(tmp_path / "a.glb", force="mesh", process=False)
    assert loaded.vertices[:, 1] == pytest.approx(surface.vertices @ up, abs=1e-5)
    assert loaded.volume == pytest.approx(surface.volume)
    tree = gltf(tmp_path / "a.glb")
    assert mesh_files.UNLIT in tree["materials"][0]["extensions"]
    colours = tree["accessors"][tree["meshes"][0]["primitives"][0]["attributes"]["COLOR_0"]]
    assert colours["componentType"] == 5126 and colours["min"][0] == 0  # floats


@pytest.mark.parametrize("suffix", mesh_files.UP)
def test_upright_centres_it_and_stands_it_up(suffix, tmp_path):
    cone = trimesh.creation.cone(1, 4, transform=trimesh.geometry.align_vectors([0, 0, 1], [-1, 0, 0]))
    cone.apply_translation((5e5, 4.5e6, 100))
    with pytest.raises(UserError, match="--upright"):
        write(cone, tmp_path / "far.stl")
    write(cone, tmp_path / f"a{suffix}", (-1, 0, 0), upright=True)
    loaded = trimesh.load(tmp_path / f"a{suffix}", force="mesh")
    heights = loaded.vertices @ mesh_files.UP[suffix]
    assert heights.max() == pytest.approx(2) and (heights > 0).sum() == 1
    assert np.abs(loaded.bounds.mean(axis=0)).max() < 1e-5 and not (tmp_path / "far.stl").exists()
