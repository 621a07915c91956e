"""The paper's central claim: an exact integral gets a thin translucent sheet right, where random samples at
the same budget, one decoder call a voxel, do not."""

import math

import pytest
import torch
import torch.nn.functional as F

from fastnerf.models.diver.networks import Decoder
from fastnerf_kernels.diver import decoder_torch as layout
from fastnerf_kernels.diver.voxels_torch import Query, march
from tests.models.diver.fields import grid_of


def test_only_the_integral_renders_a_thin_sheet():
    # The thinnest sheet that a grid holds: density on the vertices of the plane z = 2, and none beside it.
    grid = grid_of(torch.ones(1, 1, 4, dtype=torch.bool))
    features = torch.zeros(len(grid.vertices), 32)
    features[grid.vertices[:, 2] == 2, 0] = tau = math.log(2)  # its integral, so half the light passes
    decoder = torch.zeros_like(Decoder(64).packed())
    decoder[layout.FIRST, 0] = decoder[layout.HEADS + 3, 0] = 1  # density is the first feature
    origins = F.pad(0.3 + 0.4 * torch.rand(4000, 2), (0, 1), value=-1)
    directions = F.pad(0.1 * torch.rand(4000, 2) - 0.05, (0, 1), value=1)

    exact, sampled = (
        march(
            Query(grid.voxels, features, decoder, origins, directions, directions, torch.float32, -1, jitter),
            torch.zeros(4),
        )
        for jitter in (None, torch.rand(4000))
    )
    assert torch.equal(exact.hits, sampled.hits)
    assert (exact.opacity - 0.5).abs().max() < 1e-5
    # The samples are fair, for they average to the right optical depth; yet each pixel is off.
    assert -torch.log1p(-sampled.opacity).mean() == pytest.approx(tau, abs=0.02)
    assert (sampled.opacity - 0.5).square().mean().sqrt() > 0.1
