"""Launching DIVeR's kernels to train, to draw, or to list hits."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from fastnerf_kernels import hardware
from fastnerf_kernels.diver.fused_triton import (
    DEPTH,
    RAW_TAU,
    RECORD,
    SUMS,
    WEIGHTED,
    march_backward,
    march_forward,
)
from fastnerf_kernels.diver.voxels_torch import Hits, Query, Sums

# Tiles of fewer than 64 rows keep the products off Hopper's warpgroup instructions, whose register operands
# some assemblers corrupt. A lone warp needs no barriers between warps as its rays march. These sizes were
# chosen from the compiler's register counts and have not been timed.
RAYS, FORWARD_WARPS = 16, 1
TILE, BACKWARD_WARPS = 16, 4
PROGRAMS_PER_PROCESSOR = 2


class _Records(NamedTuple):
    length: Tensor  # [1] int64
    owners: Tensor  # [capacity, 2] int32: ray and voxel
    records: Tensor  # [capacity, RECORD]
    codes: Tensor  # [R, 32] float16 encoded views, written only for rays with hits

    @classmethod
    def empty(cls, query: Query) -> "_Records":
        # Each hit raises one of a ray's three indices, so the list cannot overflow.
        origins, capacity = query.origins, len(query.origins) * sum(query.voxels.cells.shape)
        return cls(
            origins.new_zeros(1, dtype=torch.int64),
            origins.new_empty(capacity, 2, dtype=torch.int32),
            origins.new_empty(capacity, RECORD.value),
            origins.new_empty(len(origins), 32, dtype=torch.float16),
        )


def _launch(
    query: Query,
    peaks: Tensor | None = None,  # given when training, and then features are not folded
    records: _Records | None = None,
) -> Tensor:  # [R, SUMS]
    voxels, features, decoder, origins, directions, views, dtype, stop, jitter, rectified = query
    rays = origins, directions, views
    if dtype != torch.float16:
        raise ValueError(f"the kernels multiply in float16, not {dtype}")
    if any(x.dtype != torch.float32 or x.shape != (len(origins), 3) for x in rays):
        raise ValueError(f"rays must be float32 [R, 3], not {[(x.dtype, x.shape) for x in rays]}")
    if not all(x.is_contiguous() and x.device == origins.device for x in (*voxels, features, decoder, *rays)):
        raise ValueError(f"every tensor must be contiguous and on {origins.device}")
    sums = origins.new_empty(len(origins), SUMS.value)
    march_forward[(triton.cdiv(len(origins), RAYS),)](
        cells_ptr=voxels.cells,
        corners_ptr=voxels.corners,
        frame_ptr=voxels.frame,
        features_ptr=features.half(),
        decoder_ptr=decoder.half(),
        origins_ptr=origins,
        directions_ptr=directions,
        views_ptr=views,
        jitter_ptr=None if jitter is None else jitter.contiguous(),
        peaks_ptr=peaks,
        sums_ptr=sums,
        **{f"{name}_ptr": getattr(records, name, None) for name in _Records._fields},
        rays=len(origins),
        size_x=voxels.cells.shape[0],
        size_y=voxels.cells.shape[1],
        size_z=voxels.cells.shape[2],
        stop=float(stop),
        W=decoder.shape[1],
        FOLDED=peaks is None,
        RECTIFIED=rectified,
        RAYS=RAYS,
        num_warps=FORWARD_WARPS,
    )
    return sums


class _March(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, decoder: Tensor, query: Query, peaks: Tensor) -> Tensor:
        query = query._replace(features=features.half(), decoder=decoder.half())
        records = _Records.empty(query) if any(ctx.needs_input_grad) else None
        sums = _launch(query, peaks, records)
        ctx.save_for_backward(query.voxels.corners, query.features, query.decoder, sums, *(records or ()))
        ctx.rectified = query.rectified
        return sums

    @staticmethod
    def backward(ctx: Any, d_sums: Tensor) -> tuple[Tensor | None, ...]:
        corners, features, decoder, sums, length, owners, records, codes = ctx.saved_tensors
        d_features = torch.zeros_like(features, dtype=torch.float32)
        d_decoder = torch.zeros_like(decoder, dtype=torch.float32)
        _, processors = hardware.properties(sums.device)
        march_backward[(PROGRAMS_PER_PROCESSOR * processors,)](
            corners_ptr=corners,
            features_ptr=features,
            decoder_ptr=decoder,
            length_ptr=length,
            owners_ptr=owners,
            records_ptr=records,
            codes_ptr=codes,
            sums_ptr=sums,
            d_sums_ptr=d_sums.contiguous(),
            d_features_ptr=d_features,
            d_decoder_ptr=d_decoder,
            W=decoder.shape[1],
            RECTIFIED=ctx.rectified,
            TILE=TILE,
            num_warps=BACKWARD_WARPS,
        )
        return d_features, d_decoder, None, None


def march(query: Query, peaks: Tensor) -> Sums:
    leaves = (x if torch.is_grad_enabled() else x.detach() for x in (query.features, query.decoder))
    rgb, rest = _March.apply(*leaves, query, peaks).split([3, 4], dim=1)
    depth, opacity, sparsity, count = rest.unbind(dim=1)
    return Sums(rgb, depth, opacity, sparsity, count.detach())


def hits(query: Query) -> Hits:
    found = _Records.empty(query)
    _launch(query, records=found)
    length = int(found.length)  # waits for the device
    records = found.records[:length].clone()  # frees the unused capacity
    tau = records[:, RAW_TAU.value].relu()
    return Hits(found.owners[:length, 0].long(), records[:, DEPTH.value], tau, records[:, :3])


def draw(query: Query) -> Tensor:
    return _launch(query)[:, : WEIGHTED.value]
