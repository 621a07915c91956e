"""Real samples of the layouts."""

import pytest
import torch

from fastnerf.config import SceneConfig
from fastnerf.core.space import Space
from fastnerf.scenes import load_scene
from tests.scenes.writers import all_rays


@pytest.mark.parametrize(
    ("folder", "layout", "kind", "train", "test", "size"),
    [
        ("nerf_synthetic/lego", "blender", "bounded", 100, 25, [800, 800]),
        ("nerf_llff_data/fern", "llff", "forward", 17, 3, [1008, 756]),
        ("fox", "instant-ngp", "unbounded", 43, 7, [1080, 1920]),
        ("colmap_beer", "colmap", "unbounded", 62, 9, [720, 1280]),
        ("nsvf_lego", "nsvf", "bounded", 3, 1, [800, 800]),
        ("deepvoxels_layout", "deepvoxels", "bounded", 87, 13, [128, 128]),
    ],
)
def test_sample(data, folder, layout, kind, train, test, size):
    scene = load_scene(data / folder)
    assert (scene.layout, scene.space.kind) == (layout, kind)
    assert (len(scene.splits["train"]), len(scene.splits["test"])) == (train, test)
    assert scene.splits["test"].cameras.sizes[0].tolist() == size


def test_lego_keeps_its_coordinates_and_agrees_with_its_nsvf_copy(data):
    blender, nsvf = (
        load_scene(data / name, SceneConfig(downscale=16)) for name in ("nerf_synthetic/lego", "nsvf_lego")
    )
    assert blender.space == Space()
    expected = all_rays(blender.splits["train"].cameras.select(range(3)))
    torch.testing.assert_close(all_rays(nsvf.splits["train"].cameras), expected, atol=1e-5, rtol=0)


def test_a_colmap_model_agrees_with_the_llff_file_made_from_it(data, tmp_path):
    for name in ("images", "poses_bounds.npy"):
        (tmp_path / name).symlink_to(data.resolve() / "colmap_beer" / name)
    colmap, llff = load_scene(data / "colmap_beer"), load_scene(tmp_path)
    assert (llff.layout, llff.space.kind) == ("llff", "unbounded")
    torch.testing.assert_close(llff.splits["train"].cameras.poses, colmap.splits["train"].cameras.poses)
