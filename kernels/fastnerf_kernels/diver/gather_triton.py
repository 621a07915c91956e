"""The exact mean of a voxel's corner features along a chord, as device functions over a tile of hits."""

import triton
import triton.language as tl

from fastnerf_kernels.diver import decoder_triton as mlp
from fastnerf_kernels.diver import voxels_torch

GAUSS = tl.constexpr(voxels_torch.GAUSS)


@triton.jit
def _linear_weights(axis: tl.tuple, UPPER: tl.constexpr) -> tuple:
    """A corner's weight along one axis at the chord's two Gauss points."""
    middle, step = axis[0] if UPPER else 1 - axis[0], axis[1] * (GAUSS if UPPER else -GAUSS)
    return middle - step, middle + step


@triton.jit
def corner_weight(chords: tl.tuple, CORNER: tl.constexpr) -> tl.tensor:  # [hits, 1]
    u = _linear_weights(chords[0], CORNER & 4)
    v = _linear_weights(chords[1], CORNER & 2)
    w = _linear_weights(chords[2], CORNER & 1)
    return ((u[0] * v[0] * w[0] + u[1] * v[1] * w[1]) * 0.5)[:, None]


@triton.jit
def corner_rows(corners_ptr: tl.tensor, voxel: tl.tensor) -> tuple:
    """The eight vertices of each voxel, from one load; row zero where there is no voxel."""
    offsets = voxel.to(tl.int64)[:, None] * 8 + tl.arange(0, 8)[None, :]
    rows = tl.load(corners_ptr + offsets, mask=voxel[:, None] >= 0, other=0)
    z0, z1 = tl.split(tl.reshape(rows, (voxel.shape[0], 2, 2, 2)))
    y0z0, y1z0 = tl.split(z0)
    y0z1, y1z1 = tl.split(z1)
    a, b, c, d = tl.split(y0z0), tl.split(y0z1), tl.split(y1z0), tl.split(y1z1)
    return a[0], b[0], c[0], d[0], a[1], b[1], c[1], d[1]


@triton.jit
def row_offsets(row: tl.tensor) -> tl.tensor:
    return row.to(tl.int64)[:, None] * mlp.FEATURES + tl.arange(0, mlp.FEATURES)[None, :]


@triton.jit
def chord_mean(features_ptr: tl.tensor, rows: tl.tuple, chords: tl.tuple) -> tl.tensor:
    features = ()
    for corner in tl.static_range(8):  # all are in flight before any is needed
        features += (tl.load(features_ptr + row_offsets(rows[corner])),)  # type: ignore[assignment]
    lower, upper = 0.0, 0.0
    for corner in tl.static_range(4):
        lower += corner_weight(chords, corner) * features[corner].to(tl.float32)
        upper += corner_weight(chords, corner + 4) * features[corner + 4].to(tl.float32)
    # After a plain addition, the compiler would move all eight loads into the product's layout.
    return tl.sum(tl.join(lower, upper), axis=2)
