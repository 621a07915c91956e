"""Each layout's conventions."""

import json
import math
import shutil
import sys

import numpy as np
import pytest
import torch

from fastnerf.config import SceneConfig
from fastnerf.scenes import load_scene, needs_poses
from fastnerf.scenes.transforms import read_cameras
from tests.scenes.writers import (
    FOCAL,
    Shoot,
    all_rays,
    assert_is,
    assert_names,
    assert_refused,
    edit,
    ring,
    wall,
    whole,
)

LAYOUTS = ("blender", "ngp", "nerfstudio", "llff", "colmap", "nsvf", "deepvoxels")


def counts(scene):
    return {name: len(split) for name, split in scene.splits.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_rays_and_leaves_a_read_only_folder_alone(tmp_path, layout):
    root = getattr(Shoot(), layout)(tmp_path / "scene")
    before = {path: path.stat().st_mtime_ns for path in (root, *root.rglob("*"))}
    for path in before:
        path.chmod(0o555)
    try:
        assert_is(root)
        scene = load_scene(root, SceneConfig(downscale=2))
        scene.splits["train"].pixels()
        assert {path: path.stat().st_mtime_ns for path in (root, *root.rglob("*"))} == before
    finally:
        for path in before:
            path.chmod(0o755)
    assert scene.layout == layout.replace("ngp", "instant-ngp")
    assert counts(scene) == {"train": 7, "test": 2}
    assert [name.removesuffix(".png")[-3:] for name in scene.splits["test"].names] == ["000", "008"]
    assert not needs_poses(root)


def test_held_out_views_follow_names_not_the_files_order(tmp_path):
    edit(
        Shoot().ngp(tmp_path) / "transforms.json",
        lambda document: document["frames"].insert(0, document["frames"].pop(3)),
    )
    assert load_scene(tmp_path).splits["test"].names == ["images/000.png", "images/008.png"]


def test_train_views_are_evenly_spaced_and_leave_the_space_alone(tmp_path):
    full, few = (load_scene(Shoot().ngp(tmp_path), SceneConfig(train_views=n)) for n in (None, 2))
    assert few.splits["train"].names == ["images/001.png", "images/004.png"]
    assert few.space == full.space


def test_pixel_corners_move_rays_half_a_reduced_pixel(tmp_path):
    cameras = whole(Shoot().blender(tmp_path), pixel_corners=True, downscale=2).cameras
    direction = cameras.rays(torch.tensor([0]), torch.tensor([[8.5, 6.5]]))[1]
    np.testing.assert_allclose(direction[0], -ring()[0][:3, 2], atol=1e-12)


def test_nerfstudio_lists_give_the_splits(tmp_path):
    Shoot().nerfstudio(tmp_path, val_filenames=["images/001.png"], test_filenames=["./images/002.png"])
    scene = load_scene(tmp_path)
    assert counts(scene) == {"train": 7, "val": 1, "test": 1}
    assert scene.splits["test"].names == ["images/002.png"]
    assert_refused(Shoot().nerfstudio(tmp_path, train_filenames=["nope.png"]), "train_filenames", "nope.png")


def test_a_frames_intrinsics_win_with_a_warning(tmp_path, caplog):
    def change(document):
        document["frames"][1] |= {"fl_x": 50, "cx": 15}
        document["frames"][2] |= {"camera_angle_x": math.pi / 2}

    edit(Shoot().ngp(tmp_path) / "transforms.json", change)
    np.testing.assert_allclose(
        whole(tmp_path).cameras.intrinsics[:3], [[44, 44, 16, 12], [50, 50, 15, 12], [16, 16, 16, 12]]
    )
    assert_names(caplog.text, "fl_x", "per frame")


def test_field_of_view_in_degrees_comes_first(tmp_path):
    np.testing.assert_allclose(
        whole(Shoot().ngp(tmp_path, x_fov=90, fl_y=20)).cameras.intrinsics[0, :2], [16, 20]
    )


@pytest.mark.parametrize(
    ("keys", "lens"),
    [
        ({"k1": 0.1, "k3": 0.3, "p2": 0.01}, [0.1, 0, 0.3, 0, 0, 0, 0, 0, 0.01, 0]),
        (
            {"distortion_params": [0.1, 0.2, 0.3, 0.4, 0.01, 0.02]},
            [0.1, 0.2, 0.3, 0.4, 0, 0, 0, 0.01, 0.02, 0],
        ),
        ({"camera_model": "OPENCV_FISHEYE", "k4": 0.1}, [0, 0, 0, 0.1, 0, 0, 0, 0, 0, 1]),
        ({"is_fisheye": True}, [0] * 9 + [1]),
    ],
)
def test_json_lenses(tmp_path, keys, lens):
    assert whole(Shoot().ngp(tmp_path, **keys)).cameras.distortion[0].tolist() == lens


@pytest.mark.parametrize(
    "camera",
    [
        "PINHOLE 32 24 40 42 15 13",
        "SIMPLE_RADIAL 32 24 40 15 13 0.1",
        "RADIAL 32 24 40 15 13 0.1 -0.05",
        "OPENCV 32 24 40 42 15 13 0.1 -0.05 0.004 -0.002",
        "FULL_OPENCV 32 24 40 42 15 13 0.1 -0.05 0.004 -0.002 0.02 0.3 0.04 -0.01",
        "OPENCV_FISHEYE 32 24 20 21 15 13 0.1 -0.05 0.01 0.002",
    ],
    ids=lambda camera: camera.split()[0],
)
def test_colmap_lenses_agree_with_pycolmap(tmp_path, camera):
    cameras = whole(Shoot().colmap(tmp_path, camera=camera)).cameras
    truth = pytest.importorskip("pycolmap").Reconstruction(tmp_path / "sparse/0").cameras[7]
    xy = np.array([[0.5, 0.5], [31.5, 3.5], [12.5, 23.5]])
    local = cameras.rays(torch.tensor([0]), torch.from_numpy(xy))[1].numpy() @ ring()[0][:3, :3]
    np.testing.assert_allclose(local * [1, -1, -1], np.c_[truth.cam_from_img(xy), np.ones(3)], atol=1e-6)


@pytest.mark.parametrize(
    ("keys", "lower", "upper"),
    [
        ({"aabb_scale": 1, "scale": 0.25, "offset": [0.5, 0.5, 0.25]}, [-2, -2, -1], [2, 2, 3]),
        ({"aabb": [[-1, -2, 0], [1, 2, 1]], "scale": 9}, [-1, -2, 0], [1, 2, 1]),
    ],
)
def test_instant_ngp_box(tmp_path, keys, lower, upper):
    space = load_scene(Shoot().ngp(tmp_path, **keys)).space
    assert space.kind == "bounded"
    np.testing.assert_allclose(
        space.points(torch.tensor([lower, upper])), [space.lower, space.upper], atol=1e-6
    )


def test_nsvf_prefixes_box_and_render_only_poses(tmp_path):
    Shoot().nsvf(tmp_path)
    Shoot(ring(2, 5)).nsvf(tmp_path, "1_")
    assert counts(load_scene(tmp_path)) == {"train": 9, "test": 2}
    Shoot(ring(3, 5)).nsvf(tmp_path, "2_")
    (tmp_path / "rgb/2_001.png").unlink()
    scene = load_scene(tmp_path)
    assert counts(scene) == {"train": 9, "val": 2, "test": 3}
    assert [scene.splits["test"].has_image(i) for i in range(3)] == [True, False, True]
    np.testing.assert_allclose(np.divide(scene.space.upper, scene.space.scale), [1.1, 0.6, 1.1])


@pytest.mark.parametrize(
    "text", [f"{FOCAL} 0 16\n0 {FOCAL} 12\n0 0 1", f"{FOCAL} 16 12 0.\n0. 0. 0.\n0.\n1.\n800 800"]
)
def test_nsvf_intrinsics_are_told_by_content(tmp_path, text):
    (Shoot().nsvf(tmp_path) / "intrinsics.txt").write_text(text)
    assert_is(tmp_path)


def test_nsvf_pairs_by_order_only_when_the_counts_agree(tmp_path):
    for file in (Shoot().nsvf(tmp_path) / "pose").iterdir():
        file.rename(file.with_name("pose_" + file.name))
    assert_is(tmp_path)
    (tmp_path / "rgb/0_004.png").unlink()
    assert_refused(tmp_path, "8 images", "9 poses")


def test_deepvoxels_finds_its_other_splits(tmp_path):
    for folder, count in (("train", 9), ("validation", 2), ("test", 3)):
        Shoot(ring(count, 4 + count)).deepvoxels(tmp_path / folder / "vase")
    (tmp_path / "test/vase/intrinsics.txt").unlink()
    for root in (tmp_path, tmp_path / "train/vase"):
        assert counts(load_scene(root)) == {"train": 9, "val": 2, "test": 3}
    shutil.copytree(tmp_path / "train/vase", tmp_path / "train/cube")
    assert_refused(tmp_path, "train/cube", "train/vase")


@pytest.mark.parametrize(("poses", "layout"), [(wall(), "llff"), (ring(), "colmap")])
def test_llff_beside_colmap_is_read_only_if_forward_facing(tmp_path, poses, layout):
    assert load_scene(Shoot(poses).colmap(Shoot(poses).llff(tmp_path))).layout == layout


def test_without_pycolmap(tmp_path, monkeypatch):
    model = Shoot().colmap(tmp_path) / "sparse/0"
    Shoot().colmap(tmp_path / "text")
    pytest.importorskip("pycolmap").Reconstruction(model).write_binary(model)
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    assert_is(tmp_path / "text")
    assert_refused(tmp_path, "pycolmap", "[colmap]")
    assert_refused(Shoot(ring()).llff(tmp_path), "[colmap]")  # what is installed never changes a scene
    assert load_scene(Shoot(wall()).llff(tmp_path)).layout == "llff"


def test_a_json_file_is_a_scene_too(tmp_path):
    assert_is((Shoot().ngp(tmp_path) / "transforms.json").rename(tmp_path / "mine.json"))


def test_read_cameras_needs_no_images(tmp_path):
    frames = [{"transform_matrix": pose.tolist()} for pose in ring()]
    (tmp_path / "path.json").write_text(json.dumps({"fl_x": FOCAL, "frames": frames}))
    expected = whole(Shoot().ngp(tmp_path / "scene")).cameras
    torch.testing.assert_close(all_rays(read_cameras(tmp_path / "path.json", (32, 24))), all_rays(expected))
