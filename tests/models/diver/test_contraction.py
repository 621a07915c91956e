"""Rays in contracted space, against points that are contracted one by one."""

import itertools

import pytest
import torch

from fastnerf.core.backend import Backend
from fastnerf.models.diver.networks import Decoder
from fastnerf_kernels.diver import voxels_torch
from fastnerf_kernels.diver.contraction_torch import (
    ARM,
    HORIZON,
    contract,
    expand,
    pieces,
    region_of,
    traverse,
)
from tests.models.diver.fields import grid_of, random_rays


def full_grid(side, device="cpu"):
    return grid_of(torch.ones(side, side, side, device=device), (-1 - ARM,) * 3, side / (2 + 2 * ARM))


def test_contraction_keeps_the_cube_and_can_be_undone():
    assert contract(torch.tensor([[0.5, -1, 0], [1, -4, 2]])).tolist() == [[0.5, -1, 0], [0.25, -1.375, 0.5]]
    points = torch.randn(500, 3).double() * 10 ** (2 * torch.rand(500, 1) - 0.5)
    torch.testing.assert_close(expand(contract(points)), points)


def test_chords_lie_on_the_contracted_ray_and_miss_no_voxel():
    grid, (origins, directions, _) = full_grid(12), (x.double() for x in random_rays(60, "cpu"))
    chords = traverse(grid.voxels, origins, directions, True)
    middles = contract(origins[chords.ray] + chords.depth[:, None] * directions[chords.ray])
    torch.testing.assert_close(middles, grid.points(grid.positions[chords.voxel] + chords.middle.T))
    t = torch.logspace(-2, 2, 400).double()[:, None]
    for ray, (origin, direction) in enumerate(zip(origins, directions)):
        assert (chords.depth[chords.ray == ray].diff() > 0).all()
        points = origin + t * direction
        clear = points.abs().topk(2).values  # of the gaps between pieces
        clear = (clear[:, 0] > 1.02 * clear[:, 1]) & ((clear[:, 0] - 1).abs() > 0.02)
        sampled = grid.find(((contract(points[clear]) - grid.frame[:3]) * grid.frame[3]).int())
        assert torch.isin(sampled, chords.voxel[chords.ray == ray]).all()


def test_pieces_follow_the_regions_out_to_the_horizon():
    origins, directions, _ = (x.double() for x in random_rays(300, "cpu"))
    found = pieces(origins, directions)
    ends = found.origins + found.last[:, None] * found.directions
    assert torch.equal(region_of(found.origins), region_of(ends)) and found.ray.bincount().max() >= 4
    final = found.ray.diff(append=found.ray[:1]) != 0
    assert final.sum() == 300 and (expand(ends[final]).abs().amax(dim=1) > 0.9 * HORIZON).all()
    before, after = expand(ends[~final]), expand(found.origins[final.roll(1) == 0])
    assert ((before - after).norm(dim=1) < 3e-4 * before.square().sum(dim=1)).all()


@pytest.mark.parametrize("fused", [False, True])
def test_rays_along_the_regions_borders_reach_the_sky_without_slivers(device, fused):
    """Where regions meet at voxels' faces, rounding must not add a hit."""
    signs = torch.tensor([d for d in itertools.product((-1.0, 0, 1), repeat=3) if any(d)])
    origins, directions, _ = random_rays(38, "cpu")
    origins, directions = torch.cat([-3 * signs, origins]), torch.cat([signs, directions])
    grid = full_grid(12, device)
    field = (torch.zeros(len(grid.vertices), 32), Decoder(32).packed().detach())
    tensors = [x.to(device) for x in (*field, origins, directions, directions)]
    query = voxels_torch.Query(
        grid.voxels, *tensors, torch.half if fused else torch.float, -1, contracted=True
    )
    found = Backend(device, fused=fused).op(voxels_torch.hits)(query)
    exact = traverse(grid.voxels, tensors[2].double(), tensors[3].double(), True)
    assert torch.equal(found.ray.bincount(), exact.ray.bincount())
    middles = contract(tensors[2][found.ray] + found.depth[:, None] * tensors[3][found.ray])
    assert found.ray[middles.abs().amax(dim=1) > 1 + ARM / 2].unique().numel() == len(origins)
