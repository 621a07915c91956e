"""A frame as bytes, against the same frame as numbers."""

from dataclasses import replace

import pytest
import torch

from fastnerf.core.backend import Backend
from fastnerf.core.cameras import Lens
from fastnerf.outputs.metrics import to_bytes
from fastnerf_kernels import frame_torch
from tests.outputs.ball import KINDS, ball_run


@pytest.mark.parametrize("lens", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_bytes_are_the_rounded_view(kind, lens):
    run = ball_run(kind, samples=32)
    run.model.space, run.model.chunk_rays = replace(run.space, background=(0.2, 0.9, 0.6)), 500
    cameras = run.cameras["test"]
    if lens:
        cameras = replace(cameras, distortion=torch.tensor([Lens(k1=-0.3)] * len(cameras)).double())
    picture = run.render_bytes(cameras, 1)
    assert torch.equal(picture, to_bytes(run.render_view(cameras, 1).rgb))
    assert len(picture.flatten(0, 1).unique(dim=0)) > 20


def test_the_kernel_makes_the_same_rays(device):
    basis = torch.randn(4, 3, dtype=torch.float64, device=device)
    fused = Backend(device, fused=True).op(frame_torch.pinhole_rays)(basis, 37, range(50, 601))
    torch.testing.assert_close(fused, frame_torch.pinhole_rays(basis, 37, range(50, 601)), rtol=1e-7, atol=0)


def test_the_kernel_paints_the_same_bytes(device):
    sums = 1.5 * torch.rand(300, 5, device=device) - 0.25
    sums[:3, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    pictures = torch.full((2, 301, 3), 7, dtype=torch.uint8, device=device)
    for picture, fused in zip(pictures, (False, True)):
        paint_ = Backend(device, fused=fused).op(frame_torch.paint_)
        paint_(picture[:-1], sums[:, :3], sums[:, 4], torch.tensor([0.1, 0.5, 1], device=device))
    assert torch.equal(*pictures)
