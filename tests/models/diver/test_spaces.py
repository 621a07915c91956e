"""DIVeR on forward-facing and walk-around captures."""

import json

import numpy as np
import pytest
import torch

import fastnerf
from fastnerf.core.backend import Backend
from fastnerf.core.errors import UserError
from fastnerf.core.space import INNER, Space
from fastnerf.models.diver import StoredDiver
from fastnerf.models.diver.grid import Grid
from fastnerf.models.diver.part import Part
from fastnerf.models.diver.priors import least_peak
from fastnerf.models.diver.recipes import finest_grid
from fastnerf.models.diver.warp import Warp, warped
from fastnerf.outputs import cropping, evaluation, subject
from fastnerf.outputs.depth import probe
from fastnerf.outputs.editing import Placed, compose, swap
from fastnerf.outputs.page import export_page
from fastnerf.runs.run import Run
from fastnerf_kernels.diver import decoder_torch as layout
from tests.models.diver.fields import grid_of
from tests.outputs.browser import open_page
from tests.outputs.test_page import SIZE, assert_shows
from tests.scenes.studio import GROUND, STONES, Studio, dome, facade

STUDIO = Studio(size=(36, 27), focal=40)
BOX = (-1, -0.9, -0.4, 1, 1, 0.8)  # the stones, without the ground


@pytest.fixture(scope="module", params=["forward", "unbounded"])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    scene = STUDIO.write(folder / "scene", facade() if request.param == "forward" else dome())
    settings = {"grid": 36, "steps": 400, "batch_rays": 384, "device": "cpu"}
    fastnerf.fit(scene, folder / "run", method="diver32", **settings)
    run = fastnerf.load(folder / "run", "cpu")
    assert run.space.kind == request.param
    return run


def rays_of(run, count=500):
    cameras = run.cameras["train"]
    return cameras.rays(torch.arange(count) % len(cameras), torch.rand(count, 2) * cameras.sizes[0])


def test_it_learns_the_picture_and_where_the_surfaces_are(run):
    assert evaluation.evaluate(run).psnr > 21
    points = probe(run, run.cameras["train"], 2000)[0].numpy()
    gaps = [np.linalg.norm(points - centre, axis=1) - radius for *centre, radius in STONES]
    gaps = np.abs([*gaps, points[:, 2] - GROUND]).min(axis=0)
    assert len(points) > 1800 and np.median(gaps) < 0.25


def test_density_is_where_rays_stop(run):
    points = probe(run, run.cameras["train"], 500)[0]
    air = torch.lerp(run.cameras["train"].poses[0, :, 3], points, 0.3)
    solid, thin = (run.model.density(run.space.points(x)) for x in (points, air))
    assert solid.median() > 0.5 and thin.mean() < 0.2 * solid.mean()


def test_what_no_photo_shows_has_their_mean_colour(run):
    mean = np.mean(STUDIO.photographs(dome(3)), axis=(0, 1, 2))[:3] / 255
    upward = run.render_rays(run.cameras["train"].poses[0, :, 3], [0, 0, 1.0])
    assert upward.opacity == 0 and upward.rgb.tolist() == pytest.approx(mean, abs=0.06)


@pytest.mark.parametrize(
    ("space", "grids"),
    [
        (Space("forward", lower=(-1.5, -1, -1), upper=(1.5, 1, 1)), [240, 640]),
        (Space("unbounded"), [160, 384]),
    ],
)
def test_the_grid_widens_for_the_surroundings_as_far_as_the_images_can_fill_it(space, grids):
    assert [finest_grid(fastnerf.Config(method="diver64"), size, space) for size in (160, 1920)] == grids


def test_a_cull_can_be_held_to_a_number_of_vertices():
    grid = grid_of(torch.rand(9, 9, 9) < 0.5)
    peaks = torch.rand(len(grid))
    assert 292 <= grid.voxels.corners[peaks > least_peak(grid, peaks, 300)].unique().numel() <= 300
    assert least_peak(grid, peaks, len(grid.vertices)) == 0


def test_a_crop_that_holds_everything_changes_nothing(run):
    rays, everything = rays_of(run), cropping.cropped(run, (-1e4,) * 3 + (1e4,) * 3)
    whole, part = run.render_rays(*rays), everything.render_rays(*rays)
    assert (whole.rgb - part.rgb).abs().mean() < 2e-3
    assert (whole.depth / part.depth).median() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("crop", ["none", BOX])
def test_the_page_shows_what_render_draws(run, tmp_path, crop):
    export_page(run, tmp_path / "a.html", crop)
    run = cropping.cropped(run, crop)
    with open_page(*SIZE) as page:
        page.goto((tmp_path / "a.html").as_uri())
        assert_shows(page, run, subject.orbit(run, 1)[0])


def test_a_composed_scene_keeps_its_surroundings_and_moves_whole(run, tmp_path):
    (origins, directions), move = rays_of(run), (0.3, -0.2, 0.1)
    moved = compose([Placed(run, move)], tmp_path / "moved")
    before = run.render_rays(origins, directions)
    after = moved.render_rays(origins + torch.tensor(move), directions)
    assert (before.rgb - after.rgb).abs().mean() < 3e-3
    if run.space.kind == "unbounded":  # in NDC, depths are averaged as disparities
        assert (before.depth / after.depth).median() == pytest.approx(1, abs=0.01)


def test_a_later_walk_around_brings_only_its_subject(run, trained, tmp_path):
    added = compose([trained, run], tmp_path / "both").model.parts[1]
    if run.space.kind == "forward":
        assert len(added.grid) == len(run.model.parts[0].grid)
    else:
        middles = added.grid.points(added.grid.positions + 0.5)
        assert 0 < len(middles) < len(run.model.parts[0].grid) and middles.abs().max() < 1


def test_swap_exchanges_two_objects(run, tmp_path):
    """Each object is the few voxels round a point, opaque and of one colour."""
    warp, lower = Warp.of(run.space), torch.tensor(warped(run.space).lower)
    places = torch.tensor([[-0.6, 0, 0], [0.6, 0, 0]])
    cells = ((warp.points(run.space.points(places)) - lower) * 200).int()
    block = torch.ones(5, 5, 5).nonzero() - 2
    grid = Grid((cells[:, None] + block).flatten(0, 1), torch.tensor([*lower, 200]))
    decoder, features = torch.zeros(layout.SHAPES[1]), torch.zeros(len(grid.vertices), 32)
    features[grid.voxels.corners[:125], 0] = 1
    decoder[layout.FIRST, 0] = decoder[layout.MIX, 0] = 1
    decoder[layout.HEADS, 0], decoder[layout.HEAD_BIAS, :4] = 20, torch.tensor([-10, 10, 0, 9])
    part = Part(grid, features.half(), decoder, None, False, Backend(torch.device("cpu")), warp)
    two = Run(StoredDiver(run.config, run.space, part.backend, [part]), run.cameras, None, None)
    boxes = [tuple(torch.cat([place - 0.5, place + 0.5]).tolist()) for place in places]
    eye = run.cameras["train"].poses[0, :, 3]
    reds = [
        x.render_rays(eye, places - eye).rgb[:, 0].round().tolist()
        for x in (two, swap(two, *boxes, tmp_path / "a"))
    ]
    assert reds == [[1, 0], [0, 1]]
    if run.space.kind == "unbounded":
        reaching = (0.1, -0.5, -0.5, 4 * INNER / run.space.scale, 0.5, 0.5)
        with pytest.raises(UserError, match="Train with a --box"):
            swap(two, boxes[0], reaching, tmp_path / "b")


def test_a_run_whose_box_once_implied_bounded_resumes_in_its_own_space(tmp_path):
    scene, settings = STUDIO.write(tmp_path / "scene", dome(9)), {"method": "diver32", "grid": 8, "box": BOX}
    settings |= {"batch_rays": 64, "device": "cpu"}
    models = []
    for space in ("bounded", "auto"):
        fastnerf.fit(scene, tmp_path / space, space="bounded", steps=2, **settings)
        manifest = json.loads((file := tmp_path / space / "run.json").read_text())
        manifest["config"]["space"] = space
        file.write_text(json.dumps(manifest))
        models.append(
            fastnerf.fit(scene, tmp_path / space, resume=True, space=space, steps=6, **settings).model
        )
    assert models[1].space.kind == "bounded"
    torch.testing.assert_close(models[0].export(), models[1].export())
