"""An occupancy grid: marching rays through it, and refreshing it from the field."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastnerf_kernels.nerf import occupancy_torch
from fastnerf_kernels.nerf.field_torch import Field
from fastnerf_kernels.nerf.field_triton import (
    TILE,
    activate,
    column_of,
    head,
    head_matrices,
    layout,
    load_vector,
    pack,
    point_on_ray,
    programs,
    trunk,
)

HORIZON = tl.constexpr(occupancy_torch.HORIZON)


@triton.jit
def cell_along(x: tl.tensor, box_ptr: tl.tensor, size: tl.tensor) -> tl.tensor:
    lower = tl.load(box_ptr)
    cell = (x - lower) * (size / (tl.load(box_ptr + 3) - lower))
    return tl.minimum(tl.maximum(cell.to(tl.int32), 0), size - 1)  # clamped as an integer: even NaN is inside


@triton.jit
def position_along(cell: tl.tensor, box_ptr: tl.tensor, size: tl.tensor) -> tl.tensor:
    lower = tl.load(box_ptr)
    return lower + cell * ((tl.load(box_ptr + 3) - lower) / size)


@triton.jit(do_not_specialize=["size", "length"])
def march_kernel(
    origins_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    occupied_ptr: tl.tensor,
    box_ptr: tl.tensor,
    t_ptr: tl.tensor,
    count_ptr: tl.tensor,
    size: tl.tensor,
    length: tl.tensor,
    RADIUS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program owns one ray, and tests BLOCK candidates at a time."""
    ray = tl.program_id(0)
    first, spacing = tl.load(spans_ptr + 4 * ray), tl.load(spans_ptr + 4 * ray + 1)
    last, tail = tl.load(spans_ptr + 4 * ray + 2), tl.load(spans_ptr + 4 * ray + 3)
    end = last + HORIZON * tail
    count = 0
    done = 0
    while (done < length) & (first + done * spacing < end):
        index = done + tl.arange(0, BLOCK)
        s = first + index * spacing
        t = s
        if RADIUS > 0:
            beyond = tl.maximum(s - last, 0.0)
            t = s - beyond + beyond / (1 - tl.minimum(beyond / tl.maximum(tail, 1e-20), HORIZON))
        x, y, z = point_on_ray(origins_ptr, directions_ptr, ray, t, ray >= 0, RADIUS)
        cell = (cell_along(x, box_ptr, size) * size + cell_along(y, box_ptr + 1, size)) * size
        cell += cell_along(z, box_ptr + 2, size)
        keep = tl.load(occupied_ptr + cell, (index < length) & (s < end), other=0).to(tl.int32)
        tl.store(t_ptr + ray * length + count + tl.cumsum(keep, axis=0) - 1, t, keep != 0)
        count += tl.sum(keep)
        done += BLOCK
    tl.store(count_ptr + ray, count)


@triton.jit(do_not_specialize=["count", "size"])
def refresh_kernel(
    grid_ptr: tl.tensor,
    cells_ptr: tl.tensor,
    jitter_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    box_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    decay: tl.tensor,
    SMOOTH: tl.constexpr,
    P: tl.constexpr,
    D: tl.constexpr,
    ROW: tl.constexpr,
    SLAB: tl.constexpr,
) -> None:
    """A program probes a tile of cells at a time, through the trunk and the density head."""
    row_ptr = scratch_ptr + (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None] * ROW
    head_ptr, _, _ = head_matrices(matrices_ptr, P, D)
    first = tl.program_id(0) * TILE
    while first < count:
        index = first + tl.arange(0, TILE)
        used = index < count
        cell = tl.load(cells_ptr + index, used, other=0)
        before = tl.load(grid_ptr + cell, used, other=0.0)
        u, v, w = load_vector(jitter_ptr, index, used)
        x = position_along(cell // (size * size) + u, box_ptr, size)
        y = position_along(cell // size % size + v, box_ptr + 1, size)
        z = position_along(cell % size + w, box_ptr + 2, size)
        trunk(row_ptr, x, y, z, matrices_ptr, biases_ptr, P, ROW, 2, SLAB)
        sigma, _slope = activate(
            column_of(head(row_ptr + (ROW - 256), head_ptr, biases_ptr, SLAB), 3), SMOOTH
        )
        tau = tl.where(sigma > 0, tl.minimum(sigma * width, 1.0), 0.0)
        tl.store(grid_ptr + cell, tl.maximum(before * decay, tau), used)
        first += tl.num_programs(0) * TILE


def march(
    origins: Tensor,
    directions: Tensor,
    spans: Tensor,
    occupied: Tensor,
    box: Tensor,
    radius: float,
    length: int,
) -> tuple[Tensor, Tensor]:
    if len(spans) * length >= 2**31:
        raise ValueError(
            f"{len(spans)} rays of {length} samples would overflow 32-bit offsets; split the rays"
        )
    t, count = spans.new_empty(len(spans), length), spans.new_empty(len(spans), dtype=torch.int32)
    march_kernel[(len(spans),)](
        origins_ptr=origins.contiguous(),
        directions_ptr=directions.contiguous(),
        spans_ptr=spans.contiguous(),
        occupied_ptr=occupied.contiguous(),
        box_ptr=box.contiguous(),
        t_ptr=t,
        count_ptr=count,
        size=len(occupied),
        length=length,
        RADIUS=radius,
        BLOCK=256,
        num_warps=2,
    )
    return t, count


@torch.no_grad()
def refresh_(
    grid: Tensor,
    cells: Tensor,
    jitter: Tensor,
    field: Field,
    box: Tensor,
    width: float,
    decay: float,
    dtype: torch.dtype,
) -> None:
    matrices, biases = pack(field)
    count, arguments = programs(triton.cdiv(len(cells), TILE.value), grid.device), layout(field, slots=2)
    refresh_kernel[(count,)](
        grid_ptr=grid.view(-1),
        cells_ptr=cells.contiguous(),
        jitter_ptr=jitter.contiguous(),
        matrices_ptr=matrices.half(),
        biases_ptr=biases,
        box_ptr=box.contiguous(),
        scratch_ptr=matrices.new_empty(count * TILE.value, arguments["ROW"], dtype=torch.float16),
        count=len(cells),
        size=len(grid),
        width=width,
        decay=decay,
        SMOOTH=field.smooth,
        **arguments,
    )
