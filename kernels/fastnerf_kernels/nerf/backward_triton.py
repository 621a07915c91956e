"""From the raw outputs' gradients to the weights', over live samples only.

The list's length stays on the device. Launches cover every possible chunk and leave at once past its end,
so shapes are fixed and memory is bounded. No two programs add to one address, so results are repeatable.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastnerf_kernels import hardware
from fastnerf_kernels.nerf.field_torch import SKIP, Field
from fastnerf_kernels.nerf.field_triton import (
    BIASES,
    POSITION,
    RAW_BIAS,
    TILE,
    VIEW_BIAS,
    head_matrices,
    layout,
    point_on_ray,
    product,
    programs,
    trunk,
    view_layer,
)
from fastnerf_kernels.nerf.render_torch import Samples

CHUNK = 131072  # live samples at a time; each holds 9 KB of activations and gradients
BLOCK = tl.constexpr(128)  # side of the piece of a weight gradient that one program owns
RUN = tl.constexpr(512)  # samples that it sums in one pipelined loop


@triton.jit(do_not_specialize=["length"])
def list_kernel(
    live_ptr: tl.tensor,  # [R, S] bool
    ends_ptr: tl.tensor,  # [R] live samples up to and including each ray
    list_ptr: tl.tensor,
    length: tl.tensor,
) -> None:
    """A program lists the live samples of one ray."""
    ray = tl.program_id(0)
    place, end = tl.load(ends_ptr + ray - 1, ray > 0, other=0), tl.load(ends_ptr + ray)
    index = tl.arange(0, 128)
    while place < end:
        live = tl.load(live_ptr + ray * length + index, index < length, other=0).to(tl.int32)
        tl.store(list_ptr + place + tl.cumsum(live, axis=0) - 1, ray * length + index, live != 0)
        place += tl.sum(live)
        index += 128


@triton.jit
def store_gradient(d_ptr: tl.tensor, d: tl.tensor, d_bias_ptr: tl.tensor) -> None:
    """Ends with a barrier, since other warps read this gradient next."""
    column = tl.arange(0, d.shape[1])
    tl.store(d_ptr + column[None, :], d.to(tl.float16))
    tl.atomic_add(
        d_bias_ptr + column, tl.sum(d.to(tl.float32), axis=0), sem="relaxed"
    )  # to this program's own row
    tl.debug_barrier()


@triton.jit
def through_relu(d: tl.tensor, h_ptr: tl.tensor) -> tl.tensor:
    return tl.where(tl.load(h_ptr + tl.arange(0, d.shape[1])[None, :]) > 0, d.to(tl.float16), 0.0)


@triton.jit(do_not_specialize=["start", "chunk", "length"])
def chain_kernel(
    matrices_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    origins_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    views_ptr: tl.tensor,
    t_ptr: tl.tensor,
    d_raw_ptr: tl.tensor,
    list_ptr: tl.tensor,
    total_ptr: tl.tensor,  # length of the list
    activations_ptr: tl.tensor,  # [chunk, ROW]
    gradients_ptr: tl.tensor,  # [chunk, BIASES] before each layer's activation
    d_biases_ptr: tl.tensor,  # [programs, BIASES] added to
    start: tl.tensor,
    chunk: tl.tensor,
    length: tl.tensor,
    RADIUS: tl.constexpr,
    P: tl.constexpr,
    D: tl.constexpr,
    ROW: tl.constexpr,
    SLAB: tl.constexpr,
) -> None:
    """A program runs a tile of live samples forward again, keeping every activation, and then backward."""
    end = tl.minimum(tl.load(total_ptr) - start, chunk)
    head_ptr, view_ptr, colour_ptr = head_matrices(matrices_ptr, P, D)
    d_bias_ptr = d_biases_ptr + tl.program_id(0) * BIASES
    first = tl.program_id(0) * TILE
    while first < end:
        row = first + tl.arange(0, TILE)
        used = row < end
        sample = tl.load(list_ptr + start + row, used, other=0)
        row_ptr, d_ptr = activations_ptr + row[:, None] * ROW, gradients_ptr + row[:, None] * BIASES
        h_ptr = row_ptr + (ROW - 2048)
        t = tl.load(t_ptr + sample, used, other=0.0)
        x, y, z = point_on_ray(origins_ptr, directions_ptr, sample // length, t, used, RADIUS)
        trunk(row_ptr, x, y, z, matrices_ptr, biases_ptr, P, ROW, 8, SLAB)

        column = tl.arange(0, 16)[None, :]
        d_raw = tl.load(d_raw_ptr + 4 * sample[:, None] + column, used[:, None] & (column < 4), other=0.0)
        store_gradient(d_ptr + RAW_BIAS, d_raw, d_bias_ptr + RAW_BIAS)
        if D > 0:
            view_layer(row_ptr, views_ptr, sample // length, used, view_ptr, biases_ptr, P, D, ROW, SLAB)
            d_view = product(tl.zeros((TILE, 128), tl.float32), d_ptr + RAW_BIAS, colour_ptr, 16, 16, True)
            store_gradient(d_ptr + VIEW_BIAS, through_relu(d_view, row_ptr), d_bias_ptr + VIEW_BIAS)
        d_last = tl.zeros((TILE, 256), tl.float32)
        if D > 0:
            d_last = product(d_last, d_ptr + VIEW_BIAS, view_ptr, 128, SLAB, True)
        # In the other order, ptxas serialises all of this kernel's products on Hopper.
        d_last = product(d_last, d_ptr + RAW_BIAS, head_ptr, 16, 16, True)
        store_gradient(d_ptr + 7 * 256, through_relu(d_last, h_ptr + 7 * 256), d_bias_ptr + 7 * 256)
        for back in range(7):
            layer = 6 - back
            d = tl.zeros((TILE, 256), tl.float32)
            d = product(d, d_ptr + (layer + 1) * 256, matrices_ptr + layer * 65536, 256, SLAB, True)
            store_gradient(
                d_ptr + layer * 256, through_relu(d, h_ptr + layer * 256), d_bias_ptr + layer * 256
            )
        first += tl.num_programs(0) * TILE


@triton.jit(do_not_specialize=["start", "chunk"])
def weight_gradient_kernel(
    activations_ptr: tl.tensor,
    gradients_ptr: tl.tensor,
    pieces_ptr: tl.tensor,  # see `_pieces`
    total_ptr: tl.tensor,
    d_matrices_ptr: tl.tensor,  # [splits, size] added to
    start: tl.tensor,
    chunk: tl.tensor,
    size: tl.tensor,
    ROW: tl.constexpr,
    SLAB: tl.constexpr,
) -> None:
    """Program (piece, split) sums activation x gradient over its share of the samples, for one piece."""
    end = tl.minimum(tl.load(total_ptr) - start, chunk)
    first = tl.program_id(1) * RUN
    if first < end:
        piece_ptr = pieces_ptr + 6 * tl.program_id(0)
        # Stored in sixteens, which tells the compiler that wide loads are aligned.
        x_start, d_start = 16 * tl.load(piece_ptr), 16 * tl.load(piece_ptr + 1)
        inputs, outputs = 16 * tl.load(piece_ptr + 2), 16 * tl.load(piece_ptr + 3)
        offset, stride = 16 * tl.load(piece_ptr + 4), 16 * tl.load(piece_ptr + 5)
        column = tl.arange(0, BLOCK)[None, :]
        total = tl.zeros((BLOCK, BLOCK), tl.float32)
        while first < end:
            for k in tl.range(0, RUN, SLAB, num_stages=3):
                row = (first + k + tl.arange(0, SLAB))[:, None]
                x = tl.load(
                    activations_ptr + row * ROW + x_start + column, (row < end) & (column < inputs), 0.0
                )
                d = tl.load(
                    gradients_ptr + row * BIASES + d_start + column, (row < end) & (column < outputs), 0.0
                )
                total = tl.dot(tl.trans(x), d, total)
            first += tl.num_programs(1) * RUN
        line = tl.arange(0, BLOCK)[:, None]
        out_ptr = d_matrices_ptr + tl.program_id(1) * size + offset + line * stride + column
        inside = (line < inputs) & (column < outputs)
        tl.store(out_ptr, tl.load(out_ptr, inside) + total, inside)


@cache
def _pieces(positions: int, directions: int, row: int, device: torch.device) -> Tensor:
    """For each piece: its first activation and gradient, inputs and outputs, offset and row stride."""
    h, position, block = row - 2048, POSITION.value, BLOCK.value
    products = [(h + 256 * layer, 256 * (layer + 1), 256, 256) for layer in range(7)]
    products += [(position, 0, positions, 256), (position, 256 * SKIP, positions, 256)]
    products += [(row - 256, RAW_BIAS.value, 256, 16)]
    if directions:
        products += [
            (row - 256, VIEW_BIAS.value, 256, 128),
            (position + positions, VIEW_BIAS.value, directions, 128),
        ]
        products += [(0, RAW_BIAS.value, 128, 16)]
    pieces, offset = [], 0
    for x, d, inputs, outputs in products:  # in the order of the packed matrices
        for i in range(0, inputs, block):
            for j in range(0, outputs, block):
                shape = min(block, inputs - i), min(block, outputs - j)
                pieces.append((x + i, d + j, *shape, offset + i * outputs + j, outputs))
        offset += inputs * outputs
    return torch.tensor(pieces, dtype=torch.int32, device=device) // 16


def field_backward(
    field: Field,
    matrices: Tensor,  # packed, fp16
    biases: Tensor,  # packed
    samples: Samples,
    d_raw: Tensor,  # [R, S, 4]
    live: Tensor,  # [R, S] bool
) -> tuple[Tensor, Tensor]:
    """Gradients of the packed matrices and biases."""
    (rays, length), device = live.shape, live.device
    ends = live.sum(dim=1).cumsum(dim=0, dtype=torch.int32)
    listed, total = ends.new_empty(rays * length), ends[-1:].clone()
    list_kernel[(rays,)](live_ptr=live, ends_ptr=ends, list_ptr=listed, length=length, num_warps=1)

    arguments = layout(field, slots=8)
    tiles = triton.cdiv(min(CHUNK, max(rays * length, 1)), TILE.value)
    chunk, grid = tiles * TILE.value, programs(tiles, device)
    pieces = _pieces(arguments["P"], arguments["D"], arguments["ROW"], device)
    splits = max(2, 2 * hardware.properties(device)[1] // len(pieces))  # two programs a multiprocessor
    activations, gradients = (
        matrices.new_empty(chunk, arguments["ROW"]),
        matrices.new_empty(chunk, BIASES.value),
    )
    d_matrices, d_biases = biases.new_zeros(splits, len(matrices)), biases.new_zeros(grid, len(biases))
    for start in range(0, rays * length, chunk):
        window = {"activations_ptr": activations, "gradients_ptr": gradients, "total_ptr": total}
        chain_kernel[(grid,)](
            matrices_ptr=matrices,
            biases_ptr=biases,
            origins_ptr=samples.origins,
            directions_ptr=samples.directions,
            views_ptr=samples.views,
            t_ptr=samples.t,
            d_raw_ptr=d_raw,
            list_ptr=listed,
            d_biases_ptr=d_biases,
            start=start,
            chunk=chunk,
            length=length,
            RADIUS=field.radius,
            **window,
            **arguments,
        )
        weight_gradient_kernel[(len(pieces), splits)](
            pieces_ptr=pieces,
            d_matrices_ptr=d_matrices,
            start=start,
            chunk=chunk,
            size=len(matrices),
            ROW=arguments["ROW"],
            SLAB=arguments["SLAB"],
            num_warps=4,
            **window,
        )
    return d_matrices.sum(dim=0), d_biases.sum(dim=0)
