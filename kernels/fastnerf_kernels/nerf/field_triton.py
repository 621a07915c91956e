"""NeRF's field as device functions over a tile of samples, and the memory layout that they share.

One 256x256 fp16 matrix is 128 KB, so weights stream through shared memory in slabs. Activations relay through
a row of global scratch for each sample; a persistent grid keeps that in L2. Every product reads both operands
from memory, which avoids a ptxas 12.9 fault with operands in registers (triton#11781).

With P and D the encodings' sizes rounded up to 32 (D is 0 without view dependence):

    matrices     trunk 1-7 [7, 256, 256] | trunk 0 [P, 256] | skip [P, 256] | head [256, 16]
                 | view [256 + D, 128] | colour [128, 16]
    biases       trunk [8, 256] | view [128] | raw [16]; a sample's row of gradients is laid out alike
    activations  view [128] | position [P] | direction [D] | ... | trunk [SLOTS, 256], ending the row

The 16 raw outputs are colour, density and padding.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fastnerf_kernels import hardware
from fastnerf_kernels.nerf import field_torch
from fastnerf_kernels.nerf.field_torch import COLOUR, DEPTH, HEAD, SKIP, VIEW, WIDTH, Field

TILE = tl.constexpr(128)  # samples; a [128, 256] fp32 sum fills half the registers of 8 warps
MAX_EXPONENT = tl.constexpr(field_torch.MAX_EXPONENT)
SKIP_LAYER = tl.constexpr(SKIP)
FIRST = tl.constexpr(7 * 256 * 256)  # offset of trunk 0 in the matrices
POSITION = tl.constexpr(128)  # offset in a row of activations
VIEW_BIAS, RAW_BIAS, BIASES = tl.constexpr(2048), tl.constexpr(2176), tl.constexpr(2240)


@triton.jit
def sine(angle: tl.tensor, quarters: tl.tensor) -> tl.tensor:
    """sin(angle + quarters * π/2) to 1e-5, for angles to 4e5, in far fewer instructions than `tl.sin`."""
    turns = tl.floor(angle * 0.15915494309189535 + (0.5 + 0.25 * quarters))
    # 2π in two parts. The first has 8 bits, so its product with a whole number of turns is exact.
    x = (angle - turns * 6.28125) - turns * 1.9353071795864769e-3 + quarters * 1.5707963267948966
    xx = x * x
    # A least-squares fit over one turn.
    return x * (
        0.9999785 + xx * (-0.16662302 + xx * (8.3084286e-3 + xx * (-1.9256685e-4 + xx * 2.1437742e-6)))
    )


@triton.jit
def store_encoding(row_ptr: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor, SIZE: tl.constexpr) -> None:
    """Padding columns get further frequencies; they are finite, and meet rows of zero weights."""
    for start in range(0, SIZE, 32):
        column = start + tl.arange(0, 32)[None, :]
        value = tl.where(column % 3 == 0, x[:, None], tl.where(column % 3 == 1, y[:, None], z[:, None]))
        triple = tl.maximum(column // 3 - 1, 0)
        frequency = (1 << tl.minimum(triple // 2, 15)).to(tl.float32)
        encoded = tl.where(column < 3, value, sine(value * frequency, (triple % 2).to(tl.float32)))
        tl.store(row_ptr + column, encoded.to(tl.float16))


@triton.jit
def load_vector(vector_ptr: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    x = tl.load(vector_ptr + 3 * index, mask, other=0.0)
    y = tl.load(vector_ptr + 3 * index + 1, mask, other=0.0)
    return x, y, tl.load(vector_ptr + 3 * index + 2, mask, other=0.0)


@triton.jit
def point_on_ray(
    origins_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    ray: tl.tensor,
    t: tl.tensor,
    mask: tl.tensor,
    RADIUS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """origin + t * direction, contracted."""
    ox, oy, oz = load_vector(origins_ptr, ray, mask)
    dx, dy, dz = load_vector(directions_ptr, ray, mask)
    x, y, z = ox + t * dx, oy + t * dy, oz + t * dz
    if RADIUS > 0:
        inverse = RADIUS / tl.maximum(tl.maximum(tl.abs(x), tl.abs(y)), tl.maximum(tl.abs(z), RADIUS))
        factor = (2 - inverse) * inverse
        x, y, z = x * factor, y * factor, z * factor
    return x, y, z


@triton.jit
def product(
    total: tl.tensor,  # [TILE, columns] fp32, added to
    x_ptr: tl.tensor,  # [TILE, 1] start of each sample's inputs
    matrix_ptr: tl.tensor,  # [INPUTS, columns], or [columns, INPUTS] if TRANSPOSED
    INPUTS: tl.constexpr,
    SLAB: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    COLUMNS: tl.constexpr = total.shape[1]
    k, column = tl.arange(0, SLAB), tl.arange(0, COLUMNS)[None, :]
    for start in tl.range(0, INPUTS, SLAB, num_stages=3):
        row = (start + k)[:, None]
        slab = tl.load(matrix_ptr + (column * INPUTS + row if TRANSPOSED else row * COLUMNS + column))
        total = tl.dot(tl.load(x_ptr + (start + k)[None, :]), slab, total)
    return total


@triton.jit
def store_relu(row_ptr: tl.tensor, total: tl.tensor, bias_ptr: tl.tensor) -> None:
    """Ends with a barrier, since other warps read these activations next."""
    column = tl.arange(0, total.shape[1])[None, :]
    h = tl.maximum(total + tl.load(bias_ptr + column), 0.0, propagate_nan=tl.PropagateNan.ALL)
    tl.store(row_ptr + column, h.to(tl.float16))
    tl.debug_barrier()


@triton.jit
def trunk(
    row_ptr: tl.tensor,  # [TILE, 1] start of each sample's activations
    x: tl.tensor,  # [TILE]
    y: tl.tensor,
    z: tl.tensor,
    matrices_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    P: tl.constexpr,
    ROW: tl.constexpr,
    SLOTS: tl.constexpr,  # 8 keeps every layer; 2 alternates, as writing over a layer's inputs would race
    SLAB: tl.constexpr,
) -> None:
    """Leaves the last layer in the last 256 columns of each row."""
    h_ptr = row_ptr + (ROW - 256 * SLOTS)
    store_encoding(row_ptr + POSITION, x, y, z, P)
    tl.debug_barrier()
    first = product(tl.zeros((TILE, 256), tl.float32), row_ptr + POSITION, matrices_ptr + FIRST, P, 32)
    store_relu(h_ptr, first, biases_ptr)
    for layer in range(1, 8):
        total = tl.zeros((TILE, 256), tl.float32)
        total = product(
            total, h_ptr + (layer - 1) % SLOTS * 256, matrices_ptr + (layer - 1) * 65536, 256, SLAB
        )
        if layer == SKIP_LAYER:
            total = product(total, row_ptr + POSITION, matrices_ptr + (FIRST + 256 * P), P, 32)
        store_relu(h_ptr + layer % SLOTS * 256, total, biases_ptr + layer * 256)


@triton.jit
def head_matrices(matrices_ptr: tl.tensor, P: tl.constexpr, D: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Where the head, view and colour matrices start."""
    head_ptr = matrices_ptr + (FIRST + 512 * P)
    return head_ptr, head_ptr + 256 * 16, head_ptr + (256 * 16 + (256 + D) * 128)


@triton.jit
def view_layer(
    row_ptr: tl.tensor,
    views_ptr: tl.tensor,
    ray: tl.tensor,
    mask: tl.tensor,
    view_ptr: tl.tensor,  # the view matrix
    biases_ptr: tl.tensor,
    P: tl.constexpr,
    D: tl.constexpr,
    ROW: tl.constexpr,
    SLAB: tl.constexpr,
) -> None:
    """Follows `trunk`, and leaves its result in the first 128 columns of each row."""
    x, y, z = load_vector(views_ptr, ray, mask)
    store_encoding(row_ptr + (POSITION + P), x, y, z, D)
    tl.debug_barrier()
    total = product(tl.zeros((TILE, 128), tl.float32), row_ptr + (ROW - 256), view_ptr, 256, SLAB)
    total = product(total, row_ptr + (POSITION + P), view_ptr + 256 * 128, D, 32)
    store_relu(row_ptr, total, biases_ptr + VIEW_BIAS)


@triton.jit
def head(h_ptr: tl.tensor, head_ptr: tl.tensor, biases_ptr: tl.tensor, SLAB: tl.constexpr) -> tl.tensor:
    """[TILE, 16] raw outputs, short of the view layer's part."""
    raw = product(tl.zeros((TILE, 16), tl.float32), h_ptr, head_ptr, 256, SLAB)
    return raw + tl.load(biases_ptr + RAW_BIAS + tl.arange(0, 16))[None, :]


@triton.jit
def column_of(tile: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, tile.shape[1])[None, :] == INDEX, tile, 0.0), axis=1)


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


def pack(field: Field) -> tuple[Tensor, Tensor]:
    """The flat fp32 matrices and biases. Autograd carries their gradients back to the field's tensors."""
    weights, biases, inputs = field.weights, field.biases, field.position_inputs

    def rows(matrix: Tensor) -> Tensor:
        return F.pad(matrix, (0, 0, 0, -len(matrix) % 32))

    skip, hidden = weights[SKIP].split([inputs, WIDTH])
    matrices = [*weights[1:SKIP], hidden, *weights[SKIP + 1 : DEPTH], rows(weights[0]), rows(skip)]
    matrices.append(F.pad(weights[HEAD], (4 - weights[HEAD].shape[1], 12)))
    if field.direction_inputs:
        matrices += [rows(weights[VIEW]), F.pad(weights[COLOUR], (0, 13))]
        outputs = [biases[VIEW], biases[COLOUR], F.pad(biases[HEAD], (0, 60))]
    else:
        outputs = [F.pad(biases[HEAD], (128, 60))]
    return torch.cat([matrix.flatten() for matrix in matrices]), torch.cat([*biases[:DEPTH], *outputs])


def layout(field: Field, slots: int) -> dict[str, int]:
    """The launch arguments of a kernel that runs `trunk`."""
    positions, directions = (-(-size // 32) * 32 for size in (field.position_inputs, field.direction_inputs))
    row = -(-(POSITION.value + positions + directions) // 64) * 64 + 256 * slots
    # Three slabs 64 deep take 144 KB, which only Hopper spares. From the compiler's reports, not timed.
    slab = 64 if hardware.properties(field.weights[0].device)[0] == 90 else 32
    return {"P": positions, "D": directions, "ROW": row, "SLAB": slab, "num_warps": 8}


def programs(tiles: int, device: torch.device) -> int:
    """The size of a persistent grid: registers allow one program a multiprocessor."""
    return min(tiles, hardware.properties(device)[1])
