"""An occupancy grid: marching rays through it, noting where they stop, and refreshing it from the field."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastnerf_kernels.nerf import occupancy_torch
from fastnerf_kernels.nerf.encoding_triton import length_of, load_vector, point_on_ray
from fastnerf_kernels.nerf.field_torch import Field
from fastnerf_kernels.nerf.field_triton import activate, column_of, network_arguments, raw_outputs
from fastnerf_kernels.nerf.occupancy_torch import Evidence
from fastnerf_kernels.nerf.packing_triton import pack
from fastnerf_kernels.nerf.render_torch import Options

HORIZON = tl.constexpr(occupancy_torch.HORIZON)
SEEN, HIT = tl.constexpr(occupancy_torch.SEEN), tl.constexpr(occupancy_torch.HIT)
HAZE, FAINT = tl.constexpr(occupancy_torch.HAZE), tl.constexpr(occupancy_torch.FAINT)


@triton.jit
def cell_of(point: tl.tuple, box_ptr: tl.tensor, size: tl.tensor) -> tl.tensor:
    flat = 0
    for axis in tl.static_range(3):
        lower = tl.load(box_ptr + axis)
        cell = (point[axis] - lower) * (size / (tl.load(box_ptr + 3 + axis) - lower))
        # Clamped as an integer, so that even NaN is inside.
        flat = flat * size + tl.minimum(tl.maximum(cell.to(tl.int32), 0), size - 1)
    return flat


@triton.jit
def span(
    origin: tl.tuple, direction: tl.tuple, box_ptr: tl.tensor, near: tl.tensor, RADIUS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if RADIUS > 0:
        norm = length_of(direction)
        along = origin[0] * direction[0] + origin[1] * direction[1] + origin[2] * direction[2]
        first = near / norm
        last = tl.maximum(-along / (norm * norm), first) + RADIUS / norm
    else:
        first, last = 0.0, float("inf")
        for axis in tl.static_range(3):
            slope = tl.where(direction[axis] == 0, 1e-20, direction[axis])
            low = (tl.load(box_ptr + axis) - origin[axis]) / slope
            high = (tl.load(box_ptr + 3 + axis) - origin[axis]) / slope
            first, last = tl.maximum(first, tl.minimum(low, high)), tl.minimum(last, tl.maximum(low, high))
    return first, last


@triton.jit
def position_along(cell: tl.tensor, box_ptr: tl.tensor, size: tl.tensor) -> tl.tensor:
    lower = tl.load(box_ptr)
    return lower + cell * ((tl.load(box_ptr + 3) - lower) / size)


@triton.jit(do_not_specialize=["size", "length"])
def march_kernel(
    origins_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    jitter_ptr: tl.tensor,  # or None
    step_ptr: tl.tensor,
    occupied_ptr: tl.tensor,
    box_ptr: tl.tensor,
    t_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    count_ptr: tl.tensor,
    near: tl.tensor,
    size: tl.tensor,
    length: tl.tensor,
    RADIUS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program owns one ray, and tests BLOCK candidates at a time."""
    ray = tl.program_id(0)
    origin, direction = load_vector(origins_ptr, ray, ray >= 0), load_vector(directions_ptr, ray, ray >= 0)
    first, last = span(origin, direction, box_ptr, near, RADIUS)
    norm = length_of(direction)
    tail = RADIUS / norm
    spacing = tl.maximum(tl.load(step_ptr) / norm, (last + tail - first) / length)
    first += spacing * (0.5 if jitter_ptr is None else tl.load(jitter_ptr + ray))
    tl.store(delta_ptr + ray, spacing * norm)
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
        cell = cell_of(point_on_ray(origin, direction, t, RADIUS), box_ptr, size)
        keep = tl.load(occupied_ptr + cell, (index < length) & (s < end), other=0).to(tl.int32)
        tl.store(t_ptr + ray * length + count + tl.cumsum(keep, axis=0) - 1, t, keep != 0)
        count += tl.sum(keep)
        done += BLOCK
    tl.store(count_ptr + ray, count)


@triton.jit(do_not_specialize=["size", "fine", "length"])
def observe_kernel(
    grid_ptr: tl.tensor,
    stopped_ptr: tl.tensor,
    rays_ptr: tl.tensor,
    marks_ptr: tl.tensor,  # as int32, since bytes have no atomics
    spent_ptr: tl.tensor,
    origins_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    t_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    u_ptr: tl.tensor,
    step_ptr: tl.tensor,
    box_ptr: tl.tensor,
    width: tl.tensor,
    size: tl.tensor,
    fine: tl.tensor,
    length: tl.tensor,
    RADIUS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program owns one ray."""
    ray, index = tl.program_id(0), tl.arange(0, BLOCK)
    origin, direction = load_vector(origins_ptr, ray, ray >= 0), load_vector(directions_ptr, ray, ray >= 0)
    weights = tl.load(weights_ptr + ray * length + index, index < length, other=0.0)
    least, last = tl.minimum(HAZE * tl.load(step_ptr), FAINT), tl.max(tl.where(weights > 0, index, -1))
    done, before = 0, 0.0
    while done <= last:  # few samples are lit, and they come first
        lane = done + tl.arange(0, 32)
        own = tl.load(weights_ptr + ray * length + lane, lane <= last, other=0.0)
        along = tl.load(t_ptr + ray * length + lane, own > 0, other=0.0)
        marked = cell_of(point_on_ray(origin, direction, along, RADIUS), box_ptr, fine)
        mark = tl.where(own > least * (1 - (before + tl.cumsum(own)) + own), SEEN + HIT, SEEN)
        tl.atomic_or(marks_ptr + marked // 4, mark << (8 * (marked % 4)), own > 0, "relaxed")
        done, before = done + 32, before + tl.sum(own)

    cdf = tl.cumsum(weights)
    sample = ray * length + tl.minimum(
        tl.sum((cdf < tl.load(u_ptr + ray) * tl.max(cdf)).to(tl.int32)), length - 1
    )
    weight, t = tl.load(weights_ptr + sample), tl.load(t_ptr + sample)
    cell = cell_of(point_on_ray(origin, direction, t, RADIUS), box_ptr, size)
    tl.atomic_max(grid_ptr + cell, weight * tl.minimum(width / tl.load(step_ptr), 1.0), weight > 0, "relaxed")
    tl.atomic_max(stopped_ptr + cell, weight, weight > 0, "relaxed")
    tl.atomic_add(spent_ptr, tl.sum((weights > 0).to(tl.int32)).to(tl.int64), sem="relaxed")
    tl.atomic_add(spent_ptr + 1, tl.num_programs(0).to(tl.int64), ray == 0, "relaxed")
    tl.atomic_add(rays_ptr, tl.num_programs(0).to(tl.int64), ray == 0, "relaxed")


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
    AT: tl.constexpr,
    LANES: tl.constexpr,
    SLAB: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program probes a tile of cells at a time."""
    first = tl.program_id(0) * LANES
    while first < count:
        index = first + tl.arange(0, LANES)
        used = index < count
        cell = tl.load(cells_ptr + index, used, other=0)
        before = tl.load(grid_ptr + cell, used, other=0.0)
        u, v, w = load_vector(jitter_ptr, index, used)
        x = position_along(cell // (size * size) + u, box_ptr, size)
        y = position_along(cell // size % size + v, box_ptr + 1, size)
        point = x, y, position_along(cell % size + w, box_ptr + 2, size)
        raw = raw_outputs(point, point, matrices_ptr, biases_ptr, scratch_ptr, AT, SLAB, STAGES)
        sigma = activate(column_of(raw, 3), SMOOTH)[0]
        tau = tl.where(sigma > 0, tl.minimum(sigma * width, 1.0), 0.0)
        tl.store(grid_ptr + cell, tl.maximum(before * decay, tau), used)
        first += tl.num_programs(0) * LANES


def march(
    origins: Tensor,
    directions: Tensor,
    jitter: Tensor | None,
    step: Tensor,
    occupied: Tensor,
    box: Tensor,
    radius: float,
    near: float,
    length: int,
) -> tuple[Tensor, Tensor, Tensor]:
    rays = len(origins)
    if rays * length >= 2**31:
        raise ValueError(f"{rays} rays of {length} samples would overflow 32-bit offsets; split the rays")
    found = (
        origins.new_empty(rays, length),
        origins.new_empty(rays),
        origins.new_empty(rays, dtype=torch.int32),
    )
    inputs = (x if x is None else x.contiguous() for x in (origins, directions, jitter, step, occupied, box))
    march_kernel[(rays,)](
        *inputs, *found, float(near), len(occupied), length, radius, 256, num_warps=1, enable_fp_fusion=True
    )
    return found


def observe_(
    evidence: Evidence,
    origins: Tensor,
    directions: Tensor,
    t: Tensor,
    weights: Tensor,
    u: Tensor,
    step: Tensor,
    box: Tensor,
    radius: float,
    width: float,
) -> None:
    (rays, length), sizes = t.shape, (len(evidence.grid), len(evidence.marks))
    evidence = evidence._replace(marks=evidence.marks.view(-1).view(torch.int32))
    inputs = (x.contiguous() for x in (origins, directions, t, weights, u, step, box))
    block = max(32, triton.next_power_of_2(length))
    observe_kernel[(rays,)](
        *evidence, *inputs, width, *sizes, length, radius, block, num_warps=1, enable_fp_fusion=True
    )


def refresh_(
    grid: Tensor,
    cells: Tensor,
    jitter: Tensor,
    field: Field,
    box: Tensor,
    width: float,
    decay: float,
    options: Options,
) -> None:
    field = field.density_only()
    programs, arguments = network_arguments(field, pack(field), options.tiling, len(cells))
    refresh_kernel[(programs,)](
        grid_ptr=grid.view(-1),
        cells_ptr=cells.contiguous(),
        jitter_ptr=jitter.contiguous(),
        box_ptr=box.contiguous(),
        count=len(cells),
        size=len(grid),
        width=width,
        decay=decay,
        **arguments,
    )
