"""Launching DIVeR's kernels to train, to draw, or to list hits."""

from typing import Any

import torch
import triton
from torch import Tensor

from fastnerf_kernels import hardware
from fastnerf_kernels.diver.decoder_torch import FEATURES
from fastnerf_kernels.diver.decoder_triton import DEPTH, OPACITY, VALUES
from fastnerf_kernels.diver.draw_triton import draw_kernel
from fastnerf_kernels.diver.march_triton import SLOPES, backward_kernel, shade_kernel, trace_kernel
from fastnerf_kernels.diver.voxels_torch import Hits, Query, Sums

# Tiles of fewer than 64 rows keep the products off Hopper's warpgroup instructions, whose register operands
# some assemblers corrupt. A lone warp needs no barriers between warps as its rays march.
# These sizes have not been timed on a GPU.
DRAW = {"RAYS": 16, "num_warps": 1}
TRACE = {"RAYS": 32, "num_warps": 1}
SHADE = {"RAYS": 16, "HITS": 16, "num_warps": 1}
BACKWARD = {"TILE": 32, "num_warps": 4}
PROGRAMS_PER_PROCESSOR = 2  # of the backward kernel


def _launch(kernel: triton.JITFunction, programs: int, named: dict[str, Any], tiles: dict[str, int]) -> None:
    """Pass the kernel those of the `named` values that it takes. A tensor `x` is its `x_ptr`."""
    taken = {name: named[name.removesuffix("_ptr")] for name in kernel.arg_names if name not in tiles}
    kernel[(programs,)](**taken, **tiles, enable_fp_fusion=True)


def _checked(query: Query) -> dict[str, Any]:
    """The kernels' arguments that come from a query."""
    voxels, features, decoder, origins, directions, views, dtype, stop, jitter, rectified, *_ = query
    rays = origins, directions, views
    if dtype != torch.float16:
        raise ValueError(f"the kernels multiply in float16, not {dtype}")
    if any(x.dtype != torch.float32 or x.shape != (len(origins), 3) for x in rays):
        raise ValueError(f"rays must be float32 [R, 3], not {[(x.dtype, x.shape) for x in rays]}")
    if not all(x.is_contiguous() and x.device == origins.device for x in (*voxels, features, decoder, *rays)):
        raise ValueError(f"every tensor must be contiguous and on {origins.device}")
    return {
        **query._asdict(),
        **voxels._asdict(),
        **dict(zip(("size_x", "size_y", "size_z"), voxels.cells.shape)),
        "jitter": None if jitter is None else jitter.contiguous(),
        "rays": len(origins),
        # Hits of one ray, since each raises one of its three indices. A contracted ray can turn back, and
        # ends at this many, though even a full grid gives it only about four fifths of them.
        "most": sum(voxels.cells.shape),
        "stop": float(stop),
        "W": decoder.shape[1],
        "RECTIFIED": rectified,
        "SMOOTH": query.smooth,
        "CONTRACTED": query.contracted,
    }


class _March(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, decoder: Tensor, query: Query, peaks: Tensor
    ) -> tuple[Tensor, ...]:
        named, new = _checked(query), query.origins.new_empty
        rays, slots = named["rays"], named["rays"] * named["most"]
        lists = triton.cdiv(rays, SHADE["RAYS"])
        saved = {
            "corners": query.voxels.corners,
            "decoder": decoder,
            "codes": new(rays, 32, dtype=torch.float16),
            "rgb": new(rays, 3),
            "depth": new(rays),
            "opacity": new(rays),
            "moments": new(rays, 2),
            "totals": query.origins.new_zeros(2),
            "lengths": new(lists, dtype=torch.int32),
            "owners": new(slots, 2, dtype=torch.int32),
            "slopes": new(slots, SLOPES.value),
            "weights": new(slots, 8, dtype=torch.float16),
            "means": new(slots, FEATURES, dtype=torch.float16),
        }
        named |= saved | {
            "shifts": new(rays, named["W"]),
            "counts": new(rays, dtype=torch.int32),
            "voxels": new(slots, dtype=torch.int32),
            "spans": new(slots, 2),
            "hits": new(rays, dtype=torch.int32),
            "peaks": peaks.view(torch.int32),  # positive floats are ordered as their bits are
        }
        _launch(trace_kernel, triton.cdiv(rays, TRACE["RAYS"]), named, TRACE)
        _launch(shade_kernel, lists, named, SHADE)
        ctx.save_for_backward(*saved.values())
        ctx.names, ctx.shape = list(saved), features.shape
        ctx.numbers = {"lists": lists, "room": SHADE["RAYS"] * named["most"], "W": named["W"]}
        ctx.set_materialize_grads(False)
        named["sparsity"] = torch.div(*saved["totals"])
        return tuple(named[name] for name in Sums._fields)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *d_sums: Tensor | None) -> tuple[Tensor | None, ...]:
        named = dict(zip(ctx.names, ctx.saved_tensors)) | ctx.numbers
        named |= {f"d_{name}": x if x is None else x.contiguous() for name, x in zip(Sums._fields, d_sums)}
        sizes = [ctx.shape.numel(), named["decoder"].numel()]
        d_features, d_decoder = named["rgb"].new_zeros(sum(sizes)).split(sizes)
        named |= {"d_features": d_features, "d_decoder": d_decoder}
        arch, processors = hardware.properties(d_features.device)
        tiles = BACKWARD | ({"TILE": 16} if arch < 90 else {})  # there, ptxas 12.9 spills a tile of 32
        _launch(backward_kernel, PROGRAMS_PER_PROCESSOR * processors, named, tiles)
        return d_features.view(ctx.shape), d_decoder.view_as(named["decoder"]), None, None


def march(query: Query, peaks: Tensor) -> Sums:
    return Sums(*_March.apply(query.features, query.decoder, query, peaks))


def _draw(query: Query, length: Tensor | None, owners: Tensor | None, listed: Tensor | None) -> Tensor:
    sums = query.origins.new_empty(len(query.origins), VALUES.value)
    named = _checked(query) | {"sums": sums, "length": length, "owners": owners, "listed": listed}
    _launch(draw_kernel, triton.cdiv(len(sums), DRAW["RAYS"]), named, DRAW)
    return sums


def hits(query: Query) -> Hits:
    slots, length = len(query.origins) * sum(query.voxels.cells.shape), query.origins.new_zeros(1).long()
    owners, listed = length.new_empty(slots), query.origins.new_empty(slots, VALUES.value)
    _draw(query, length, owners, listed)
    count = int(length)  # waits for the device
    owners, listed = owners[:count].clone(), listed[:count].clone()  # frees the unused room
    return Hits(owners, listed[:, DEPTH.value], listed[:, OPACITY.value], listed[:, :3])


def draw(query: Query) -> Tensor:
    return _draw(query, None, None, None)
