"""NeRF's MLP as device functions over a tile of samples. `AT` is a `layout.Layout`.

One 256x256 fp16 matrix is 128 KB, so weights stream through shared memory in slabs. Activations go from
layer to layer in one of two ways. A ring keeps them in registers, which suits only Hopper. A relay passes
them through a row of global memory for each sample, which a persistent grid keeps in L2.
"""

import triton
import triton.language as tl

from fastnerf_kernels.nerf import field_torch, layout
from fastnerf_kernels.nerf.encoding_triton import PIECE, encode
from fastnerf_kernels.nerf.field_torch import Field
from fastnerf_kernels.nerf.packing_triton import Packed

MAX_EXPONENT = tl.constexpr(field_torch.MAX_EXPONENT)
WIDTH, VIEW_WIDTH = tl.constexpr(field_torch.WIDTH), tl.constexpr(field_torch.VIEW_WIDTH)
SKIP, HEAD = tl.constexpr(field_torch.SKIP), tl.constexpr(field_torch.HEAD)
RAW, RAW_WIDTH = tl.constexpr(layout.RAW), tl.constexpr(layout.RAW_WIDTH)
SCRATCH_SLOTS = tl.constexpr(2)  # layers alternate, since writing over a layer's inputs would race


@triton.jit
def matrix_row(layer: tl.tensor, AT: tl.constexpr) -> tl.tensor:
    return tl.where(layer > SKIP, 2 * AT.positions, AT.positions) + WIDTH * (layer - 1)


@triton.jit
def relu(total: tl.tensor) -> tl.tensor:
    h = total.to(tl.float16)
    return tl.maximum(h, tl.zeros_like(h), propagate_nan=tl.PropagateNan.ALL).to(tl.float16)


@triton.jit
def halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def column_of(tile: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, tile.shape[1])[None, :] == INDEX, tile, 0.0), axis=1)


@triton.jit
def ring(
    point: tl.tuple,
    view: tl.tuple,
    matrices_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    AT: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:  # [lanes, RAW_WIDTH]
    """One loop over all the slabs, so that loads run ahead across layers."""
    LANES: tl.constexpr = point[0].shape[0]
    column = tl.arange(0, WIDTH)
    total = tl.broadcast_to(tl.load(biases_ptr + column)[None, :], (LANES, WIDTH))
    bias = tl.load(biases_ptr + WIDTH + column)
    h0 = tl.zeros((LANES, PIECE), tl.float16)
    h1, h2, h3 = h0, h0, h0
    layer = 0
    encoded = 0  # where this layer's encoding starts, if it has one
    for row in tl.range(0, AT.colour, PIECE, num_stages=STAGES):
        slab_ptr = matrices_ptr + (row + tl.arange(0, PIECE))[:, None] * WIDTH + column[None, :]
        slab = tl.load(slab_ptr, (row < AT.head) | (column[None, :] < RAW + RAW_WIDTH), other=0.0)
        if (row == matrix_row(layer + 1, AT)) & (layer < HEAD):
            left, right = halves(relu(total))
            h0, h1 = halves(left)
            h2, h3 = halves(right)
            total = tl.broadcast_to(bias[None, :], (LANES, WIDTH))
            layer += 1
            encoded = row + WIDTH
            bias = tl.load(biases_ptr + tl.minimum(layer + 1, HEAD) * WIDTH + column)
        if row >= encoded:
            h0 = encode(point, view, layer == HEAD, row - encoded, AT)
        total = tl.dot(h0, slab, total)
        h0, h1, h2 = h1, h2, h3
    hidden, outputs = halves(total)
    # Every other column is zero.
    raw = tl.sum(tl.reshape(outputs, (LANES, VIEW_WIDTH // RAW_WIDTH, RAW_WIDTH)), axis=1)
    if AT.directions > 0:
        rows = AT.colour + tl.arange(0, VIEW_WIDTH)[:, None]
        raw += tl.dot(
            relu(hidden), tl.load(matrices_ptr + rows * WIDTH + RAW + tl.arange(0, RAW_WIDTH)[None, :])
        )
    return raw


@triton.jit
def product(
    total: tl.tensor,  # [lanes, columns] fp32, added to
    x_ptr: tl.tensor,  # [lanes, 1] start of each sample's inputs
    matrix_ptr: tl.tensor,  # [INPUTS, columns] within the stream, or [columns, INPUTS] if TRANSPOSED
    INPUTS: tl.constexpr,
    SLAB: tl.constexpr,
    STAGES: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    k, column = tl.arange(0, SLAB), tl.arange(0, total.shape[1])[None, :]
    for start in tl.range(0, INPUTS, SLAB, num_stages=STAGES):
        row = (start + k)[:, None]
        slab = tl.load(matrix_ptr + (column * WIDTH + row if TRANSPOSED else row * WIDTH + column))
        total = tl.dot(tl.load(x_ptr + (start + k)[None, :]), slab, total)
    return total


@triton.jit
def store_tile(row_ptr: tl.tensor, tile: tl.tensor) -> None:
    """Ends with a barrier, since other warps read the tile next."""
    tl.store(row_ptr + tl.arange(0, tile.shape[1])[None, :], tile)
    tl.debug_barrier()


@triton.jit
def biased(bias_ptr: tl.tensor, LANES: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.broadcast_to(tl.load(bias_ptr + tl.arange(0, COLUMNS))[None, :], (LANES, COLUMNS))


@triton.jit
def relay(
    row_ptr: tl.tensor,  # [lanes, 1] start of each sample's activations
    point: tl.tuple,
    view: tl.tuple,
    matrices_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    AT: tl.constexpr,
    SLOTS: tl.constexpr,  # for hidden layers
    SLAB: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Leaves the trunk's output in the last slot, and the view layer's at the start of the row."""
    LANES: tl.constexpr = row_ptr.shape[0]
    position_ptr, hidden_ptr = row_ptr + VIEW_WIDTH, row_ptr + AT.hidden
    for start in range(0, AT.positions + AT.directions, PIECE):
        viewed = start >= AT.positions
        piece = encode(point, view, viewed, start - tl.where(viewed, AT.positions, 0), AT)
        store_tile(position_ptr + start, piece)
    first = product(biased(biases_ptr, LANES, WIDTH), position_ptr, matrices_ptr, AT.positions, SLAB, STAGES)
    store_tile(hidden_ptr, relu(first))
    for layer in range(1, HEAD):
        total = biased(biases_ptr + layer * WIDTH, LANES, WIDTH)
        matrix_ptr = matrices_ptr + matrix_row(layer, AT) * WIDTH
        total = product(total, hidden_ptr + (layer - 1) % SLOTS * WIDTH, matrix_ptr, WIDTH, SLAB, STAGES)
        if layer == SKIP:
            total = product(total, position_ptr, matrices_ptr + AT.skip * WIDTH, AT.positions, SLAB, STAGES)
        store_tile(hidden_ptr + layer % SLOTS * WIDTH, relu(total))
    if AT.directions > 0:
        last_ptr, direction_ptr = hidden_ptr + (SLOTS - 1) * WIDTH, position_ptr + AT.positions
        seen = biased(biases_ptr + HEAD * WIDTH, LANES, VIEW_WIDTH)
        seen = product(seen, last_ptr, matrices_ptr + AT.head * WIDTH, WIDTH, SLAB, STAGES)
        seen = product(seen, direction_ptr, matrices_ptr + AT.direction * WIDTH, AT.directions, SLAB, STAGES)
        store_tile(row_ptr, relu(seen))


@triton.jit
def raw_outputs(
    point: tl.tuple,
    view: tl.tuple,
    matrices_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    scratch_ptr: tl.tensor,  # a row for each lane of each program; None for a ring
    AT: tl.constexpr,
    SLAB: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:  # [lanes, RAW_WIDTH] colour, density and padding
    LANES: tl.constexpr = point[0].shape[0]
    if scratch_ptr is None:
        raw = ring(point, view, matrices_ptr, biases_ptr, AT, STAGES)
    else:
        ROW: tl.constexpr = AT.hidden + SCRATCH_SLOTS * WIDTH
        row_ptr = scratch_ptr + (tl.program_id(0) * LANES + tl.arange(0, LANES))[:, None] * ROW
        relay(row_ptr, point, view, matrices_ptr, biases_ptr, AT, SCRATCH_SLOTS.value, SLAB, STAGES)
        raw = biased(biases_ptr + HEAD * WIDTH + RAW, LANES, RAW_WIDTH)
        raw = product(raw, row_ptr + (ROW - WIDTH), matrices_ptr + AT.head * WIDTH + RAW, WIDTH, 64, 3)
        if AT.directions > 0:
            raw = product(raw, row_ptr, matrices_ptr + AT.colour * WIDTH + RAW, VIEW_WIDTH, 64, 3)
    return raw


@triton.jit
def activate(raw_sigma: tl.tensor, SMOOTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Density and its derivative."""
    if SMOOTH:
        sigma = tl.exp(tl.minimum(raw_sigma, MAX_EXPONENT, propagate_nan=tl.PropagateNan.ALL))
        slope = tl.where(raw_sigma <= MAX_EXPONENT, sigma, 0.0)
    else:
        sigma = tl.maximum(raw_sigma, 0.0, propagate_nan=tl.PropagateNan.ALL)
        slope = tl.where(raw_sigma > 0, 1.0, 0.0)
    return sigma, slope


def network_arguments(
    field: Field, packed: Packed, tiling: tuple[int, ...], samples: int
) -> tuple[int, dict]:
    """The grid and the arguments of a kernel that calls `raw_outputs` for about this many samples."""
    device, at = packed.matrices.device, layout.Layout.of(field)
    chosen = layout.Tiling.of(tiling, device)
    programs, arguments = chosen.launch(samples, device)
    row = at.hidden + SCRATCH_SLOTS.value * WIDTH.value
    scratch = None if chosen.ring else packed.matrices.new_empty(programs * chosen.lanes, row)
    tensors = {"matrices_ptr": packed.matrices, "biases_ptr": packed.biases, "scratch_ptr": scratch}
    return programs, arguments | tensors | {"AT": at, "SMOOTH": field.smooth}
