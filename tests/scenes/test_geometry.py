"""The choice of space."""

import numpy as np
import pytest
import torch

from fastnerf import scene_from_arrays
from fastnerf.config import SceneConfig
from fastnerf.core.space import INNER, Space
from fastnerf.scenes import builtin, load_scene
from tests.scenes.writers import FOCAL, Shoot, all_rays, assert_refused, edit, look_at, noise, ring, wall

CLEAR, WHITE, BLACK = (0, 0, 0, 0), (255, 255, 255), (0, 0, 0)
OUTWARD = [look_at(pose[:3, 3] * [0.1, 0.1, 0.1], 2 * pose[:3, 3] * [1, 1, 0]) for pose in ring()]
CORRIDOR = [look_at([0, 2.0 * i, 0], [0, 99, 0]) for i in range(9)]


def moved(poses, scale, shift):
    return [np.c_[pose[:, :3], np.r_[scale * pose[:3, 3] + shift, 1]] for pose in poses]


def model_rays(scene):
    """Where each ray starts and where it is at its near and far depths, in the model."""
    rays = scene.space.rays(*all_rays(scene.splits["train"].cameras).split(3, dim=1))
    depths = (0, 1) if scene.space.kind == "forward" else (0, scene.space.near, scene.space.far)
    return torch.stack([rays.origins + depth * rays.directions for depth in depths])


@pytest.mark.parametrize(("scale", "shift"), [(0.01, 0), (100, 0), (1, [4e5, -5e6, 30])])
def test_a_standard_blender_scene_keeps_its_coordinates_and_a_moved_one_follows(tmp_path, scale, shift):
    standard = load_scene(builtin.write_blender(tmp_path, 8, 6))
    assert standard.space == Space() == load_scene(None).space

    def move(document):
        for frame in document["frames"]:
            frame["transform_matrix"] = moved([np.array(frame["transform_matrix"])], scale, shift)[0].tolist()

    edit(tmp_path / "transforms_train.json", move)
    torch.testing.assert_close(model_rays(load_scene(tmp_path)), model_rays(standard), atol=1e-5, rtol=0)


@pytest.mark.parametrize("poses", [ring(), wall(), OUTWARD], ids=["ring", "wall", "outward"])
@pytest.mark.parametrize("scale", [0.01, 100])
def test_photographed_scenes_do_not_depend_on_units_or_origin(tmp_path, poses, scale):
    first = load_scene(Shoot(poses).ngp(tmp_path / "a"))
    second = load_scene(Shoot(moved(poses, scale, [1e3, 0, -70])).ngp(tmp_path / "b"))
    torch.testing.assert_close(model_rays(second), model_rays(first), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("layout", "poses", "backdrop", "kind", "background"),
    [
        ("blender", ring(), CLEAR, "bounded", 1),
        ("blender", ring(), BLACK, "bounded", 0),
        ("blender", ring(), None, "unbounded", 0),  # an object in a room
        ("blender", wall(), CLEAR, "bounded", 1),
        ("ngp", ring(), CLEAR, "bounded", 0),
        ("ngp", ring(), WHITE, "bounded", 1),
        ("ngp", wall(), None, "forward", 0),
        ("ngp", OUTWARD, WHITE, "unbounded", 0),
        ("ngp", CORRIDOR, None, "unbounded", 0),
        ("llff", wall(), None, "forward", 0),
        ("llff", CORRIDOR, None, "unbounded", 0),
        ("nsvf", ring(), WHITE, "bounded", 1),
        ("nsvf", ring(), BLACK, "bounded", 0),
        ("deepvoxels", ring(), (51, 51, 51), "bounded", 0.2),
    ],
)
def test_kind_and_background(tmp_path, layout, poses, backdrop, kind, background):
    scene = load_scene(getattr(Shoot(poses, backdrop), layout)(tmp_path))
    assert (scene.space.kind, scene.space.background) == (kind, (background,) * 3)
    assert f"Space: {kind}" in scene.describe()


def test_overrides(tmp_path):
    Shoot().ngp(tmp_path)
    assert load_scene(tmp_path, SceneConfig(space="bounded")).space.kind == "bounded"
    assert load_scene(tmp_path, SceneConfig(background="white")).space.background == (1, 1, 1)
    scene = load_scene(tmp_path, SceneConfig(box=(-1, -0.5, 0, 1, 0.5, 0.5), space="bounded"))
    assert scene.space.upper == (1.5, 0.75, 0.375)
    assert "box (-1, -0.5, 0) to (1, 0.5, 0.5)" in scene.describe()
    first, last = scene.space.span(scene.space.rays(*all_rays(scene.splits["train"].cameras).split(3, dim=1)))
    assert scene.space.near <= first[last > first].min() and last[last > first].max() <= scene.space.far
    assert_refused(tmp_path, "--box", "--space forward", box=(0, 0, 0, 1, 1, 1), space="forward")


@pytest.mark.parametrize(("backdrop", "kind"), [(None, "unbounded"), ((255, 255, 255), "bounded")])
def test_a_box_gets_the_detail_and_surroundings_are_still_modelled(tmp_path, backdrop, kind):
    box = (-1, -0.5, 0, 1, 0.5, 0.5)
    space = load_scene(Shoot(backdrop=backdrop).ngp(tmp_path), SceneConfig(box=box)).space
    assert space.kind == kind
    assert space.points(torch.tensor(box).view(2, 3)).tolist() == [[-1.5, -0.75, -0.375], [1.5, 0.75, 0.375]]


def test_forward_space_is_llffs_normalisation_and_holds_every_ray(tmp_path):
    scene = load_scene(Shoot(wall()).llff(tmp_path))
    space, poses = scene.space, np.array(wall())[:, :3]
    z = poses[..., 2].sum(0) / np.linalg.norm(poses[..., 2].sum(0))
    x = np.cross(poses[..., 1].sum(0), z) / np.linalg.norm(np.cross(poses[..., 1].sum(0), z))
    np.testing.assert_allclose(space.rotation, [x, np.cross(z, x), z], atol=1e-12)
    np.testing.assert_allclose(space.centre, poses[..., 3].mean(0))
    assert (space.scale, space.near, space.far, space.ndc) == (1 / 3, 4, 20, (2 * FOCAL / 32, 2 * FOCAL / 24))
    for split in scene.splits.values():
        first, last = space.span(space.rays(*all_rays(split.cameras).split(3, dim=1)))
        assert (first == 0).all() and (last == 1).all()


@pytest.mark.parametrize("degrees", [40, 67, 90, 180])
def test_a_held_out_camera_that_looks_aside_hardly_widens_a_forward_space(degrees):
    aside = look_at([1, 0, 0], [1 + np.sin(np.radians(degrees)), np.cos(np.radians(degrees)), 0])
    images, poses = [noise(i) for i in range(10)], [*wall(), aside]
    alone = scene_from_arrays(images[:9], poses[:9], FOCAL, test=[]).space
    space = scene_from_arrays(images, poses, FOCAL, test=[9]).space
    ratios = np.subtract(space.upper, space.lower) / np.subtract(alone.upper, alone.lower)
    assert space.kind == "forward" and (ratios >= 1).all() and (ratios < 1.21).all() and ratios[2] == 1


def test_unbounded_space_is_centred_upright_and_scaled(tmp_path):
    world = look_at([3, -2, 7], up=(1, 2, 0))  # an arbitrary frame, as structure from motion gives
    space = load_scene(Shoot([world @ pose for pose in ring()]).ngp(tmp_path)).space
    np.testing.assert_allclose(space.centre, [3, -2, 7], atol=1e-9)
    np.testing.assert_allclose(np.array(space.rotation) @ world[:3, 2], [0, 0, 1], atol=1e-3)
    assert np.linalg.det(space.rotation) == pytest.approx(1)
    positions = space.points(torch.tensor(np.array([(world @ pose)[:3, 3] for pose in ring()])))
    assert positions.norm(dim=1).median() == pytest.approx(2)
    assert space.upper == (2 * INNER,) * 3


def test_points_set_the_near_depth(tmp_path):
    scene = load_scene(Shoot().colmap(tmp_path))
    nearest = min(((pose[:3, 3] - scene.points) @ pose[:3, 2]).min() for pose in ring())
    assert 0.5 * nearest < scene.space.near < nearest


@pytest.mark.parametrize(
    "poses", [ring(1), [look_at([1, 1, 1], pose[:3, 3]) for pose in ring()]], ids=["one", "tripod"]
)
def test_cameras_without_a_baseline_give_finite_rays(tmp_path, poses):
    assert model_rays(load_scene(Shoot(poses).ngp(tmp_path))).isfinite().all()
