"""Both traversals against exact arithmetic."""

import itertools
import math
from fractions import Fraction

import pytest
import torch

from fastnerf.core.backend import Backend
from fastnerf.models.diver.networks import Decoder
from fastnerf_kernels.diver import voxels_torch
from fastnerf_kernels.diver.traverse_torch import SHORTEST, traverse
from fastnerf_kernels.diver.voxels_torch import Query
from tests.models.diver.fields import grid_of


def exact_hits(occupied, origin, direction):
    """Position, entry and exit of each hit, in rational numbers."""
    origin, direction = ([Fraction(x) for x in vector.tolist()] for vector in (origin, direction))
    times = {Fraction(0)}
    for start, speed, size in zip(origin, direction, occupied.shape):
        times |= {(plane - start) / speed for plane in range(size + 1) if speed}
    found = []
    for enter, leave in itertools.pairwise(sorted(t for t in times if t >= 0)):
        cell = tuple(
            math.floor(start + speed * (enter + leave) / 2) for start, speed in zip(origin, direction)
        )
        inside = all(0 <= index < size for index, size in zip(cell, occupied.shape))
        if inside and occupied[cell] and (leave - enter) * math.hypot(*direction) > SHORTEST:
            found.append((cell, float(enter), float(leave)))
    return found


@pytest.fixture(params=["torch", "triton"])
def check(request, device):
    """Compares the number and depths of hits, which is all that the fused kernel shows of its traversal."""

    def check(occupied, origins, directions):
        grid = grid_of(occupied.to(device))
        fused = request.param == "triton"
        field = (torch.zeros(len(grid.vertices), 32), Decoder(32).packed().detach())
        tensors = (x.to(device) for x in (*field, origins, directions, directions))
        hits = Backend(device, fused=fused).op(voxels_torch.hits)
        found = hits(Query(grid.voxels, *tensors, torch.float16 if fused else torch.float32, -1))
        for ray, (origin, direction) in enumerate(zip(origins, directions)):
            expected = [(enter + leave) / 2 for _, enter, leave in exact_hits(occupied, origin, direction)]
            depths = sorted(found.depth[found.ray == ray].tolist())
            assert depths == pytest.approx(expected, abs=1e-4), (origin, direction)
        return len(found.ray)

    return check


def test_rays_along_faces_edges_and_through_corners(check):
    occupied = torch.rand(4, 3, 4) < 0.7
    signs = torch.tensor([d for d in itertools.product((-1.0, 0, 1), repeat=3) if any(d)])
    # A vertex, points on an edge and a face, and the grid's own lowest and highest corners.
    targets = torch.tensor([[2, 1, 2], [2, 1, 1.5], [2, 1.5, 1.25], [0, 0, 0], [4, 3, 4]])
    directions = signs.repeat(len(targets), 1)
    assert check(occupied, targets.repeat_interleave(len(signs), dim=0) - 5 * directions, directions) > 100


def test_rays_from_inside(check):
    occupied = torch.rand(6, 6, 6) < 0.6
    origins = 6 * torch.rand(32, 3)
    origins[:12] = origins[:12].round()
    origins[12:20, 0] = 3
    assert check(occupied, origins, torch.randn(32, 3)) > 30


def test_leaps_over_empty_blocks_miss_nothing(check):
    occupied = torch.zeros(90, 70, 50, dtype=torch.bool)
    occupied[0, 0, 0] = occupied[-1, -1, -1] = True
    targets = (torch.rand(8, 3) * torch.tensor(occupied.shape)).long()
    occupied[targets.unbind(1)] = True
    directions = 30 * torch.randn(32, 3)
    assert check(occupied, targets.repeat(4, 1) + torch.rand(32, 3) - 4 * directions, directions) >= 32


def test_rays_that_are_not_rays_meet_nothing(device):
    voxels = grid_of(torch.ones(3, 3, 3, dtype=torch.bool, device=device)).voxels
    origins = torch.tensor([[math.nan, 1, 1], [math.inf, 1, 1], [-1, 1, 1], [1e30, 1, 1]], device=device)
    directions = torch.tensor([[1.0, 0, 0], [-1, 0, 0], [0, 0, 0], [1, 0, 0]], device=device)
    assert len(traverse(voxels, origins, directions).ray) == 0


def test_error_does_not_grow_along_a_ray():
    occupied = torch.ones(1024, 6, 6, dtype=torch.bool)
    grid = grid_of(occupied)
    origin, direction = torch.tensor([-3.3, 0.4, 5.7]), torch.tensor([0.73, 0.0037, -0.0031])
    chords = traverse(grid.voxels, origin[None], direction[None])
    cells, enter, leave = (
        torch.tensor(x, dtype=torch.float64) for x in zip(*exact_hits(occupied, origin, direction))
    )
    assert torch.equal(grid.positions[chords.voxel], cells.int())
    for side, t in ((-0.5, enter), (0.5, leave)):
        error = (chords.middle + side * chords.extent).T - (origin + t[:, None] * direction - cells)
        assert error.abs().max() < 3e-4  # a few float32 spacings at 1024
