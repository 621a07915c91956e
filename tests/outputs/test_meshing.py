import math

import numpy as np
import pytest
import torch

from fastnerf.core.errors import UserError
from fastnerf.outputs.meshing import mesh
from tests.outputs.ball import CENTRE, KINDS, RADIUS, ball, ball_run, colour

trimesh = pytest.importorskip("trimesh")
pytest.importorskip("skimage")


def radii(surface):
    return np.linalg.norm(surface.vertices - CENTRE.numpy(), axis=1)


@pytest.mark.parametrize(("kind", "suffix"), [*zip(KINDS, (".ply", ".obj", ".ply"))])
def test_an_off_centre_ball_comes_out_where_it_is(kind, suffix, tmp_path):
    mesh(ball_run(kind), tmp_path / f"a{suffix}", resolution=40)
    surface = trimesh.load(tmp_path / f"a{suffix}", force="mesh")
    assert np.abs(radii(surface) - RADIUS).max() < 0.3
    assert surface.area > (0.3 if kind == "forward" else 0.7) * 4 * math.pi * RADIUS**2
    assert ((surface.triangles_center - CENTRE.numpy()) * surface.face_normals).sum(axis=1).min() > 0
    expected = colour(torch.tensor(surface.vertices)).numpy()
    assert np.abs(surface.visual.vertex_colors[:, :3] / 255 - expected).mean() < 0.02


def test_fog_inside_and_floaters_that_no_camera_saw_are_left_out(tmp_path):
    floater = CENTRE + torch.tensor([10.0, 9.0, -1.0])  # in the model's box, but above every view

    def field(points):
        inside = (points - CENTRE).norm(dim=-1) < 0.75 * RADIUS
        fog = inside & ((2 * points).sin().prod(dim=-1) > 0)
        return ball(points) * ~fog + 60.0 * ((points - floater).norm(dim=-1) < 2)

    run = ball_run(field=field)
    run.cameras["train"] = run.cameras["train"].select([0, 2, 10])
    box = (*(CENTRE - 7).tolist(), *(CENTRE + 13).tolist())
    surface = mesh(run, tmp_path / "a.ply", resolution=56, box=box)
    assert np.abs(radii(surface) - RADIUS).max() < 0.5
    assert surface.is_watertight and surface.volume == pytest.approx(4 / 3 * math.pi * RADIUS**3, rel=0.1)


def test_a_veil_before_some_cameras_does_not_tint_the_surface(tmp_path):
    def field(points):
        _, y, z = (points - CENTRE).unbind(-1)
        return ball(points) + 8.0 * (((y - 12).abs() < 0.5) & (z.abs() < 4))

    box = (*(CENTRE - 7).tolist(), *(CENTRE + 7).tolist())
    surface = mesh(ball_run(field=field), tmp_path / "a.ply", resolution=40, box=box, level=100)
    error = np.abs(surface.visual.vertex_colors[:, :3] / 255 - colour(torch.tensor(surface.vertices)).numpy())
    assert np.quantile(error.max(axis=1)[surface.vertices[:, 0] > float(CENTRE[0])], 0.97) < 0.03


def test_the_level_moves_a_soft_surface(tmp_path):
    run = ball_run(field=lambda points: 40 * (RADIUS - (points - CENTRE).norm(dim=-1)).clamp(min=0))
    assert radii(mesh(run, tmp_path / "a.ply", 32, level=80)).mean() == pytest.approx(RADIUS - 2, abs=0.05)


@pytest.mark.parametrize(
    ("field", "options"),
    [
        (lambda points: 0 * points[..., 0], {}),
        (ball, {"level": 1000}),
        (ball, {"box": (0, 0, 0, 1, 1, 1)}),
    ],
)
def test_no_surface_is_a_message_and_no_file(field, options, tmp_path):
    with pytest.raises(UserError, match="surface"):
        mesh(ball_run(field=field, samples=32), tmp_path / "a.ply", resolution=16, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("a.stl", {}, r"\.ply"),
        ("taken/a.ply", {}, "Cannot write"),
        ("a.ply", {"resolution": 10**6}, "--resolution"),
        ("a.ply", {"level": -1}, "--level"),
        ("a.ply", {"box": (1, 1, 1, 0, 0, 0)}, "--box"),
    ],
)
def test_bad_requests_fail_before_any_work(out, options, message, tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(UserError, match=message):
        mesh(ball_run(field=lambda _: pytest.fail("sampled")), tmp_path / out, **options)
