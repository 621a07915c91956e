"""Cameras checked against their pictures, and the depths that those give."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from fastnerf import UserError, load_scene, scene_from_arrays
from fastnerf.config import SceneConfig
from fastnerf.core.cameras import Lens
from fastnerf.core.space import Space
from fastnerf.scenes import builtin
from fastnerf.scenes.capture import cameras_of
from fastnerf.scenes.layouts import read_capture
from fastnerf.scenes.thumbnails import Pinholes, distort
from tests.scenes.studio import GROUND, Studio, dome, facade, flight, street
from tests.scenes.writers import Shoot, assert_names, look_at, opencv, ring

TURNS = np.linspace(0, 2 * np.pi, 12, endpoint=False)
RIGS = {
    "dome": dome(),
    "facade": facade(),
    "flight": flight(),
    "street": street(),
    "sparse": ring(6),
    "outward": [look_at((np.cos(a), np.sin(a), 1.2), (4 * np.cos(a), 4 * np.sin(a), -1)) for a in TURNS],
    "level": [look_at((4 * np.cos(a), 4 * np.sin(a), 1 + i % 2 / 2)) for i, a in enumerate(TURNS)],
    # From above, from afar, from close by, and looking away.
    "varied": [
        *dome(),
        *(look_at(p) for p in [(0, 0.1, 4), (14, 5, 9), (1.2, 0, 0.5)]),
        look_at((3, 0, 1), (6, 1, -1)),
    ],
}
BALL = ((0, 0, 0, 1.5),)


@cache
def photographs(rig, **studio):
    return Studio(**studio).photographs(RIGS[rig])


def scene(rig, poses=None, intrinsics=Studio.focal, studio=None, **settings):
    return scene_from_arrays(photographs(rig, **studio or {}), poses or RIGS[rig], intrinsics, **settings)


def names(scene):
    return {name: split.names for name, split in scene.splits.items()}


@pytest.mark.parametrize(
    ("rig", "studio"),
    [
        *((rig, {}) for rig in RIGS),
        *(
            (rig, {"finish": finish})
            for rig in ("dome", "outward")
            for finish in ("bare", "chequered", "mirror")
        ),
        ("flight", {"finish": "bare"}),
        ("level", {"finish": "bare", "stones": BALL, "ground": False}),
        ("level", {"finish": "mirror", "stones": BALL, "ground": False}),
        ("level", {"finish": "mirror", "stones": BALL}),
    ],
    ids=str,
)
def test_a_good_scene_keeps_every_view(rig, studio):
    assert len(scene(rig, studio=studio, train_all=True).splits["train"]) == len(RIGS[rig])


def test_a_crop_is_not_taken_for_intrinsics_of_another_size():
    corner = [image[:36, :48] for image in photographs("facade")]
    assert len(scene_from_arrays(corner, RIGS["facade"], (80, 80, 36, 27), test=[]).splits["train"]) == 12


def test_the_built_in_scene_passes_when_it_is_stored(tmp_path):
    stored = load_scene(builtin.write_blender(tmp_path, 48, 16))
    assert (stored.space, len(stored.splits["train"])) == (Space(), 16)


@pytest.mark.parametrize("rig", ["dome", "facade", "flight", "street"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (opencv, "be camera-to-world, with axes right, down, forward"),
        (np.linalg.inv, "be world-to-camera, with axes right, up, backward"),
        (lambda pose: np.linalg.inv(opencv(pose)), "be world-to-camera, with axes right, down, forward"),
    ],
    ids=["opencv", "inverse", "both"],
)
def test_another_convention_is_refused_by_name(rig, change, words):
    with pytest.raises(UserError, match=words):
        scene(rig, [change(pose) for pose in RIGS[rig]])


def test_a_convention_is_named_as_the_layouts_own_files_have_it(tmp_path, monkeypatch):
    monkeypatch.setattr(Shoot, "image", lambda self, index: photographs("dome")[index])
    Shoot([np.linalg.inv(opencv(pose)) @ opencv(np.eye(4)) for pose in dome()]).colmap(
        tmp_path, camera="SIMPLE_PINHOLE 72 54 80 36 27"
    )
    with pytest.raises(UserError, match=r"be camera-to-world, with axes right, down.* to world-to-camera"):
        load_scene(tmp_path)
    assert len(load_scene(tmp_path, SceneConfig(check_cameras=False, train_all=True)).splits["train"]) == 20


@pytest.mark.parametrize(
    ("rig", "intrinsics", "size"),
    [
        ("dome", (160, 160, 72, 54), "144×108"),
        ("dome", (80 / 3, 80 / 3, 12, 9), "24×18"),
        ("facade", (120, 120, 54, 40.5), "108×81"),
        ("street", 320, "288×216"),
    ],
)
def test_intrinsics_of_another_size_are_refused_with_both_sizes(rig, intrinsics, size):
    with pytest.raises(UserError, match=f"about {size}, but the images are 72×54"):
        scene(rig, intrinsics=intrinsics)


@pytest.mark.parametrize(
    ("rig", "index", "move"),
    [
        ("dome", 3, lambda pose: look_at((200, 90, -40)) @ pose),
        ("dome", 8, lambda pose: np.eye(4)),
        (
            "dome",
            11,
            lambda pose: pose @ look_at((3, 0, 1), up=(0, 1, 0)) * [1, 1, 1, 0] + pose * [0, 0, 0, 1],
        ),
        ("facade", 5, lambda pose: pose + np.outer([0, -500, 0, 0], [0, 0, 0, 1])),
        ("street", 6, lambda pose: pose + np.outer([60, 0, 0, 0], [0, 0, 0, 1])),
    ],
)
def test_a_stray_camera_is_left_out_and_named(caplog, rig, index, move):
    control = scene(rig)
    found = scene(rig, [move(pose) if i == index else pose for i, pose in enumerate(RIGS[rig])])
    stray = f"{index:02}"
    assert names(found) == {key: [n for n in part if n != stray] for key, part in names(control).items()}
    assert_names(caplog.text, f"Leaving out {stray}:")
    others = [[x for i, x in enumerate(each) if i != index] for each in (photographs(rig), RIGS[rig])]
    space = scene_from_arrays(*others, Studio.focal).space
    assert found.space.kind == space.kind
    assert (found.space.near, found.space.scale) == pytest.approx((space.near, space.scale), rel=0.3)


@pytest.mark.parametrize("height", [2.0, 5.0])
def test_a_survey_from_the_air_holds_its_ground_and_what_stands_on_it(height):
    poses = flight(height, reach=height)
    space = scene_from_arrays(Studio().photographs(poses), poses, Studio.focal).space
    assert space.kind == "forward"
    assert 0.2 * height < 1 / space.scale < height - (0.7 - GROUND)


def test_the_box_holds_an_object_that_overflows_its_frames():
    stones, poses = tuple((0, y, 0, 0.5) for y in np.linspace(-2, 2, 7)), dome(30, radius=14)
    images = Studio(ground=False, stones=stones, focal=420).photographs(poses)
    guessed, space = (scene_from_arrays(images, poses, 420, check_cameras=x).space for x in (False, True))
    assert guessed.to_scene(guessed.upper)[1] < 2
    lower, upper = space.to_scene([space.lower, space.upper])
    assert -3.5 < lower[1] < -2.5 and 2.5 < upper[1] < 3.5 and upper[0] < 2


@pytest.mark.parametrize("lens", [Lens(-0.2, 0.05, d1=0.1, p1=0.01, p2=-0.02), Lens(0.03, fisheye=1)])
def test_thumbnails_undo_the_lens_that_rays_follow(tmp_path, lens):
    view = replace(read_capture(Shoot().ngp(tmp_path)).splits["train"][1], lens=lens)
    pixels, cameras = torch.rand(50, 2) * torch.tensor(view.size), Pinholes.of([view])
    origins, directions = cameras_of([view]).rays(torch.tensor([0]), pixels)
    places = distort(cameras.project((origins + 2 * directions).numpy())[0][0], view)
    torch.testing.assert_close((places + 1) / 2 * torch.tensor(view.size), pixels, atol=0.01, rtol=0)


@pytest.mark.parametrize("folder", ["nerf_synthetic/lego", "nerf_llff_data/fern", "fox", "colmap_beer"])
def test_real_scenes_keep_their_spaces_and_views(data, folder):
    checked, trusted = (load_scene(data / folder, SceneConfig(check_cameras=x)) for x in (True, False))
    assert (checked.space, names(checked)) == (trusted.space, names(trusted))
