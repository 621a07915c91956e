"""The crop box, transparent frames and the orbit's framing."""

from dataclasses import replace

import imageio.v3 as iio
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fastnerf.cli import main
from fastnerf.core.crop import Crop, upright_axes
from fastnerf.core.errors import UserError
from fastnerf.outputs import camera_paths, cropping, inspection, subject
from fastnerf.outputs.rendering import render
from fastnerf.training.fit import fit
from tests.outputs.ball import CENTRE, KINDS, ball, ball_run


def around(centre, reach):
    return (*(centre - torch.tensor(reach)).tolist(), *(centre + torch.tensor(reach)).tolist())


def test_the_axes_stand_upright_and_are_the_scenes_if_they_can_be():
    space = ball_run().space
    for up in [(0, 0, 1), (0, -1, 0), (1, 0, 0)]:
        assert torch.equal(upright_axes(replace(space, up=up)), torch.eye(3).double())
    for up in F.normalize(torch.randn(20, 3).double(), dim=1):
        axes = upright_axes(replace(space, up=tuple(up.tolist())))
        torch.testing.assert_close(axes @ axes.T, torch.eye(3).double())
        assert (axes @ up).abs().max() == pytest.approx(1) and axes.diagonal().min() > 0.5


@pytest.mark.parametrize("kind", KINDS)
def test_a_crop_draws_what_a_field_cut_to_the_box_draws(kind):
    run = ball_run(kind, samples=512)
    run.model.space = replace(
        run.space, up=tuple(F.normalize(torch.tensor(run.space.up) + 0.3, dim=0).tolist())
    )
    crop = Crop(around(upright_axes(run.space) @ CENTRE + 1, [3, 7, 4]), run.space)
    cut = ball_run(kind, lambda x: ball(x) * crop.contains(x.flatten(0, 1)).view(x.shape[:2]), samples=512)
    cameras = run.cameras["test"]
    found, expected = (x.render_view(cameras, 1) for x in (cropping.cropped(run, crop.box), cut))
    assert (run.render_view(cameras, 1).opacity - expected.opacity).abs().mean() > 0.03
    assert (found.rgb - expected.rgb).abs().mean() < 0.003 and (
        found.depth - expected.depth
    ).abs().mean() < 0.3


@pytest.mark.parametrize(
    "settings",
    [{}, {"recipe": "paper", "coarse_samples": 32, "fine_samples": 8}, {"method": "diver32", "grid": 24}],
    ids=["fast", "paper", "diver"],
)
def test_every_model_splits_at_a_crop(settings, scene, tmp_path):
    run = fit(scene, tmp_path / "run", steps=3, batch_rays=16, device="cpu", precision="fp32", **settings)
    rays = torch.tensor([0.0, 0, 4]), F.pad(0.1 * torch.randn(64, 2), (0, 1), value=-1)
    near, far, whole, beside = (
        cropping.cropped(run, box).render_rays(*rays)
        for box in [(-9, -9, 0, 9, 9, 9), (-9, -9, -9, 9, 9, 0), "none", (5, 5, 5, 6, 6, 6)]
    )
    assert near.opacity.mean() > 0.02 and far.opacity.mean() > 0.02 and not beside.opacity.any()
    assert (near.depth / near.opacity).max() < 4 < (far.depth / far.opacity).min()
    torch.testing.assert_close(
        near.opacity + (1 - near.opacity) * far.opacity, whole.opacity, atol=0.03, rtol=0
    )
    arguments = [
        "render",
        str(run.folder),
        "--out",
        str(tmp_path / "a.png"),
        "--path",
        "test",
        "--frames",
        "1",
    ]
    main([*arguments, "--crop", "-9", "-9", "-9", "-8", "-8", "-8"])
    assert iio.imread(tmp_path / "a.png").min() == 255


def test_the_saved_box_is_the_default_and_frames_carry_alpha(tmp_path):
    run = replace(ball_run(field=lambda points: ball(points) / 200), folder=tmp_path)
    cropping.save(run, Crop(around(CENTRE, [2, 9, 9]), run.space))
    for name, options in {
        "saved": {"alpha": True},
        "whole": {"alpha": True, "crop": "none"},
        "flat": {},
    }.items():
        render(run, tmp_path / f"{name}.png", "test", frames=1, **options)
    saved, whole, flat = (iio.imread(tmp_path / f"{name}.png") / 255 for name in ("saved", "whole", "flat"))
    assert 0 < saved[..., 3].sum() < 0.6 * whole[..., 3].sum() and saved[0, 0, 3] == 0
    assert np.abs(saved[..., :3] * saved[..., 3:] + 1 - saved[..., 3:] - flat).max() < 0.01
    (tmp_path / cropping.CROP).write_text('{"box": [1, 2]}')
    with pytest.raises(UserError, match="damaged"):
        render(run, tmp_path / "a.png")


@pytest.mark.parametrize("kind", ["bounded", "unbounded"])
def test_the_orbit_keeps_a_tall_subject_in_the_frame(kind):
    def pillar(points):
        offset = points - CENTRE
        return 200.0 * ((offset[..., 1:].norm(dim=-1) < 3) & (offset[..., 0] > -8) & (offset[..., 0] < 9))

    def touches_the_edge(cameras):
        return any(run.render_view(cameras, i).opacity[[0, -1]].max() > 0.5 for i in range(len(cameras)))

    run = ball_run(kind, pillar, samples=64)
    train = run.cameras["train"]
    train.intrinsics[1:, :2] = 45  # the first, whose lens the orbit takes, is a close-up
    assert touches_the_edge(camera_paths.orbit(run.space, train, 4))
    assert not touches_the_edge(subject.orbit(run, 4)[0])


def test_an_orbit_fills_the_frame_with_a_crop_and_obeys_its_flags():
    run = ball_run(samples=64)
    small = cropping.cropped(run, around(CENTRE + torch.tensor([4.0, 0, 0]), [1.5, 2, 2]))
    opacity = small.render_view(subject.orbit(small, 1)[0], 0).opacity
    assert opacity.mean() > 0.2 and opacity[:, [0, -1]].max() < 0.5
    cameras, _ = subject.orbit(run, 5, tuple(CENTRE.tolist()), 20, 30)
    offsets = cameras.poses[..., 3] - CENTRE
    torch.testing.assert_close(offsets / 20, cameras.poses[..., 2])
    assert offsets[:, 0].tolist() == pytest.approx([10] * 5)
    assert torch.equal(cameras.intrinsics[0], run.cameras["train"].intrinsics[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": True}, "--alpha"),
        ({"crop": (1, 1, 1, 0, 0, 0)}, "--crop"),
        ({"crop": "all"}, "--crop"),
        ({"radius": 0}, "--radius"),
        ({"elevation": 90}, "--elevation"),
        ({"target": (0, 0, float("nan"))}, "--target"),
        ({"radius": 3, "path": "test"}, "--path orbit"),
    ],
)
def test_bad_requests(options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        render(ball_run(field=lambda _: pytest.fail("rendered")), tmp_path / "a.gif", **options)


def test_a_drawings_axes_get_round_numbers_at_any_scale():
    assert [text for _, text in inspection.ticks(0.2, 2.5)] == ["-2", "-1", "0", "1", "2"]
    for middle, reach in [(4.5e6, 3), (0, 1e-4), (-7, 0.39), (10, 8000)]:
        values, texts = zip(*inspection.ticks(middle, reach))
        assert 3 <= len(set(texts)) == len(values) <= 8 and list(map(float, texts)) == pytest.approx(
            values, 1e-12
        )
