"""The exact mean of a voxel's corner features along a chord, as device functions over a tile of hits."""

import triton
import triton.language as tl

from fastnerf_kernels.diver import decoder_triton as mlp
from fastnerf_kernels.diver import voxels_torch

GAUSS, SCRAMBLE = tl.constexpr(voxels_torch.GAUSS), tl.constexpr(voxels_torch.SCRAMBLE)


@triton.jit
def chord_weights(
    positions_ptr: tl.tensor,
    jitter_ptr: tl.tensor,  # or None
    ray: tl.tensor,  # one for all hits or [hits], as is each part of `lines`
    lines: tl.tuple,
    voxel: tl.tensor,  # [hits], as are the next two
    began: tl.tensor,
    ended: tl.tensor,
) -> tl.tensor:  # [hits, 8]
    """Each corner's trilinear weight, averaged over the chord's two Gauss points or at one random point."""
    depth, length = (began + ended) / 2, ended - began
    spread = GAUSS * length
    if jitter_ptr is not None:
        along = tl.load(jitter_ptr + ray) + ((voxel.to(tl.int64) * SCRAMBLE) & 65535).to(tl.float32) / 65536
        depth, spread = depth + (along - tl.floor(along) - 0.5) * length, 0 * length
    near, far = 0.5, 0.5  # each point has half of the weight
    for axis in tl.static_range(3):
        origin, direction = lines[axis]
        position = tl.load(positions_ptr + 3 * voxel.to(tl.int64) + axis)
        middle = tl.minimum(tl.maximum(origin + direction * depth - position, 0.0), 1.0)[:, None]
        offset, upper = (direction * spread)[:, None], (tl.arange(0, 8)[None, :] & (4 >> axis)) != 0
        near *= tl.where(upper, middle - offset, 1 - (middle - offset))
        far *= tl.where(upper, middle + offset, 1 - (middle + offset))
    return near + far


@triton.jit
def chord_length(lines: tl.tuple, began: tl.tensor, ended: tl.tensor) -> tl.tensor:
    """In voxels."""
    x, y, z = lines[0][1], lines[1][1], lines[2][1]
    return (ended - began) * tl.sqrt(x * x + y * y + z * z)


@triton.jit
def row_offsets(row: tl.tensor) -> tl.tensor:
    return row.to(tl.int64)[:, None] * mlp.FEATURES + tl.arange(0, mlp.FEATURES)[None, :]


@triton.jit
def corner_offsets(corners_ptr: tl.tensor, voxel: tl.tensor) -> tl.tensor:  # [hits, 8, FEATURES]
    rows = tl.load(corners_ptr + voxel.to(tl.int64)[:, None, None] * 8 + tl.arange(0, 8)[None, :, None])
    return rows.to(tl.int64) * mlp.FEATURES + tl.arange(0, mlp.FEATURES)[None, None, :]


@triton.jit
def gather(features_ptr: tl.tensor, offsets: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return tl.sum(weights[:, :, None] * tl.load(features_ptr + offsets).to(tl.float32), axis=1)
