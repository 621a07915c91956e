import math

import pytest
import torch
import torch.nn.functional as F

from fastnerf.core.errors import UserError
from fastnerf.outputs import camera_paths
from tests.outputs.ball import CENTRE, KINDS, ball_run


def assert_rigid(cameras):
    rotations = cameras.poses[..., :3]
    torch.testing.assert_close(rotations @ rotations.mT, torch.eye(3).double().expand_as(rotations))
    assert (rotations.det() > 0).all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_tour_is_an_upright_loop_that_keeps_the_object_in_view(kind):
    run = ball_run(kind, samples=32)
    tour = camera_paths.tour(run.space, run.cameras["train"], 16)
    assert_rigid(tour)
    assert (tour.poses[..., 1] @ torch.tensor(run.space.up).double() > 0.7).all()
    strides = (tour.poses[..., 3] - tour.poses[..., 3].roll(1, 0)).norm(dim=1)
    assert 0 < strides.max() < 1.5 * strides.min()
    for index in range(0, 16, 3):
        assert run.render_view(tour, index).opacity[15, 20] > 0.99


def test_an_orbit_stays_within_the_arc_that_was_photographed():
    run = ball_run(arc=2.0)
    _, y, z = (
        camera_paths.orbit(run.space, run.cameras["train"], 40).poses[..., 3] - torch.tensor(run.space.centre)
    ).T
    azimuth = z.atan2(y)
    assert 0 < azimuth.min() < 0.2 and 1.6 < azimuth.max() < 2.0 * 11 / 12


def test_a_spiral_needs_a_forward_scene():
    run = ball_run()
    with pytest.raises(UserError, match="orbit"):
        camera_paths.spiral(run.space, run.cameras["train"], 4)


def test_interpolation_meets_its_keys_and_turns_the_short_way():
    keys = ball_run().cameras["train"]
    path = camera_paths.through(keys, 45)
    assert_rigid(path)
    torch.testing.assert_close(path.poses[::4], keys.poses)
    torch.testing.assert_close(path.intrinsics[::4], keys.intrinsics)
    assert F.cosine_similarity(path.poses[1:, :, 2], path.poses[:-1, :, 2]).min() > math.cos(0.3)


def test_a_path_goes_round_a_subject_that_every_key_shows():
    run = ball_run(samples=32)
    keys = run.cameras["train"].select([0, 6])
    path = camera_paths.through(keys, 6, CENTRE)
    torch.testing.assert_close(path.poses[::5], keys.poses)
    assert all(0.1 < run.render_view(path, index).opacity.mean() < 0.4 for index in range(6))
    keys.poses[1, :, 3] = keys.poses[0, :, 3]  # turns its back on the spot
    assert (camera_paths.through(keys, 6, CENTRE).poses[..., 3] - keys.poses[0, :, 3]).abs().max() < 1e-9


def test_another_shape_of_image_is_not_stretched():
    wide = camera_paths.framed(ball_run().cameras["test"], torch.tensor([200, 60]))
    assert wide.intrinsics[0].tolist() == [120, 120, 100, 30]
