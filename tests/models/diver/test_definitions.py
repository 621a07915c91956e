"""The PyTorch definitions against closed forms, quadrature and the paper's own layers."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fastnerf.models.diver.networks import Decoder
from fastnerf_kernels.diver import decoder_torch, voxels_torch
from fastnerf_kernels.diver.voxels_torch import Query
from tests.models.diver.fields import grid_of, random_field, random_rays


def test_chord_weights_of_a_worked_example():
    a, b = torch.tensor([[0, 0.25, 0.5], [1, 0.75, 0]], dtype=torch.float64)[..., None]
    weights = voxels_torch.chord_weights((a + b) / 2, b - a)
    assert (96 * weights[0]).tolist() == pytest.approx([18, 10, 14, 6, 16, 4, 24, 4], abs=1e-12)


def test_chord_mean_matches_quadrature():
    a, b = torch.rand(2, 500, 3, dtype=torch.float64)
    features = torch.randn(8, 32, dtype=torch.float64)
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(16))
    points = torch.lerp(a[:, None], b[:, None], (nodes[:, None] + 1) / 2)
    volume, where = features.T.reshape(1, 32, 2, 2, 2), (2 * points.flip(-1) - 1)[None, None]
    expected = (F.grid_sample(volume, where, align_corners=True)[0, :, 0] @ weights / 2).T
    shares = voxels_torch.chord_weights((a + b).T / 2, (b - a).T)
    mean = voxels_torch.gather(features, torch.arange(8).repeat(500, 1), shares)
    torch.testing.assert_close(mean, expected, rtol=0, atol=1e-13)


def test_gather_gradient_matches_finite_differences():
    corners, weights = torch.randint(10, (6, 8), dtype=torch.int32), torch.rand(6, 8, dtype=torch.float64)
    features = torch.randn(12, 3, dtype=torch.float64, requires_grad=True)

    def mean(x, sparse=False):
        return voxels_torch.Gathered.apply(
            x, corners, weights, voxels_torch.gather(x, corners, weights), sparse
        )

    assert torch.autograd.gradcheck(mean, features)
    dense, sparse = (
        torch.autograd.grad(mean(features, x).square().sum(), features)[0] for x in (False, True)
    )
    assert (
        torch.equal(sparse.to_dense(), dense) and sparse._indices()[0].tolist() == corners.unique().tolist()
    )


@pytest.mark.parametrize(("width", "parameters"), [(32, 5220), (64, 12420)])
def test_folds_leave_the_papers_decoder_unchanged(width, parameters):
    decoder = Decoder(width).double()
    assert sum(parameter.numel() for parameter in decoder.parameters()) == parameters
    mean, views = torch.randn(20, 32).double(), F.normalize(torch.randn(20, 3).double(), dim=1)
    hidden = decoder.first(mean).relu()
    hidden = decoder.second(hidden).relu() if width == 32 else hidden
    code = [wave(2**octave * math.pi * views) for octave in range(4) for wave in (torch.sin, torch.cos)]
    colour = decoder.colour(decoder.view(torch.cat([decoder.feature(hidden), views, *code], dim=1)).relu())

    packed = decoder.packed()
    folded = decoder_torch.trunk(decoder_torch.fold_features(mean, packed), packed, folded=True)
    for result in (decoder_torch.trunk(mean, packed), folded):
        torch.testing.assert_close(decoder_torch.raw_density(result, packed), decoder.density(hidden)[:, 0])
        torch.testing.assert_close(decoder_torch.raw_colour(result, packed, views, torch.arange(20)), colour)


def test_opacity_counts_voxels_and_ignores_chord_length():
    grid = grid_of(torch.ones(5, 1, 1, dtype=torch.bool))
    decoder = torch.zeros_like(Decoder(64).packed())
    decoder[decoder_torch.HEAD_BIAS, 3] = 0.3
    origins = torch.tensor([[-1, 0.5, 0.5], [-1, -0.99, 0.5], [-1, 2, 0.5]])  # through, grazing, past
    directions = torch.tensor([[1.0, 0, 0], [1, 1.98, 0], [1, 0, 0]])
    peaks = torch.zeros(5)
    field = (grid.voxels, torch.zeros(len(grid.vertices), 32), decoder)
    sums = voxels_torch.march(Query(*field, origins, directions, directions, torch.float32, -1), peaks)
    assert sums.hits.tolist() == [5, 1, 0]
    torch.testing.assert_close(sums.opacity, 1 - torch.exp(-0.3 * sums.hits))
    torch.testing.assert_close(sums.rgb, sums.opacity[:, None].expand(3, 3) / 2)
    torch.testing.assert_close(
        sums.sparsity, sums.hits.sum() / (3 * sums.hits.max()) * math.log(1 + 2 * 0.3**2)
    )
    torch.testing.assert_close(peaks, torch.exp(-0.3 * torch.arange(5)) * (1 - math.exp(-0.3)))


@pytest.mark.parametrize(
    ("raw", "density"), [(-1, 0), (1, 0.03 * (math.e**2 - 1)), (9, 0.03 * (math.e**8 - 1))]
)
def test_a_smooth_density_counts_the_length_of_the_way(raw, density):
    grid = grid_of(torch.ones(5, 1, 1, dtype=torch.bool))
    decoder = torch.zeros_like(Decoder(64).packed())
    decoder[decoder_torch.HEAD_BIAS, 3] = raw
    origins = torch.tensor([[-1, 0.5, 0.5], [-1, -0.01, 0.5]])  # through, and over a corner
    directions = torch.tensor([[2.0, 0, 0], [1, 1, 0]])
    field = (grid.voxels, torch.zeros(len(grid.vertices), 32), decoder)
    sums = voxels_torch.draw(Query(*field, origins, directions, directions, torch.float32, -1, smooth=True))
    expected = 1 - torch.exp(-density * torch.tensor([5, 0.01 * 2**0.5]))
    torch.testing.assert_close(sums[:, 4], expected, rtol=1e-3, atol=0)


def test_stopping_early_loses_no_more_than_the_light_left():
    voxels, features, decoder = random_field(64, "cpu", density=2)
    rays, peaks = random_rays(300, "cpu"), torch.zeros(len(voxels.corners))
    whole, early = (
        voxels_torch.march(Query(voxels, features, decoder, *rays, torch.float32, stop), peaks)
        for stop in (-1, 0.01)
    )
    assert early.hits.sum() < 0.9 * whole.hits.sum()
    torch.testing.assert_close(early.rgb, whole.rgb, rtol=0, atol=0.01)
