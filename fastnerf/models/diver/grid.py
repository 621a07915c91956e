"""A sparse set of voxels, and the tables that look them up. V counts voxels and P their vertices."""

import math
from fractions import Fraction
from functools import cached_property
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf_kernels.diver.traverse_torch import Voxels
from fastnerf_kernels.diver.voxels_torch import chord_weights, gather

LEAPS = (1, 1, 2, 4, 8, 16)  # their running sums are the radii of the empty blocks that rays leap over


def cube(side: int, device: torch.device) -> Tensor:  # [side³, 3] int32, z fastest
    return torch.ones(side, side, side, device=device).nonzero().int()


def dilate(mask: Tensor, shift: int = 1) -> Tensor:  # [X, Y, Z] bool
    """Add copies moved by `shift` along each axis in turn."""
    for axis, size in enumerate(mask.shape):
        if size > shift:
            source, mask = mask, mask.clone()
            mask.narrow(axis, 0, size - shift).logical_or_(source.narrow(axis, shift, size - shift))
            mask.narrow(axis, shift, size - shift).logical_or_(source.narrow(axis, 0, size - shift))
    return mask


def _parents(positions: Tensor, factor: Fraction | int) -> Tensor:
    """The voxels that hold the middles of these, in a grid `factor` times as coarse."""
    return (2 * positions + 1) * factor.denominator // (2 * factor.numerator)


class Grid:
    """Never modified. Voxels keep the order given, and vertices are sorted by position."""

    def __init__(
        self,
        positions: Tensor,  # [V, 3] distinct whole numbers; at least one
        frame: Tensor,  # [4] float32: where position zero lies, then voxels per unit of length
    ) -> None:
        self.positions, self.frame = positions.int().contiguous(), frame
        self.first = self.positions.amin(dim=0)  # the tables cover only the voxels' bounding box
        local = self.positions - self.first
        shape = (local.amax(dim=0) + 1).tolist()
        reached = torch.zeros(shape, dtype=torch.bool, device=positions.device)
        reached[local.unbind(1)] = True
        used = F.pad(reached, (0, 1) * 3)

        emptiness = torch.full(shape, -1, dtype=torch.int8, device=positions.device)
        for leap in LEAPS:
            reached = dilate(reached, leap)
            emptiness.sub_((~reached).to(torch.int8), alpha=leap)
        cells = emptiness.int()
        cells[local.unbind(1)] = torch.arange(len(local), dtype=torch.int32, device=positions.device)

        for axis in range(3):
            used = used | used.roll(1, axis)
        self.vertices = used.nonzero().int() + self.first  # [P, 3]
        rows = used.flatten().cumsum(dim=0, dtype=torch.int32).sub_(1).view_as(used)
        corners = torch.stack([rows[(local + corner).unbind(1)] for corner in cube(2, local.device)], dim=1)
        table_frame = torch.cat([frame[:3] + self.first / frame[3], frame[3:]])
        self.voxels = Voxels(cells, local.short(), corners, table_frame)

    def __len__(self) -> int:
        return len(self.positions)

    def points(self, positions: Tensor) -> Tensor:  # [N, 3] in voxels -> [N, 3] in units of length
        return self.frame[:3] + positions / self.frame[3]

    def find(self, positions: Tensor) -> Tensor:  # [N, 3] int32 -> [N]
        """The row of the voxel at each position; negative where there is none."""
        local = positions - self.first
        inside = ((local >= 0) & (local < local.new_tensor(self.voxels.cells.shape))).all(dim=1)
        return torch.where(inside, self.voxels.cells[(local * inside[:, None]).unbind(1)], -1)

    def around(self, values: Tensor, reduce: Literal["amax", "mean"]) -> Tensor:  # [V] each way
        """Values reduced over each voxel and those that touch it."""
        corners = self.voxels.corners.long()
        at_vertices = values.new_zeros(len(self.vertices))
        at_vertices.scatter_reduce_(
            0, corners.flatten(), values.repeat_interleave(8), reduce, include_self=False
        )
        return getattr(at_vertices[corners], reduce)(dim=1)

    def owners(self) -> tuple[Tensor, Tensor]:  # [P] each
        """For each vertex, the last voxel that has it, and as which corner."""
        corners = self.voxels.corners.flatten().long()
        slots = torch.arange(len(corners), device=corners.device)
        last = slots.new_zeros(len(self.vertices)).scatter_reduce_(0, corners, slots, "amax")
        return last // 8, last % 8

    def interpolate(self, features: Tensor, voxel: Tensor, local: Tensor) -> Tensor:
        """Features [N, 32] at points [N, 3] of the unit cubes of the voxels [N]."""
        return gather(features, self.voxels.corners[voxel], chord_weights(local.T, torch.zeros_like(local.T)))

    def split(self, chosen: Tensor, factor: Fraction | int, shape: list[int]) -> "Grid":
        """The voxels of a grid `factor` times as fine whose middles lie in the chosen, up to `shape`."""
        parents = self.positions[chosen, None]
        positions = parents * factor.numerator // factor.denominator + cube(
            math.ceil(factor) + (factor % 1 > 0), chosen.device
        )
        positions = positions[
            ((_parents(positions, factor) == parents) & (positions < positions.new_tensor(shape))).all(dim=2)
        ]
        return Grid(positions, torch.cat([self.frame[:3], self.frame[3:] * float(factor)]))

    def inherit(self, parent: "Grid", features: Tensor, factor: Fraction | int) -> Tensor:
        """The features [P, 32] that give the same field as those of the grid that this one was split from."""
        above = _parents(self.positions[self.owners()[0]], factor)
        return parent.interpolate(features, parent.find(above), self.vertices / float(factor) - above)

    @cached_property
    def neighbours(self) -> Tensor:  # [P, 6] int32
        """The vertices one edge away from each; itself where there is no edge."""
        corners = self.voxels.corners
        rows = torch.arange(len(self.vertices), dtype=torch.int32, device=corners.device)
        table = rows[:, None].repeat(1, 6)
        for axis in range(3):
            low, high = corners.view(-1, 2, 2, 2).unbind(dim=axis + 1)
            table[low, 2 * axis], table[high, 2 * axis + 1] = high, low
        return table
