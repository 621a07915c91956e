"""Exact traversal of a sparse voxel grid.

V counts occupied voxels and P their vertices. A ray makes one *hit* in each occupied voxel that it crosses,
and H counts the hits. A voxel owns its lower faces but not its upper ones.
"""

from typing import NamedTuple

import torch
from torch import Tensor

SHORTEST = 1e-4  # chord, in voxels; rounding alone makes shorter ones where a ray meets an edge
PARALLEL = 1e-20  # stands in for a zero direction, whose crossings would be 0 / 0
SLABS = 4  # layers of voxels that one look-up can skip


class Voxels(NamedTuple):
    # [X, Y, Z] int32: a voxel's row in V, or -1 - r if all is empty for r voxels around it
    cells: Tensor
    positions: Tensor  # [V, 3] int16 indices into `cells`
    corners: Tensor  # [V, 8] int32 rows in P; corner (x, y, z) is column 4x + 2y + z
    frame: Tensor  # [4] float32: the lowest corner of `cells`, then voxels per unit of length


class Chords(NamedTuple):
    """Hits ray by ray, front to back."""

    ray: Tensor  # [H] int64
    voxel: Tensor  # [H] int32
    depth: Tensor  # [H] `t` at the middle
    middle: Tensor  # [3, H] in the voxel's own unit cube
    extent: Tensor  # [3, H] exit minus entry


def traverse(
    voxels: Voxels,
    origins: Tensor,  # [R, 3]
    directions: Tensor,  # [R, 3]
    last: Tensor | None = None,  # [R] the `t` at which rays end
) -> Chords:
    """Every hit, with each crossing computed from the ray's origin so that no error accumulates.

    Axes are mirrored and permuted until a ray ascends all three, the first one fastest. Between two planes
    of that axis it then crosses each other axis at most once, so nothing needs sorting.
    """
    cells, device = voxels.cells.flatten(), origins.device
    origins = ((origins - voxels.frame[:3]) * voxels.frame[3]).T.contiguous()
    directions = (directions * voxels.frame[3]).T.contiguous()
    shape, strides = torch.tensor([voxels.cells.shape, voxels.cells.stride()], device=device)[..., None].int()
    mirrored, speed = directions < 0, directions.abs().clamp(min=PARALLEL)
    start = torch.where(mirrored, shape - origins, origins)
    near, far = (-start / speed).amax(dim=0).clamp(min=0), ((shape - start) / speed).amin(dim=0)
    far = far if last is None else far.minimum(last)
    axes = (speed.max(dim=0).indices + torch.arange(3, device=device)[:, None]) % 3
    spans = torch.cat([start.gather(0, axes), speed.gather(0, axes), near[None], far[None]])
    steps = torch.cat(
        [
            (shape - 1).expand_as(axes).gather(0, axes),
            torch.where(mirrored, -strides, strides).gather(0, axes),
            (mirrored * (shape - 1) * strides).sum(dim=0, keepdim=True, dtype=torch.int32),
        ]
    )
    ray, plane = _near_content(cells, spans, steps, max(voxels.cells.shape))
    voxel, times = _cross_slabs(cells, _columns(spans, ray), _columns(steps, ray), plane)

    shortest = (SHORTEST / directions.square().sum(dim=0).sqrt()).index_select(0, ray)
    group, piece = ((voxel >= 0) & (times.diff(dim=0) > shortest)).T.nonzero(as_tuple=True)
    hit = piece * len(ray) + group
    enter, leave = times.flatten().index_select(0, hit), times[1:].flatten().index_select(0, hit)
    ray, voxel, depth = ray.index_select(0, group), voxel.flatten().index_select(0, hit), (enter + leave) / 2
    directions = _columns(directions, ray)
    middle = _columns(origins, ray).addcmul_(directions, depth) - voxels.positions.index_select(0, voxel).T
    return Chords(ray, voxel, depth, middle.clamp_(0, 1), directions.mul_(leave - enter))


def _columns(table: Tensor, index: Tensor) -> Tensor:
    return table.gather(1, index.expand(len(table), -1))


def _near_content(cells: Tensor, spans: Tensor, steps: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """The ray and first plane of each group of slabs that may hold a hit."""
    start, speed, (near, far) = spans[..., None].split(3)
    last, strides, (cell,) = steps[..., None].split(3)
    planes = torch.arange(0, longest, SLABS, device=cells.device, dtype=spans.dtype)
    t, half = (planes + SLABS / 2 - start[0]) / speed[0], SLABS / 2 / speed[0]
    index = torch.addcmul(start, speed, t).int().clamp_(min=0).clamp_(max=last).mul_(strides)
    clear = cells.index_select(0, (cell + index[0] + index[1] + index[2]).flatten()).view_as(t)
    ray, group = ((clear > -1 - SLABS // 2) & (t > near - half) & (t < far + half)).nonzero(as_tuple=True)
    return ray, planes.index_select(0, group)


def _cross_slabs(cells: Tensor, spans: Tensor, steps: Tensor, plane: Tensor) -> tuple[Tensor, Tensor]:
    """Three pieces a slab, some of no length: their cells [3 SLABS, G] and the times between them."""
    start, speed, (near, far) = spans[:, None].split(3)
    last, strides, (cell,) = steps[:, None].split(3)
    planes = plane + torch.arange(SLABS + 1, device=plane.device)[:, None]
    times = ((planes - start[0]) / speed[0]).clamp_(min=near).clamp_(max=far)
    enter, leave = times[:-1], times[1:]
    index = torch.addcmul(start[1:], speed[1:], enter).int().clamp_(min=0).clamp_(max=last[1:])
    y, z = ((index + 1 - start[1:]) / speed[1:]).clamp_(min=enter).clamp_(max=leave)
    cell = cell + planes[:-1].int() * strides[0] + index[0] * strides[1] + index[1] * strides[2]
    pieces = [cell, cell + strides[2] + (y < z) * (strides[1] - strides[2]), cell + (strides[1] + strides[2])]
    found = cells.index_select(0, torch.stack(pieces, dim=1).flatten().clamp_(0, len(cells) - 1))
    between = torch.stack([enter, torch.minimum(y, z), torch.maximum(y, z)], dim=1).flatten(0, 1)
    return found.view_as(between), torch.cat([between, times[-1:]])
