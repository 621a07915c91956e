"""Training finds what is there: small objects with every seed, and exposure drift as exposure."""

import json
import math

import imageio.v3 as iio
import pytest
import torch
import torch.nn.functional as F

from fastnerf import load_scene
from fastnerf.config import Config
from fastnerf.core.backend import choose
from fastnerf.runs.run import Run
from fastnerf.scenes.builtin import write_blender
from tests.training.test_step import trainer

SIZE = 16


def paint(folder, colour_of, views=8):
    """A scene without alpha, whose pixels are `colour_of(view, origins, unit directions)`."""
    write_blender(folder, SIZE, views)
    cameras = load_scene(folder).splits["train"].cameras
    xy = torch.cartesian_prod(torch.arange(SIZE), torch.arange(SIZE)).flip(1) + 0.5
    for view, frame in enumerate(json.loads((folder / "transforms_train.json").read_text())["frames"]):
        origins, directions = cameras.rays(torch.tensor([view]), xy)
        image = colour_of(view, origins.float(), F.normalize(directions.float(), dim=1)).view(SIZE, SIZE, 3)
        iio.imwrite(folder / f"{frame['file_path']}.png", (255 * image).round().byte().numpy())
    return folder


@pytest.fixture(scope="module")
def speck(request, tmp_path_factory):
    """A ball that covers a twentieth of each image, on a background of this grey."""

    def colour_of(view, origins, directions):
        off_axis = torch.cosine_similarity(directions, directions.mean(dim=0), dim=1)
        hit = off_axis >= off_axis.quantile(0.955) - 1e-6
        assert math.isclose(hit.float().mean(), 0.05, abs_tol=0.01)
        return torch.where(hit[:, None], torch.tensor([0.8, 0.3, 0.2]), request.param)

    return load_scene(paint(tmp_path_factory.mktemp("speck"), colour_of), Config(space="bounded"))


@pytest.mark.parametrize(("speck", "seed"), [(1.0, 0), (0.0, 1), (0.0, 2)], indirect=["speck"])
@pytest.mark.parametrize("settings", [{"recipe": "paper", "coarse_samples": 12, "fine_samples": 6}, {}])
def test_every_seed_learns_a_small_object(speck, settings, seed):
    training = trainer(
        speck, choose("cpu"), steps=150 if settings else 100, batch_rays=32, seed=seed, **settings
    )
    for _ in training.train():
        pass
    split = speck.splits["train"]
    xy = torch.tensor([[SIZE / 2, SIZE / 2], [2.5, SIZE / 2]])
    rays = speck.space.rays(*split.cameras.rays(torch.tensor([0]), xy))
    background = torch.tensor(speck.space.background)
    for pixels in training.model.predict(rays, torch.full((2,), 0.5)).passes:
        ball, beside = (pixels.rgb - pixels.opacity[:, None] * background).detach().norm(dim=1)
        assert ball > 0.3 and ball > 2 * beside


def test_a_large_room_is_modelled_as_far_away_and_exposure_drift_as_exposure(tmp_path):
    gains = torch.tensor([0.8, 1.2] * 12)

    def reach(origins, directions, radius):
        """Distances at which rays enter and leave a sphere about the origin; NaN for a miss."""
        middle = -(origins * directions).sum(dim=1)
        half = (middle**2 - origins.square().sum(dim=1) + radius**2).sqrt()
        return middle - half, middle + half

    def colour_of(view, origins, directions):
        wall = origins + reach(origins, directions, 12)[1][:, None] * directions
        ball = reach(origins, directions, 0.7)[0].isfinite()[:, None]
        return torch.where(ball, torch.tensor([0.8, 0.2, 0.1]), 0.45 + 0.3 * (wall / 2).sin()) * gains[view]

    scene = load_scene(paint(tmp_path, colour_of, len(gains)))
    assert scene.space.kind == "unbounded"
    training = trainer(scene, choose("cpu"), steps=400, batch_rays=96)
    list(training.train())
    learnt = training.exposure.detach().mean(dim=1)
    assert learnt[1::2].min() > learnt[::2].max() + 0.1
    _, depth, opacity = Run(training.model, {}, None, None).render_view(scene.splits["test"].cameras, 1)
    assert (depth / opacity)[SIZE // 2, SIZE // 2] < 4.5  # the ball's front is 3.3 away
    assert (depth / opacity)[:, [0, -1]].median() > 8  # and the wall 16
