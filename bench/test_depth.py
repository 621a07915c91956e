"""Depth against a LiDAR's: `pytest bench -m depth [--seconds N]`, on `lidar_board`."""

from statistics import fmean

import numpy as np
import pytest

import fastnerf
from fastnerf.outputs.depth import surface_depth
from fastnerf.outputs.evaluation import compare
from fastnerf.outputs.metrics import psnr

WITHIN = 0.05  # metres


def depth_errors(run, split, index):
    """In metres, at each pixel that the LiDAR measured."""
    truth = split.views[index].depth.numbers() / 1000
    cameras = split.cameras.resized(split.cameras.sizes.new_tensor(truth.shape[::-1]))
    return np.abs(surface_depth(run.render_view(cameras, index)).numpy() - truth)[truth > 0]


@pytest.mark.depth
@pytest.mark.parametrize("prior", ["auto", "photos", "none"])
@pytest.mark.parametrize("method", ["nerf", "diver64"])
def test_depth_against_lidar(benchmark, request, data, tmp_path, method, prior):
    if data is None or not (folder := data / "lidar_board").is_dir():
        pytest.skip("needs lidar_board under FASTNERF_DATA")
    settings = {"method": method, "depth_prior": prior, "seconds": request.config.getoption("--seconds")}
    benchmark.group = "depth against a LiDAR's"
    run = benchmark.pedantic(fastnerf.fit, (folder, tmp_path / "run"), settings, rounds=1)
    test = fastnerf.load_scene(folder, run.config).splits["test"]
    errors = np.concatenate([depth_errors(run, test, index) for index in range(len(test))])
    benchmark.extra_info.update(
        steps=run.step,
        train_seconds=run.seconds,
        within_5_cm=float(np.mean(errors < WITHIN)),
        median_error_cm=100 * float(np.median(errors)),
        test_psnr=fmean(psnr(*compare(run, test, index)) for index in range(len(test))),
    )
