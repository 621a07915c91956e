"""From the raw outputs' gradients to the weights', over live samples only.

The list's length stays on the device. Launches cover every possible chunk and leave at once past its end,
so shapes are fixed and memory is bounded. No two programs add to one address, so results are repeatable.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastnerf_kernels import hardware
from fastnerf_kernels.interpreting_triton import loop_bound
from fastnerf_kernels.nerf import layout
from fastnerf_kernels.nerf.encoding_triton import load_vector, point_on_ray
from fastnerf_kernels.nerf.field_torch import Field
from fastnerf_kernels.nerf.field_triton import (
    HEAD,
    RAW,
    RAW_WIDTH,
    VIEW_WIDTH,
    WIDTH,
    matrix_row,
    product,
    relay,
    store_tile,
)
from fastnerf_kernels.nerf.live_triton import Live
from fastnerf_kernels.nerf.packing_triton import Packed
from fastnerf_kernels.nerf.render_torch import Options, Samples

CHUNK = 131072  # live samples at a time; each holds 9 KB of activations and gradients
GRADIENTS = tl.constexpr(layout.LAYERS * WIDTH.value)  # a sample's row of them, before each activation
HEIGHT = tl.constexpr(128)  # rows of the stream whose gradient one program sums


@triton.jit
def through_relu(d: tl.tensor, h_ptr: tl.tensor) -> tl.tensor:
    return tl.where(tl.load(h_ptr + tl.arange(0, d.shape[1])[None, :]) > 0, d.to(tl.float16), 0.0)


@triton.jit(do_not_specialize=["start", "chunk", "most", "length"])
def chain_kernel(
    matrices_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    origins_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    views_ptr: tl.tensor,
    t_ptr: tl.tensor,
    d_raw_ptr: tl.tensor,
    samples_ptr: tl.tensor,
    total_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    activations_ptr: tl.tensor,
    gradients_ptr: tl.tensor,
    start: tl.tensor,
    chunk: tl.tensor,
    most: tl.tensor,
    length: tl.tensor,
    RADIUS: tl.constexpr,
    AT: tl.constexpr,
    LANES: tl.constexpr,
    SLAB: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program runs a tile of live samples forward again, keeping every activation, and then backward."""
    total = tl.load(total_ptr)
    kept = tl.minimum(total, most)
    end = tl.minimum(kept - start, chunk)
    head_ptr = matrices_ptr + AT.head * WIDTH
    first = tl.program_id(0) * LANES
    while first < end:
        row = first + tl.arange(0, LANES)
        used = row < end
        sample = tl.load(samples_ptr + (start + row).to(tl.int64) * total // kept, used, other=0)
        row_ptr = activations_ptr + row[:, None] * (AT.hidden + HEAD * WIDTH)
        h_ptr, d_ptr = row_ptr + AT.hidden, gradients_ptr + row[:, None] * GRADIENTS
        d_head_ptr = d_ptr + HEAD * WIDTH

        column = tl.arange(0, SLAB)[None, :]
        d_raw = tl.load(d_raw_ptr + 4 * sample[:, None] + column, used[:, None] & (column < 4), other=0.0)
        tl.store(d_head_ptr + RAW + column, d_raw * tl.load(scales_ptr))
        ray = sample // length
        origin, direction = load_vector(origins_ptr, ray, used), load_vector(directions_ptr, ray, used)
        point = point_on_ray(origin, direction, tl.load(t_ptr + sample, used, other=0.0), RADIUS)
        view = load_vector(views_ptr, ray, used)
        relay(row_ptr, point, view, matrices_ptr, biases_ptr, AT, HEAD.value, SLAB, STAGES)

        d_view = tl.zeros((LANES, VIEW_WIDTH), tl.float32)
        if AT.directions > 0:
            colour_ptr = matrices_ptr + AT.colour * WIDTH + RAW
            # With a thinner slab, ptxas 12.9 serialises all of this kernel's products on Hopper.
            d_view = product(d_view, d_head_ptr + RAW, colour_ptr, SLAB, SLAB, 1, True)
            store_tile(d_head_ptr, through_relu(d_view, row_ptr))
        else:
            store_tile(d_head_ptr, d_view)
        d_last = tl.zeros((LANES, WIDTH), tl.float32)
        d_last = product(d_last, d_head_ptr, head_ptr, RAW + SLAB, SLAB, STAGES, True)
        store_tile(d_head_ptr - WIDTH, through_relu(d_last, h_ptr + (HEAD - 1) * WIDTH))
        for back in range(1, HEAD):
            layer = HEAD - back
            d, matrix_ptr = tl.zeros((LANES, WIDTH), tl.float32), matrices_ptr + matrix_row(layer, AT) * WIDTH
            h = tl.load(h_ptr + (layer - 1) * WIDTH + tl.arange(0, WIDTH)[None, :])  # arrives meanwhile
            d = product(d, d_ptr + layer * WIDTH, matrix_ptr, WIDTH, SLAB, STAGES, True)
            store_tile(d_ptr + (layer - 1) * WIDTH, tl.where(h > 0, d.to(tl.float16), 0.0))
        first += tl.num_programs(0) * LANES


@triton.jit
def _accumulate(out_ptr: tl.tensor, tile: tl.tensor, mask: tl.tensor, start: tl.tensor) -> None:
    if start > 0:
        tile += tl.load(out_ptr, mask)
    tl.store(out_ptr, tile, mask)


@triton.jit(do_not_specialize=["start", "chunk", "most"])
def weight_gradient_kernel(
    activations_ptr: tl.tensor,
    gradients_ptr: tl.tensor,
    pieces_ptr: tl.tensor,  # see `layout.pieces`
    total_ptr: tl.tensor,
    partial_ptr: tl.tensor,  # [splits, rows, WIDTH] written for the first chunk, and added to for the others
    start: tl.tensor,
    chunk: tl.tensor,
    most: tl.tensor,
    AT: tl.constexpr,
    SLAB: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Program (piece, split) sums activation x gradient over its share of the samples, for one piece."""
    end = tl.minimum(tl.minimum(tl.load(total_ptr), most) - start, chunk)
    if (start == 0) | (end > 0):
        piece_ptr = pieces_ptr + 5 * tl.program_id(0)
        # Whole sixteens tell the compiler that wide loads are aligned.
        activation, height = tl.load(piece_ptr + 1) // 16 * 16, tl.load(piece_ptr + 2) // 16 * 16
        layer = tl.load(piece_ptr + 3)
        width = tl.where(layer == HEAD, (RAW + RAW_WIDTH) // 16, WIDTH // 16) * 16
        line, column = tl.arange(0, HEIGHT), tl.arange(0, WIDTH)[None, :]
        total, bias = tl.zeros((WIDTH, HEIGHT), tl.float32), tl.zeros((WIDTH, 16), tl.float32)
        for slab in tl.range(loop_bound(tl.cdiv(end, SLAB * tl.num_programs(1))), num_stages=STAGES):
            row = ((slab * tl.num_programs(1) + tl.program_id(1)) * SLAB + tl.arange(0, SLAB))[:, None]
            x_ptr = activations_ptr + row * (AT.hidden + HEAD * WIDTH) + activation + line[None, :]
            x = tl.load(x_ptr, (row < end) & (line[None, :] < height), other=0.0)
            d = tl.load(
                gradients_ptr + row * GRADIENTS + layer * WIDTH + column, (row < end) & (column < width), 0.0
            )
            total = tl.dot(tl.trans(d), x, total)
            bias = tl.dot(tl.trans(d), tl.full((SLAB, 16), 1.0, tl.float16), bias)
        split_ptr = partial_ptr + tl.program_id(1) * ((AT.biases + HEAD + 1) * WIDTH) + column
        out_ptr, inside = split_ptr + (tl.load(piece_ptr) + line[:, None]) * WIDTH, line[:, None] < height
        _accumulate(out_ptr, tl.trans(total), inside, start)
        if tl.load(piece_ptr + 4) != 0:
            _accumulate(split_ptr + (AT.biases + layer) * WIDTH, tl.max(bias, axis=1)[None, :], None, start)


def field_backward(
    field: Field,
    packed: Packed,
    samples: Samples,
    live: Live,
    options: Options,
    visit: Callable[[Tensor, Tensor], None] | None,  # gets each chunk's samples and their rows of gradients
) -> Tensor:
    """Shares of the stream's scaled gradient. Only `visit` makes the host wait."""
    device, at, most = samples.t.device, layout.Layout.of(field), options.capacity(samples)
    tiling = layout.Tiling.of(options.tiling, device)
    chunk = triton.cdiv(min(CHUNK, most), tiling.lanes) * tiling.lanes
    programs, arguments = tiling.launch(chunk, device, keep=True)
    pieces = layout.pieces(at, HEIGHT.value, device)
    arch, processors = hardware.properties(device)
    splits = max(2, processors // len(pieces))
    activations = packed.matrices.new_empty(chunk, at.hidden + HEAD.value * WIDTH.value)
    gradients = packed.matrices.new_empty(chunk, GRADIENTS.value)
    partial = packed.biases.new_empty(splits, at.biases + layout.LAYERS, WIDTH.value)
    for start in range(0, most, chunk):
        window: dict[str, object] = {
            "activations_ptr": activations,
            "gradients_ptr": gradients,
            "total_ptr": live.total,
        }
        window |= {"start": start, "chunk": chunk, "most": most, "AT": at}
        chain_kernel[(programs,)](
            matrices_ptr=packed.matrices,
            biases_ptr=packed.biases,
            origins_ptr=samples.origins,
            directions_ptr=samples.directions,
            views_ptr=samples.views,
            t_ptr=samples.t,
            d_raw_ptr=live.d_raw,
            samples_ptr=live.samples,
            scales_ptr=live.scales,
            length=samples.t.shape[1],
            RADIUS=field.radius,
            **window,
            **arguments,
        )
        # Four slabs of 64 take 192 KB, which only Hopper spares.
        depth = {"SLAB": 64, "STAGES": 4} if arch == 90 else {"SLAB": 32, "STAGES": 3}
        weight_gradient_kernel[(len(pieces), splits)](
            pieces_ptr=pieces, partial_ptr=partial, num_warps=8, enable_fp_fusion=True, **depth, **window
        )
        if visit and (kept := min(int(live.total), most)) > start:
            rows = torch.arange(start, min(start + chunk, kept), device=device)
            visit(live.samples[rows * live.total // kept], gradients[: len(rows)])
    return partial
