"""Exact traversal, as device functions over a tile of rays.

Each axis is mirrored so that the ray ascends it, and is described by a tuple (start, speed, pace, size,
mirrored) in voxel units, where pace is 1 / speed. A ray's place is a tuple (i, j, k, t, last): integer
indices, the `t` at which it came into that cell, and the `t` at which it ends.
"""

import triton
import triton.language as tl

from fastnerf_kernels.diver import traverse_torch

SHORTEST = tl.constexpr(traverse_torch.SHORTEST)
PARALLEL = tl.constexpr(traverse_torch.PARALLEL)


@triton.jit
def mirror(line: tl.tuple, size: tl.tensor) -> tuple:
    origin, direction = line
    mirrored = direction < 0
    speed = tl.maximum(tl.abs(direction), PARALLEL)
    return tl.where(mirrored, size - origin, origin), speed, 1 / speed, tl.cast(size, tl.int32), mirrored


@triton.jit
def _crossing(axis: tl.tuple, plane: tl.tensor) -> tl.tensor:
    return (plane - axis[0]) * axis[2]


@triton.jit
def _index(axis: tl.tuple, t: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum((axis[0] + axis[1] * t).to(tl.int32), low), high)


@triton.jit
def _unmirrored(axis: tl.tuple, index: tl.tensor) -> tl.tensor:
    return tl.where(axis[4], axis[3] - 1 - index, index)


@triton.jit
def _advance(
    axis: tl.tuple, index: tl.tensor, clear: tl.tensor, crossing: tl.tensor, t: tl.tensor
) -> tl.tensor:
    """The index at `t`. Only the axes that end the step need be exact, and rounding never turns one back."""
    return tl.where(crossing > t, _index(axis, t, index, index + clear), index + clear + 1)


@triton.jit
def enter(x: tl.tuple, y: tl.tuple, z: tl.tuple, last: tl.tensor) -> tuple:
    """Each ray's first place in the grid, and whether it has one."""
    near = tl.maximum(tl.maximum(_crossing(x, 0), _crossing(y, 0)), tl.maximum(_crossing(z, 0), 0.0))
    inside = (near < _crossing(x, x[3])) & (near < _crossing(y, y[3])) & (near < _crossing(z, z[3]))
    inside &= near < last
    near = tl.where(inside, near, 0.0)
    return (
        _index(x, near, 0, x[3] - 1),
        _index(y, near, 0, y[3] - 1),
        _index(z, near, 0, z[3] - 1),
        near,
        last,
    ), inside


@triton.jit
def step(
    cells_ptr: tl.tensor, x: tl.tuple, y: tl.tuple, z: tl.tuple, place: tl.tuple, going: tl.tensor
) -> tuple:
    """Move the rays that are `going` through one voxel, or over one empty block. It raises an index of each.

    Gives the voxel (negative if that was no hit), the new places, and which of the rays are still inside.
    """
    i, j, k, t, last = place
    offset = (_unmirrored(x, i) * y[3] + _unmirrored(y, j)) * z[3] + _unmirrored(z, k)
    cell = tl.load(cells_ptr + offset, mask=going, other=-1)
    clear = tl.maximum(-1 - cell, 0)
    at_x, at_y, at_z = _crossing(x, i + clear + 1), _crossing(y, j + clear + 1), _crossing(z, k + clear + 1)
    leave = tl.minimum(tl.minimum(at_x, at_y), tl.minimum(at_z, last))
    shortest = tl.rsqrt(x[1] * x[1] + y[1] * y[1] + z[1] * z[1]) * SHORTEST
    voxel = tl.where(leave - t > shortest, cell, -1)
    i = tl.where(going, _advance(x, i, clear, at_x, leave), i)
    j = tl.where(going, _advance(y, j, clear, at_y, leave), j)
    k = tl.where(going, _advance(z, k, clear, at_z, leave), k)
    t = tl.where(going, tl.maximum(t, leave), t)
    return voxel, (i, j, k, t, last), going & (i < x[3]) & (j < y[3]) & (k < z[3]) & (t < last)


@triton.jit
def next_hit(
    cells_ptr: tl.tensor, x: tl.tuple, y: tl.tuple, z: tl.tuple, place: tl.tuple, going: tl.tensor
) -> tuple:
    """Step each ray through its next hit: as `step`, and also the `t` at which that began."""
    voxel, began = tl.full(going.shape, -1, tl.int32), place[3]
    searching = going
    while tl.max(searching.to(tl.int32)) > 0:
        began = tl.where(searching, place[3], began)
        found, place, inside = step(cells_ptr, x, y, z, place, searching)
        voxel, going = tl.maximum(voxel, found), tl.where(searching, inside, going)
        searching = inside & (found < 0)
    return voxel, place, going, began
