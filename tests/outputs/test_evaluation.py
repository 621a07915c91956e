import json
import math
import shutil

import imageio.v3 as iio
import numpy as np
import pytest

from fastnerf.config import Config
from fastnerf.core.errors import UserError
from fastnerf.outputs.evaluation import evaluate
from fastnerf.runs.run import Run
from fastnerf.scenes import load_scene
from tests.outputs.ball import Field
from tests.outputs.test_metrics import MeanDifference, offline, stand_in_lpips


def empty_run(folder, **settings):
    """A run that renders its background, so that scores follow from the images alone."""
    scene = load_scene(folder, Config(**settings))
    model = Field(scene.space, lambda points: 0 * points[..., 0], samples=2)
    model.config = Config(**settings)
    return Run(model, {name: split.cameras for name, split in scene.splits.items()}, folder, None)


@pytest.mark.parametrize(("background", "value"), [("white", 1), ("black", 0)])
def test_scores_follow_the_protocol(background, value, scene):
    scores = evaluate(empty_run(scene, background=background, downscale=2), views=2, split="train")
    expected = []
    for index in (0, 6):
        rgb, alpha = np.split(iio.imread(scene / f"train/r_{index}.png") / 255, [3], axis=2)
        truth = (rgb * alpha + value * (1 - alpha)).reshape(8, 2, 8, 2, 3).mean(axis=(1, 3))
        expected.append(-10 * math.log10(np.mean(((255 * truth).round() / 255 - value) ** 2)))
    assert [view.psnr for view in scores.per_view] == pytest.approx(expected, abs=0.01)
    assert scores.psnr == pytest.approx(np.mean(expected), abs=0.01)
    assert f"2 of 12 train views at 8×8 (downscale 2), 8-bit, over {background}" in str(scores)
    assert "pixel centres" in str(scores)
    content = json.loads(scores.json())
    assert (content["psnr"], content["ssim"], content["views"]) == (scores.psnr, None, 2)


def test_a_perfect_view_is_valid_json(scene, tmp_path):
    shutil.copytree(scene, tmp_path, dirs_exist_ok=True)
    iio.imwrite(tmp_path / "test/r_0.png", np.zeros((16, 16, 4), np.uint8))
    content = json.loads(evaluate(empty_run(tmp_path), views=1).json(), parse_constant=pytest.fail)
    assert (content["psnr"], content["ssim"]) == pytest.approx((100, 1))


def test_masked_pixels_and_views_without_images_are_not_scored(scene, tmp_path):
    shutil.copytree(scene, tmp_path, dirs_exist_ok=True)
    (tmp_path / "test/r_2.png").unlink()
    ignore = iio.imread(tmp_path / "test/r_0.png")[..., 3] > 0
    iio.imwrite(tmp_path / "test/dynamic_mask_r_0.png", ignore.astype(np.uint8) * 255)
    iio.imwrite(tmp_path / "test/dynamic_mask_r_1.png", np.full((16, 16), 255, np.uint8))
    scores = evaluate(empty_run(tmp_path))
    assert (scores.views, scores.psnr) == (1, pytest.approx(100)) and "masked" in str(scores)


def test_a_moved_scene(scene, tmp_path):
    run = empty_run(scene)
    expected = evaluate(run)
    run.scene = tmp_path / "gone"
    with pytest.raises(UserError, match="--scene"):
        evaluate(run)
    assert evaluate(run, scene=scene) == expected


def test_saved_renders_and_error_maps(scene, tmp_path):
    evaluate(empty_run(scene), save=tmp_path / "saved")
    assert len(list((tmp_path / "saved").iterdir())) == 6
    assert (iio.imread(tmp_path / "saved/test-0001-render.png") == 255).all()
    alpha = iio.imread(scene / "test/r_1.png")[..., 3]
    error = iio.imread(tmp_path / "saved/test-0001-error.png")
    assert not error[alpha == 0].any() and error[alpha == 255].mean() > 200


def test_lpips_names_its_backbone_or_gives_way(scene, monkeypatch, caplog):
    stand_in_lpips(monkeypatch, MeanDifference)
    scores = evaluate(empty_run(scene), lpips=True)
    assert scores.lpips > 0 and scores.protocol.lpips_backbone == "vgg" and "LPIPS (VGG)" in str(scores)
    stand_in_lpips(monkeypatch, offline)
    without = evaluate(empty_run(scene), lpips=True)
    assert (without.psnr, without.ssim, without.lpips) == (scores.psnr, scores.ssim, None)
    assert "without LPIPS" in caplog.text


@pytest.mark.parametrize(("options", "message"), [({"views": 0}, "--views"), ({"split": "x"}, "--split val")])
def test_bad_requests(options, message, scene):
    with pytest.raises(UserError, match=message):
        evaluate(empty_run(scene), **options)
