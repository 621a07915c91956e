"""Rays in contracted space, as device functions over a tile of them. `contraction_torch` defines the terms.

A ray is its origin and direction along each axis, and so are a piece's `lines`, in voxels. A region is a
tuple (offset, slope, x, y, z): its reach along the ray, and its face's normal, or zero for the cube.
Without CONTRACTED, a ray is one endless piece.
"""

import triton
import triton.language as tl

from fastnerf_kernels.diver import contraction_torch

ARM = tl.constexpr(contraction_torch.ARM)
HORIZON = tl.constexpr(contraction_torch.HORIZON)
GAP = tl.constexpr(contraction_torch.GAP)
NEVER = tl.constexpr(1e30)


@triton.jit
def load_ray(origins_ptr: tl.tensor, directions_ptr: tl.tensor, ray: tl.tensor) -> tuple:
    origin, direction = origins_ptr + 3 * ray, directions_ptr + 3 * ray
    return (
        (tl.load(origin), tl.load(direction)),
        (tl.load(origin + 1), tl.load(direction + 1)),
        (tl.load(origin + 2), tl.load(direction + 2)),
    )


@triton.jit
def _in_voxels(line: tl.tuple, frame_ptr: tl.tensor, AXIS: tl.constexpr) -> tuple:
    scale = tl.load(frame_ptr + 3)
    return (line[0] - tl.load(frame_ptr + AXIS)) * scale, line[1] * scale


@triton.jit
def in_voxels(ray: tl.tuple, frame_ptr: tl.tensor) -> tuple:
    return (
        _in_voxels(ray[0], frame_ptr, 0),
        _in_voxels(ray[1], frame_ptr, 1),
        _in_voxels(ray[2], frame_ptr, 2),
    )


@triton.jit
def _region(ray: tl.tuple, t: tl.tensor, floor: tl.tensor) -> tuple:
    """That of the largest reach at `t`, among those whose slope is above `floor`."""
    zero = tl.zeros(t.shape, tl.float32)
    offset, slope, x, y, z = zero + 1, zero, zero, zero, zero
    most = tl.where(zero > floor, 1.0, -NEVER)
    for face in tl.static_range(6):
        origin, direction = ray[face % 3]
        origin, direction = origin * (1 - face // 3 * 2), direction * (1 - face // 3 * 2)
        reach = origin + direction * t
        larger = (zero + direction > floor) & (reach > most)
        most = tl.where(larger, reach, most)
        offset, slope = tl.where(larger, origin, offset), tl.where(larger, direction, slope)
        x = tl.where(larger, 1.0 * (face == 0) - 1.0 * (face == 3), x)
        y = tl.where(larger, 1.0 * (face == 1) - 1.0 * (face == 4), y)
        z = tl.where(larger, 1.0 * (face == 2) - 1.0 * (face == 5), z)
    return offset, slope, x, y, z


@triton.jit
def _crossing(offset: tl.tensor, slope: tl.tensor) -> tl.tensor:
    """The `t` at which a line that rises passes zero."""
    return tl.where(slope > 0, -offset / tl.where(slope > 0, slope, 1.0), NEVER)


@triton.jit
def _contracted(line: tl.tuple, normal: tl.tensor, timing: tl.tuple) -> tuple:
    began, reach, slope = timing
    sideways = (line[0] + line[1] * began) / reach
    return sideways + ARM * normal * (1 - 1 / reach), line[1] - slope * (sideways - ARM * normal / reach)


@triton.jit
def _piece(
    ray: tl.tuple, frame_ptr: tl.tensor, region: tl.tuple, began: tl.tensor, ended: tl.tensor
) -> tuple:
    offset, slope, x, y, z = region
    timing = began, tl.maximum(offset + slope * began, 1.0), slope
    lines = _contracted(ray[0], x, timing), _contracted(ray[1], y, timing), _contracted(ray[2], z, timing)
    return in_voxels(lines, frame_ptr), (ended - began) / tl.maximum(offset + slope * ended, 1.0), timing


@triton.jit
def _gap(region: tl.tuple, t: tl.tensor) -> tl.tensor:
    reach = tl.minimum(tl.maximum(region[0] + region[1] * t, 1.0), HORIZON)
    return GAP * reach * reach


@triton.jit
def first_turn(real: tl.tensor) -> tuple:
    """A turn is the `t` at which a ray enters a region, the slope of the one before, and whether it does."""
    return tl.zeros(real.shape, tl.float32), tl.full(real.shape, -NEVER, tl.float32), real


@triton.jit
def next_piece(ray: tl.tuple, frame_ptr: tl.tensor, turn: tl.tuple, CONTRACTED: tl.constexpr) -> tuple:
    """The lines, last `s` and timing of the piece that begins at a turn, and the next turn."""
    t, floor, going = turn
    if CONTRACTED:
        region = _region(ray, t, floor)
        offset, slope = region[0], region[1]
        crossing, horizon = _crossing(1 - offset, -slope), tl.full(t.shape, NEVER, tl.float32)
        for face in tl.static_range(6):
            origin, direction = ray[face % 3]
            origin, direction = origin * (1 - face // 3 * 2), direction * (1 - face // 3 * 2)
            crossing = tl.minimum(crossing, _crossing(origin - offset, direction - slope))
            horizon = tl.minimum(horizon, _crossing(origin - HORIZON, direction))
        ended = tl.maximum(tl.minimum(crossing, horizon), t)
        pace = tl.rsqrt(ray[0][1] * ray[0][1] + ray[1][1] * ray[1][1] + ray[2][1] * ray[2][1])
        began = t + pace * _gap(region, t)
        lines, last, timing = _piece(ray, frame_ptr, region, began, ended - pace * _gap(region, ended))
        turn = ended, slope, going & (crossing < horizon)
    else:
        lines, last, timing = in_voxels(ray, frame_ptr), tl.full(t.shape, NEVER, tl.float32), (t, t, t)
        turn = t, floor, tl.zeros(t.shape, tl.int1)
    return lines, last, timing, turn


@triton.jit
def along_ray(s: tl.tensor, timing: tl.tuple, CONTRACTED: tl.constexpr) -> tl.tensor:
    """The ray's `t` at a place on a piece."""
    if CONTRACTED:
        s = timing[0] + timing[1] * s / (1 - timing[2] * s)
    return s


@triton.jit
def chord(
    ray: tl.tuple, frame_ptr: tl.tensor, began: tl.tensor, ended: tl.tensor, CONTRACTED: tl.constexpr
) -> tuple:
    """Of hits between two values of `t`: their lines, their ends on those, and `t` at their middles."""
    if CONTRACTED:
        region = _region(ray, (began + ended) / 2, -NEVER)
        lines, ended, timing = _piece(ray, frame_ptr, region, began, ended)
        began, depth = tl.zeros(ended.shape, tl.float32), along_ray(ended / 2, timing, True)
    else:
        lines, depth = in_voxels(ray, frame_ptr), (began + ended) / 2
    return lines, began, ended, depth
