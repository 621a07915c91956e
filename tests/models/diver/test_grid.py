from fractions import Fraction

import pytest
import torch

from fastnerf.models.diver.grid import cube
from tests.models.diver.fields import grid_of


def test_only_the_corners_of_live_voxels_are_vertices():
    grid = grid_of(torch.rand(6, 5, 4) < 0.2)
    corners = grid.positions[:, None] + cube(2, "cpu")
    assert torch.equal(grid.vertices, corners.flatten(0, 1).unique(dim=0))
    assert torch.equal(grid.vertices[grid.voxels.corners], corners)
    assert torch.equal(grid.find(grid.positions), torch.arange(len(grid)))
    assert (grid.find(torch.tensor([[-1, 0, 0], [0, 5, 0]], dtype=torch.int32)) < 0).all()


def test_empty_cells_never_overstate_their_distance_from_a_voxel():
    occupied = torch.rand(80, 9, 7) < 0.001
    occupied[0, 0, 0] = occupied[-1, -1, -1] = True
    occupied[2:75] = False
    grid = grid_of(occupied)
    distance = torch.cdist((~occupied).nonzero().float(), occupied.nonzero().float(), p=torch.inf).amin(dim=1)
    clear = -1 - grid.voxels.cells[~occupied]
    assert (clear < distance).all()
    assert (2 * clear >= distance - 2).all()


def test_splitting_keeps_the_field():
    coarse = grid_of(torch.rand(5, 5, 5) < 0.5)
    features, kept = torch.randn(len(coarse.vertices), 32), torch.rand(len(coarse)) < 0.7
    fine = coarse.split(kept, 4, [20, 18, 20])
    assert fine.positions.amax(dim=0).tolist() == [19, 17, 19]
    local = torch.rand(len(fine), 3)
    parent = coarse.find(fine.positions // 4)
    assert kept[parent].all()
    torch.testing.assert_close(
        fine.interpolate(fine.inherit(coarse, features, 4), torch.arange(len(fine)), local),
        coarse.interpolate(features, parent, (fine.positions % 4 + local) / 4),
    )


@pytest.mark.parametrize("factor", [Fraction(5, 4), Fraction(12, 5), Fraction(7, 2)])
def test_a_grid_splits_by_any_factor(factor):
    coarse, side = grid_of(torch.rand(5, 5, 5) < 0.5), int(5 * factor)
    fine = coarse.split(torch.ones(len(coarse), dtype=torch.bool), factor, [side] * 3)
    everywhere = cube(side, "cpu")
    inside = coarse.find(((everywhere + 0.5001) / float(factor)).int()) >= 0
    assert torch.equal(fine.positions.unique(dim=0), everywhere[inside]) and len(fine) == inside.sum()
    slopes = torch.randn(3, 32)  # a linear field is carried over exactly
    features = fine.inherit(coarse, coarse.points(coarse.vertices) @ slopes, factor)
    torch.testing.assert_close(features, fine.points(fine.vertices) @ slopes, rtol=0, atol=1e-4)


def test_neighbours_share_an_edge():
    grid = grid_of(torch.ones(2, 2, 2, dtype=torch.bool))
    steps = grid.vertices[grid.neighbours] - grid.vertices[:, None]
    assert steps.abs().sum(dim=2).max() == 1
    assert steps.abs().sum(dim=(1, 2))[[0, 13]].tolist() == [3, 6]  # a corner, the middle
