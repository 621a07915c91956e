import math
from dataclasses import replace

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
    seen = surface.vertices[:, 0] > float(CENTRE[0]) - RADIUS / 2  # no camera looks from below
    assert np.abs(radii(surface) - RADIUS)[seen].max() < 0.3
    assert surface.area > (0.2 if kind == "forward" else 0.7) * 4 * math.pi * RADIUS**2
    assert ((surface.triangles_center - CENTRE.numpy()) * surface.face_normals).sum(axis=1).min() > 0
    expected = colour(torch.tensor(surface.vertices)).numpy()
    assert np.abs(surface.visual.vertex_colors[:, :3] / 255 - expected)[seen].mean() < 0.02


def test_fog_inside_and_floaters_that_no_camera_saw_are_left_out(tmp_path):
    floater = CENTRE + torch.tensor([13.5, 0.0, 0.0])  # in the model's box, but above every view

    def field(points):
        inside = (points - CENTRE).norm(dim=-1) < 0.75 * RADIUS
        fog = inside & ((2 * points).sin().prod(dim=-1) > 0)
        return ball(points) * ~fog + 60.0 * ((points - floater).norm(dim=-1) < 2)

    run = ball_run(field=field)
    run.cameras["train"] = run.cameras["train"].select(range(0, 12, 2))
    box = (*(CENTRE - 7).tolist(), *(CENTRE + 16).tolist())
    surface = mesh(run, tmp_path / "a.ply", resolution=56, box=box)
    assert np.abs(radii(surface) - RADIUS).max() < 1.8
    assert surface.is_watertight and surface.volume == pytest.approx(4 / 3 * math.pi * RADIUS**3, rel=0.15)


def test_a_veil_before_some_cameras_does_not_tint_the_surface(tmp_path):
    def field(points):
        _, y, z = (points - CENTRE).unbind(-1)
        return ball(points) + 8.0 * (((y - 12).abs() < 0.5) & (z.abs() < 4))

    box = (*(CENTRE - 7).tolist(), *(CENTRE + 7).tolist())
    surface = mesh(ball_run(field=field), tmp_path / "a.ply", resolution=40, box=box, level=100)
    error = np.abs(surface.visual.vertex_colors[:, :3] / 255 - colour(torch.tensor(surface.vertices)).numpy())
    assert np.quantile(error.max(axis=1)[surface.vertices[:, 0] > float(CENTRE[0])], 0.97) < 0.03


def test_a_soft_surface_is_found_where_it_begins(tmp_path):
    """Light goes 0.5 into this ball on average."""
    surface = mesh(ball_run(field=lambda points: ball(points) / 10), tmp_path / "a.ply", resolution=32)
    assert abs(np.median(radii(surface)) - RADIUS) < 0.3


def test_a_walk_around_gives_its_subject_alone(tmp_path):
    def field(points):
        return ball(points) + ball((points - CENTRE - torch.tensor([0, 10.0, 0])) * 4 + CENTRE)

    run = ball_run("unbounded", field, samples=64)
    assert radii(mesh(run, tmp_path / "a.ply", resolution=32)).max() < RADIUS + 1
    crop = (*(CENTRE - torch.tensor([0, 7, 7])).tolist(), *(CENTRE + torch.tensor([7, 13, 7])).tolist())
    surface = mesh(run, tmp_path / "a.ply", resolution=48, crop=crop)
    assert surface.body_count == 2 and surface.is_watertight and surface.bounds[0, 0] > crop[0] - 0.4


@pytest.mark.parametrize("name", ["a.glb", "a b.obj"])
def test_a_texture_holds_the_colours_that_few_triangles_cannot(name, tmp_path):
    run = ball_run(samples=96)
    run.model.space = replace(run.space, up=(0.0, 1.0, 0.0))  # as a GLB's
    mesh(run, tmp_path / name, resolution=32, triangles=200, texture=True)
    surface = trimesh.load(tmp_path / name, force="mesh")
    assert 150 < len(surface.faces) <= 200 and np.median(np.abs(radii(surface) - RADIUS)) < 0.3
    found = surface.visual.material.to_color(surface.visual.uv[surface.faces].mean(axis=1))[:, :3] / 255
    assert np.abs(found - colour(torch.tensor(surface.triangles_center)).numpy()).mean() < 0.02


def test_a_point_cloud(tmp_path):
    mesh(ball_run(samples=96), tmp_path / "a.ply", resolution=32, points=500)
    cloud = trimesh.load(tmp_path / "a.ply")
    assert len(cloud.vertices) == 500 and np.median(np.abs(radii(cloud) - RADIUS)) < 0.2
    assert np.abs(cloud.colors[:, :3] / 255 - colour(torch.tensor(cloud.vertices)).numpy()).mean() < 0.02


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
        ("a.off", {}, r"\.ply"),
        ("a.ply", {"texture": True}, "--texture"),
        ("a.glb", {"points": 5}, "--points"),
        ("a.ply", {"triangles": 3}, "--triangles"),
        ("a.ply", {"box": (0, 0, 0, 1, 1, 1), "crop": (0, 0, 0, 1, 1, 1)}, "not both"),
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
